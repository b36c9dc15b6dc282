"""One loop function as LLVM IR: control flow and memory. A subclass supplies the device's ABI."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops.block import OPS as BLOCK_OPS
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I1, NARROW, Type, element_in, lanes_in

from .indices import Index, Indices
from .instructions import instruction
from .narrow import convert_narrow
from .text import (
    Body,
    Scope,
    bytes_literal,
    in_memory,
    llvm_type,
    mangled,
    scalar_literal,
    splat_literal,
    vector_literal,
)

_DEVICE_OPS = ("loop.prefetch", "loop.barrier", "loop.exchange", *(op.name for op in BLOCK_OPS))


@dataclass(frozen=True)
class Pointer:
    text: str
    space: int = 0  # LLVM's address space
    lanes: int = 1

    @property
    def type(self) -> str:
        scalar = f"ptr addrspace({self.space})" if self.space else "ptr"
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    @property
    def mangled(self) -> str:
        return (f"v{self.lanes}" if self.lanes > 1 else "") + f"p{self.space}"


def _masked(
    contiguous: str, by_lane: str, type: Type, pointer: Pointer, mask: str
) -> tuple[str, tuple[str, str], tuple[str, str]]:
    """The intrinsic for a masked access, and its pointer and mask arguments."""
    kind = by_lane if pointer.lanes > 1 else contiguous
    return (
        f"llvm.masked.{kind}.{mangled(type)}.{pointer.mangled}",
        (f"{pointer.type} align {element_in(type).bytes}", pointer.text),
        (f"<{lanes_in(type)} x i1>", mask),
    )


class FunctionEmitter:
    table_space = 0

    def __init__(
        self, function: Function, symbol: str, target: Target, declarations: dict[str, None]
    ) -> None:
        self.function, self.symbol, self.target = function, symbol, target
        self.body = Body(declarations)
        self.indices = Indices(self.body)
        self.values: dict[Value, str] = {}
        self.buffers: dict[Value, Pointer] = {}
        # A tile's addresses differ by constants. What they share is kept while its scope is open.
        self._bases: dict[tuple[Value, Size, int], tuple[Scope, Pointer, int]] = {}

    def header(self) -> str:
        """The `define` line. It binds the buffers and sizes that the kernel is passed."""
        raise NotImplementedError

    def allocate(self, op: Op) -> Pointer:
        raise NotImplementedError

    def device_op(self, op: Op, operands: Sequence[str]) -> list[str]:
        raise CompileError("this target has no such instruction")

    def text(self) -> str:
        header = self.header()
        self.block(self.function.body)
        return "\n".join([f"{header} {{", "entry:", *self.body.close(), "ret void", "}"])

    def block(self, block: Block) -> list[str]:
        """Emits a block's ops, and gives what its terminator yields."""
        for op in block.ops[:-1]:
            try:
                results = self.op(op, [self.values.get(operand, "") for operand in op.operands])
            except CompileError as error:
                if error.location is not None:
                    raise
                raise CompileError(f"{op.name}: {error.message}", op.location) from None
            self.values.update(zip(op.results, results, strict=False))
        return [self.values[operand] for operand in block.ops[-1].operands]

    def op(self, op: Op, operands: Sequence[str]) -> list[str]:
        body, indices = self.body, self.indices
        type = (op.results or op.operands or self.function.arguments or [Value(I1)])[0].type
        element, lanes = element_in(type), lanes_in(type)
        if element.kind == "complex":
            raise CompileError(f"no code is generated for {element}")
        match op.name.removeprefix("loop."):
            case "constant":
                return [splat_literal(scalar_literal(op["value"].data, element), type)]
            case "index":
                return [indices.narrowed(op["of"], element, lanes)]
            case "holds":
                return [indices.mask(op["where"], lanes)]
            case "let":
                indices.names[op["name"]] = Index(operands[0], body.depth, lanes)
            case "splat":
                return [indices.splat(operands[0], body.depth, element, lanes)]
            case "convert" if element in NARROW or element_in(op.operands[0].type) in NARROW:
                source, has_f16 = op.operands[0].type, self.target.converts_f16
                return [convert_narrow(body, operands[0], source, type, has_f16)]
            case "alloc":
                self.buffers[op.result] = self.allocate(op)
            case "table":
                self.buffers[op.result] = self.table(op)
            case "load":
                return self.guarded(op, lambda where: [self.load(op, where)])
            case "store":
                self.guarded(op, lambda where: self.store(op, operands[1], where))
            case "for" | "repeat":
                return self.loop(op, operands)
            case "if":
                then, otherwise = op.regions
                return self.branch(
                    op, operands[0], lambda: self.block(then), lambda: self.block(otherwise)
                )
            case _ if op.name in _DEVICE_OPS:
                return self.device_op(op, operands)
            case _:
                return [body.value(instruction(body, op, operands))]
        return []

    # Control flow

    def branch(self, op: Op, condition: str, *arms: Callable[[], list[str]]) -> list[str]:
        body, label, yields = self.body, self.body.fresh("if"), []
        lines = [f"br i1 {condition}, label %{label}.0, label %{label}.1"]
        for side, arm in enumerate(arms):
            body.open(is_branch=True)
            yields.append(arm())
            lines += [f"{label}.{side}:", *body.close(), f"br label %{label}.{side}.end"]
            lines += [f"{label}.{side}.end:", f"br label %{label}.join"]
        body.extend(*lines, f"{label}.join:")
        return [
            body.value(f"phi {llvm_type(result.type)} [{a}, %{label}.0.end], [{b}, %{label}.1.end]")
            for result, a, b in zip(op.results, *yields, strict=True)
        ]

    def loop(self, op: Op, initial: Sequence[str]) -> list[str]:
        body, label, (region,) = self.body, self.body.fresh("loop"), op.regions
        counted, index = op.name == "loop.for", f"%{label}.index"
        start, stop = (
            self.indices.value(op[end]).text if counted else "" for end in ("start", "stop")
        )
        enter = body.value(f"icmp slt i64 {start}, {stop}") if counted else "true"
        body.open(is_branch=False)
        self.values.update({argument: f"%{body.fresh()}" for argument in region.arguments})
        if counted:
            self.indices.names[op["index"]] = Index(index, body.depth)
        yielded = self.block(region)
        if counted:
            body.line(f"{index}.next = add nsw i64 {index}, {op['step']}")
        again = body.value(f"icmp slt i64 {index}.next, {stop}") if counted else yielded.pop(0)
        merges = [
            f"phi {llvm_type(argument.type)} [{first}, %{label}.before], [{later}, %{label}.latch]"
            for argument, first, later in zip(region.arguments, initial, yielded, strict=True)
        ]
        inside = body.close()
        body.extend(f"br label %{label}.before", f"{label}.before:")
        body.extend(f"br i1 {enter}, label %{label}, label %{label}.after", f"{label}:")
        if counted:
            body.line(
                f"{index} = phi i64 [{start}, %{label}.before], [{index}.next, %{label}.latch]"
            )
        body.extend(
            *(f"{self.values[a]} = {phi}" for a, phi in zip(region.arguments, merges, strict=True))
        )
        body.extend(*inside, f"br label %{label}.latch", f"{label}.latch:")
        body.extend(f"br i1 {again}, label %{label}, label %{label}.after", f"{label}.after:")
        return [body.value(phi) for phi in merges]

    # Memory

    def table(self, op: Op) -> Pointer:
        data = op["value"].array().tobytes()
        pointer = Pointer(f"@{self.symbol}_{self.body.fresh('table')}", self.table_space)
        space, value = pointer.type.removeprefix("ptr"), f"[{len(data)} x i8] {bytes_literal(data)}"
        self.body.declarations[f"{pointer.text} = private{space} constant {value}, align 16"] = None
        return pointer

    def address(self, buffer: Value, offset: Size, lanes: int = 1) -> Pointer:
        """One pointer, or one for each lane if `offset` varies."""
        displacement, scope = sizes.constant_term(offset), self.body.scopes[-1]
        key = buffer, offset - displacement, lanes
        if (found := self._bases.get(key)) is None or found[0] is not scope:
            pointer, depth = self.buffers[buffer], 0
            for part in self.indices.by_depth(offset - displacement, lanes):
                depth = max(depth, part.depth)
                pointer = self._moved(buffer, pointer, part, depth)
            pointer = self.base(buffer, offset, pointer, depth) if pointer.lanes == 1 else pointer
            found = self._bases[key] = scope, pointer, depth
        _, pointer, depth = found
        last = Index(str(displacement))
        return self._moved(buffer, pointer, last, depth) if displacement else pointer

    def _moved(self, buffer: Value, pointer: Pointer, by: Index, depth: int) -> Pointer:
        element = llvm_type(in_memory(element_in(buffer.type)))
        step = f"getelementptr {element}, {pointer.type} {pointer.text}, {by.type} {by.text}"
        return Pointer(self.body.hoisted(depth, step), pointer.space, max(by.lanes, pointer.lanes))

    def base(self, buffer: Value, offset: Size, pointer: Pointer, depth: int) -> Pointer:
        """What the constant in `offset` is added to, given a pointer that has all the rest."""
        return pointer

    def guarded(self, op: Op, access: Callable[[Sequence[Size]], list[str]]) -> list[str]:
        """Conditions that all lanes share become a branch, and `access` gets the others."""
        if not op["where"]:
            return access(())
        shared = [condition for condition in op["where"] if not self.indices.varies(condition)]
        by_lane = [condition for condition in op["where"] if condition not in shared]
        if not shared:
            return access(by_lane)
        zeros = ["zeroinitializer"] * len(op.results)
        return self.branch(op, self.indices.mask(shared, 1), lambda: access(by_lane), lambda: zeros)

    def locate(self, op: Op, type: Type, where: Sequence[Size]) -> tuple[Pointer, str | None, bool]:
        """An access's pointer or pointers, its mask, and whether its lanes run backwards."""
        lanes, at = lanes_in(type), op["at"]
        if lanes == 1 and any(map(self.indices.varies, (at, *where))):
            raise CompileError("a scalar access cannot vary by lane")
        first, step = self.indices.line_of(at) or (at, None)
        backwards = step == -1
        if backwards:
            first, where = (
                first - lanes + 1,
                [sizes.substitute(c, {LANE: lanes - 1 - sizes.symbol(LANE)}) for c in where],
            )
        is_short = element_in(type).bits < 64 and element_in(type) is not F32
        may_truncate = op.name == "loop.store" and lanes > 1 and is_short
        mask = self.indices.mask(where, lanes, may_truncate) if where else None
        if lanes == 1 or step in (1, -1):
            return self.address(op.operands[0], first), mask, backwards
        pointer = self.address(op.operands[0], at, lanes)
        if pointer.lanes == 1:
            spread = (
                f"getelementptr i8, {pointer.type} {pointer.text}, <{lanes} x i64> zeroinitializer"
            )
            pointer = Pointer(self.body.value(spread), pointer.space, lanes)
        return pointer, mask or self.indices.mask((), lanes), False

    def reversed(self, vector: str, type: Type) -> str:
        lanes, spelled = lanes_in(type), llvm_type(type)
        order = vector_literal(list(range(lanes))[::-1], 32)
        return self.body.value(
            f"shufflevector {spelled} {vector}, {spelled} poison, <{lanes} x i32> {order}"
        )

    def load(self, op: Op, where: Sequence[Size], align: int = 0) -> str:
        """`align` is given in bytes where more is known than an element's own alignment."""
        body, type = self.body, in_memory(op.result.type)
        spelled, align = llvm_type(type), align or element_in(type).bytes
        pointer, mask, backwards = self.locate(op, type, where)
        if mask is None:
            value = body.value(f"load {spelled}, {pointer.type} {pointer.text}, align {align}")
        else:
            name, place, lanes = _masked("load", "gather", type, pointer, mask)
            value = body.value(body.call(spelled, name, place, lanes, (spelled, "zeroinitializer")))
        value = self.reversed(value, type) if backwards else value
        return (
            value
            if type == op.result.type
            else body.value(f"icmp ne {spelled} {value}, zeroinitializer")
        )

    def store(self, op: Op, value: str, where: Sequence[Size], align: int = 0) -> list[str]:
        body, given = self.body, op.operands[1].type
        type = in_memory(given)
        spelled, align = llvm_type(type), align or element_in(type).bytes
        pointer, mask, backwards = self.locate(op, type, where)
        value = (
            value if type == given else body.value(f"zext {llvm_type(given)} {value} to {spelled}")
        )
        value = self.reversed(value, type) if backwards else value
        if mask is None:
            body.line(f"store {spelled} {value}, {pointer.type} {pointer.text}, align {align}")
        else:
            name, place, lanes = _masked("store", "scatter", type, pointer, mask)
            body.line(body.call("void", name, (spelled, value), place, lanes))
        return []
