"""Scatters, and the gathers that take an index for each element or a tuple of indices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, INTEGER, SIZE, choice
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.forms import Routine
from tensmith_dialect.numerics import MOVES, Probe, exact
from tensmith_dialect.ops.arithmetic import convert, extremes
from tensmith_dialect.ops.elementwise.pointwise import checked_index
from tensmith_dialect.site import Site, normal_axis
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, INTEGRAL, NARROW, NUMBERS, ORDERED, Array, DType, TensorType

from .index_derivatives import of_gather, of_scatter
from .positions import gather_rows, mean_element, scatter_kind, scatter_rows

_JOINS = ("add", "mul", "max", "min")
_REDUCTION = choice("none", *_JOINS, "mean").optional("none")


def check_indices(site: Site, index: TensorType, extents: Sequence[Size]) -> None:
    """They are integers, and there is something to point at along axes of these extents."""
    if index.element.kind not in INTEGRAL:
        raise CompileError(f"its indices must be integers, not {index.element}")
    for extent in extents:
        reason = "no index is in range for an empty axis"
        site.at_least(extent, sizes.minimum(index.count, 1), reason)


def _check_updates(site: Site, wanted: Shape) -> TensorType:
    """Gives the result's type."""
    x, _, updates = site.tensors
    kind = scatter_kind(site.attributes)
    site.element([x, updates], NUMBERS if kind in ("add", "mul", "mean") else ORDERED)
    reason = f"its updates must have the shape {list(wanted)}, unlike {updates}"
    site.unify_shapes(updates.shape, wanted, reason)
    return x


