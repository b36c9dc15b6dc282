"""A kernel as a PTX entry. It takes a pointer for each buffer, and then an i64 for each size.

Every buffer starts at a multiple of 16 bytes, so an offset alone says whether a vector is aligned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensmith.backends.llvm.function import FunctionEmitter, Pointer
from tensmith.backends.llvm.indices import Index
from tensmith.backends.llvm.text import llvm_type
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Op
from tensmith_dialect.limits import MAX_GPU_PARAMETERS
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import BF16, F32, I32, BufferType, element_in, lanes_in
from tensmith_runtime.cuda.driver import dynamic_part

from . import nvvm

_GLOBAL, _SHARED = 1, 3
_DYNAMIC_SHARED = "@tsm_dynamic_shared"
_SEPARATELY_ROUNDED = {"loop.add": "fadd", "loop.sub": "fsub", "loop.mul": "fmul"}


def _bytes(op: Op) -> int:
    type = op.result.type
    assert isinstance(type, BufferType)
    if not isinstance(type.count, int):
        raise CompileError("a GPU buffer needs a fixed size", op.location)
    return -(-type.count * type.element.bytes // 16) * 16


def _is_shared(op: Op) -> bool:
    return op.name == "loop.alloc" and getattr(op.result.type, "space", "") == "shared"


def shared_bytes(function: Function) -> int:
    return sum(map(_bytes, filter(_is_shared, function.body.walk())))


class PtxEmitter(FunctionEmitter):
    table_space = _GLOBAL
    target: Gpu

    def header(self) -> str:
        function, body = self.function, self.body
        threads = function.attributes.get("loop.threads")
        if threads is None:
            raise CompileError(f"@{function.name} was lowered for a CPU", function.location)
        limit, needed = self.target.shared_bytes, shared_bytes(function)
        if threads > 1024 or needed > limit:
            raise CompileError(
                f"a block on {self.target.name} has at most 1024 threads and {limit} bytes of "
                f"shared memory, not {threads} and {needed}",
                function.location,
            )
        # Where the next shared buffer starts, in a kernel that has too many bytes to declare them.
        self.dynamic_offset = 0 if dynamic_part(needed) else None
        parameters = []
        for position, argument in enumerate(function.arguments):
            self.buffers[argument] = Pointer(f"%buffer{position}", _GLOBAL)
            parameters.append(f"ptr addrspace({_GLOBAL}) %buffer{position}")
        for position, name in enumerate(function.attributes.get("loop.sizes", ())):
            self.indices.names[name] = Index(f"%size{position}")
            parameters.append(f"i64 %size{position}")
        if len(parameters) > MAX_GPU_PARAMETERS:
            raise CompileError(
                f"a GPU kernel takes at most {MAX_GPU_PARAMETERS} tensors and sizes, "
                f"not {len(parameters)}",
                function.location,
            )
        for name, register in ((TASK, "ctaid"), (THREAD, "tid")):
            narrow = body.value(body.call("i32", f"llvm.nvvm.read.ptx.sreg.{register}.x"))
            self.indices.names[name] = Index(body.value(f"zext i32 {narrow} to i64"))
        signature = f"@{self.symbol}({', '.join(parameters)})"
        # Left to itself, ptxas spills a tiled product's sums to make room for one more block.
        is_tiled = needed and "loop.instructions" in function.attributes
        bounds = f'"nvvm.maxntid"="{threads}"' + ' "nvvm.minctasm"="1"' * bool(is_tiled)
        return f"define ptx_kernel void {signature} {bounds}"

    def allocate(self, op: Op) -> Pointer:
        name, array = self.body.fresh("memory"), f"[{_bytes(op)} x i8]"
        if not _is_shared(op):
            self.body.scopes[0].lines.insert(0, f"%{name} = alloca {array}, align 16")
            return Pointer(f"%{name}")
        if self.dynamic_offset is None:
            symbol, definition = f"@{self.symbol}_{name}", f"global {array} undef"
            self.declare_shared(symbol, "internal", definition)
            return Pointer(symbol, _SHARED)
        self.declare_shared(_DYNAMIC_SHARED, "external", "global [0 x i8]")
        start = f"ptr addrspace({_SHARED}) {_DYNAMIC_SHARED}, i64 {self.dynamic_offset}"
        self.dynamic_offset += _bytes(op)
        return Pointer(f"getelementptr (i8, {start})", _SHARED)

    def declare_shared(self, symbol: str, linkage: str, definition: str) -> None:
        declaration = f"{symbol} = {linkage} addrspace({_SHARED}) {definition}, align 16"
        self.body.declarations[declaration] = None

    def op(self, op: Op, operands: Sequence[str]) -> list[str]:
        body, capability = self.body, self.target.capability
        if op.name in _SEPARATELY_ROUNDED and capability >= 100:
            type = op.result.type
            if element_in(type) is F32 and lanes_in(type) > 1:
                return [self.lane_by_lane(op, operands)]
        if op.name == "loop.convert" and capability >= 80:
            source, result = op.operands[0].type, op.result.type
            if (element_in(source), element_in(result)) == (F32, BF16):
                wide, bits = llvm_type(source), llvm_type(result)
                narrow = wide.replace("float", "bfloat")
                rounded = body.value(f"fptrunc {wide} {operands[0]} to {narrow}")
                return [body.value(f"bitcast {narrow} {rounded} to {bits}")]
        return super().op(op, operands)

    def lane_by_lane(self, op: Op, operands: Sequence[str]) -> str:
        """Vectors would become `f32x2` instructions, which ptxas fuses whatever their rounding."""
        body, type, result = self.body, llvm_type(op.result.type), "poison"
        for at in range(lanes_in(op.result.type)):
            x, y = (body.value(f"extractelement {type} {x}, i32 {at}") for x in operands)
            scalar = body.value(f"{_SEPARATELY_ROUNDED[op.name]} float {x}, {y}")
            result = body.value(f"insertelement {type} {result}, float {scalar}, i32 {at}")
        return result

    # Memory

    def load(self, op: Op, where: Sequence[Size], align: int = 0) -> str:
        plain = super().load
        return self.at_once(op, where, lambda where, align: [plain(op, where, align)])[0]

    def store(self, op: Op, value: str, where: Sequence[Size], align: int = 0) -> list[str]:
        plain = super().store
        return self.at_once(op, where, lambda where, align: plain(op, value, where, align))

    def at_once(
        self, op: Op, where: Sequence[Size], access: Callable[[Sequence[Size], int], list[str]]
    ) -> list[str]:
        """A contiguous vector is one wide access if it is aligned and whole, and else scalars.
        What the offset and the conditions leave open is decided at run time."""
        type = (op.results or op.operands)[-1].type
        lanes, size = lanes_in(type), element_in(type).bytes
        offset, *conditions = map(self.indices.line_of, (op["at"], *where))
        unit = min(lanes & -lanes, VECTOR_BYTES // size)
        if unit == 1 or offset is None or abs(offset[1]) != 1 or None in conditions:
            return access(where, 0)

        def least(line: tuple[Size, int]) -> Size:
            return line[0] + min(line[1], 0) * (lanes - 1)

        needs = [-(least(offset) % unit), *map(least, filter(None, conditions))]
        if any(isinstance(need, int) and need < 0 for need in needs):
            return access(where, 0)
        if not (undecided := [need for need in needs if not isinstance(need, int)]):
            return access((), unit * size)
        is_wide = self.indices.mask(undecided, 1)
        return self.branch(op, is_wide, lambda: access((), unit * size), lambda: access(where, 0))

    def copy(self, op: Op) -> None:
        body, (source, target) = self.body, op.operands
        size = element_in(source.type).bytes
        count = sizes.minimum(sizes.maximum(op["count"], 0), VECTOR_BYTES // size)
        length = self.indices.narrowed(count * size, I32, 1)
        if op["where"]:
            admitted = self.indices.mask(op["where"], 1)
            length = body.value(f"select i1 {admitted}, i32 {length}, i32 0")
        places = self.address(target, op["at"]), self.address(source, op["origin"])
        arguments = [*((place.type, place.text) for place in places), ("i32", length)]
        body.line(body.call("void", "llvm.nvvm.cp.async.cg.shared.global.16.s", *arguments))

    def device_op(self, op: Op, operands: Sequence[str]) -> list[str]:
        body, name = self.body, op.name.removeprefix("loop.")
        if name in ("copy", "commit", "wait") and not self.target.copies_asynchronously:
            raise CompileError(f"{self.target.name} has no asynchronous copies")
        match name:
            case "barrier":
                body.line(body.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", ("i32", "0")))
            case "view":
                self.buffers[op.result] = self.buffers[op.operands[0]]
            case "copy":
                self.copy(op)
            case "commit":
                body.line(body.call("void", "llvm.nvvm.cp.async.commit.group"))
            case "wait":
                pending = ("i32", str(op["pending"]))
                body.line(body.call("void", "llvm.nvvm.cp.async.wait.group", pending))
            case "exchange":
                return [nvvm.exchange(body, op, operands[0])]
            case "load_matrices":
                return nvvm.load_matrices(body, op, self.address(op.operands[0], op["at"]))
            case "mma":
                return nvvm.mma(body, op, operands, self.target)
            case "exp2":
                x = ("float", operands[0])
                return [body.value(body.call("float", "llvm.nvvm.ex2.approx.ftz.f32", x))]
            case _:
                return super().device_op(op, operands)
        return []
