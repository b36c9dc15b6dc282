"""Finds softmax where it is spelled out, and attention where a softmax weighs a matrix's rows.

    matmul(softmax(select(mask, scores, -inf)), values)   becomes   attend(scores, values, mask)

The scores are left as they are, whatever made them. Fusion then pulls their pointwise ops and their
own matmul into the kernel, so that they exist only a block at a time.
"""

from __future__ import annotations

from typing import cast

from tensmith.analysis.softmax import normalized_exponentials, softmax_behind, spelled_softmax
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.movement.views import BIJECTIONS

from .attention_backward import SETTING, recomputed_probabilities
from .licensed import Declined, Graph, Match, define_rewrite
from .shared_bias import batch_summed_last
from .weighing import Weighing


def _spelled_out(graph: Graph, op: Op) -> Match | Declined | None:
    if not normalized_exponentials(op, graph.made_by):
        return None
    if not (found := spelled_softmax(op, graph.made_by)):
        return Declined("the exponent is not x less its maximum along the axis that is summed")
    (x, axis), weights = found, op.operands[0]
    if graph.users[weights] > 2:
        return Declined("the exponentials have another user")
    return Match(
        SETTING, "a spelled-out softmax became one op", lambda b: b.graph("softmax", x, axis=axis)
    )


def _by_einsum(graph: Graph, op: Op) -> Match | None:
    """One that is a matmul between views, which the other rules can then see."""
    decompose = definition_of(op.name).decompose if op.name == "graph.einsum" else None
    if decompose is None or not any(map(softmax_behind, op.operands)):
        return None
    decompose(trial := Builder(), op, *op.operands)
    if [x.name for x in trial.ops if x.name not in BIJECTIONS] != ["graph.matmul"]:
        return None
    reason = "an einsum of a softmax became a matmul"
    return Match(SETTING, reason, lambda b: cast("Value", decompose(b, op, *op.operands)))


def _attention(graph: Graph, op: Op) -> Match | Declined | None:
    weighing = Weighing.of(graph, op) if op.name == "graph.matmul" else None
    if not isinstance(weighing, Weighing):
        return weighing
    (weights, values), inner = op.operands, list[Value]()
    while weights.op and weights.op is not weighing.softmax:
        is_guard = weighing.zeroes_nans and weights.op.name == "graph.select"
        inner += [weights, *weights.op.operands[:is_guard]]
        weights = weights.op.operands[-1]
    is_shared = any(graph.users[x] > 1 for x in inner)
    if is_shared or graph.users[weights] > 1 + weighing.zeroes_nans or values is op.operands[0]:
        return Declined("the probabilities have another user")
    reason = "softmax and matmul became one blocked op, with a running maximum"
    return Match(SETTING, reason, lambda b: weighing.attend(b, graph, values)[0])


online_softmax = define_rewrite(
    SETTING,
    "Turns a softmax followed by a matmul into `graph.attend`, which stores no probabilities. A "
    "backward pass recomputes them.",
    _spelled_out,
    _by_einsum,
    batch_summed_last,
    recomputed_probabilities,
    _attention,
)
