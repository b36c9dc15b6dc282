"""Folds batch norm into the convolution before it.

    (conv(x, w) + b - mean) * f + bias  =  conv(x, w * f) + ((b - mean) * f + bias)

with f = scale / sqrt(variance + epsilon). The new filters and bias are computed once.
"""

from __future__ import annotations

from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.pooling import batch_norm_factor
from tensmith_dialect.views import per_channel

from .licensed import Declined, Graph, Match, Rebuilder


def fold_batch_norm(graph: Graph, op: Op) -> Match | Declined | None:
    if op.name != "graph.batch_norm" or not (conv := graph.made_by(op.operands[0], "conv")):
        return None
    (x, filters, *own_bias), (y, scale, bias, mean, variance) = conv.operands, op.operands
    if not graph.constants.issuperset((*conv.operands[1:], *op.operands[1:])):
        return Declined("the filters or the batch norm's vectors are not constant")
    if graph.users[y] > 1:
        return Declined("the convolution has another user")
    if graph.users[filters] > 1:
        return Declined("the filters have another user, and would be stored twice")

    def build(b: Rebuilder) -> Value:
        factor = batch_norm_factor(b, scale, variance, op["epsilon"])
        centred = b.graph("sub", own_bias[0], mean) if own_bias else b.graph("neg", mean)
        scaled = b.graph("mul", filters, per_channel(b, factor, filters.tensor.rank + 1))
        return b.graph("conv", x, scaled, b.graph("fma", centred, factor, bias), **conv.meaning)

    return Match("reassociation", "batch norm was folded into constant filters", build)
