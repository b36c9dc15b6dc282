"""The one attention that all the ops spell, on tensors of [batch, heads, tokens, width]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensmith.frontend.graph import Graph
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.views import moved, reshaped


class Attended(NamedTuple):
    y: Value  # [batch, queries, heads * width]
    scores: Value
    probabilities: Value


def in_heads(g: Graph, x: Value, heads: int) -> Value:
    """From [batch, tokens, heads * width]."""
    if x.tensor.rank != 3 or heads < 1 or g.number(x.tensor.shape[2]) % heads:
        raise CompileError(f"a {x.type} is no batch of tokens with {heads} heads")
    return moved(g, reshaped(g, x, 2, 3, heads, x.tensor.shape[2] // heads), 2, 1)


def joined(g: Graph, x: Value) -> Value:
    """Undoes `in_heads`."""
    _, heads, _, width = x.tensor.shape
    return reshaped(g, moved(g, x, 1, 2), 2, 4, heads * width)


def attended(
    g: Graph,
    q: Value,
    k: Value,
    v: Value,
    scale: float | None,
    biases: Sequence[Value] = (),
    visible: Value | None = None,
    cap: float | None = None,
    sinks: Value | None = None,
) -> Attended:
    """`biases` and `visible` broadcast to the scores. A head's sink is a score without a value.

    The queries of the heads that share their keys are the rows of one product.
    """
    element, (batch, heads, queries, width) = q.tensor.element, q.tensor.shape
    groups, keys = g.number(k.tensor.shape[1]), k.tensor.shape[2]
    if groups < 1 or g.number(heads) % groups:
        raise CompileError(f"its {heads} heads do not share {groups} heads of keys evenly")
    extra = int(sinks is not None)

    def after_sink(x: Value, axis: int) -> Value:
        return g.pad(x, axes=[axis], pads=[1, 0]) if extra else x

    def grouped(x: Value) -> Value:
        return reshaped(g, x, 1, 3, groups, heads // groups * queries)

    q, k, v = (g.widened(x) for x in (q, after_sink(k, 2), after_sink(v, 2)))
    scores = g.shaped(
        g.matmul(grouped(q), moved(g, k, 2, 3)), (batch, heads, queries, keys + extra)
    )
    scores = g.mul(scores, scale or 1 / math.sqrt(g.number(width)))
    if cap:
        scores = g.mul(g.tanh(g.div(scores, cap)), cap)
    for bias in biases:
        scores = g.add(scores, after_sink(g.to(bias, scores.tensor.element), -1))
    shown = scores
    if sinks:
        is_sink = g.compare(g.positions(keys + 1), 0, kind="eq")
        scores = g.select(is_sink, g.along(g.to(sinks, scores.tensor.element), 0, 3), scores)
        visible = visible and g.or_(is_sink, after_sink(visible, -1))
    weights = g.softmax(g.select(visible, scores, -math.inf) if visible else scores)
    y = g.shaped(g.matmul(grouped(weights), v), (batch, heads, queries, v.tensor.shape[3]))
    others = (g.part(x, -1, 1, keys + 1) if extra else x for x in (shown, weights))
    return Attended(*(g.to(x, element) for x in (joined(g, y), *others)))
