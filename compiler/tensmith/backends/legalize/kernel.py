"""Legalizes one kernel, op by op. What is legal already stays so.

The builder runs no shape rule, which would double this stage's time. The pass `legalize` verifies.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tensmith.loop.builder import LoopBuilder, Var
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I32, I64, DType, element_in, lanes_in

from .accesses import Accesses
from .expansions import expanded, has_expansion
from .indices import Indices, cast
from .masks import Masks

_T = TypeVar("_T")


@dataclass(frozen=True)
class Legality:
    """What a back end's renderer can print, and what its code generator needs."""

    # Whether a target has an instruction for an op that `expansions.py` could spell out.
    is_native: Callable[[Op, Any], bool]
    index: DType = I64
    # Every buffer starts at a multiple of this, and only aligned vectors are accessed at once.
    aligned_bytes: int = 0
    # Where each `loop.alloc` lies in the task's scratch, if the runtime provides that.
    scratch: Callable[[Function], Mapping[Op, Size]] = lambda function: {}
    # A subclass works around the code generator's faults.
    masks: type[Masks] = Masks
    accesses: type[Accesses] = Accesses


def translate(
    block: Block, values: dict[Value, _T], op_to: Callable[[Op, list[_T]], Sequence[_T]]
) -> list[_T]:
    """Gives each op what stands for its operands, and notes what stands for its results. The
    answer is what the terminator yields. An error gets its op's name and location."""
    for op in block.ops[:-1]:
        try:
            results = op_to(op, [values[operand] for operand in op.operands])
        except CompileError as error:
            if error.location is not None:
                raise
            raise CompileError(f"{op.name}: {error.message}", op.location) from None
        values.update(zip(op.results, results, strict=True))
    return [values[operand] for operand in block.ops[-1].operands]


class Legalizer:
    def __init__(self, function: Function, legality: Legality, target: Target) -> None:
        self.function, self.is_native = function, legality.is_native
        self.offsets = legality.scratch(function)
        self.renamed = {argument: argument for argument in function.arguments}
        self.b = LoopBuilder(target)
        self.indices = Indices(self.b, legality.index)
        self.masks = legality.masks(self.indices)
        self.accesses = legality.accesses(
            function, self.masks, self.renamed, legality.aligned_bytes
        )

    def ops(self) -> list[Op]:
        b, attributes, indices = self.b, self.function.attributes, self.indices
        threads = [THREAD] * ("loop.threads" in attributes)
        for name in (*attributes.get("loop.sizes", ()), TASK, *threads):
            (indices.names[name],) = b.effect("size", (), indices.type, name=name)
        for op, offset in self.offsets.items():
            self.renamed[op.result] = b.effect("alloc", [indices.value(offset)], op.result.type)[
                0
            ].value
        self.block(self.function.body)
        return [*b.ops, self.function.body.ops[-1]]

    def block(self, block: Block) -> list[Var]:
        self.renamed.update({argument: argument for argument in block.arguments})
        return [*map(self.b.here, translate(block, self.renamed, self.op))]

    def op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        b, indices, attributes, depth = self.b, self.indices, op.attributes, -1
        b.location = op.location
        match op.name:
            case "loop.load":
                return [self.accesses.access(op, None)[0].value]
            case "loop.store":
                self.accesses.access(op, b.here(operands[1]))
                return ()
            case "loop.splat":
                return [b.here(operands[0]).widened(lanes_in(op.result.type)).value]
            case "loop.index":
                type = op.result.type
                return [indices.in_lanes(op["of"], element_in(type), lanes_in(type)).value]
            case "loop.holds":
                return [self.masks.of(op["where"], lanes_in(op.result.type)).value]
            case "loop.let":
                indices.names[op["name"]] = cast(b.here(operands[0]), indices.type)
                return ()
            case "loop.alloc" if op in self.offsets:
                return [self.renamed[op.result]]
            case "loop.alloc" | "loop.table" | "loop.view":
                depth = 0
            case "loop.prefetch" | "loop.load_matrices":
                operands = [self.accesses.address(op.operands[0], op["at"]).value]
                attributes = {**attributes, "at": 0}
            case "loop.copy":
                self.copy(op)
                return ()
            case "loop.if":
                yielded: list[Var] = []
                for taken in b.branch(b.here(operands[0]), yielded):
                    yielded[:] = self.block(op.regions[0 if taken else 1])
                return [x.value for x in yielded]
            case "loop.for" | "loop.repeat" | "loop.range":
                return self.loop(op, operands)
            case _ if has_expansion(op) and not self.is_native(op, b.target):
                return [expanded(op, [*map(b.here, operands)]).value]
        types = [result.type for result in op.results]
        return b.add(Op(op.name, operands, attributes, types, (), op.location), depth)

    def loop(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        b, indices, (body,) = self.b, self.indices, op.regions
        name, attributes, arguments = op.name, op.attributes, body.arguments
        if name == "loop.for":
            operands = [*(indices.value(op[end]).value for end in ("start", "stop")), *operands]
            counter = Value(indices.type, op["index"].removeprefix("$"))
            name, attributes, arguments = "loop.range", {"step": op["step"]}, [counter, *arguments]

        def step() -> list[Var]:
            if op.name == "loop.for":
                indices.names[op["index"]] = b.here(counter)
            return self.block(body)

        types = [result.type for result in op.results]
        return b.add(Op(name, operands, attributes, types, [b.body(arguments, step)], op.location))

    def copy(self, op: Op) -> None:
        address, (source, target) = self.accesses.address, op.operands
        size = element_in(source.type).bytes
        count = sizes.minimum(sizes.maximum(op["count"], 0), VECTOR_BYTES // size)
        length = self.indices.in_lanes(count * size, I32, 1)
        if op["where"]:
            length = self.b.select(self.masks.of(op["where"]), length, 0)
        to = address(target, op["at"])
        self.b.effect("copy_bytes", (address(source, op["origin"]), to, length))
