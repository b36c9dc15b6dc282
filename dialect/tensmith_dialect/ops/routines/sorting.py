"""Stable sorts and selections. NaN is greater than every number, and -0 equals +0.

The `routine` ops are the steps that `decompose` makes of them. They cut an axis into runs, and
their results hold what is kept of each run, one run after the other.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, INTEGER, POSITIVE, SIZE
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.forms import Routine
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import ROWS, Probe, exact, sizes_of
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.site import Site, normal_axis
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, ORDERED, Array, TensorType
from tensmith_dialect.views import OpBuilder, iota, moved, row_sums, with_shape

from .derivatives import of_sort

# No axis is this long, so a run of this length is the whole axis, and a position fits 32 bits.
WHOLE = 2**32


def kept_of(length: Size, run: int, keep: Size) -> Size:
    """How many of `length` elements are left when each run keeps at most `keep`."""
    if run >= WHOLE or keep == length:
        return keep
    full = length // run
    return full * sizes.minimum(keep, run) + sizes.minimum(length - full * run, keep)


def _length(site: Site) -> Size:
    x = site.tensors[0]
    site.element([x], ORDERED)
    return x.shape[normal_axis(site["axis"], x.rank)]


def _results(site: Site, length: Size, keep: Size, run: int = WHOLE) -> Sequence[TensorType]:
    site.at_least(keep, 0, "k cannot be negative")
    site.at_least(length, keep, "k cannot exceed the length of the axis")
    site.at_least(WHOLE - 1, length, "a sorted axis must be shorter than 2^32")
    x = site.tensors[0]
    shape = list(x.shape)
    shape[site["axis"]] = kept_of(length, run, keep)
    return [x.with_shape(tuple(shape)), TensorType(tuple(shape), I64)]


def _infer_merge(site: Site) -> Sequence[TensorType]:
    (values, indices), reason = site.tensors, "its operands must hold the sorted runs"
    if indices != TensorType(values.shape, I64):
        raise CompileError("it needs an i64 index for each value")
    if site["run"] % site["sorted"]:
        raise CompileError("`run` must be a multiple of `sorted`")
    site.unify(_length(site), kept_of(site["length"], site["sorted"], site["keep"]), reason)
    return _results(site, site["length"], site["keep"], site["run"])


def _first(op: Concrete, x: Array, descending: bool, keep: int, run: int = WHOLE) -> list[Array]:
    """The values that each run along the axis keeps, in order, and their positions."""
    rows = np.moveaxis(x if x.dtype.kind in "iub" else widen(x), op["axis"], -1)
    kept = []
    for start in range(0, max(rows.shape[-1], 1), max(run, 1)):
        part = rows[..., start : start + run]
        if descending:  # ties have to come out by lower index once the order is read backwards
            order = part.shape[-1] - 1 - np.argsort(part[..., ::-1], stable=True)[..., ::-1]
        else:
            order = np.argsort(part, stable=True)
        kept.append(start + order[..., :keep].astype(np.int64))
    order = np.moveaxis(np.concatenate(kept, -1), -1, op["axis"])
    return [np.take_along_axis(x, order, op["axis"]), order]


def _merge(op: Concrete, values: Array, indices: Array) -> list[Array]:
    run = op["run"] // op["sorted"] * min(op["keep"], op["sorted"])
    values, order = _first(op, values, op["descending"], op["keep"], run)
    return [values, np.take_along_axis(indices, order, op["axis"])]


def first_by_counting(
    b: OpBuilder, x: Value, axis: int, descending: bool, keep: Size
) -> list[Value]:
    """An element's place is the number of those that go before it. That takes n^2 steps."""
    rows = moved(b, x, axis, -1)
    *others, length = rows.tensor.shape
    rows = with_shape(b, rows, (sizes.product(others), length))  # the pairs need one more axis
    own, other = (b.graph("unsqueeze", rows, axes=[at]) for at in (-1, -2))
    low, high = (own, other) if descending else (other, own)

    def below(p: Value, q: Value) -> Value:
        less = b.graph("compare", p, q, kind="lt")
        if not x.tensor.element.is_float:
            return less
        is_number = b.graph("not", b.graph("is_nan", p))
        return b.graph("or", less, b.graph("and", is_number, b.graph("is_nan", q)))

    earlier = b.graph("compare", iota(b, (1, length), 1), iota(b, (length, 1), 0), kind="lt")
    before = b.graph("select", earlier, b.graph("not", below(high, low)), below(low, high))
    rank = b.graph("unsqueeze", row_sums(b, b.graph("cast", before, to=I64)), axes=[-2])
    is_there = b.graph("compare", rank, iota(b, (keep, 1), 0), kind="eq")
    order = row_sums(b, b.graph("select", is_there, iota(b, (length,), 0), 0))
    values = b.graph("gather_elements", rows, order, axis=-1)
    return [moved(b, with_shape(b, y, (*others, keep)), -1, axis) for y in (values, order)]


