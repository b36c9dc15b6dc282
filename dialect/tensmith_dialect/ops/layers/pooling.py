"""Pooling, and batch norm: the ops on images that treat each channel by itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, FLOAT
from tensmith_dialect.backward import THROUGH_PARTS, Backward
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.numerics import IMAGES, ErrorModel, Probe, Promise, exact, finite_magnitude
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.reductions.reduction import identity, reduce_rows
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.site import Site
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import FLOATS, NUMBERS, Array, Kind, TensorType, float_for
from tensmith_dialect.views import OpBuilder, cast, padded, per_channel

from .convolution import WINDOWED, algorithm_of
from .window_derivatives import of_max_pool
from .windows import Window, stated_window

# Storing a vector and loading it again takes about as long as so many maxima.
_STEPS_PER_PASS = 8


def rounds_up(attributes: Attributes) -> bool:
    return bool(attributes["ceil_mode"]) and attributes["auto_pad"] == "NOTSET"


def _infer_pool(site: Site) -> TensorType:
    (x,) = site.tensors
    site.element([x], FLOATS if "count_include_pad" in site.attributes else NUMBERS)
    if not 3 <= x.rank <= 5:
        raise CompileError("it takes a batch of 1-D to 3-D images")
    window, counts = stated_window(site.attributes, x.shape), []
    if any(pad >= n for pad, n in zip(site["pads"] or (), window.spans * 2, strict=False)):
        raise CompileError("a pad must be shorter than the window")
    axes = zip(x.shape[2:], window.room(x.shape), window.strides, window.before, strict=True)
    for n, room, stride, before in axes:
        overhang = stride - 1 if rounds_up(site.attributes) else 0
        site.at_least(n, 1, "an image cannot be empty")
        site.at_least(room + overhang, 0, "the window must fit in the padded image")
        # No window starts in the padding at the end.
        last = sizes.minimum(room + overhang, n + before - 1) if overhang else room
        counts.append(last // stride + 1)
    return x.with_shape((*x.shape[:2], *map(Ranges().simplify, counts)))


def _windows(op: Concrete, x: Array, window: Window, fill: float) -> Array:
    """Each result's taps, along a last axis."""
    ends = [after + stride for after, stride in zip(window.after, window.strides, strict=True)]
    widths = [(0, 0), (0, 0), *zip(window.before, ends, strict=True)]
    x = np.pad(x, widths, constant_values=np.array(fill, x.dtype))
    taps = itertools.product(*map(range, window.taps))
    return np.stack([x[:, :, *window.reach(tap, op.shape[2:])] for tap in taps], -1)


def _max_pool(op: Concrete, x: Array) -> Array:
    rows = _windows(op, x, stated_window(op.attributes, x.shape), identity("max", op.element))
    return convert(reduce_rows("max", rows, op.element), op.element)


def _average_pool(op: Concrete, x: Array) -> Array:
    window, counted = stated_window(op.attributes, x.shape), np.ones((1, 1, *x.shape[2:]))
    total = _windows(op, widen(x), window, 0).sum(-1)
    if op["count_include_pad"]:
        widths = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
        counted, zeros = np.pad(counted, widths, constant_values=1), (0,) * len(window.taps)
        window = replace(window, before=zeros, after=zeros)
    return convert(total / _windows(op, counted, window, 0).sum(-1), op.element)


def _infer_global_pool(site: Site, kinds: tuple[Kind, ...]) -> TensorType:
    (x,) = site.tensors
    site.element([x], kinds)
    if x.rank < 3:
        raise CompileError("it takes a batch of images")
    return x.with_shape((*x.shape[:2], *[1] * (x.rank - 2)))


def _global_pool(op: Concrete, x: Array, kind: str) -> Array:
    length = math.prod(x.shape[2:])
    total = reduce_rows(kind, x.reshape(*op.shape, length), op.element)
    return convert(total / np.float64(length) if kind == "sum" else total, op.element)


def _infer_batch_norm(site: Site) -> TensorType:
    x, *vectors = site.tensors
    site.element(site.tensors, FLOATS)
    if x.rank < 2 or any(vector.rank != 1 for vector in vectors):
        raise CompileError("it takes a batch with channels, and four vectors")
    for vector in vectors:
        site.unify(vector.shape[0], x.shape[1], f"{vector} needs one element for each channel")
    return x


def _batch_norm(op: Concrete, x: Array, *vectors: Array) -> Array:
    scale, bias, mean, variance = (widen(v).reshape(-1, *[1] * (x.ndim - 2)) for v in vectors)
    epsilon = widen(convert(np.array(op["epsilon"]), float_for(op.element)))
    return convert((widen(x) - mean) * (scale / np.sqrt(variance + epsilon)) + bias, op.element)


