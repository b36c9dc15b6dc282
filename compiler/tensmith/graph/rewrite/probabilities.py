"""Follows attention's probabilities through its backward pass, to the products that they end in.

With p = softmax(s) and y = p v, reverse mode gives

    dv = p^T dy        dp = dy v^T        centre = sum of p dp along each row
    ds = p (dp - centre), and from that through the scores' own ops: dq = ds k and dk = ds^T q

So all that comes from p is pointwise, but for three products and one sum. No more of the formulas
is matched, and so a scale, a bias, a soft cap or a mask needs no pattern of its own. Any other sum
along the queries or the keys, as for the gradient of a scale, is a product with a column of ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensmith.analysis.index_maps import PURE_POINTWISE
from tensmith.analysis.liveness import users_in
from tensmith.analysis.softmax import PRODUCTS
from tensmith.passes.discardable import CAPSULE
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.movement.views import BIJECTIONS, RESHAPES
from tensmith_dialect.ops.reductions.reduction import reduced_axes

from .licensed import Declined, Graph
from .weighing import Move, Moves, Weighing, axis_after, behind_views, undone, zeroed

_PRODUCTS = ("graph.mul", "graph.mul_no_nan")


@dataclass(frozen=True)
class Centre:
    """The sum of p dp along a row is that of y dy. The weighing's `values` are transposed."""

    weighing: Weighing
    cotangent: Value  # dy


@dataclass(eq=False)
class Flow:
    """`source` is a softmax, or exp(scores - a number for each row), as PyTorch's backward has."""

    source: Op
    # What has an element for each probability. With each that is 0 where that is, its layout.
    matrices: dict[Value, Moves | None] = field(default_factory=dict)
    products: list[Op] = field(default_factory=list)  # with the sums that are taken as products
    forward: list[Op] = field(default_factory=list)  # those of them that weigh values
    is_backward: bool = False  # whether it has the sum of p dp, among the centres or the products
    centres: dict[Value, Centre] = field(default_factory=dict)
    other_users: list[Op] = field(default_factory=list)
    # The rows' maximum and their sum of exponentials, where a logsumexp stands beside the softmax.
    statistics: Sequence[Op] = ()


def flows_in(graph: Graph) -> list[Flow]:
    ops = graph.function.ops
    if not (sources := [op for op in ops if _is_source(graph, op)]):
        return []
    users, order = users_in(ops), {op: at for at, op in enumerate(ops)}
    return [_followed(graph, source, users, order) for source in sources]


def _is_source(graph: Graph, op: Op) -> bool:
    if op.name == "graph.softmax":
        return CAPSULE not in op.attributes
    shift = graph.made_by(op.operands[0], "sub") if op.name == "graph.exp" else None
    if shift is None or op.result.tensor.rank < 2:
        return False
    shape = op.result.tensor.shape
    return [x.tensor.shape for x in shift.operands] == [shape, (*shape[:-1], 1)]


def _followed(
    graph: Graph, source: Op, users: Mapping[Value, Sequence[Op]], order: Mapping[Op, int]
) -> Flow:
    flow, parents = Flow(source, {source.result: ()}), graph.once(_parents)
    pending = {*users[source.result]}
    while pending:
        pending.remove(op := min(pending, key=order.__getitem__))
        own = [x for x in op.operands if x in flow.matrices]
        if CAPSULE in op.attributes or parents.get(op) is not parents.get(source):
            flow.other_users.append(op)
        elif (own and op.name in BIJECTIONS) or _is_pointwise(op, own or [source.result]):
            flow.matrices[op.result] = _zeros_of(graph, op, flow.matrices)
            pending.update(users[op.result])
        elif op.name == "graph.matmul" and len(own) == 1 and _may_take_tiles(op):
            flow.products.append(op)
            flow.forward += [op] if not flow.is_backward and _sums_the_keys(flow, op) else []
        elif centre := _centre(graph, source, op):
            flow.centres[op.result], flow.is_backward = centre, True
            pending.update(users[op.result])
        elif (flow.is_backward or _centres(graph, source, op, users)) and sums_a_side(op, source):
            flow.products.append(op)
            flow.is_backward = True
        else:
            flow.other_users.append(op)
    if source.name == "graph.softmax":
        found = _statistics(graph, source, users)
        flow.statistics = [op for op in found if parents.get(op) is parents.get(source)]
    return flow


def _statistics(graph: Graph, softmax: Op, users: Mapping[Value, Sequence[Op]]) -> Sequence[Op]:
    def after(value: Value, name: str) -> list[Op]:
        return [op for op in users[value] if op.results and graph.made_by(op.results[0], name)]

    def over_rows(value: Value, kind: str) -> list[Op]:
        found = (op for op in after(value, "reduce") if _is_along_rows(op, softmax))
        return [op for op in found if op["kind"] == kind]

    (scores,) = softmax.operands
    pairs = (
        (peak, total)
        for peak in over_rows(scores, "max")
        for shift in after(peak.result, "sub")
        if shift.operands[0] is scores
        for exp in after(shift.result, "exp")
        for total in over_rows(exp.result, "sum")
    )
    return next(pairs, ())


