"""The two searches for neighbours. A CPU measures points 32 at a time, and a GPU thread singly.

Rounding keeps order. So the distance to a box, computed like that to a point, is at most the
computed distance to any point in it, and skipping by it loses nothing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Buffer, LoopBuilder, Var, run_from
from tensmith.recipes.sort.entries import Entries, Entry
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.routines.neighbors import LEAF
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64

from .kd_tree import are_finite, depth_for, greater, range_of
from .ranking import Ranking, entry_at

_COLUMNS, _ORDER, _BOXES, _LOWEST, _QUERIES = range(5)
_MAX_DEPTH = 32


def queries_of(op: Op) -> Size:
    """The queries to work on, which are none if no neighbour is wanted."""
    rows, k = op.results[0].tensor.shape
    return rows * sizes.minimum(k, 1)


def _length(differences: Iterable[Var]) -> Var:
    total = functools.reduce(operator.add, (x * x for x in differences))
    return total.b.apply("sqrt", total)


def depth_of_tree(tensors: Tensors) -> Var:
    return depth_for(tensors.frame.b, tensors.op.operands[_ORDER].tensor.shape[0])


def _query(tensors: Tensors, number: Size) -> list[Var]:
    dimensions = sizes.evaluate(tensors.op.operands[_COLUMNS].tensor.shape[0], {})
    return [tensors.read(_QUERIES, (number, axis)) for axis in range(dimensions)]


def likely_child(tensors: Tensors, node: Var, query: Size) -> Var:
    """The right one, if the query lies beyond the left along an axis that parts the two."""
    left, beyond = node.b.let("left", 2 * node), []
    for axis, x in enumerate(_query(tensors, query)):
        end, start = (tensors.read(_BOXES, (left + n, 1 - n, axis)) for n in (0, 1))
        beyond.append((end <= start) & (end < x))
    return 2 * node + functools.reduce(operator.or_, beyond).convert(I64)


def search_tree(ranking: Ranking, depth: Var, lanes: int) -> None:
    """Goes down to the nearer child first, and keeps the other on a stack.

    A node's distance and lowest index make an entry that none of its points can beat. With the
    index in it, even a million copies of one point take one walk down.
    """
    b, tensors, element = ranking.b, ranking.tensors, ranking.element
    count, first_leaf = tensors.op.operands[_ORDER].tensor.shape[0], depth.like(1) << depth
    nodes, bounds = b.alloc(_MAX_DEPTH, I64, "nodes"), Entries.allocate(b, _MAX_DEPTH, element)
    query = _query(tensors, ranking.query)

    def bound_of(node: Size) -> Entry:
        sides = [
            [tensors.read(_BOXES, (node, end, n)) for end in (0, 1)] for n in range(len(query))
        ]
        gaps = (greater(low - x, x - high) for x, (low, high) in zip(query, sides, strict=True))
        distance = _length(greater(gap, gap.like(0)) for gap in gaps)
        return entry_at(distance, tensors.read(_LOWEST, (node,)))

    ranking.start()
    b.store(nodes, 0, b.index(1))
    bounds.store(0, entry_at(b.constant(0, element), b.index(0)))
    height = [are_finite(query).convert(I64)]
    for _ in b.as_long_as(lambda left: left > 0, height):
        top, worst = b.let("top", height[0] - 1), ranking.worst()
        walk = [b.load(nodes, top), bounds.load(top) < worst, b.index(top)]
        for _ in b.as_long_as(lambda node, is_near, _: is_near & (node < first_leaf), walk):
            child, top = b.let("child", 2 * walk[0]), b.let("top", walk[2])
            left, right = bound_of(child), bound_of(child + 1)
            near, far = left.ordered(right)
            node = b.index(child) + (right < left).convert(I64)
            b.store(nodes, top, node ^ 1)
            bounds.store(top, far)
            walk[:] = node, near < worst, walk[2] + (far < worst).convert(I64)
        for at_leaf in b.branch(walk[1]):
            if at_leaf:
                _search_leaf(ranking, query, *range_of(count, depth, walk[0] - first_leaf), lanes)
        height[0] = walk[2]
    ranking.finish()


def _search_leaf(
    ranking: Ranking, query: Sequence[Var], start: Size, count: Size, lanes: int
) -> None:
    b, tensors = ranking.b, ranking.tensors
    measured = b.alloc(lanes, ranking.element, "distances")
    for step in b.range(1 if lanes == LEAF else sizes.ceildiv(count, lanes), hint="step"):
        first = start + step * lanes
        points = run_from(first, lanes)
        distances = _length(
            tensors.read(_COLUMNS, (axis, points), lanes) - x for axis, x in enumerate(query)
        )
        b.store(measured, points - first, distances)

        def candidate(n: Size, first: Size = first) -> Entry:
            return entry_at(b.load(measured, n), tensors.read(_ORDER, (first + n,)))

        ranking.offer(distances, b.holds(start + count - 1 - points, lanes=lanes), candidate)


def search_panels(
    tensors: Tensors, first: Size, count: Size, most: int, rows: int, lanes: int
) -> None:
    """For `count` queries from `first`, and at most `most`, which share each panel while it is in
    the cache. A tile in registers has `rows` of them, and vectors of `lanes` points."""
    b, element = tensors.frame.b, tensors.op.results[0].tensor.element
    panels, dimensions, _ = tensors.op.operands[0].tensor.shape
    ranking_of, tile = Ranking.allocate(tensors, most), b.alloc(rows * LEAF, element, "tile")
    columns = [run_from(at, lanes) for at in range(0, LEAF, lanes)]
    for r in b.range(count, hint="r"):
        ranking_of(first + r, r).start()
    for panel in b.range(panels, hint="panel"):
        for group in b.range(sizes.ceildiv(count, rows), hint="group"):
            queries = [first + sizes.minimum(group * rows + r, count - 1) for r in range(rows)]
            sums = [b.constant(0, element, lanes)] * (rows * len(columns))
            for axis in b.range(dimensions, carry=sums, hint="axis"):
                points = [tensors.read(0, (panel, axis, column), lanes) for column in columns]
                gaps = [x - tensors.read(1, (query, axis)) for query in queries for x in points]
                sums[:] = (total + gap * gap for total, gap in zip(sums, gaps, strict=True))
            for at, total in enumerate(sums):
                b.store(tile, run_from(at * lanes, lanes), b.apply("sqrt", total))
            for r in b.range(sizes.minimum(rows, count - group * rows), hint="r"):
                slot = group * rows + r
                _offer_row(b, ranking_of(first + slot, slot), tile, r * LEAF, panel * LEAF, lanes)
    for r in b.range(count, hint="r"):
        ranking_of(first + r, r).finish()


def _offer_row(
    b: LoopBuilder, ranking: Ranking, tile: Buffer, row: Size, start: Size, lanes: int
) -> None:
    lanes = LEAF if lanes > 1 else 1
    for step in b.range(LEAF // lanes, hint="step"):
        at = run_from(step * lanes, lanes)

        def candidate(n: Size, first: Size = step * lanes) -> Entry:
            return entry_at(b.load(tile, row + first + n), b.index(start + first + n))

        exist = b.holds(ranking.tensors.op["points"] - 1 - start - at, lanes=lanes)
        ranking.offer(b.load(tile, row + at, lanes), exist, candidate)