def _average_bound(e: ErrorModel) -> Array:
    length = math.prod(e.attributes.get("kernel_shape") or e.inputs[0].shape[2:])
    mean = e.on_magnitudes()
    allowed = (e.summing(length) + 3) * e.unit * mean + e.tiny
    return e.unless_overflow(allowed, mean * length)


def _batch_norm_bound(e: ErrorModel) -> Array:
    """The ulps are of the product, before the bias."""
    x, *vectors = e.inputs
    scale, _, mean, variance = (v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors)
    factor = finite_magnitude(scale / np.sqrt(variance + e.attributes["epsilon"]))
    centred = finite_magnitude(x - mean)
    error = centred * (e.ulps * e.unit * factor + e.tiny) + e.tiny
    reach = np.maximum(np.maximum(centred, factor), centred * factor)
    return e.unless_overflow(error + 2 * e.spacing(e.expected), reach)


def _overhang(op: Op, window: Window) -> list[Size]:
    """How far the last window along each axis ends beyond the padding."""
    if not rounds_up(op.attributes):
        return [0] * len(window.taps)
    room = window.room(op.operands[0].tensor.shape)
    axes = zip(op.result.tensor.shape[2:], window.strides, room, strict=True)
    return [(count - 1) * stride - room for count, stride, room in axes]


def _whole_window(op: Op) -> Window:
    """With the overhang as padding."""
    window = stated_window(op.attributes, op.operands[0].tensor.shape)
    ends = zip(window.after, _overhang(op, window), strict=True)
    return replace(window, after=[pad + more for pad, more in ends])


def _max_pool_derivative(d: Backward, x: Value) -> Value:
    return of_max_pool(d, x, _whole_window(d.op))


def by_frames(b: OpBuilder, op: Op, x: Value, zero: int = 0) -> Value:
    """An average may be given integers, which stand for its image once `zero` is taken off."""
    shape, element = x.tensor.shape, op.result.tensor.element
    window = stated_window(op.attributes, shape)
    overhang, whole, every = _overhang(op, window), _whole_window(op), range(len(window.taps))

    def reduce(x: Value, kind: str, axes: Sequence[int], w: Window, fill: int = 0) -> Value:
        """Over the taps along some of the axes."""
        pads = [side[at] if at in axes else 0 for side in (w.before, w.after) for at in every]
        x, over = padded(b, x, pads, fill or identity(kind, x.tensor.element)), list[int]()
        for at in axes:
            how = {"size": w.taps[at], "step": w.strides[at], "dilation": w.dilations[at]}
            x = b.graph("frame", x, axis=2 + at + len(over), **how)
            over.append(3 + at + len(over))
        return b.graph("reduce", x, kind=kind, axes=over, keepdims=False, **algorithm_of(op))

    if op.name == "graph.max_pool":
        for some in [[at] for at in every] if _is_worth_separating(op, window) else [[*every]]:
            for part in _nested(whole, some, shape[2:]):
                x = reduce(x, "max", some, part)
        return x
    # The divisor is the same sum over an image of ones, which is a product of one for each axis.
    counted, uncounted = shape[2:], whole
    if op["count_include_pad"]:
        counted = tuple(map(sizes.total, zip(counted, window.before, window.after, strict=True)))
        uncounted = replace(window, before=[0] * len(every), after=overhang)
    sides = uncounted.before, uncounted.after
    full = [at for at in every if all(sizes.at_most(side[at], 0) for side in sides)]
    count = b.scalar(math.prod(window.taps[at] for at in full), element)
    for at in (at for at in every if at not in full):
        line = [1, 1, *(n if axis == at else 1 for axis, n in enumerate(counted))]
        ones = b.graph("broadcast", b.scalar(1, element), shape=line)
        count = b.graph("mul", count, reduce(ones, "sum", [at], uncounted))
    total = reduce(x, "sum", every, whole, zero)
    total = b.graph("sub", total, zero * math.prod(window.taps)) if zero else total
    return b.graph("div", cast(b, total, element), count)


