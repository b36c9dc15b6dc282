"""Which values lie after an image that has its channels last, and which before one."""

from __future__ import annotations

from collections.abc import Collection

from tensmith.passes.discardable import is_external, is_node
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.movement.views import RESHAPES, VIEWS, permutation


def moves_channels(op: Op | None, axis: int, to: int) -> bool:
    """Whether `op` is the transpose between the two layouts, so that nothing is left to do."""
    if op is None or op.name != "graph.transpose":
        return False
    order = list(permutation(op.attributes, rank := op.result.tensor.rank))
    return rank > 2 and order.pop(to) == axis % rank and order == sorted(order)


def passes_layout_on(op: Op) -> bool:
    """A product or a routine reads and writes in whichever order suits it."""
    if not is_node(op) or is_external(op) or len(op.results) != 1:
        return False
    definition = definition_of(op.name)
    return definition.form != "contraction" and not definition.routine


def keeps_channels(op: Op, operand: Value) -> bool:
    """Whether axis 1 of the operand is that of the result."""
    before, after = operand.tensor.shape, op.result.tensor.shape
    if op.name in RESHAPES:
        return len(before) > 2 and before[:2] == after[:2]
    if op.name == "graph.transpose":
        return permutation(op.attributes, len(before))[1:2] == (1,)
    return len(before) == len(after)


def downstream(function: Function, images: Collection[Value]) -> set[Value]:
    """These images, those that the graph itself turns to [N, C, ...], and what comes from them."""
    found = set(images)
    for op in function.ops:
        if moves_channels(op, -1, 1) or (
            not found.isdisjoint(op.operands) and passes_layout_on(op)
        ):
            found.add(op.result)
    return found


def upstream(
    function: Function, images: Collection[Value], through_views: bool = False
) -> set[Value]:
    """These images, and what they come from: with the channels on the same axis, or else
    `through_views` too, as in a pixel shuffle."""
    found = set(images)
    for op in reversed(function.ops):
        if not found.isdisjoint(op.results) and passes_layout_on(op):
            passes_any = through_views and op.name in VIEWS
            found.update(x for x in op.operands if passes_any or keeps_channels(op, x))
    return found
