"""The distinct elements or slices. All NaNs count as one value, and so do -0 and +0.

A stable sort puts equal ones side by side, with the earliest first. A compaction finds where each
run starts, and all four results follow from those places.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL
from tensmith_dialect.backward import Backward
from tensmith_dialect.definition import Concrete
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import Probe, exact
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.ops.movement.index_derivatives import added_at
from tensmith_dialect.site import Site
from tensmith_dialect.types import I32, I64, ORDERED, Array, TensorType
from tensmith_dialect.views import OpBuilder, cast, iota, moved, shown_below, with_shape

from .compaction import AXIS, along, binding_op, bound_size, compacted, flat, size_of, taken


def _infer(site: Site) -> list[TensorType]:
    element, (shape, axis) = site.element(site.tensors, ORDERED), along(site)
    size = bound_size(site, axis)
    site.at_least(2**32 - 1, shape[axis], "a sorted axis must be shorter than 2^32")
    values = TensorType((*shape[:axis], size, *shape[axis + 1 :]), element)
    return [values, *(TensorType((n,), I64) for n in (size, shape[axis], size))]


def _reference(op: Concrete, x: Array) -> list[Array]:
    x, axis = (x.ravel(), 0) if op["axis"] is None else (x, op["axis"])
    # Ranks compare as the elements do, and hold no NaN, which NumPy joins only in a flat array.
    ranks = np.unique(x if x.dtype.kind in "iub" else widen(x), return_inverse=True)[1]
    slices = np.moveaxis(ranks.reshape(x.shape), axis, 0)
    rows = slices.reshape(len(slices), slices[:1].size)
    rows = np.pad(rows, [(0, 0), (0, 1)])  # so that empty slices are equal too
    first, inverse, counts = np.unique(rows, True, True, True, axis=0)[1:]
    order = np.arange(len(first)) if op["sorted"] else np.argsort(first)
    lists = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return [np.take(x, first[order], axis), *(each.astype(np.int64) for each in lists)]


def _sorted_rows(b: OpBuilder, rows: Value) -> tuple[Value, Value]:
    """In lexicographic order, by a stable sort for each column from the last to the first."""
    count, width = rows.tensor.shape
    if width == 1:
        values, order = b.create("graph.sort", [rows], {"axis": 0}).results
        return values, flat(b, order)

    def by_column(step: Value, order: Value) -> list[Value]:
        column = taken(b, rows, b.graph("sub", b.graph("size", of=width - 1), step), 1)
        return [taken(b, order, b.create("graph.sort", [taken(b, column, order)]).results[1])]

    order = iota(b, (count,), 0)
    if width != 0:
        (order,) = b.repeat(width, [order], by_column)
    return taken(b, rows, order), order


def _starts_a_run(b: OpBuilder, rows: Value) -> Value:
    previous = b.graph("pad", rows, axes=[0], pads=[1, 0])
    previous = b.graph("slice", previous, axes=[0], starts=[0], ends=[rows.tensor.shape[0]])
    differs = b.graph("compare", rows, previous, kind="ne")
    if rows.tensor.element.is_float:
        both = b.graph("and", b.graph("is_nan", rows), b.graph("is_nan", previous))
        differs = b.graph("and", differs, b.graph("not", both))
    if rows.tensor.shape[1] != 1:
        differs = b.graph("reduce", cast(b, differs, I32), kind="max", axes=[1])
        differs = b.graph("compare", differs, 0, kind="gt")
    is_first = b.graph("compare", iota(b, rows.tensor.shape[:1], 0), 0, kind="eq")
    return b.graph("or", flat(b, differs), is_first)


def _placed(b: OpBuilder, values: Value, permutation: Value) -> Value:
    (count,) = values.tensor.shape
    blank = b.graph("broadcast", b.scalar(0, I64), shape=[count])
    return b.graph("scatter", blank, shown_below(b, permutation, count), values, kind="replace")


def _decompose(b: OpBuilder, op: Op, x: Value) -> Sequence[Value]:
    x, axis = (flat(b, x), 0) if op["axis"] is None else (x, op["axis"])
    slices, size = moved(b, x, axis, 0), size_of(op)
    count, *rest = slices.tensor.shape
    rows, order = _sorted_rows(b, with_shape(b, slices, (count, sizes.product(rest))))
    heads = _starts_a_run(b, rows)
    starts = compacted(b, heads, size)
    ends = b.graph("pad", starts, b.graph("size", of=count), pads=[0, 1])
    counts = b.graph("sub", b.graph("slice", ends, starts=[1], ends=[size + 1]), starts)
    runs = b.graph("sub", b.graph("scan", cast(b, heads, I64), kind="sum"), 1)
    first = taken(b, order, starts)
    if not op["sorted"]:
        first, by_appearance = b.create("graph.sort", [first]).results
        counts = taken(b, counts, by_appearance)
        runs = taken(b, _placed(b, iota(b, (size,), 0), by_appearance), runs)
    return [taken(b, x, first, axis), first, _placed(b, runs, order), counts]


def _derivative(d: Backward, x: Value) -> Value:
    """Of equal elements, the first gets it all."""
    type = x.tensor.with_shape((x.tensor.count,)) if d["axis"] is None else x.tensor
    share = added_at(d.b, "scatter", type, d.results[1], d.cotangent, axis=d["axis"])
    return with_shape(d.b, share, x.tensor.shape)


# fmt: off
OPS = (
    binding_op("unique",
               "The distinct slices along an axis, or else the distinct elements: ascending if "
               "`sorted`, or in order of appearance. It also gives each one's first index, the "
               "inverse indices and the counts, in i64.",
               "x", _infer, _reference, attributes={**AXIS, "sorted": BOOL.optional(True)},
               promises=[exact("merges")], decompose=_decompose, derivative=_derivative,
               probes=[Probe(["M N"], {"binds": ["K"]})]),
)
# fmt: on
