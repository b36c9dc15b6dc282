"""A kernel as a PTX entry. It takes a pointer for each buffer, and then an i64 for each size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import ClassVar

from tensmith.backends.legalize.shared_memory import (
    allocated_bytes,
    block_threads,
    check_parameters,
    is_shared,
    shared_bytes,
    shared_layout,
)
from tensmith.backends.llvm.function import FunctionEmitter
from tensmith.backends.llvm.text import llvm_type
from tensmith.backends.source.uses import READ_ONLY, root_of
from tensmith.targets import Gpu, Target
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Module, Op
from tensmith_dialect.ops.legal import as_pointer
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.types import BF16, F16, F32, element_in, lanes_in
from tensmith_runtime.cuda.driver import dynamic_part

from . import nvvm
from .read_only import with_read_only

_GLOBAL, _SHARED = 1, 3
_DYNAMIC_SHARED = "@tsm_dynamic_shared"
_SEPARATELY_ROUNDED = {"loop.add": "fadd", "loop.sub": "fsub", "loop.mul": "fmul"}


def is_native(op: Op, target: Gpu) -> bool:
    if op.name != "loop.convert":
        return op.name == "loop.dot" and not op.attributes.get("tiles")
    old, new = element_in(op.operands[0].type), element_in(op.result.type)
    return F16 in (old, new) or (new is BF16 and target.capability >= 80)


def keeps_registers(kernel: Function) -> bool:
    """Left to itself, ptxas spills to make room for one more block. That must not happen to a
    tiled product's sums, nor to the state of threads that each run a loop of their own."""
    if shared_bytes(kernel):
        return "loop.instructions" in kernel.attributes
    return any(op.name in ("loop.range", "loop.repeat") for op in kernel.body.walk())


def dynamic_layout(kernel: Function) -> Mapping[Op, int]:
    """The offset of each shared buffer, in a kernel that has too many bytes to declare them."""
    offsets, needed = shared_layout(kernel)
    return offsets if dynamic_part(needed) else {}


def _is_floats(op: Op) -> bool:
    return element_in(op.result.type) is F32 and lanes_in(op.result.type) > 1


