"""Ops that move elements without computing. In a kernel they become index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, INTEGER, INTEGERS, POSITIVE, SIZES, choice
from tensmith_dialect.backward import Backward, Share
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.limits import MAX_RESULTS
from tensmith_dialect.numerics import MOVES, PLAIN, Probe, by_choice
from tensmith_dialect.site import Site, normal_axes, normal_axis
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, Array, TensorType
from tensmith_dialect.views import OpBuilder

from . import view_derivatives as back
from .index_derivatives import of_gather
from .indexing import check_indices, take
from .slices import slice_derivative, slice_strides, sliced, sliced_index


def _infer_reshape(site: Site) -> TensorType:
    (x,) = site.tensors
    shape: list[Size] = list(site["shape"])
    declared = site.declared_tensor().shape if site.declared else ()
    for axis, size in enumerate(shape):
        # As in ONNX, 0 copies the operand's size. A result type that says 0 means 0.
        if size == 0 and not site["allowzero"] and declared[axis : axis + 1] != (0,):
            shape[axis] = x.shape[normal_axis(axis, x.rank)]
    if shape.count(-1) > 1:
        raise CompileError("only one size can be -1")
    if -1 in shape:
        known = sizes.product(size for size in shape if size != -1)
        if known == 0:
            raise CompileError("-1 is ambiguous beside a size of 0")
        shape[shape.index(-1)] = sizes.floordiv(x.count, known)
    for size in shape:
        site.at_least(size, 0, "a size cannot be negative")
    reason = f"{list(x.shape)} and {shape} must have as many elements"
    site.unify(x.count, sizes.product(shape), reason)
    return x.with_shape(tuple(shape))


def _infer_squeeze(site: Site) -> TensorType:
    (x,) = site.tensors
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = ones if site["axes"] is None else normal_axes(site["axes"], x.rank)
    for axis in axes:
        site.unify(x.shape[axis], 1, f"axis {axis} must have size 1")
    return x.with_shape(tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


def _infer_unsqueeze(site: Site) -> TensorType:
    (x,) = site.tensors
    rank = x.rank + len(site["axes"])
    axes, rest = normal_axes(site["axes"], rank), iter(x.shape)
    return x.with_shape(tuple(1 if axis in axes else next(rest) for axis in range(rank)))


def _infer_flatten(site: Site) -> TensorType:
    (x,) = site.tensors
    axis = x.rank if site["axis"] == x.rank else normal_axis(site["axis"], x.rank)
    return x.with_shape((sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


def permutation(attributes: Attributes, rank: int) -> tuple[int, ...]:
    if attributes["perm"] is None:
        return tuple(reversed(range(rank)))
    if len(attributes["perm"]) != rank:
        raise CompileError(f"'perm' must list all {rank} axes")
    return normal_axes(attributes["perm"], rank)


def _infer_transpose(site: Site) -> TensorType:
    (x,) = site.tensors
    return x.with_shape(tuple(x.shape[axis] for axis in permutation(site.attributes, x.rank)))


def _transposed_index(op: Op, index: Shape) -> Shape:
    order = permutation(op.attributes, len(index))
    return tuple(index[order.index(axis)] for axis in range(len(index)))


def broadcast_index(index: Sequence[Size], shape: Shape) -> Shape:
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else at for at, size in zip(trailing, shape, strict=True))


def _infer_broadcast(site: Site) -> TensorType:
    (x,) = site.tensors
    shape = site.declared_tensor().shape if site["shape"] is None else site["shape"]
    for size in shape:
        site.at_least(size, 0, "a size cannot be negative")
    return x.with_shape(site.broadcast(shape, x.shape))


def _infer_split(site: Site) -> list[TensorType]:
    (x,) = site.tensors
    axis = normal_axis(site["axis"], x.rank)
    parts, count = site["split"], site["num_outputs"]
    if (parts is None) == (count is None) or not (parts or (count or 0) > 0):
        raise CompileError("it needs either the sizes in 'split' or a positive 'num_outputs'")
    if parts is None:
        if count > MAX_RESULTS:
            raise CompileError(f"it gives at most {MAX_RESULTS} results")
        each = sizes.ceildiv(x.shape[axis], count)
        parts = [each] * (count - 1) + [x.shape[axis] - each * (count - 1)]
    for part in parts:
        site.at_least(part, 0, "a part cannot have a negative size")
    site.unify(sizes.total(parts), x.shape[axis], "the parts must add up to the axis")
    return [x.with_shape((*x.shape[:axis], part, *x.shape[axis + 1 :])) for part in parts]


def _split(op: Concrete, x: Array) -> list[Array]:
    ends = np.cumsum([type.concrete_shape()[op["axis"]] for type in op.types])
    return np.split(x, ends[:-1], op["axis"])


def _infer_concat(site: Site) -> TensorType:
    first, *rest = site.tensors
    site.element(site.tensors)
    axis, shape = normal_axis(site["axis"], first.rank), list(first.shape)
    for other in rest:
        if other.rank != first.rank:
            raise CompileError(f"{first} and {other} differ in rank")
        reason = f"{first} and {other} may differ only along axis {axis}"
        shape = [
            a + b if position == axis else site.unify(a, b, reason)
            for position, (a, b) in enumerate(zip(shape, other.shape, strict=True))
        ]
    return first.with_shape(tuple(shape))


def pad_widths(attributes: Attributes, rank: int) -> list[tuple[Any, Any]]:
    """(before, after) for every axis."""
    axes = range(rank) if attributes["axes"] is None else normal_axes(attributes["axes"], rank)
    pads = attributes["pads"]
    if len(pads) != 2 * len(axes):
        raise CompileError(f"'pads' needs {2 * len(axes)} sizes: all the starts, then all the ends")
    widths = [(0, 0)] * rank
    for position, axis in enumerate(axes):
        widths[axis] = (pads[position], pads[position + len(axes)])
    return widths


def _infer_pad(site: Site) -> TensorType:
    x, *fill = site.tensors
    site.element(site.tensors)
    if fill and (fill[0].rank != 0 or site["mode"] != "constant"):
        raise CompileError('a fill value must have rank 0, and goes only with mode = "constant"')
    shape = []
    for size, (before, after) in zip(x.shape, pad_widths(site.attributes, x.rank), strict=True):
        shape.append(before + size + after)
        site.at_least(shape[-1], 0, "negative pads cannot remove more than there is")
        if site["mode"] != "constant" and (before, after) != (0, 0):
            least = 0 if before + after == 0 else 1
            site.at_least(size, least, "an empty axis has no element to repeat")
    return x.with_shape(tuple(shape))


def _pad(op: Concrete, x: Array, fill: Array | None = None) -> Array:
    widths = pad_widths(op.attributes, x.ndim)
    if not widths:
        return x
    grown = [(max(before, 0), max(after, 0)) for before, after in widths]
    if op["mode"] == "constant" or not x.size:
        shape = [size + sum(width) for size, width in zip(x.shape, grown, strict=True)]
        padded = np.full(shape, np.zeros((), x.dtype) if fill is None else fill)
        padded[tuple(slice(w[0], w[0] + n) for w, n in zip(grown, x.shape, strict=True))] = x
    else:
        padded = np.pad(x, grown, op["mode"])
    starts = [max(-before, 0) for before, _ in widths]
    return padded[tuple(slice(at, at + n) for at, n in zip(starts, op.shape, strict=True))]


def _pad_derivative(d: Backward, x: Value, *fill: Value) -> Sequence[Share]:
    return back.of_pad(d, x, pad_widths(d.op.attributes, x.tensor.rank))


def _infer_frame(site: Site) -> TensorType:
    (x,) = site.tensors
    axis = normal_axis(site["axis"], x.rank)
    room = x.shape[axis] - (site["size"] - 1) * site["dilation"] - 1
    site.at_least(room, 0, "a frame must fit in its axis")
    frames = room // site["step"] + 1
    return x.with_shape((*x.shape[:axis], frames, site["size"], *x.shape[axis + 1 :]))


def _frame(op: Concrete, x: Array) -> Array:
    axis = op["axis"] % x.ndim
    frame, tap = np.indices(op.shape[axis : axis + 2])
    return np.asarray(np.take(x, frame * op["step"] + tap * op["dilation"], axis))


def _framed_index(op: Op, index: Shape) -> Shape:
    axis = op["axis"] % op.operands[0].tensor.rank
    at = index[axis] * op["step"] + index[axis + 1] * op["dilation"]
    return (*index[:axis], at, *index[axis + 2 :])


def _infer_gather(site: Site) -> TensorType:
    x, index = site.tensors
    axis = normal_axis(site["axis"], x.rank)
    check_indices(site, index, [x.shape[axis]])
    shape: Shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return x.with_shape(shape)


def _reshaped(op: Concrete, x: Array) -> Array:
    return x.reshape(op.shape)


def _split_by_crops(b: OpBuilder, op: Op, x: Value) -> list[Value]:
    parts, axis = [], op["axis"] % x.tensor.rank
    start: sizes.Size = 0
    for result in op.results:
        end = start + result.tensor.shape[axis]
        # Negative pads crop, and keep the part's size as it is spelled.
        pads = [-start, end - x.tensor.shape[axis]]
        parts.append(b.graph("pad", x, axes=[axis], pads=pads))
        start = end
    return parts


_AXES = INTEGERS.optional()
_MODES = dict.fromkeys(("constant", "edge", "reflect", "wrap"), MOVES)
_moving = partial(Definition, promises=[MOVES])
_reshaping = partial(_moving, form="reshape", derivative=back.of_reshape)

# fmt: off
OPS = (
    _reshaping("graph.reshape", "Another shape. A -1 is inferred, and a 0 keeps the old size.",
               ("x",), _infer_reshape, _reshaped,
               {"shape": SIZES, "allowzero": BOOL.optional(False)},
               probes=[Probe(["M N"], {"shape": ["N", "M"]})]),
    _reshaping("graph.squeeze", "Drops axes of size 1.", ("x",), _infer_squeeze, _reshaped,
               {"axes": _AXES}, probes=[Probe(["M 1 N"], {"axes": [1]})]),
    _reshaping("graph.unsqueeze", "Inserts axes of size 1.", ("x",), _infer_unsqueeze, _reshaped,
               {"axes": INTEGERS}, probes=[Probe(["M N"], {"axes": [1]})]),
    _reshaping("graph.flatten", "A matrix whose rows are the axes before `axis`.", ("x",),
               _infer_flatten, _reshaped, {"axis": INTEGER.optional(1)}, probes=[Probe(["M N 2"])]),
    _moving("graph.transpose", "Permutes the axes; by default it reverses them.", ("x",),
            _infer_transpose, lambda op, x: np.transpose(x, op["perm"]), {"perm": _AXES},
            form="transpose", source_index=_transposed_index, probes=[Probe(["M N"])],
            derivative=back.of_transpose),
    _moving("graph.broadcast", "Repeats along new leading axes and axes of size 1.", ("x",),
            _infer_broadcast, lambda op, x: np.broadcast_to(x, op.shape),
            {"shape": SIZES.optional()}, aliases=("graph.expand", "graph.broadcast_to"),
            form="view", probes=[Probe(["M 1 N"], {"shape": ["M", 3, "N"]})],
            derivative=back.of_copy,
            source_index=lambda op, index: broadcast_index(index, op.operands[0].tensor.shape)),
    _moving("graph.slice",
            "Python's slices. Numbers are clamped; a symbolic bound must lie inside its axis.",
            ("x",),
            lambda site: site.tensors[0].with_shape(tuple(s.count for s in slice_strides(site))),
            sliced, {"starts": SIZES, "ends": SIZES, "axes": _AXES, "steps": _AXES}, form="view",
            source_index=sliced_index, derivative=slice_derivative,
            probes=[Probe(["M N"], {"starts": [1, -1], "ends": [99, -99], "steps": [2, -3]})]),
    _moving("graph.split", "Cuts an axis into parts, one result each.", ("x",), _infer_split,
            _split, {"axis": INTEGER.optional(0), "split": SIZES.optional(),
                     "num_outputs": INTEGER.optional()}, form="composite",
            probes=[Probe(["M N+2"], {"axis": 1, "split": [2, "N"]})], decompose=_split_by_crops,
            derivative=back.of_split),
    _moving("graph.concat", "Joins tensors along an axis.", ("first", "rest*"), _infer_concat,
            lambda op, *parts: np.concatenate(parts, op["axis"]), {"axis": INTEGER},
            aliases=("graph.concatenate",), form="piecewise", derivative=back.of_concat,
            probes=[Probe(["M N", "M 3", "M N"], {"axis": 1})]),
    Definition("graph.pad", "Pads by all the starts, then all the ends. A negative pad crops.",
               ("x", "fill?"), _infer_pad, _pad,
               {"pads": SIZES, "axes": _AXES, "mode": choice(*_MODES).optional("constant")},
               form="piecewise", promises=by_choice("mode", _MODES),
               derivative=_pad_derivative,
               probes=[Probe(["M N"], {"pads": [1, 9, 2, 0]}, PLAIN[1:])]),
    _moving("graph.frame",
            "Overlapping windows: an axis becomes [frames, size], and frame f has the elements "
            "f * step + t * dilation.", ("x",), _infer_frame, _frame,
            {"axis": INTEGER.optional(-1), "size": POSITIVE, "step": POSITIVE.optional(1),
             "dilation": POSITIVE.optional(1)}, form="view", source_index=_framed_index,
            derivative=back.of_frame,
            probes=[Probe(["M N+4"], {"size": 3, "step": 2, "dilation": 2})]),
    _moving("graph.gather", "NumPy's take. An index out of range fails the call.", ("x", "index"),
            _infer_gather, take, {"axis": INTEGER.optional(0)}, aliases=("graph.take",),
            literals={1: I64}, form="gather", probes=[Probe(["M+3 N", "N"], elements={1: I64})],
            derivative=of_gather),
    _moving("graph.materialize", "Its operand, stored in memory: fusion stops here.", ("x",),
            lambda site: site.tensors[0], lambda op, x: x, form="store", probes=[Probe(["M N"])],
            derivative=back.of_copy),
)
# fmt: on
RESHAPES = tuple(op.name for op in OPS if op.form == "reshape")
# Each element of the operand is in the result exactly once.
BIJECTIONS = (*RESHAPES, *(op.name for op in OPS if op.form == "transpose"))
VIEWS = (*BIJECTIONS, *(op.name for op in OPS if op.form == "view"))
