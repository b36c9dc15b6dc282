"""Finds a reduction under a triangular mask, which takes N * N steps, and scans in N.

    y[j] = reduce over k of (x[k] where k <= j, else the identity)   becomes   y = scan(x)

The mask may multiply x, select from it or be added to it, and a matmul is a product and a sum. With
k < j the scan is exclusive, and with k >= j or k > j it runs in reverse.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

from tensmith.analysis.masks import MAX_SIDE, Diagonals, diagonals_of
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.reductions.reduction import identity, reduced_axes
from tensmith_dialect.ops.reductions.scan import SCAN_KINDS
from tensmith_dialect.sizes import Shape

from .licensed import Declined, Graph, Match, Rebuilder, define_rewrite

_SETTING = "prefix-scan"


@dataclass(frozen=True)
class _Triangle:
    exclusive: bool
    reverse: bool

    def scan(self, b: Rebuilder, x: Value, kind: str, axis: int) -> Value:
        return b.graph("scan", x, kind=kind, axis=axis, **vars(self))

    def remark(self, kind: str) -> str:
        which = ("inclusive", "exclusive")[self.exclusive], ("prefix", "suffix")[self.reverse]
        return f"a {kind} under a triangular mask became an {' '.join(which)} scan"


def _triangle(
    mask: Diagonals, shape: Shape, summed: int, keep: float, drop: float
) -> _Triangle | Declined:
    """The scan that a mask of this shape stands for, if it holds `keep` and `drop` alone."""
    side, other = (shape[axis] for axis in mask.axes)
    if side != other:
        return Declined(f"the mask is {side} by {other}, not square")
    # Along the summed index less the result's.
    runs = mask.runs(summed, max(side - 1, 1) if isinstance(side, int) else MAX_SIDE)
    if odd := [value for _, value in runs if value not in (keep, drop)]:
        return Declined(f"the mask holds {odd[0]}, not only {keep:g} and {drop:g}")
    changes = [start for (_, before), (start, value) in pairwise(runs) if value != before]
    if len(changes) != 1:
        return Declined(f"the mask is {'a band' if changes else 'uniform'}, not a triangle")
    reverse = bool(runs[-1][1] == keep)
    edge = changes[0] if reverse else 1 - changes[0]
    if edge not in (0, 1):
        return Declined("the triangle is shifted off the main diagonal")
    return _Triangle(exclusive=edge == 1, reverse=reverse)


def _broadcast_as(b: Rebuilder, y: Value, like: Value) -> Value:
    return y if y.type == like.type else b.graph("broadcast", y, shape=like.tensor.shape)


def _matmul(graph: Graph, op: Op) -> Match | Declined | None:
    if op.name != "graph.matmul":
        return None
    declined = None
    for (x, ones), summed in ((op.operands, -2), (op.operands[::-1], -1)):
        if not (mask := diagonals_of(ones)):
            continue
        axis = -2 if summed == -1 and x.tensor.rank > 1 else -1
        found = _triangle(mask, ones.tensor.shape, summed, 1, 0)
        if mask.axes != (-2, -1):
            found = Declined("the mask's triangle does not lie in the axes of the matrix")
        elif x.tensor.element is not op.result.tensor.element:
            found = Declined("the product has another element type than its operands")
        elif x.tensor.shape[axis] != ones.tensor.shape[summed]:
            found = Declined("the mask is not known to be as long as the axis that is summed")
        if isinstance(found, _Triangle):
            return _scan_as_product(op, found, x, axis)
        declined = declined or found
    return declined


def _scan_as_product(op: Op, triangle: _Triangle, x: Value, axis: int) -> Match:
    def build(b: Rebuilder) -> Value:
        return _broadcast_as(b, triangle.scan(b, x, "sum", axis), op.result)

    return Match(_SETTING, triangle.remark("sum"), build)


def _reduction(graph: Graph, op: Op) -> Match | Declined | None:
    if op.name != "graph.reduce":
        return None
    if not (masking := graph.made_by(op.operands[0], "mul", "add", "select")):
        return None
    places = ((0, 1), (0, 2)) if masking.name == "graph.select" else ((0, 1), (1, 0))
    found = [_masked(graph, op, masking, *place) for place in places]
    return next((x for x in found if isinstance(x, Match)), None) or next(filter(None, found), None)


def _neutral_values(
    graph: Graph, kind: str, masking: Op, x_at: int
) -> tuple[float, float] | Declined:
    """What the mask has to hold for a term to count as it is, and for it not to count."""
    nothing = identity(kind, masking.result.tensor.element)
    match masking.name:
        case "graph.mul" if kind == "sum":
            return 1, 0
        case "graph.add" if math.isinf(nothing):
            return 0, nothing
        case "graph.select" if graph.number_in(masking.operands[3 - x_at]) == nothing:
            return (1, 0) if x_at == 1 else (0, 1)
        case "graph.select":
            return Declined(f"the fill value is not {nothing}, which a {kind} would ignore")
    return Declined(f"{masking.name} with a mask leaves no term out of this {kind}")


def _masked(graph: Graph, op: Op, masking: Op, mask_at: int, x_at: int) -> Match | Declined | None:
    if not (mask := diagonals_of(masking.operands[mask_at])):
        return None
    x, shape, kind = masking.operands[x_at], masking.result.tensor.shape, op["kind"]
    while view := graph.made_by(x, "broadcast"):
        x = view.operands[0]
    rank = len(shape)
    own = (1,) * (rank - x.tensor.rank) + x.tensor.shape
    varying = [axis for axis in mask.axes if own[axis] != 1]
    if len(varying) != 1:
        return None  # a fill value, or terms that differ for each result, as attention's scores do
    (summed,), (result,) = varying, set(mask.axes).difference(varying)
    if reduced_axes(op.attributes, rank) != (rank + summed,):
        return Declined(
            "the reduction is not over the one axis that the mask and its operand share"
        )
    if kind not in SCAN_KINDS:
        return Declined(f"there is no scan for a {kind}")
    if own[summed] != masking.operands[mask_at].tensor.shape[summed]:
        return Declined("the mask is not known to be as long as the axis that is reduced")
    neutral = _neutral_values(graph, kind, masking, x_at)
    if isinstance(neutral, Declined):
        return neutral
    triangle = _triangle(mask, masking.operands[mask_at].tensor.shape, summed, *neutral)
    if isinstance(triangle, Declined):
        return triangle

    def build(b: Rebuilder) -> Value:
        # x is 1 long on the result's axis, so a transpose puts the scan there.
        order = list(range(rank))
        order[summed], order[result] = order[result], order[summed]
        missing = [*range(rank - x.tensor.rank)]
        y = b.graph("unsqueeze", x, axes=missing) if missing else x
        y = b.graph("transpose", triangle.scan(b, y, kind, summed), perm=order)
        y = y if op["keepdims"] else b.graph("squeeze", y, axes=[summed])
        return _broadcast_as(b, y, op.result)

    return Match(_SETTING, triangle.remark(kind), build)


prefix_scan = define_rewrite(
    _SETTING, "Turns a reduction under a triangular mask into `graph.scan`.", _matmul, _reduction
)
