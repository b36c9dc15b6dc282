"""Every kind of loop as one that counts its steps from 0, and so can run backwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.bounds import size_held_by
from tensmith.graph.simplify.specialize import as_type
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64

from .copies import Renaming, copy, free_values, needed_for


@dataclass(frozen=True)
class Step:
    """A loop's body. It reads `number` and `carried`, and `following` are the next carried."""

    number: Value
    carried: Sequence[Value]
    ops: Sequence[Op]
    following: Sequence[Value]

    @staticmethod
    def of(b: Builder, loop: Op) -> Step:
        (body,), index = loop.regions, loop.attributes.get("index")
        number = body.arguments[0] if loop.name == flow.FOR else Value(flow.COUNT)
        with b.nested() as ops:
            if index is not None:
                b.create(flow.BIND, [number], {"name": index, "clamp": True})
        ops += (op for op in body.ops[:-1] if op.name != flow.CONDITION)
        return Step(number, flow.carried_by(loop), ops, body.ops[-1].operands)

    def state_for(self, values: Sequence[Value]) -> list[int]:
        """The positions of the carried tensors that these values depend on, in any step."""
        found = list[int]()
        while True:
            wanted = [*values, *(self.following[at] for at in found)]
            read = {*wanted, *free_values(needed_for(wanted, self.ops))}
            if (more := [at for at, x in enumerate(self.carried) if x in read]) == found:
                return found
            found = more

    def only(self, positions: Sequence[int], values: Sequence[Value]) -> Step:
        """It carries just these tensors, and computes just them and these values."""
        carried, following = ([x[at] for at in positions] for x in (self.carried, self.following))
        return Step(self.number, carried, needed_for([*following, *values], self.ops), following)

    def run(self, b: Builder, outer: Renaming, number: Value, carried: Sequence[Value]) -> Renaming:
        """Builds a copy of it, and gives what stands there for each of its values."""
        renamed = Renaming({x: outer[x] for x in (*free_values(self.ops), *self.following)})
        renamed.update(zip((self.number, *self.carried), (number, *carried), strict=True))
        copy(b, self.ops, renamed)
        return renamed


def size_value(b: Builder, size: Size) -> Value:
    return b.scalar(size, I64) if isinstance(size, int) else b.graph("size", of=size)


def bound_size(b: Builder, number: Value, stem: str) -> Size:
    """A `tensor<i64>` as a size. A negative number counts as 0."""
    if (size := size_held_by(number, {})) is not None:
        return Ranges().simplify(sizes.maximum(size, 0))
    size = b.fresh_size(stem)
    b.create(flow.BIND, [number], {"name": str(size), "clamp": True})
    return size


def build_loop(
    b: Builder, count: Value, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """A `graph.for`. `step` takes the step's number and the carried tensors, and gives the next."""
    number, carried = Value(flow.COUNT), [Value(x.type) for x in initial]
    with b.nested() as ops:
        pairs = zip(step(number, *carried), carried, strict=True)
        b.create(flow.YIELD, [as_type(b, x, like.tensor) for x, like in pairs])
    return b.create(flow.FOR, [count, *initial], regions=[Block([number, *carried], ops)]).results


def count_of(b: Builder, loop: Op, renamed: Renaming) -> Value:
    """A `graph.while` runs once more to find it, with just the tensors that its condition needs."""
    if loop.name != flow.WHILE:
        return renamed[loop.operands[0]] if loop.name == flow.FOR else size_value(b, loop["steps"])
    whole, ops = Step.of(b, loop), loop.regions[0].ops
    at, condition = next((at, op) for at, op in enumerate(ops) if op.name == flow.CONDITION)
    state = whole.state_for(condition.operands)
    step, later = whole.only(state, condition.operands), {*ops[at:]}
    tested = [
        *(x for x in step.ops if x not in later),
        condition,
        *(x for x in step.ops if x in later),
    ]
    number, carried = Value(flow.COUNT), [Value(x.type) for x in step.carried]
    with b.nested() as body:
        inner = replace(step, ops=tested).run(b, renamed, number, carried)
        b.create(flow.YIELD, [b.graph("add", number, 1), *inner.all(step.following)])
    initial = [b.scalar(0, I64), *(renamed[loop.operands[at]] for at in state)]
    return b.create(flow.WHILE, initial, regions=[Block([number, *carried], body)]).results[0]