def _infer_scatter(site: Site) -> TensorType:
    x, index, _ = site.tensors
    axis = normal_axis(site["axis"], x.rank)
    check_indices(site, index, [x.shape[axis]])
    return _check_updates(site, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def _infer_elements(site: Site) -> TensorType:
    x, index = site.tensors[:2]
    axis = normal_axis(site["axis"], x.rank)
    check_indices(site, index, [x.shape[axis]])
    if index.rank != x.rank:
        raise CompileError(f"{x} and its indices, a {index}, differ in rank")
    for other in set(range(x.rank)) - {axis}:
        reason = f"along axis {other} there cannot be more indices than elements"
        site.at_least(x.shape[other], index.shape[other], reason)
    return x.with_shape(index.shape)


def _infer_tuples(site: Site) -> TensorType:
    (x, index), first = site.tensors[:2], site.attributes.get("batch_dims", 0)
    if not 0 <= first < min(x.rank, index.rank):
        raise CompileError(f"{x} and its indices, a {index}, each need an axis after the batch's")
    *outer, length = index.shape
    if not isinstance(length, int) or not 1 <= length <= x.rank - first:
        raise CompileError(
            f"the indices' last axis must have a fixed size from 1 to {x.rank - first}, "
            f"not {length}"
        )
    check_indices(site, index, x.shape[first : first + length])
    for axis in range(first):
        outer[axis] = site.unify(outer[axis], x.shape[axis], "the batch axes must agree")
    return x.with_shape((*outer, *x.shape[first + length :]))


def has_atomic(kind: str, element: DType) -> bool:
    """Whether GPUs have this join, or have it for a wider type, and its order changes no bit."""
    return kind in ("max", "min") or (kind == "add" and element.is_integer)


def _infer_scatter_rows(site: Site) -> TensorType:
    x, index, updates = site.tensors
    if index.rank != 2 or updates.rank != 3:
        raise CompileError("its indices need two axes, and its updates three")
    check_indices(site, index, [site["rows"]])
    if site["atomic"] and not (has_atomic(site["kind"], x.element) and x.element.bits >= 32):
        raise CompileError(f"there is no exact atomic {site['kind']} of {x.element}")
    batch, _, width = updates.shape
    if index.shape[0] != 1:
        site.unify(index.shape[0], batch, "it needs one list of indices, or one for each matrix")
    reason = f"{x} must hold {batch} matrices of {site['rows']} x {width}"
    site.unify(x.count, batch * site["rows"] * width, reason)
    return _check_updates(site, (batch, index.shape[1], width))


def take(op: Concrete, x: Array, index: Array) -> Array:
    return np.asarray(np.take(x, checked_index(index, x.shape[op["axis"]]), op["axis"]))


def _elements(op: Concrete, x: Array, index: Array) -> Array:
    where: list[Array] = list(np.indices(index.shape, sparse=True))
    where[op["axis"]] = checked_index(index, x.shape[op["axis"]])
    return np.asarray(x[tuple(where)])


def _tuples(op: Concrete, x: Array, index: Array) -> Array:
    first = op.attributes.get("batch_dims", 0)
    batch = np.indices(index.shape[:-1], sparse=True)[:first]
    parts = (checked_index(index[..., n], x.shape[first + n]) for n in range(index.shape[-1]))
    return np.asarray(x[*batch, *parts])


def _scattered(op: Concrete, x: Array, targets: Array, updates: Array) -> Array:
    """Each update goes to the element of x whose row-major number is its target."""
    kind, targets, updates = scatter_kind(op.attributes), targets.ravel(), updates.ravel()
    wide = np.dtype(np.float32) if op.element in NARROW and kind != "replace" else x.dtype
    if kind == "mean" and op.element.is_integer:
        wide = mean_element(op.element).dtype
    result, updates = x.astype(wide).flatten(), updates.astype(wide)

    def joined(join: np.ufunc, table: Array, new: Array) -> Array:
        join.at(table := table.copy(), targets, new)
        return table

    if kind == "replace":
        written, from_the_end = np.unique(targets[::-1], return_index=True)
        result[written] = updates[::-1][from_the_end]
    elif kind == "mean":
        np.add.at(result, targets, updates)
        counts = (1 + np.bincount(targets, minlength=x.size)).astype(wide)
        result = result / counts if op.element.is_float else result // counts
    elif kind in ("max", "min"):
        result = extremes(kind, joined, result, updates)
    else:
        result = joined(np.add if kind == "add" else np.multiply, result, updates)
    return convert(result.reshape(x.shape), op.element)


def _numbered(x: Array) -> Array:
    return np.arange(x.size).reshape(x.shape)


def _scatter_rows(op: Concrete, x: Array, index: Array, updates: Array) -> Array:
    batch, _, width = updates.shape
    matrices = _numbered(x).reshape(batch, op["rows"], width)
    targets = matrices[np.arange(batch)[:, None], checked_index(index, op["rows"])]
    return _scattered(op, x, targets, updates)


_SCATTERING = ("x", "index", "updates")
_IN_ORDER, _INDEX = [exact("in_order")], {1: I64}

# fmt: off
_scatter = partial(Definition, form="composite", promises=_IN_ORDER, decompose=scatter_rows,
                   derivative=of_scatter,
                   keeps_narrow=lambda op: scatter_kind(op.attributes) == "replace")
OPS = (
    Definition("graph.gather_elements",
               "NumPy's take_along_axis, without broadcasting: each index selects a position "
               "along `axis`, at its own coordinates on the other axes.",
               ("x", "index"), _infer_elements, _elements, {"axis": INTEGER.optional(0)},
               form="composite", promises=[MOVES], derivative=of_gather,
               probes=[Probe(["M+3 N", "M N"], elements=_INDEX)], decompose=gather_rows),
    Definition("graph.gather_nd",
               "The slices that the tuples along the indices' last axis point at. The first "
               "`batch_dims` axes are shared, and a tuple indexes the axes after them.",
               ("x", "index"), _infer_tuples, _tuples, {"batch_dims": INTEGER.optional(0)},
               form="composite", promises=[MOVES], derivative=of_gather,
               probes=[Probe(["M+3 3 2", "N 2"], elements=_INDEX)], decompose=gather_rows),
    _scatter("graph.scatter",
             "x, with the updates applied to the slices that graph.gather would take. Repeated "
             "indices apply in their order. A mean counts x's own element, and rounds integers "
             "down.", _SCATTERING, _infer_scatter,
             lambda op, x, i, new: _scattered(op, x, take(op, _numbered(x), i), new),
             {"kind": choice(*_JOINS, "replace", "mean"), "axis": INTEGER.optional(0)},
             literals={1: I64},
             probes=[Probe(["4 N", "M", "M N"], {"kind": kind}, elements=_INDEX)
                     for kind in ("add", "max")]),
    _scatter("graph.scatter_elements",
             "As graph.scatter, at the elements that graph.gather_elements would take.",
             _SCATTERING, lambda site: _check_updates(site, _infer_elements(site).shape),
             lambda op, x, i, new: _scattered(op, x, _elements(op, _numbered(x), i), new),
             {"axis": INTEGER.optional(0), "reduction": _REDUCTION},
             probes=[Probe(["M 3", "M N", "M N"], {"axis": 1}, elements=_INDEX)]),
    _scatter("graph.scatter_nd",
             "As graph.scatter, at the slices that graph.gather_nd would take.", _SCATTERING,
             lambda site: _check_updates(site, _infer_tuples(site).shape),
             lambda op, x, i, new: _scattered(op, x, _tuples(op, _numbered(x), i), new),
             {"reduction": _REDUCTION},
             probes=[Probe(["3 4 N", "M 2", "M N"], {"reduction": "mul"}, elements=_INDEX)]),
    Definition("routine.scatter",
               "What every scatter becomes. x, of any shape, is taken as B matrices of `rows` x W, "
               "the indices are [B, E] or [1, E], and the updates [B, E, W]. `sorted` promises "
               "that each list of indices ascends from 0. With `atomic`, threads may apply the "
               "updates in any order, which must change no bit.",
               _SCATTERING, _infer_scatter_rows, _scatter_rows,
               {"kind": choice(*_JOINS, "replace"), "rows": SIZE, "sorted": BOOL.optional(False),
                "atomic": BOOL.optional(False)},
               form="routine", promises=_IN_ORDER,
               routine=Routine(lambda op: op.operands[2].tensor.count, prologues=(1, 2), into=0)),
)
# fmt: on