def _is_along_rows(reduce: Op, softmax: Op) -> bool:
    rank = softmax.result.tensor.rank
    return reduce["keepdims"] and [*reduced_axes(reduce.attributes, rank)] == [
        softmax["axis"] % rank
    ]


def _parents(graph: Graph) -> Mapping[Op | Value, Op]:
    return graph.function.parents()


def _is_pointwise(op: Op, own: Sequence[Value]) -> bool:
    return op.name in PURE_POINTWISE and all(x.tensor.shape == op.result.tensor.shape for x in own)


def _sums_the_keys(flow: Flow, matmul: Op) -> bool:
    softmax, left = flow.source, matmul.operands[0]
    if softmax.name != "graph.softmax" or (moves := flow.matrices.get(left)) is None:
        return False
    return axis_after(moves, softmax["axis"] % softmax.result.tensor.rank) == left.tensor.rank - 1


def _may_take_tiles(matmul: Op) -> bool:
    is_plain = not matmul["in_tiles"] and matmul.result.tensor.element.is_float
    return is_plain and min(x.tensor.rank for x in matmul.operands) > 1


def _zeros_of(graph: Graph, op: Op, matrices: Mapping[Value, Moves | None]) -> Moves | None:
    known = [matrices.get(x) for x in op.operands]
    if op.name in BIJECTIONS:
        return None if known[0] is None else (*known[0], Move.of(op))
    if op.name in _PRODUCTS:
        return known[1] if known[0] is None else known[0]
    if op.name in ("graph.div", "graph.neg", "graph.cast"):
        return known[0]
    if op.name not in ("graph.add", "graph.sub", "graph.select"):
        return None
    terms = {matrices.get(x) for x in op.operands[-2:] if graph.number_in(x) != 0}
    return terms.pop() if len(terms) == 1 else None


def _uncast(graph: Graph, value: Value) -> Value:
    while (op := graph.made_by(value, "cast")) and op.operands[0].tensor.element.is_float:
        value = op.operands[0]
    return value


def has_product(graph: Graph, value: Value, depth: int = 8) -> bool:
    """Whether it is a pointwise function of a matrix product of its own shape."""
    if (op := value.op) is None or op.name in PRODUCTS or not depth:
        return graph.made_by(value, *PRODUCTS) is not None
    passes = definition_of(op.name).pointwise or op.name in RESHAPES
    whole = (x for x in op.operands if x.tensor.count == value.tensor.count)
    return passes and any(has_product(graph, x, depth - 1) for x in whole)


def sums_a_side(op: Op, softmax: Op) -> bool:
    """Whether it sums along the queries or the keys, among other axes."""
    if op.name != "graph.reduce" or op["kind"] != "sum":
        return False
    x = op.operands[0].tensor
    is_whole = x.element.is_float and x.shape[-2:] == softmax.result.tensor.shape[-2:]
    return is_whole and max(reduced_axes(op.attributes, x.rank), default=-1) >= x.rank - 2 >= 0


def slopes_in(graph: Graph, softmax: Op, op: Op) -> Value | None:
    """dp, if `op` is the sum of p dp along the rows."""
    if (softmax.name, op.name) != ("graph.softmax", "graph.reduce") or op["kind"] != "sum":
        return None
    shape, product = softmax.result.tensor.shape, graph.made_by(op.operands[0], *_PRODUCTS)
    if not (product and product.result.tensor.shape == shape and _is_along_rows(op, softmax)):
        return None
    factors = [_uncast(graph, x) for x in product.operands]
    if softmax.result not in factors or any(x.tensor.shape != shape for x in factors):
        return None
    return factors[factors[0] is softmax.result]


def _centres(graph: Graph, softmax: Op, op: Op, users: Mapping[Value, Sequence[Op]]) -> bool:
    """Whether it is the centre, where dp is more than dy v^T, as behind dropout."""
    slopes = slopes_in(graph, softmax, op)
    if slopes is None or not all(has_product(graph, x) for x in (slopes, *softmax.operands)):
        return False
    return [x.name for x in users[op.result]] == ["graph.sub"]


def _centre(graph: Graph, softmax: Op, op: Op) -> Centre | None:
    if not (slopes := slopes_in(graph, softmax, op)):
        return None
    guard, slopes = zeroed(graph, slopes) or (None, slopes)
    slopes, moves = behind_views(graph, slopes, "cast")
    if not (matmul := graph.made_by(slopes, "matmul")) or not _may_take_tiles(matmul):
        return None
    dy, turned = matmul.operands
    weighing = Weighing.guarded(graph, softmax, undone(moves), turned, guard)
    return None if isinstance(weighing, Declined) else Centre(weighing, dy)
