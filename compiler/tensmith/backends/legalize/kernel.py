"""Legalizes one kernel, op by op. What is legal already stays so.

The builder runs no shape rule, which would double this stage's time. The pass `legalize` verifies.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensmith.loop.builder import LoopBuilder, Var
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import TASK, THREAD, WORKERS, at_launch
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I32, I64, DType, element_in, lanes_in

from .accesses import Accesses
from .expansions import expanded, has_expansion
from .indices import Indices, cast
from .masks import Masks
from .reciprocals import invariant_divisors
from .scalars import as_scalars
from .translate import translate

_SPENT = ("loop.narrow_if", "loop.reciprocals")  # a legal kernel has what they ask for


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
    has_vectors: bool = True


def legalized(kernel: Function, legality: Legality, target: Target) -> Function:
    if kernel.attributes.get("loop.narrow_indices"):
        legality = replace(legality, index=I32)
    kernel = kernel.with_ops(Legalizer(kernel, legality, target).ops())
    kept = {key: x for key, x in kernel.attributes.items() if key not in _SPENT}
    kernel = replace(kernel, attributes=kept)
    return kernel if legality.has_vectors else as_scalars(kernel, legality.index, target)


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
            (size,) = b.effect("size", (), indices.type, name=name)
            indices.names[name] = indices.at_least(size, name == WORKERS)
        for op, offset in self.offsets.items():
            (buffer,) = b.effect("alloc", [indices.value(offset)], op.result.type)
            self.renamed[op.result], buffer.value.name = buffer.value, op.result.name
        named = attributes.get("loop.reciprocals", {}) if indices.type is I64 else {}
        if passed := {divisor: indices.names[name] for name, divisor in named.items()}:
            divisors = invariant_divisors(self.function).items()
            indices.reciprocals = {spelled: passed[x] for spelled, x in divisors if x in passed}
        slack = attributes.get("loop.narrow_if", -1)
        versions = [slack >= 0] if isinstance(slack, int) else b.branch(self.masks.of([slack]))
        for is_narrow in versions:
            with indices.narrowed(I32) if is_narrow else contextlib.nullcontext():
                self.block(self.function.body)
        b.forget()
        return [*b.ops, self.function.body.ops[-1]]

    def block(self, block: Block) -> list[Var]:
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
                return [
                    indices.in_lanes(self.passed(op["of"]), element_in(type), lanes_in(type)).value
                ]
            case "loop.holds":
                return [self.masks.of(op["where"], lanes_in(op.result.type)).value]
            case "loop.let":
                indices.names[op["name"]] = named = cast(b.here(operands[0]), indices.type)
                if named.value.op is not None and named.value.name is None:
                    named.value.name = op["name"].removeprefix("$")
                return ()
            case "loop.alloc" | "loop.table" | "loop.view" if op.result in self.renamed:
                return [self.renamed[op.result]]
            case "loop.alloc" | "loop.table" | "loop.view":
                depth = 0
            case "loop.prefetch" | "loop.load_matrices" | "loop.atomic":
                operands = [self.accesses.address(op.operands[0], op["at"]).value, *operands[1:]]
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
        results = b.add(Op(op.name, operands, attributes, types, (), op.location), depth)
        if depth == 0:
            results[0].name = op.result.name
        return results

    def passed(self, size: Size) -> Size:
        """Its name, if it is a count of tasks that the host has computed."""
        if WORKERS not in sizes.names(size):
            return size
        stated, outside = self.function.attributes, at_launch(self.function, size)
        derived = stated.get("loop.derived", {})
        names = (name for name in stated["loop.sizes"] if derived.get(name) == outside)
        return next(map(sizes.symbol, names), size)

    def loop(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        b, indices, (body,) = self.b, self.indices, op.regions
        name, attributes = op.name, op.attributes
        arguments = [Value(x.type, x.name) for x in body.arguments]  # a body may be made twice
        self.renamed.update(zip(body.arguments, arguments, strict=True))
        if name == "loop.for":
            operands = [*(indices.value(op[end]).value for end in ("start", "stop")), *operands]
            counter = Value(indices.type, op["index"].removeprefix("$"))
            name, attributes, arguments = "loop.range", {"step": op["step"]}, [counter, *arguments]

        def step() -> list[Var]:
            if op.name == "loop.for":
                indices.names[op["index"]] = indices.at_least(
                    b.here(counter), indices.least(b.here(operands[0]))
                )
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
