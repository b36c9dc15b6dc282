"""Sorts, all stable. A comparator of keys becomes `graph.sort`, and any other a network."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith.frontend.loops import Outcome
from tensmith.frontend.mlir.bits import in_total_order
from tensmith.frontend.mlir.counters import looped
from tensmith.frontend.mlir.kernels import Kernel
from tensmith.frontend.mlir.nodes import Node, Region, Ssa
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, UI8

from .elementwise import ordered
from .regions import is_elementwise, spellings


def _made_by(x: Ssa, name: str) -> Sequence[Ssa]:
    return x.node.operands if x.node and x.node.name == f"stablehlo.{name}" else ()


def _keys(t: Translator, region: Region) -> list[tuple[Node, bool]] | None:
    """If it compares one key after another, each comparison, and whether that key descends:

    f(a) < f(b) or (f(a) == f(b) and g(a) < g(b))
    """
    sides = ({x: f"x{at}" for at, x in enumerate(region.arguments[side::2])} for side in (0, 1))
    lefts, rights = (spellings(t, region, names) for names in sides)

    def key(x: Ssa, *directions: str) -> tuple[object, bool] | None:
        if not (pair := _made_by(x, "compare")) or x.node is None or pair[0].type.dtype.is_complex:
            return None
        direction = x.node.word("comparison_direction")
        for a, b in (pair, pair[::-1]) if direction in directions else ():
            if a in lefts and lefts[a] == rights.get(b):
                return (lefts[a], x.node.get("compare_type")), (direction == "GT") == (a is pair[0])
        return None

    found, (rest,) = list[tuple[Node, bool]](), region.results
    while True:
        first, *others = _made_by(rest, "or") or [rest]
        if not (less := key(first, "LT", "GT")) or first.node is None:
            return None
        found.append((first.node, less[1]))
        if not others:
            return found
        both = _made_by(others[0], "and")
        if not (both and (equal := key(both[0], "EQ")) and equal[0] == less[0]):
            return None
        rest = both[1]


@importer("stablehlo.sort")
def _sort(t: Translator, n: Node, *xs: Value) -> list[Value]:
    g, (region,), axis = t.g, n.regions, n.get("dimension", -1) % xs[0].tensor.rank
    if xs[0].tensor.shape[axis] in (0, 1):
        return [*xs]
    order: Value | None = None
    if is_elementwise(region) and (keys := _keys(t, region)):
        t.lifted(region, *(x for x in xs for _ in "ab"))
        for compare, descending in reversed(keys):
            key = g.spread(ordered(g, compare, t[compare.operands[0]]), xs[0].tensor.shape)
            key = g.gather_elements(key, order, axis=axis) if order else key
            key = g.to(key, UI8) if key.tensor.element is I1 else key
            _, moves = g.results("sort", key, axis=axis, descending=descending)
            order = g.gather_elements(order, moves, axis=axis) if order else moves
    order = order or _by_network(t, region, xs, axis)
    return [g.gather_elements(x, order, axis=axis) for x in xs]


def _by_network(t: Translator, region: Region, xs: Sequence[Value], axis: int) -> Value:
    """The order, by Batcher's bitonic network in the form whose comparisons all ascend. In each
    step, element i meets i xor a mask, if there is one."""
    g, shape = t.g, xs[0].tensor.shape
    length = g.number(shape[axis])
    levels = range(1, (length - 1).bit_length() + 1)
    masks = [x for n in levels for x in (2**n - 1, *(2**bit for bit in reversed(range(n - 1))))]

    def step(number: Value, carried: Sequence[Value]) -> Outcome:
        (order,), mask, k = (
            carried,
            g.gather(g.literal(np.array(masks, np.int64)), number),
            Kernel(t),
        )
        s, place = k.g, k.axes(shape)

        def read(x: Value, index: Value) -> Value:
            return k.read(x, (*place[:axis], k.let(index, length), *place[axis + 1 :]))

        def is_less(a: Value, b: Value) -> Value:
            flag: Value = k.run(region, *(read(x, index) for x in xs for index in (a, b)))[0]
            return flag

        own = k.index(place[axis])
        other = s.xor(own, k.read(mask, ()))
        low, high = read(order, s.min(own, other)), read(order, s.max(own, other))
        was_earlier = s.and_(s.not_(is_less(low, high)), s.compare(high, low, kind="lt"))
        swaps = s.and_(s.or_(is_less(high, low), was_earlier), s.compare(other, length, kind="lt"))
        return Outcome(k.written([read(order, s.select(swaps, other, own))], [place]))

    start = g.spread(g.positions(length, axis, len(shape)), shape)
    return looped(t, [start], step, len(masks))[0]


def top_k(t: Translator, n: Node, x: Value, count: Size) -> list[Value]:
    g, element = t.g, x.tensor.element
    key = in_total_order(g, x) if element.is_float else g.to(x, UI8) if element is I1 else x
    _, order = g.results("top_k", key, k=count)
    return [g.gather_elements(x, order, axis=-1), g.to(order, n.results[1].type.dtype)]


importer("chlo.top_k")(lambda t, n, x: top_k(t, n, x, n["k"]))
importer("the custom call @mhlo.topk")(lambda t, n, x: top_k(t, n, x, n["mhlo.attributes"]["k"]))
importer("the custom call @stablehlo.dynamic_top_k")(
    lambda t, n, x, count: top_k(t, n, x, t.g.size_in(count, signed=False))
)
