"""A kernel as the native runtime calls it: `tsm_kernel` in tensmith.h."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.backends.llvm.function import FunctionEmitter
from tensmith.backends.llvm.text import llvm_type
from tensmith.targets import Cpu
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.types import I32, PointerType
from tensmith_runtime.executable import ALIGNMENT

from .dots import native_dot, native_dot_bf16
from .lookups import native_pick

_STACK_ALIGNMENT = 16  # what every ABI gives
_RARELY = 1 << 16


class CpuEmitter(FunctionEmitter):
    target: Cpu

    def header(self) -> str:
        function, body = self.function, self.body

        def entry(type: str, table: str, position: int) -> str:
            address = body.value(f"getelementptr {type}, ptr {table}, i64 {position}")
            return body.value(f"load {type}, ptr {address}")

        for position, argument in enumerate(function.arguments):
            self.values[argument] = entry("ptr", "%buffers", position)
        for position, name in enumerate(function.attributes.get("loop.sizes", ())):
            self.sizes[name] = entry("i64", "%sizes", position)
        self.sizes[TASK] = "%task"
        if any(op.name == "loop.poll" for op in function.body.walk()):
            body.line("%unpolled = alloca i64", "store i64 0, ptr %unpolled")
        parameters = f"ptr %buffers, ptr %sizes, i64 %task, ptr noalias align {ALIGNMENT} %scratch"
        settings = {"prefer-vector-width": "512", **self.target.function_attributes}
        attributes = " ".join(["nounwind", *(f'"{key}"="{x}"' for key, x in settings.items())])
        if self.target.vectors.bytes > _STACK_ALIGNMENT:
            # Or a spilled vector may lie across two cache lines, or even two pages.
            attributes += f" alignstack({self.target.vectors.bytes})"
        return f"define void @{self.symbol}({parameters}) {attributes}"

    def op(self, op: Op, operands: Sequence[str]) -> list[str]:
        body = self.body
        match op.name:
            case "loop.alloc":
                place = f"{llvm_type(op.operands[0].type)} {operands[0]}"
                return [body.value(f"getelementptr i8, ptr %scratch, {place}")]
            case "loop.opaque" if isinstance(op.result.type, PointerType):
                return [body.value(f"freeze {self.pointer(op.result)} {operands[0]}")]
            case "loop.opaque" if op.result.type is I32:
                return [body.value(f'call i32 asm "", "=r,0"(i32 {operands[0]}) memory(none)')]
            case "loop.dot" | "loop.dot_halves":
                return [native_dot(body, op, operands, self.target)]
            case "loop.dot_bf16":
                return [native_dot_bf16(body, op, operands, self.target)]
            case "loop.pick":
                return [native_pick(body, op, operands, self.target)]
            case "loop.prefetch":
                hints = int(op["write"]), {1: 3, 2: 2}.get(op["level"], 1), 1
                arguments = ("ptr", operands[0]), *(("i32", str(hint)) for hint in hints)
                body.line(body.call("void", "llvm.prefetch.p0", *arguments))
                return []
            case "loop.poll":
                self.poll(operands[0], op["period"])
                return []
        return super().op(op, operands)

    def poll(self, work: str, period: int) -> None:
        """The call is marked as rare, so that the loop's registers are saved only around it."""
        body, label = self.body, self.body.fresh("poll")
        total = body.value(f"add i64 {body.value('load i64, ptr %unpolled')}, {work}")
        body.line(f"store i64 {total}, ptr %unpolled")
        is_due = body.value(f"icmp uge i64 {total}, {period}")
        weights = f'!prof !{{!"branch_weights", i32 1, i32 {_RARELY}}}'
        body.line(f"br i1 {is_due}, label %{label}, label %{label}.after, {weights}", f"{label}:")
        body.line("store i64 0, ptr %unpolled")
        places = [body.value(f"getelementptr i64, ptr %sizes, i64 {at}") for at in (-1, -2)]
        function, context = (body.value(f"load ptr, ptr {place}") for place in places)
        is_stopped = body.value(
            f"icmp ne i32 {body.value(f'call i32 {function}(ptr {context})')}, 0"
        )
        body.line(f"br i1 {is_stopped}, label %{label}.stop, label %{label}.after")
        body.line(f"{label}.stop:", "ret void", f"{label}.after:")