class PtxEmitter(FunctionEmitter):
    spaces: ClassVar[Mapping[str, int]] = {"global": _GLOBAL, "table": _GLOBAL, "shared": _SHARED}
    target: Gpu

    @classmethod
    def render(cls, kernels: Iterable[tuple[str, Function]], target: Target, module: Module) -> str:
        return super().render(with_read_only(kernels, module), target, module)

    def header(self) -> str:
        function, body = self.function, self.body
        threads, self.offsets = block_threads(function, self.target), dynamic_layout(function)
        parameters = []
        for position, argument in enumerate(function.arguments):
            self.values[argument] = f"%buffer{position}"
            promise = " noalias readonly" * (position in function.attributes[READ_ONLY])
            parameters.append(f"ptr addrspace({_GLOBAL}){promise} %buffer{position}")
        for position, name in enumerate(function.attributes.get("loop.sizes", ())):
            self.sizes[name] = f"%size{position}"
            parameters.append(f"i64 %size{position}")
        check_parameters(function)
        for name, register in ((TASK, "ctaid"), (THREAD, "tid")):
            narrow = body.value(body.call("i32", f"llvm.nvvm.read.ptx.sreg.{register}.x"))
            self.sizes[name] = body.value(f"zext i32 {narrow} to i64")
        signature = f"@{self.symbol}({', '.join(parameters)})"
        bounds = f'"nvvm.maxntid"="{threads}"' + ' "nvvm.minctasm"="1"' * keeps_registers(function)
        return f"define ptx_kernel void {signature} {bounds}"

    def allocate(self, op: Op) -> str:
        name, array = self.body.fresh("memory"), f"[{allocated_bytes(op)} x i8]"
        if not is_shared(op):
            self.body.lines.insert(0, f"%{name} = alloca {array}, align 16")
            return f"%{name}"
        if op not in self.offsets:
            symbol, definition = f"@{self.symbol}_{name}", f"global {array} undef"
            self.declare_shared(symbol, "internal", definition)
            return symbol
        self.declare_shared(_DYNAMIC_SHARED, "external", "global [0 x i8]")
        start = f"ptr addrspace({_SHARED}) {_DYNAMIC_SHARED}, i64 {self.offsets[op]}"
        return f"getelementptr (i8, {start})"

    def declare_shared(self, symbol: str, linkage: str, definition: str) -> None:
        declaration = f"{symbol} = {linkage} addrspace({_SHARED}) {definition}, align 16"
        self.body.declarations[declaration] = None

    def lane_by_lane(self, op: Op, operands: Sequence[str], scalar: Callable[..., str]) -> str:
        if lanes_in(op.result.type) == 1:
            return scalar(*operands)
        body, type, result = self.body, llvm_type(op.result.type), "poison"
        element = llvm_type(element_in(op.result.type))
        for at in range(lanes_in(op.result.type)):
            own = scalar(*(body.value(f"extractelement {type} {x}, i32 {at}") for x in operands))
            result = body.value(f"insertelement {type} {result}, {element} {own}, i32 {at}")
        return result

    def separately_rounded(self, op: Op, x: str, y: str) -> str:
        """Vectors would become `f32x2` instructions, which ptxas fuses whatever their rounding."""
        return self.body.value(f"{_SEPARATELY_ROUNDED[op.name]} float {x}, {y}")

    def gathers_read_only(self, op: Op) -> bool:
        pointer, function = op.operands[0], self.function
        kept = (function.arguments[at] for at in function.attributes[READ_ONLY])
        return as_pointer(pointer.type).lanes > 1 and root_of(pointer) in kept

    def gather(self, op: Op, pointers: str, mask: str) -> str:
        """LLVM's own would lose track of the argument that a vector of pointers comes from."""
        body, lanes, known = self.body, lanes_in(op.result.type), op.operands[1].op
        vector, element = llvm_type(op.result.type), llvm_type(element_in(op.result.type))
        admitted = known["values"] if known and known.name == "loop.lanes" else [None] * lanes
        result = "zeroinitializer"

        def with_lane(at: int) -> str:
            pointer = body.value(
                f"extractelement {self.pointer(op.operands[0])} {pointers}, i32 {at}"
            )
            place = f"ptr addrspace({_GLOBAL}) {pointer}, align {op['align']}"
            x = body.value(f"load {element}, {place}, !invariant.load !{{}}")
            return body.value(f"insertelement {vector} {result}, {element} {x}, i32 {at}")

        for at, is_admitted in enumerate(admitted):
            if is_admitted is not None:
                result = with_lane(at) if is_admitted else result
                continue
            label, holds = (
                body.fresh("lane"),
                body.value(f"extractelement <{lanes} x i1> {mask}, i32 {at}"),
            )
            body.line(f"br label %{label}", f"{label}:")
            body.line(f"br i1 {holds}, label %{label}.load, label %{label}.join", f"{label}.load:")
            loaded = with_lane(at)
            body.line(f"br label %{label}.join", f"{label}.join:")
            result = body.value(f"phi {vector} [{result}, %{label}], [{loaded}, %{label}.load]")
        return result

    def op(self, op: Op, operands: Sequence[str]) -> list[str]:
        body, name = self.body, op.name.removeprefix("loop.")
        if name in ("copy_bytes", "commit", "wait") and not self.target.copies_asynchronously:
            raise CompileError(f"{self.target.name} has no asynchronous copies")
        match name:
            case "barrier":
                body.line(body.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", ("i32", "0")))
            case "alloc":
                return [self.allocate(op)]
            case "view":
                return [operands[0]]
            case "add" | "sub" | "mul" if self.target.capability >= 100 and _is_floats(op):
                return [self.lane_by_lane(op, operands, partial(self.separately_rounded, op))]
            case "dot":
                return [self.lane_by_lane(op, operands, partial(nvvm.dot, body, op))]
            case "copy_bytes":
                source, target = ((self.pointer(op.operands[at]), operands[at]) for at in (0, 1))
                copy = "llvm.nvvm.cp.async.cg.shared.global.16.s"
                body.line(body.call("void", copy, target, source, ("i32", operands[2])))
            case "commit":
                body.line(body.call("void", "llvm.nvvm.cp.async.commit.group"))
            case "wait":
                pending = ("i32", str(op["pending"]))
                body.line(body.call("void", "llvm.nvvm.cp.async.wait.group", pending))
            case "read" if self.gathers_read_only(op):
                return [self.gather(op, *operands)]
            case "atomic":
                return [nvvm.atomic(body, op, self.pointer(op.operands[0]), *operands)]
            case "exchange":
                return [nvvm.exchange(body, op, operands[0])]
            case "load_matrices":
                return nvvm.load_matrices(body, op, (self.pointer(op.operands[0]), operands[0]))
            case "mma":
                return nvvm.mma(body, op, operands, self.target)
            case "exp2":
                x = ("float", operands[0])
                return [body.value(body.call("float", "llvm.nvvm.ex2.approx.ftz.f32", x))]
            case _:
                return super().op(op, operands)
        return []
