"""Counted loops, and indices that follow from their steps.

JAX counts in i32, wraps negative indices by a select, and leaves the clamping to StableHLO. Where
bounds show that none of that acts, an index is plain arithmetic on the step's number. Only then
can a loop go into a kernel, and a row be updated in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensmith.analysis.intervals import Interval
from tensmith.frontend.loops import Outcome, loop
from tensmith.graph.simplify.fold import made_by
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.limits import MAX_NESTING
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64

from .translate import Translator


def tensors_in(passed: Sequence[object]) -> list[Value]:
    """Loops and branches can pass lists too, which MLIR's programs do not have."""
    return [x for x in passed if isinstance(x, Value)]


def looped(
    t: Translator,
    start: Sequence[Value],
    step: Callable[[Value, Sequence[Value]], Outcome],
    count: Size | None = None,
    enters: Value | None = None,
) -> list[Value]:
    """At most `count` steps. `step` takes the step's number and the carried tensors."""

    def bounded(number: Value, carried: Sequence[object]) -> Outcome:
        if count is not None and number.op is None:
            t.context.bounds.known[number] = Interval(0, count - 1)
        return step(number, tensors_in(carried))

    return tensors_in(loop(t.g, count, Outcome(start, (), enters), bounded).carried)


def steps_between(t: Translator, first: Value, limit: Value, stride: Value) -> Size:
    """How many numbers from `first` on lie below `limit`. All are i64, and `stride` is positive."""
    g = t.g
    span = limit if g.number_in(first) == 0 else g.sub(limit, first)
    if g.number_in(stride) != 1:
        span = g.div(g.add(span, g.sub(stride, 1)), stride)
    return g.count_in(span)


def counted_from(t: Translator, first: Value, stride: Value, number: Value) -> Value:
    g = t.g
    passed = number if g.number_in(stride) == 1 else g.mul(number, stride)
    return passed if g.number_in(first) == 0 else g.add(passed, first)


def lies_in(t: Translator, index: Value, low: Size, high: Size) -> bool:
    return t.context.bounds.lies_in(index, low, high, *t.context.facts)


def widened(t: Translator, index: Value) -> Value:
    """Integers as i64. Those above its range become its greatest."""
    g, element = t.g, index.tensor.element
    if element.limits[1] > I64.limits[1]:
        return g.to(g.min(index, I64.limits[1]), I64)
    if index.tensor.rank or element.kind != "signed":
        return g.to(index, I64)
    return _unwrapped(t, index, {}, MAX_NESTING)


def _unwrapped(t: Translator, x: Value, done: dict[Value, Value], depth: int) -> Value:
    """The same number, computed in i64 as far back as nothing wraps."""
    if x in done:
        return done[x]
    g, element, found = t.g, x.tensor.element, None

    def wide(operand: Value) -> Value:
        return _unwrapped(t, operand, done, depth - 1)

    op = x.op if depth and x not in g.known else None
    if op and op.name == "graph.cast" and op.operands[0].tensor.element.kind == "signed":
        found = wide(op.operands[0])
    elif op and op.name in ("graph.add", "graph.sub", "graph.mul"):
        found = g.graph(op.name.removeprefix("graph."), *map(wide, op.operands))
    elif op and op.name == "graph.select" and (test := made_by(op.operands[0], "compare")):
        is_sign = test["kind"] == "lt" and g.number_in(test.operands[1]) == 0
        if is_sign and test.operands[0].tensor.element.kind == "signed":
            is_plain = lies_in(t, wide(test.operands[0]), 0, I64.limits[1])
            found = wide(op.operands[2]) if is_plain else None
    is_exact = found is not None and (element is I64 or lies_in(t, found, *element.limits))
    done[x] = found if found and is_exact else g.to(x, I64)
    return done[x]


def clamped(t: Translator, index: Value, last: Size) -> Value:
    """An index as an i64 from 0 to `last`."""
    g, index = t.g, widened(t, index)
    if lies_in(t, index, 0, last):
        return index
    return g.max(g.min(index, g.size(sizes.maximum(last, 0))), 0)