def selection_of(op: Op) -> tuple[bool, Size]:
    """Of a sort or a top-k: whether it descends, and how many elements it keeps."""
    descending = op["descending" if op.name == "graph.sort" else "largest"]
    return descending, op.results[0].tensor.shape[op["axis"]]


def _decompose(b: OpBuilder, op: Op, x: Value) -> list[Value]:
    return first_by_counting(b, x, op["axis"], *selection_of(op))


def _comparisons(op: Op) -> Size:
    """A network compares each element about 8 times for each doubling of what is kept of a run."""
    kept = sizes.minimum(op["keep"], op["run"])
    doublings = kept.bit_length() if isinstance(kept, int) else sizes.rough_log2(kept)
    return op.operands[0].tensor.count * 8 * doublings


_ALONG = {"axis": INTEGER.optional(-1)}
_RUNS = {**_ALONG, "descending": BOOL.optional(False), "keep": SIZE, "run": POSITIVE}

# fmt: off
OPS = (
    Definition("graph.sort",
               "The elements along an axis in order, and the i64 index that each had. Equal ones "
               "come by lower index, whether it is `descending` or not.",
               ("x",), lambda site: _results(site, _length(site), _length(site)),
               lambda op, x: _first(op, x, op["descending"], WHOLE),
               {**_ALONG, "descending": BOOL.optional(False)}, form="composite",
               promises=[exact("merges")], probes=[Probe(["M N"], {}, ROWS[:-2])],
               decompose=_decompose, derivative=of_sort),
    Definition("graph.top_k",
               "The first `k` values and indices of graph.sort: descending if `largest`.",
               ("x",), lambda site: _results(site, _length(site), site["k"]),
               lambda op, x: _first(op, x, op["largest"], op["k"]),
               {"k": SIZE, **_ALONG, "largest": BOOL.optional(True)}, aliases=("graph.topk",),
               form="composite", promises=[exact("merges")],
               probes=[Probe(["N+3 M"], {"axis": 0, "k": 3},
                             sizes_of("MN", (0, 2), (1, 0), (3, 300)))], decompose=_decompose,
               derivative=of_sort),
    Definition("routine.sort_runs",
               "Sorts each `run` elements of an axis, and gives the first `keep` values and "
               "indices of each.",
               ("x",), lambda site: _results(site, _length(site), site["keep"], site["run"]),
               lambda op, x: _first(op, x, op["descending"], op["keep"], op["run"]), _RUNS,
               form="routine", promises=[exact("merges")],
               routine=Routine(_comparisons, prologues=(0,), epilogue=True)),
    Definition("routine.merge_runs",
               "Merges runs of `sorted` elements into longer ones. The result is what "
               "routine.sort_runs would give for an axis of `length`.",
               ("values", "indices"), _infer_merge, _merge,
               {**_RUNS, "length": SIZE, "sorted": POSITIVE}, form="routine",
               promises=[exact("merges")], routine=Routine(_comparisons, epilogue=True)),
)
# fmt: on
