"""Ops that slide a window over the axes after the batch and the channels."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import INTEGERS, POSITIVE, SIZES, choice, list_of
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import IMAGES, ErrorModel, Probe
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.movement.view_derivatives import dilated, placed
from tensmith_dialect.ops.products.contraction import IN_BLOCKS
from tensmith_dialect.site import Site
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import NUMBERS, Array, TensorType
from tensmith_dialect.views import OpBuilder, flipped, moved, padded, per_channel, reshaped, resized

from .window_derivatives import convolved, of_conv, of_conv_transpose
from .windows import Window, transposed_window


def _check_filters(site: Site, outputs: Size) -> None:
    x, filters, *bias = site.tensors
    if bias and bias[0].rank != 1:
        raise CompileError("its bias must have rank 1")
    for vector in bias:
        site.unify(vector.shape[0], outputs, "the bias needs one element for each output channel")
    site.unify(filters.shape[0] % site["group"], 0, "the groups must share the filters evenly")
    stated = site["kernel_shape"] or filters.shape[2:]
    if len(stated) != x.rank - 2:
        raise CompileError("'kernel_shape' must be the filters' own")
    for taps, wanted in zip(filters.shape[2:], stated, strict=True):
        site.unify(taps, wanted, "'kernel_shape' must be the filters' own")
        site.at_least(taps, 1, "a filter needs at least one tap")


def _images_and_filters(site: Site) -> list[TensorType]:
    x, filters = site.tensors[:2]
    site.element(site.tensors, NUMBERS)
    if not 3 <= x.rank == filters.rank <= 5:
        raise CompileError("it takes a batch of 1-D to 3-D images, and filters of the same rank")
    return [x, filters]


def _infer_conv(site: Site) -> TensorType:
    x, filters = _images_and_filters(site)
    channels = filters.shape[1] * site["group"]
    site.unify(x.shape[1], channels, f"{x} and {filters} must agree in channels")
    _check_filters(site, filters.shape[0])
    window, moves = Window.of(site.attributes, x.shape, filters.shape), []
    for room, stride in zip(window.room(x.shape), window.strides, strict=True):
        site.at_least(room, 0, "the filter must fit in the padded image")
        moves.append(room // stride + 1)
    return x.with_shape((x.shape[0], filters.shape[0], *moves))


def _with_bias(convolve: Callable[[Concrete, Array, Array], Array]) -> Callable[..., Array]:
    def reference(op: Concrete, *arrays: Array) -> Array:
        x, filters, *bias = map(widen, arrays) if op.element.is_float else arrays
        y = convolve(op, x, filters)
        return convert(y + bias[0].reshape(-1, *[1] * (y.ndim - 2)) if bias else y, op.element)

    return reference


@_with_bias
def _conv(op: Concrete, x: Array, filters: Array) -> Array:
    window, groups = Window.of(op.attributes, x.shape, filters.shape), op["group"]
    x = np.pad(x, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])
    batch, outputs, *spatial = op.shape
    total = np.zeros((batch, groups, outputs // groups, int(np.prod(spatial))), x.dtype)
    for tap in itertools.product(*map(range, window.taps)):
        seen = x[:, :, *window.reach(tap, spatial)]
        weights = filters[:, :, *(slice(t, t + 1) for t in tap)]
        weights = weights.reshape(groups, outputs // groups, filters.shape[1])
        total += weights @ seen.reshape(batch, groups, filters.shape[1], total.shape[-1])
    return total.reshape(op.shape)


def _infer_conv_transpose(site: Site) -> TensorType:
    x, filters = _images_and_filters(site)
    site.unify(x.shape[1], filters.shape[0], f"{x} and {filters} must agree in channels")
    shape = [x.shape[0], filters.shape[1] * site["group"]]
    _check_filters(site, shape[1])
    w = transposed_window(site.attributes, x.shape, filters.shape)
    axes = zip(x.shape[2:], w.strides, w.spans, w.before, w.after, strict=True)
    for n, stride, span, *crops in axes:
        shape.append((n - 1) * stride + span - sizes.total(crops))
        site.at_least(n, 1, "an image cannot be empty")
        site.at_least(shape[-1], 0, "the pads cannot remove more than there is")
    return x.with_shape(tuple(shape))


@_with_bias
def _conv_transpose(op: Concrete, x: Array, filters: Array) -> Array:
    window, groups = transposed_window(op.attributes, x.shape, filters.shape), op["group"]
    (batch, channels, *spatial), (_, outputs, *wanted) = x.shape, op.shape
    room = zip(window.before, wanted, window.after, strict=True)
    total = np.zeros((batch, outputs, *(a + n + max(z, 0) for a, n, z in room)), x.dtype)
    x = x.reshape(batch, groups, channels // groups, int(np.prod(spatial)))
    for tap in itertools.product(*map(range, window.taps)):
        weights = filters[:, :, *(slice(t, t + 1) for t in tap)]
        weights = weights.reshape(groups, channels // groups, outputs // groups)
        added = (weights.swapaxes(1, 2) @ x).reshape(batch, outputs, *spatial)
        total[:, :, *window.reach(tap, spatial)] += added
    return total[:, :, *(slice(a, a + n) for a, n in zip(window.before, wanted, strict=True))]


def _sums_bound(e: ErrorModel) -> Array:
    x, filters = e.inputs[:2]
    return e.products(x.shape[1] // e.attributes["group"] * math.prod(filters.shape[2:]))


def _bound(e: ErrorModel) -> Array:
    """A weight that rounds to an infinity meets the padding too, so its channel is not judged."""
    filters = e.inputs[1]
    odd = e.rounds_to_infinity(filters).any(tuple(range(1, filters.ndim)))
    return np.where(np.reshape(odd, (-1, *[1] * (filters.ndim - 2))), np.inf, _sums_bound(e))


def _transposed_bound(e: ErrorModel) -> Array:
    """An output channel with a weight that is not finite is not judged."""
    filters, groups = e.inputs[1], e.attributes["group"]
    odd = (~np.isfinite(filters) | e.rounds_to_infinity(filters)).any(tuple(range(2, filters.ndim)))
    odd = odd.reshape(groups, len(filters) // groups, filters.shape[1]).any(1)
    return np.where(np.reshape(odd, (-1, *[1] * (filters.ndim - 2))), np.inf, _sums_bound(e))


def is_padded(op: Op) -> bool:
    return any(op["pads"] or ()) or op["auto_pad"] != "NOTSET"


def is_bare_convolution(op: Op) -> bool:
    return len(op.operands) == 2 and not is_padded(op)


def algorithm_of(op: Op) -> dict[str, str]:
    """The algorithm, if it states one, for the part that computes its sums."""
    return {name: op[name] for name in op.attributes.keys() & {"plan.algorithm"}}


def _as_bare(b: OpBuilder, op: Op, x: Value, filters: Value, *bias: Value) -> Value | None:
    if is_bare_convolution(op):
        return None
    window = Window.of(op.attributes, x.tensor.shape, filters.tensor.shape)
    x = padded(b, x, [*window.before, *window.after])
    y = b.graph(
        "conv", x, filters, **op.meaning | {"pads": None, "auto_pad": None}, **algorithm_of(op)
    )
    return b.graph("add", y, per_channel(b, bias[0], y.tensor.rank)) if bias else y


def _unneeded(n: Size, more: Size, before: Size, after: Size) -> tuple[int, int]:
    """How many of n + more results to leave out at each end: no more than padding gives, and not
    all of them."""
    if not isinstance(more, int):
        return 0, 0
    first, last = (
        min(max(crop, 0), more) if isinstance(crop, int) else 0 for crop in (before, after)
    )
    return (first, last) if (n if isinstance(n, int) else 1) + more > first + last else (0, 0)


def _by_phases(b: OpBuilder, op: Op, x: Value, filters: Value, *bias: Value) -> Value:
    """A transposed convolution as plain ones, with the filters reversed.

    Along an axis of stride s, output q * s + p is the sum over j of x[q - j] * filter[j * s + p].
    So each phase p is a filter of its own, and the phases' results interleave. Where s does not
    divide the taps, the first phases have one tap more than the others, and the two kinds are two
    convolutions.
    """
    rank, groups = x.tensor.rank, op["group"]
    window = transposed_window(op.attributes, x.tensor.shape, filters.tensor.shape)

    def convolve(x: Value, filters: Value, crops: Sequence[tuple[int, int]]) -> Value:
        """At stride 1, over what the taps reach less the crops. Filters are [group, M, C, ...]."""
        filters = reshaped(b, filters, 0, 2, groups * filters.tensor.shape[1])
        for axis in range(2, rank):
            filters = flipped(b, filters, axis)
        taps = zip(filters.tensor.shape[2:], window.dilations, strict=True)
        reach = [(t - 1) * d for t, d in taps]
        pads = (map(operator.sub, reach, side) for side in zip(*crops, strict=True))
        plain = Window(
            filters.tensor.shape[2:], [1] * len(reach), window.dilations, *map(list, pads)
        )
        return convolved(b, x, filters, plain, groups)

    def along(axis: int, x: Value, filters: Value, crops: Sequence[tuple[int, int]]) -> Value:
        """With the strides and the pads of the axes from this one on."""
        if axis == rank:
            return convolve(x, filters, crops)
        n, stride, taps = x.tensor.shape[axis], window.strides[axis - 2], window.taps[axis - 2]
        before, after = window.before[axis - 2], window.after[axis - 2]
        if stride > 1 and (window.dilations[axis - 2] > 1 or not isinstance(taps, int)):
            # The phases take no simple share of the taps, so the image is spread out with zeros.
            x = resized(b, dilated(b, x, axis, stride), axis, (n - 1) * stride + 1)
            n, stride = x.tensor.shape[axis], 1
        span, outputs, parts = window.spans[axis - 2], filters.tensor.shape[1], []
        size = (n - 1) * stride + span - before - after
        if stride == 1:
            crop = _unneeded(n, span - 1, before, after)
            y = along(axis + 1, x, filters, [*crops, crop])
            return placed(b, y, axis, crop[0] - before, size)
        skipped, length = before // stride, sizes.ceildiv(before % stride + size, stride)
        for first, end in (0, taps % stride), (taps % stride, min(stride, taps)):
            if (phases := end - first) > 0:
                own = b.graph("slice", filters, axes=[axis + 1], starts=[first], ends=[taps])
                own = b.graph("frame", own, axis=axis + 1, size=phases, step=stride)
                own = reshaped(b, moved(b, own, axis + 2, 1), 1, 3, phases * outputs)
                more = (taps - 1 - first) // stride
                last = (taps - 1 - first - after) // stride
                crop = _unneeded(n, more, sizes.ceildiv(before + 1 - end, stride), more - last)
                y = reshaped(
                    b, along(axis + 1, x, own, [*crops, crop]), 1, 2, groups, phases, outputs
                )
                y = reshaped(b, moved(b, y, 2, axis + 2), 1, 3, groups * outputs)
                parts.append(placed(b, y, axis, crop[0] - skipped, length))
        y = b.graph("concat", *parts, axis=axis + 1) if len(parts) > 1 else parts[0]
        y = reshaped(b, resized(b, y, axis + 1, stride), axis, axis + 2, length * stride)
        return placed(b, y, axis, -(before % stride), size)

    filters = reshaped(b, filters, 0, 1, groups, filters.tensor.shape[0] // groups)
    y = along(2, x, moved(b, filters, 2, 1), [])
    return b.graph("add", y, per_channel(b, bias[0], rank)) if bias else y


_POSITIVES = list_of(POSITIVE, "a list of positive integers")
_STEPS = _POSITIVES.optional()
_SLIDING = {
    "strides": _STEPS,
    "dilations": _STEPS,
    "pads": INTEGERS.optional(),
    "auto_pad": choice("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID").optional("NOTSET"),
}
WINDOWED = {
    "kernel_shape": _POSITIVES,
    **_SLIDING,
}  # for an op that has no filters to give its taps
_FILTERING = {**_SLIDING, "group": POSITIVE.optional(1), "kernel_shape": _STEPS}

# fmt: off
OPS = (
    Definition("graph.conv",
               "Convolution of images [N, C, ...] with filters [M, C / group, ...], as ONNX "
               "defines it. `pads` lists all the starts, then all the ends.",
               ("x", "filters", "bias?"), _infer_conv, _conv, _FILTERING, form="contraction",
               promises=[IN_BLOCKS], bound=_bound,
               probes=[Probe(["N 3 H W", "8 3 2 3"], {"pads": [1, 1, 0, 1]}, IMAGES),
                       Probe(["N 4 H W", "6 2 3 3", "6"],
                             {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}, IMAGES)],
               decompose=_as_bare, derivative=of_conv),
    Definition("graph.conv_transpose",
               "The transpose of a convolution, with filters [C, M / group, ...], as ONNX defines "
               "it. A filter that is not finite may make any element of its output channel NaN.",
               ("x", "filters", "bias?"), _infer_conv_transpose, _conv_transpose,
               {**_FILTERING, "output_padding": INTEGERS.optional(),
                "output_shape": SIZES.optional()},
               form="layer", promises=[IN_BLOCKS], bound=_transposed_bound,
               probes=[Probe(["N 4 H W", "4 3 4 3", "6"], {"group": 2, "strides": [2, 2]},
                             IMAGES)], decompose=_by_phases, derivative=of_conv_transpose),
)
# fmt: on
