"""A kernel as the native runtime calls it: `tsm_kernel` in tensmith.h."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tensmith.backends.llvm.dots import native_dot
from tensmith.backends.llvm.function import FunctionEmitter, Pointer
from tensmith.backends.llvm.indices import Index
from tensmith.backends.llvm.text import in_memory, llvm_type
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops.loop import LANE, TASK
from tensmith_dialect.sizes import Size
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import BufferType, element_in, lanes_in
from tensmith_runtime.executable import ALIGNMENT

# LLVM's loop strength reduction takes more than quadratic time in a loop's addresses, and was a
# third of its time for a model. So it is shown one pointer in place of this many or more that
# differ by constants. Fewer may do better with an index register that they share with others.
_MANY_DISPLACEMENTS = 6

_STACK_ALIGNMENT = 16  # what every ABI gives


def scratch_layout(function: Function) -> tuple[dict[Op, Size], Size]:
    """Where each `loop.alloc` lies in a thread's scratch, and the scratch's length in bytes."""
    offsets: dict[Op, Size] = {}
    end: Size = 0
    for op in function.body.walk():
        if op.name == "loop.alloc" and isinstance(type := op.result.type, BufferType):
            if type.space != "private" or not sizes.names(type.count) <= set(
                function.attributes.get("loop.sizes", ())
            ):
                raise CompileError(
                    "a CPU buffer must be private, with a size that the kernel is passed",
                    op.location,
                )
            offsets[op], end = end, end + sizes.round_up(type.count * type.element.bytes, ALIGNMENT)
    return offsets, end


def _origin(buffer: Value, offset: Size) -> object:
    """What accesses have in common whose first lanes lie a constant apart."""
    return buffer, *(term for term in sizes.terms(offset) if term[0] not in ((), (LANE,)))


class CpuEmitter(FunctionEmitter):
    target: Cpu

    @cached_property
    def accesses(self) -> Counter[object]:
        ops = (op for op in self.function.body.walk() if "at" in op.attributes)
        return Counter(_origin(op.operands[0], op["at"]) for op in ops)

    def base(self, buffer: Value, offset: Size, pointer: Pointer, depth: int) -> Pointer:
        if not depth or self.accesses[_origin(buffer, offset)] < _MANY_DISPLACEMENTS:
            return pointer
        return replace(
            pointer, text=self.body.hoisted(depth, f"freeze {pointer.type} {pointer.text}")
        )

    def header(self) -> str:
        function, body = self.function, self.body
        if "loop.threads" in function.attributes:
            raise CompileError(f"@{function.name} was lowered for a GPU", function.location)

        def entry(type: str, table: str, position: int) -> str:
            address = body.value(f"getelementptr {type}, ptr {table}, i64 {position}")
            return body.value(f"load {type}, ptr {address}")

        for position, argument in enumerate(function.arguments):
            self.buffers[argument] = Pointer(entry("ptr", "%buffers", position))
        for position, name in enumerate(function.attributes.get("loop.sizes", ())):
            self.indices.names[name] = Index(entry("i64", "%sizes", position))
        self.indices.names[TASK] = Index("%task")
        for op, offset in scratch_layout(function)[0].items():
            at = self.indices.value(offset).text
            self.buffers[op.result] = Pointer(
                body.value(f"getelementptr i8, ptr %scratch, i64 {at}")
            )
        parameters = f"ptr %buffers, ptr %sizes, i64 %task, ptr noalias align {ALIGNMENT} %scratch"
        settings = {"prefer-vector-width": "512", **self.target.function_attributes}
        attributes = " ".join(["nounwind", *(f'"{key}"="{x}"' for key, x in settings.items())])
        if self.target.vectors.bytes > _STACK_ALIGNMENT:
            # Or a spilled vector may lie across two cache lines, or even two pages.
            attributes += f" alignstack({self.target.vectors.bytes})"
        return f"define void @{self.symbol}({parameters}) {attributes}"

    def allocate(self, op: Op) -> Pointer:
        return self.buffers[op.result]

    def op(self, op: Op, operands: Sequence[str]) -> list[str]:
        if op.name == "loop.dot" and (native := native_dot(self.body, op, operands, self.target)):
            return [native]
        return super().op(op, operands)

    def store(self, op: Op, value: str, where: Sequence[Size], align: int = 0) -> list[str]:
        """Lanes that lie evenly apart need no vector of addresses, which LLVM would take apart."""
        type, (first, step) = op.operands[1].type, self.indices.line_of(op["at"]) or (0, 0)
        if where or abs(step) <= 1 or lanes_in(type) == 1 or in_memory(type) != type:
            return super().store(op, value, where, align)
        element = element_in(type)
        for at in range(lanes_in(type)):
            scalar = self.body.value(f"extractelement {llvm_type(type)} {value}, i64 {at}")
            place = self.address(op.operands[0], first + step * at).text
            self.body.line(
                f"store {llvm_type(element)} {scalar}, ptr {place}, align {element.bytes}"
            )
        return []

    def device_op(self, op: Op, operands: Sequence[str]) -> list[str]:
        if op.name != "loop.prefetch":
            return super().device_op(op, operands)
        locality = {1: "3", 2: "2"}.get(op["level"], "1")
        arguments = [
            ("ptr", self.address(op.operands[0], op["at"]).text),
            ("i32", str(int(op["write"]))),
            ("i32", locality),
            ("i32", "1"),
        ]
        self.body.line(self.body.call("void", "llvm.prefetch.p0", *arguments))
        return []
