"""Scaled dot-product attention, spelled so that the rewrite `online-softmax` finds it."""

from __future__ import annotations

import math
from typing import Any

from tensmith.frontend.graph import Graph
from tensmith.frontend.source import Unsupported
from tensmith.frontend.torch.node import Node, imports
from tensmith.graph.simplify.fold import made_by
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F64, I1, UI8
from tensmith_dialect.views import moved, reshaped


def _for_each_head(g: Graph, x: Value, q: Value) -> Value:
    """Keys or values that several heads of queries share."""
    if min(x.tensor.rank, q.tensor.rank) < 3 or x.tensor.shape[-3] in (1, q.tensor.shape[-3]):
        return x
    *batch, groups, keys, width = x.tensor.shape
    if (heads := q.tensor.shape[-3]) == 1:
        return x
    shape = (*batch, groups, g.number(heads) // g.number(groups), keys, width)
    repeated = g.broadcast(g.unsqueeze(x, axes=[-3]), shape=shape)
    return reshaped(g, repeated, len(batch), len(batch) + 2, heads)


def _scale(g: Graph, n: Node, q: Value) -> Value | float:
    if n["scale"] is not None:
        return float(n["scale"])
    if isinstance(width := q.tensor.shape[-1], int):
        return 1 / math.sqrt(max(width, 1))
    return g.to(g.rsqrt(g.to(g.size(width), F64)), q.tensor.element)


def _as_flags(g: Graph, mask: Value) -> Value | None:
    """PyTorch turns flags into 0 and -inf. Only flags let a kernel skip a block of keys."""
    if mask.tensor.element is I1:
        return mask
    if not (select := made_by(mask, "select")):
        return None
    flags, *sides = select.operands
    sides = [op.operands[0] if (op := made_by(x, "broadcast")) else x for x in sides]
    numbers = [g.known[x].item() for x in sides if x in g.known and x.tensor.count == 1]
    if numbers == [-math.inf, 0]:
        return g.not_(flags)
    return flags if numbers == [0, -math.inf] else None


def _scores(g: Graph, n: Node, q: Value, k: Value) -> tuple[Value, Value | None]:
    """With them comes whether each row sees no key at all, if any may."""
    if n["dropout_p"]:
        raise Unsupported("it has dropout")
    scores = g.mul(g.matmul(q, moved(g, k, -1, -2)), _scale(g, n, q))
    mask, visible = n["attn_mask"], None
    if mask and not (visible := _as_flags(g, mask)):
        scores = g.add(scores, mask := g.to(mask, scores.tensor.element))
    seen = visible or (mask and g.compare(mask, -math.inf, kind="ne"))
    if n["is_causal"]:
        queries, keys = scores.tensor.shape[-2:]
        earlier = g.compare(g.positions(keys), g.positions(queries, 0, 2), kind="le")
        visible = g.and_(visible, earlier) if visible else earlier
        seen = seen and g.and_(seen, earlier)
    if seen and seen.tensor.rank:
        seen = g.to(g.reduce(g.to(seen, UI8), kind="max", axes=[-1]), I1)
    return g.select(visible, scores, -math.inf) if visible else scores, seen and g.not_(seen)


@imports("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
def _attention(g: Graph, n: Node, q: Value, k: Value, v: Value, *_: Any) -> Value | list[Value]:
    """A row that sees no key gives zeros."""
    q, k, v = (g.widened(_for_each_head(g, x, q)) for x in (q, k, v))
    scores, is_blind = _scores(g, n, q, k)
    y = g.matmul(g.softmax(scores), v)
    y = g.select(is_blind, 0, y) if is_blind else y
    if n.op == "scaled_dot_product_attention":
        return y
    if not n.wants(1):
        return [y]
    peak = g.reduce(scores, kind="max", axes=[-1])
    total = g.add(g.log(g.reduce(g.exp(g.sub(scores, peak)), kind="sum", axes=[-1])), peak)
    return [y, g.select(is_blind, 0, total) if is_blind else total]


@imports("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(g: Graph, n: Node, *given: Any) -> list[Value]:
    """The probabilities come back from the scores and the logarithm of each row's sum."""
    dy, q, k, v, y = (g.widened(_for_each_head(g, x, given[1])) for x in given[:5])
    weights = g.exp(g.sub(_scores(g, n, q, k)[0], g.unsqueeze(given[5], axes=[-1])))
    centre = g.reduce(g.mul(dy, y), kind="sum", axes=[-1])
    slopes = g.mul(weights, g.sub(g.matmul(dy, moved(g, v, -1, -2)), centre))
    slopes = g.mul(slopes, _scale(g, n, q))

    def shared(factors: Value, rows: Value, like: Value) -> Value:
        batch, groups, *rest = like.tensor.shape
        each = g.matmul(moved(g, factors, -1, -2), rows)
        each = g.shaped(each, (batch, groups, each.tensor.shape[1] // groups, *rest))
        return each if each.tensor.shape[2] == 1 else g.reduce(each, kind="sum", axes=[2])

    return [g.matmul(slopes, k), shared(slopes, q, given[2]), shared(weights, dy, given[3])]
