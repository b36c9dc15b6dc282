"""The gradient of a bias that a batch shares, and that is a few numbers times a fixed pattern.

For ALiBi's slope[h] * distance[m, k], reverse mode sums ds over the batch, multiplies by the
distances and sums again. The first sum is S x S. Taken last, it lets the second run in tiles.
"""

from __future__ import annotations

from tensmith_dialect.backward import summed
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.views import RESHAPES
from tensmith_dialect.ops.reductions.reduction import reduced_axes
from tensmith_dialect.sizes import Shape
from tensmith_dialect.views import with_shape

from .attention_backward import SETTING
from .licensed import Graph, Match, Rebuilder
from .probabilities import flows_in, sums_a_side

_LINEAR = ("graph.mul", "graph.mul_no_nan", "graph.div", "graph.neg")


def batch_summed_last(graph: Graph, op: Op) -> Match | None:
    if op.name != "graph.reduce" or not (chain := graph.once(_chains).get(op)):
        return None
    reason = "the gradient of a bias of attention sums over the batch last"
    return Match(SETTING, reason, lambda b: _as_one_sum(b, *chain, last=op))


def _chains(graph: Graph) -> dict[Op, list[Op]]:
    """For each sum that ends one: the sum over the batch, and the linear ops after it."""
    flows = [flow for flow in graph.once(flows_in) if flow.is_backward and flow.other_users]
    user = {x: op for op in graph.function.ops for x in op.operands} if flows else {}
    chains = {}
    for flow, first in ((x, op) for x in flows for op in x.other_users):
        if first.name != "graph.reduce" or first["kind"] != "sum":
            continue
        chain, shape, axes = [first], first.operands[0].tensor.shape, _axes(first)
        kept = tuple(1 if axis - len(shape) in axes else n for axis, n in enumerate(shape))
        while graph.users[x := chain[-1].result] == 1 and _is_aligned(x.tensor.shape, kept):
            if sums_a_side(op := user[x], flow.source):
                chains[op] = chain
            if op.name not in (*_LINEAR, *RESHAPES) or not graph.made_by(op.result, op.name):
                break
            if op.name == "graph.div" and op.operands[1] is x:
                break
            chain.append(op)
    return chains


def _is_aligned(shape: Shape, kept: Shape) -> bool:
    """Whether it is that shape, with or without the leading axes of size 1."""
    return (1,) * (len(kept) - len(shape)) + shape == kept


def _axes(reduce: Op) -> set[int]:
    """Counted from the end."""
    rank = reduce.operands[0].tensor.rank
    return {axis - rank for axis in reduced_axes(reduce.attributes, rank)}


def _as_one_sum(b: Rebuilder, first: Op, *steps: Op, last: Op) -> Value:
    old, new = first.result, first.operands[0]
    for op in steps:
        if op.name in _LINEAR:
            operands = (new if x is old else x for x in op.operands)
            new = b.graph(op.name.removeprefix("graph."), *operands)
        old = op.result
    total = summed(b, new, sorted(_axes(first) | _axes(last)))
    return with_shape(b, total, last.result.tensor.shape)
