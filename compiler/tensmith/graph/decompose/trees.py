"""A k-d tree in steps over whole tensors, so that all of a GPU's blocks share each level.

The points are sorted once along each axis, and once more by index. A node's points then have the
same range in all these lists, whose ends give its box and its lowest index, and whose middle gives
its median. A level splits every range stably, which keeps the lists sorted within each child.

The tree has the shape of `routine.build_tree`'s. A point that is not finite counts as lying at
infinity, so a box on the way to such points may be larger than it has to be.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.routines.neighbors import LEAF, nodes_for
from tensmith_dialect.ops.routines.sorting import WHOLE
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, UI32
from tensmith_dialect.views import cast, iota, moved, resized, row_sums, shown_below, with_shape


def tree_by_levels(b: Builder, points: Value, counts_in_tensors: bool) -> Sequence[Value]:
    """What `routine.search_tree` takes."""
    (count, dimensions), element = points.tensor.shape, points.tensor.element
    is_odd = b.graph("not", b.graph("compare", b.graph("abs", points), math.inf, kind="lt"))
    odd = with_shape(b, row_sums(b, cast(b, is_odd, UI32)), (count, 1))
    placed = b.graph("select", b.graph("compare", odd, 0, kind="eq"), points, math.inf)
    placed = b.graph("materialize", moved(b, placed, 0, 1))
    by_axis = b.create("graph.sort", [placed], {"axis": 1}).results[1]
    nodes = nodes_for(count) - nodes_for(0)  # without points, nothing can be gathered
    initial = (
        cast(b, b.graph("concat", by_axis, iota(b, (1, count), 1), axis=0), UI32),
        b.graph("broadcast", b.scalar(1, UI32), shape=[count]),
        b.graph("broadcast", b.scalar(0, element), shape=[nodes, 2, dimensions]),
        b.graph("broadcast", b.scalar(0, I64), shape=[nodes]),
    )
    halvings = range((WHOLE // LEAF).bit_length() - 1)
    depth = sizes.total(sizes.minimum((count - 1) // (LEAF << n), 1) for n in halvings)
    levels = sizes.maximum(depth + 1, 1)
    repeat = _counting_in_a_tensor if counts_in_tensors else Builder.repeat
    lists, _, boxes, lowest = repeat(b, levels, initial, lambda *xs: _level(b, placed, *xs))
    order = cast(b, _part(b, lists, 0, 0), I64)
    columns = moved(b, _pick(b, points, order), 0, 1)
    boxes, lowest = (resized(b, x, 0, nodes_for(count)) for x in (boxes, lowest))
    return resized(b, columns, 1, count + LEAF), order, boxes, lowest


def _level(
    b: Builder,
    placed: Value,
    level: Value,
    lists: Value,
    owners: Value,
    boxes: Value,
    lowest: Value,
) -> Sequence[Value]:
    """`owners` has the node on this level for each position in the lists."""
    g, (dimensions, count), nodes = b.graph, placed.tensor.shape, lowest.tensor.count
    points, first = g("size", of=count), g("left_shift", 1, level)

    def cut(node: Value, halves: int) -> Value:
        """Where a node's range starts, where its right child's does, or where it ends."""
        number = g("add", g("mul", g("sub", node, first), 2), halves)
        return g("right_shift", g("mul", number, points), g("add", level, 1))

    def cell(table: Value, row: Value, column: Value) -> Value:
        flat = with_shape(b, table, (table.tensor.count,))
        return _pick(b, flat, g("add", g("mul", row, points), cast(b, column, I64)))

    node, axes = iota(b, (nodes,), 0), iota(b, (dimensions,), 0)
    is_due = g("compare", g("right_shift", node, level), 1, kind="eq")
    ends = [with_shape(b, x, (nodes, 1, 1)) for x in (cut(node, 0), g("sub", cut(node, 2), 1))]
    corners = cell(placed, axes, cell(lists, axes, g("concat", *ends, axis=1)))
    boxes = g("select", with_shape(b, is_due, (nodes, 1, 1)), corners, boxes)
    least = cell(lists, g("size", of=dimensions), cut(node, 0))
    lowest = g("select", is_due, cast(b, least, I64), lowest)

    sides = g("sub", _part(b, boxes, 1, 1), _part(b, boxes, 1, 0))
    axis = _widest(b, sides)
    median = cell(lists, axis, cut(node, 1))
    splits = axis, median, cell(placed, axis, median)

    owner, place = cast(b, owners, I64), iota(b, (count,), 0)
    axis, median, border = (_pick(b, x, owner) for x in splits)
    own = cell(placed, axis, lists)
    is_later = g(
        "and", g("compare", own, border, kind="eq"), g("compare", lists, median, kind="ge")
    )
    is_right = g("materialize", g("or", g("compare", own, border, kind="gt"), is_later))
    rights = g("scan", cast(b, is_right, UI32), kind="sum", axis=1, exclusive=True)
    before = cell(rights, iota(b, (dimensions + 1, 1), 0), cut(owner, 0))
    rank = cast(b, g("sub", rights, before), I64)
    to = g("select", is_right, g("add", cut(owner, 1), rank), g("sub", place, rank))
    child = cast(b, g("compare", place, cut(owner, 1), kind="ge"), UI32)
    return _permuted(b, lists, to), g("add", g("mul", owners, 2), child), boxes, lowest


def _widest(b: Builder, sides: Value) -> Value:
    """As argmax would, but in the same launch as its neighbours."""
    axis, longest = (
        b.graph("broadcast", b.scalar(0, I64), shape=sides.tensor.shape[:1]),
        _part(b, sides, 1, 0),
    )
    for other in range(1, sizes.evaluate(sides.tensor.shape[1], {})):
        is_longer = b.graph("compare", side := _part(b, sides, 1, other), longest, kind="gt")
        axis, longest = (
            b.graph("select", is_longer, other, axis),
            b.graph("select", is_longer, side, longest),
        )
    return axis


def _permuted(b: Builder, lists: Value, to: Value) -> Value:
    """Each place gets one element, so adding to zeros moves it there without a sort."""
    shape = lists.tensor.shape
    zeros = b.graph("broadcast", b.scalar(0, lists.tensor.element), shape=shape)
    operands = [zeros, shown_below(b, to, shape[1]), with_shape(b, lists, (*shape, 1))]
    how = {"kind": "add", "rows": shape[1], "atomic": True}
    return b.create("routine.scatter", operands, how).result


def _pick(b: Builder, table: Value, rows: Value) -> Value:
    return b.graph("gather", table, shown_below(b, rows, table.tensor.shape[0]))


def _part(b: Builder, x: Value, axis: int, at: int) -> Value:
    return b.graph(
        "squeeze", b.graph("slice", x, axes=[axis], starts=[at], ends=[at + 1]), axes=[axis]
    )


def _counting_in_a_tensor(
    b: Builder, steps: Size, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """As `Builder.repeat`, for a host that can only repeat launches."""
    number, *carried = (Value(x) for x in (flow.COUNT, *(x.type for x in initial)))
    with b.nested() as ops:
        b.create(flow.YIELD, [b.graph("add", number, 1), *step(number, *carried)])
    operands = [b.graph("size", of=steps), b.scalar(0, I64), *initial]
    region = Block([Value(flow.COUNT), number, *carried], ops)
    return b.create(flow.FOR, operands, regions=[region]).results[1:]
