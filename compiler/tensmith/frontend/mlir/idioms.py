"""Spells two steps of norms and of softmax as the recognition of those expects them."""

from __future__ import annotations

from tensmith.analysis.index_maps import view_source
from tensmith.frontend.graph import Graph
from tensmith.graph.simplify.fold import made_by
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import F32, F64


def mean(g: Graph, total: Value, count: Value) -> Value | None:
    """For `total / count`, if that is a sum of floats over its number of terms."""
    op = made_by(total, "reduce")
    if not op or op["kind"] != "sum" or count.tensor.rank or count not in g.known:
        return None
    x = op.operands[0]
    terms = sizes.product(x.tensor.shape[axis] for axis in op["axes"])
    if x.tensor.element not in (F32, F64) or terms != g.known[count].item():
        return None
    return g.reduce(x, **op.meaning | {"kind": "mean"})


def _traced(x: Value, at: Shape, ranges: Ranges) -> tuple[Value, Shape]:
    """Where an element was before reshapes and transposes."""
    while op := made_by(x, "reshape", "transpose"):
        x, at = op.operands[0], tuple(map(ranges.simplify, view_source(op, at).index))
    return x, at


def less_own_peak(g: Graph, x: Value, peak: Value) -> Value | None:
    """For `x - peak`, if those are the maxima of x's rows, which a vmap has laid out apart."""
    shape, ranges = x.tensor.shape, Ranges()
    if not made_by(peak, "reshape", "transpose") or peak.tensor.shape != (*shape[:-1], 1):
        return None
    at = tuple(0 if size == 1 else sizes.symbol(f"$i{axis}") for axis, size in enumerate(shape))
    for axis, size in enumerate(shape):
        ranges = ranges.below(f"$i{axis}", size)
    source, row = _traced(peak, (*at[:-1], 0), ranges)
    op = made_by(source, "reduce")
    if not op or (op["kind"], op["axes"]) != ("max", (len(row) - 1,)) or not op["keepdims"]:
        return None
    rows = op.operands[0]
    if rows.tensor.shape[-1] != shape[-1]:
        return None
    if _traced(rows, (*row[:-1], at[-1]), ranges) != _traced(x, at, ranges):
        return None
    return g.sub(x, g.reduce(x, kind="max", axes=[len(shape) - 1]))