def _nested(w: Window, axes: Sequence[int], image: Shape) -> list[Window]:
    """A long window's maximum is that of a few short ones', which its neighbours share: with t
    taps, about sqrt(t) windows that lie sqrt(t) apart. Gives both passes, if they save steps."""
    at = max(axes, key=w.taps.__getitem__)
    taps, gap = w.taps[at], math.isqrt(w.taps[at])
    count = taps // gap
    short = taps - (count - 1) * gap
    steps = (short + _STEPS_PER_PASS) * w.strides[at] + count + _STEPS_PER_PASS
    is_line = math.prod(w.taps[axis] for axis in axes) == taps
    if not is_line or steps >= taps or sizes.at_most(image[at], taps):
        return [w]

    def only(number: int, others: Sequence[int] = (1,) * len(image)) -> list[int]:
        return [*others[:at], number, *others[at + 1 :]]

    unpadded = [0] * len(image)
    return [
        replace(w, taps=only(short), strides=only(1, w.strides)),
        Window(only(count), only(w.strides[at]), only(gap * w.dilations[at]), unpadded, unpadded),
    ]


def _is_worth_separating(op: Op, window: Window) -> bool:
    """A maximum is the same in any order, so overlapping windows can share it axis by axis."""
    before, after = (map(sizes.limit, x.tensor.shape[2:]) for x in (op.operands[0], op.result))
    steps = 0.0  # for each element of the result
    for taps, n, count in zip(window.taps, before, after, strict=True):
        steps = steps * n / max(count, 1) + taps + _STEPS_PER_PASS
    return steps - _STEPS_PER_PASS < math.prod(window.taps) and min(window.taps) > 1


def _over_images(b: OpBuilder, op: Op, x: Value) -> Value:
    kind = "max" if op.name == "graph.global_max_pool" else "mean"
    return b.graph("reduce", x, kind=kind, axes=[*range(2, x.tensor.rank)])


def batch_norm_factor(b: OpBuilder, scale: Value, variance: Value, epsilon: float) -> Value:
    return b.graph("div", scale, b.graph("sqrt", b.graph("add", variance, epsilon)))


def _batch_norm_parts(b: OpBuilder, op: Op, x: Value, *vectors: Value) -> Value:
    scale, bias, mean, variance = vectors
    factor = batch_norm_factor(b, scale, variance, op["epsilon"])
    for name, vector in ("sub", mean), ("mul", factor), ("add", bias):
        x = b.graph(name, x, per_channel(b, vector, x.tensor.rank))
    return x


_POOLING = {**WINDOWED, "ceil_mode": BOOL.optional(False)}
_GREATEST, _MEAN = [exact("reduction")], [Promise("reduction", "lanes", 0)]
_WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": True}
_WINDOWS, _WHOLE = [Probe(["N 3 H W"], _WINDOW, IMAGES)], [Probe(["N 3 H W"], {}, IMAGES)]

# fmt: off
OPS = (
    Definition("graph.max_pool",
               "The greatest element of each window over images [N, C, ...]. With `ceil_mode` a "
               "last window may overhang the end, if it starts before the padding there.",
               ("x",), _infer_pool, _max_pool, _POOLING, form="composite", promises=_GREATEST,
               probes=_WINDOWS, decompose=by_frames, derivative=_max_pool_derivative),
    Definition("graph.average_pool",
               "The mean of each window. Padding counts only with `count_include_pad`, and what "
               "overhangs it never does.",
               ("x",), _infer_pool, _average_pool,
               {**_POOLING, "count_include_pad": BOOL.optional(False)}, form="composite",
               promises=_MEAN, bound=_average_bound, probes=_WINDOWS, decompose=by_frames,
               derivative=THROUGH_PARTS),
    Definition("graph.global_max_pool", "The greatest element of each channel of each image.",
               ("x",), lambda site: _infer_global_pool(site, NUMBERS),
               lambda op, x: _global_pool(op, x, "max"), form="layer", promises=_GREATEST,
               probes=_WHOLE, decompose=_over_images, derivative=THROUGH_PARTS),
    Definition("graph.global_average_pool", "The mean of each channel of each image.",
               ("x",), lambda site: _infer_global_pool(site, FLOATS),
               lambda op, x: _global_pool(op, x, "sum"), form="layer", promises=_MEAN,
               bound=_average_bound, probes=_WHOLE, decompose=_over_images,
               derivative=THROUGH_PARTS),
    Definition("graph.batch_norm",
               "(x - mean) * (scale / sqrt(variance + epsilon)) + bias, with one of each for every "
               "channel along axis 1: batch normalization for inference.",
               ("x", "scale", "bias", "mean", "variance"), _infer_batch_norm, _batch_norm,
               {"epsilon": FLOAT.optional(1e-5)},
               aliases=("graph.batch_normalization",), form="layer",
               promises=[Promise("map", "none", 5)], bound=_batch_norm_bound,
               probes=[Probe(["M N 2", "N", "N", "N", "N"])], decompose=_batch_norm_parts,
               derivative=THROUGH_PARTS),
)
# fmt: on
