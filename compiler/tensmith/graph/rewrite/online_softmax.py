"""Finds softmax where it is spelled out, and attention where a softmax weighs a matrix's rows.

    matmul(softmax(select(mask, scores, -inf)), values)   becomes   attend(scores, values, mask)

The scores are left as they are, whatever made them. Fusion then pulls their pointwise ops and their
own matmul into the kernel, so that they exist only a block at a time.
"""

from __future__ import annotations

import math

from tensmith.analysis.softmax import normalized_exponentials, spelled_softmax
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.views import BIJECTIONS, permutation
from tensmith_dialect.types import TensorType

from .licensed import Declined, Graph, Match, Rebuilder, define_rewrite

_SETTING = "online-softmax"


def _spelled_out(graph: Graph, op: Op) -> Match | Declined | None:
    if not normalized_exponentials(op, graph.made_by):
        return None
    if not (found := spelled_softmax(op, graph.made_by)):
        return Declined("the exponent is not x less its maximum along the axis that is summed")
    (x, axis), weights = found, op.operands[0]
    if graph.users[weights] > 2:
        return Declined("the exponentials have another user")
    return Match(
        _SETTING, "a spelled-out softmax became one op", lambda b: b.graph("softmax", x, axis=axis)
    )


def _axis_after(view: Op, axis: int) -> int | None:
    """Where a view puts an axis, if it keeps each row along that axis whole."""
    before, after = view.operands[0].tensor.shape, view.result.tensor.shape
    if view.name == "graph.transpose":
        return permutation(view.attributes, len(before)).index(axis)
    return len(after) - 1 if axis == len(before) - 1 and before[-1:] == after[-1:] else None


def _zeroed(graph: Graph, value: Value) -> tuple[Value, Value] | None:
    """(condition, x), if `value` is x with zeros where the condition holds."""
    select = graph.made_by(value, "select")
    if select is None or graph.number_in(select.operands[1]) != 0:
        return None
    condition, _, x = select.operands
    return (condition, x) if x.type == value.type else None


def _attention(graph: Graph, op: Op) -> Match | Declined | None:
    if op.name != "graph.matmul":
        return None
    (weights, values), views = op.operands, list[Op]()
    while view := graph.made_by(weights, *BIJECTIONS):
        weights, views = view.operands[0], [view, *views]
    # Exporters guard against rows that see no key: they zero every NaN, or rows that they choose.
    zeroed = _zeroed(graph, weights)
    inner = [weights] if zeroed else []
    guard, weights = zeroed or (None, weights)
    if not (softmax := graph.made_by(weights, "softmax")):
        return None
    test = graph.made_by(guard, "is_nan") if guard else None
    zeroes_nans = test is not None and test.operands[0] is weights
    if guard and zeroes_nans:
        inner.append(guard)
    elif guard and (views or guard.tensor.shape[-1:] not in ((), (1,))):
        return Declined("a select after the softmax changes single probabilities")
    axis: int | None = softmax["axis"] % weights.tensor.rank
    for view in views:
        axis = None if axis is None else _axis_after(view, axis)
    if axis != op.operands[0].tensor.rank - 1:
        return Declined("the softmax runs along another axis than the one that the matmul sums")
    is_shared = any(graph.users[x] > 1 for x in (*inner, *(v.result for v in views)))
    if is_shared or graph.users[weights] > 1 + zeroes_nans or values is op.operands[0]:
        return Declined("the probabilities have another user")
    if min(operand.tensor.rank for operand in op.operands) < 2:
        return Declined("an operand of the matmul is a vector")

    def through_views(b: Rebuilder, x: Value) -> Value:
        if x.tensor.shape != weights.tensor.shape:
            x = b.graph("broadcast", x, shape=weights.tensor.shape)
        for view in views:
            type = TensorType(view.result.tensor.shape, x.tensor.element)
            x = b.graph(view.name.removeprefix("graph."), x, type=type, **view.meaning)
        return x

    def build(b: Rebuilder) -> Value:
        (scores,), masks = softmax.operands, []
        while select := graph.made_by(scores, "select"):
            condition, *sides = select.operands
            fills = [graph.number_in(side) == -math.inf for side in sides]
            if not any(fills):
                break
            masks.append(condition if fills[1] else b.graph("not", condition))
            scores = sides[0 if fills[1] else 1]
        while len(masks) > 1:
            masks.append(b.graph("and", masks.pop(), masks.pop()))
        mask = [through_views(b, x) if views else x for x in masks]
        y = b.graph("attend", through_views(b, scores), values, *mask, zero_nan_rows=zeroes_nans)
        return b.graph("select", guard, 0, y) if guard and not zeroes_nans else y

    return Match(
        _SETTING, "softmax and matmul became one blocked op, with a running maximum", build
    )


online_softmax = define_rewrite(
    _SETTING,
    "Turns softmax followed by a matmul into `graph.attend`, which stores no probabilities.",
    _spelled_out,
    _attention,
)
