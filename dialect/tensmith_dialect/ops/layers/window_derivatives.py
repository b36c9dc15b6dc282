"""The derivatives of convolutions and of the max pool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensmith_dialect import sizes
from tensmith_dialect.backward import Backward, Share, summed
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.movement.view_derivatives import overlap_added
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.terms import Terms
from tensmith_dialect.types import I32, TensorType
from tensmith_dialect.views import OpBuilder, flipped, moved, padded, reshaped, resized, with_shape

from .windows import Window, transposed_window


def of_conv(d: Backward, x: Value, filters: Value, *bias: Value) -> Sequence[Share]:
    window = Window.of(d.op.attributes, x.tensor.shape, filters.tensor.shape)
    return (
        partial(input_gradient, d.b, d.cotangent, filters, window, d["group"], x.tensor.shape),
        partial(filter_gradient, d.b, x, d.cotangent, window, d["group"]),
        partial(_of_bias, d),
    )


def of_conv_transpose(d: Backward, x: Value, filters: Value, *bias: Value) -> Sequence[Share]:
    window = transposed_window(d.op.attributes, x.tensor.shape, filters.tensor.shape)
    return (
        partial(_convolved, d.b, d.cotangent, filters, window, d["group"]),
        partial(filter_gradient, d.b, d.cotangent, x, window, d["group"]),
        partial(_of_bias, d),
    )


def _of_bias(d: Backward) -> Value:
    return summed(d.b, d.cotangent, [0, *range(2, d.cotangent.tensor.rank)], keepdims=False)


def _convolved(b: OpBuilder, x: Value, filters: Value, w: Window, groups: int) -> Value:
    """The window's pads may be negative or symbolic."""
    pads = [*w.before, *w.after]
    if not all(isinstance(pad, int) and pad >= 0 for pad in pads):
        x, pads = padded(b, x, pads), []
    how = {"strides": w.strides, "dilations": w.dilations, "group": groups}
    return b.graph("conv", x, filters, pads=pads, **how)


def input_gradient(
    b: OpBuilder, g: Value, filters: Value, w: Window, groups: int, shape: Shape
) -> Value:
    if any(stride > 1 for stride in w.strides):
        how = {"strides": w.strides, "dilations": w.dilations, "group": groups}
        whole = b.graph("conv_transpose", g, filters, **how)
        ends = zip(shape[2:], w.before, whole.tensor.shape[2:], strict=True)
        return padded(b, whole, [*(-pad for pad in w.before), *(n + a - z for n, a, z in ends)])
    # A plain convolution computes nothing that is then cropped, and may take Winograd's algorithm.
    outputs, inputs = filters.tensor.shape[:2]
    filters = moved(b, reshaped(b, filters, 0, 1, groups, outputs // groups), 2, 1)
    filters = reshaped(b, filters, 0, 2, groups * inputs)
    for axis in range(2, len(shape)):
        filters = flipped(b, filters, axis)
    before, after = (
        [span - 1 - pad for span, pad in zip(w.spans, side, strict=True)]
        for side in (w.before, w.after)
    )
    return _convolved(b, g, filters, replace(w, before=before, after=after), groups)


def _frames(b: OpBuilder, x: Value, w: Window) -> Value:
    """Padded images as [N, C, moves, taps, moves, taps, ...]."""
    for at, (taps, step, dilation) in enumerate(zip(w.taps, w.strides, w.dilations, strict=True)):
        x = b.graph("frame", x, axis=2 + 2 * at, size=taps, step=step, dilation=dilation)
    return x


def filter_gradient(b: OpBuilder, x: Value, g: Value, w: Window, groups: int) -> Value:
    """For each group, one product whose depth is all the places of all the images."""
    (batch, outputs, *moves), inputs = g.tensor.shape, x.tensor.shape[1] // groups
    x, count = reshaped(b, x, 1, 2, groups * inputs), len(moves)
    if not all(isinstance(taps, int) for taps in w.taps):
        # No frame has a symbolic length, but the cotangent can be a convolution's filter.
        x = moved(b, moved(b, reshaped(b, x, 1, 2, groups, inputs), 2, 0), 2, 1)
        turned = Window(moves, w.dilations, w.strides, w.before, w.after)
        y = _convolved(b, reshaped(b, x, 1, 3, groups * batch), moved(b, g, 1, 0), turned, groups)
        for axis, taps in enumerate(w.taps, 2):
            y = resized(b, y, axis, taps)
        return moved(b, y, 1, 0)
    depth, area = batch * sizes.product(moves), math.prod(w.taps)
    seen = reshaped(b, _frames(b, padded(b, x, [*w.before, *w.after]), w), 1, 2, groups, inputs)
    places, taps = range(3, 3 + 2 * count, 2), range(4, 4 + 2 * count, 2)
    seen = b.graph("transpose", seen, perm=[1, 0, *places, *taps, 2])
    seen = with_shape(b, seen, (groups, depth, area * inputs))
    g = with_shape(b, moved(b, g, 1, 0), (groups, outputs // groups, depth))
    return moved(b, with_shape(b, b.graph("matmul", g, seen), (outputs, *w.taps, inputs)), -1, 1)


def of_max_pool(d: Backward, x: Value, w: Window) -> Value:
    """Each window's cotangent goes to the first of its greatest elements. One pass over the windows
    numbers that tap, and each element then asks the few windows that it lies in."""
    b, m, count = d.b, Terms(d.b), len(w.taps)
    image = padded(b, x, [*w.before, *w.after], math.nan)  # which equals nothing
    spaced: list[Size] = [*d.result.tensor.shape[:2]]
    spaced += (size for moves in d.result.tensor.shape[2:] for size in (moves, 1))
    y, g = (with_shape(b, each, spaced) for each in (d.result, d.cotangent))
    area = math.prod(w.taps)
    numbers = b.graph("iota", type=TensorType((area,), I32))
    numbers = with_shape(b, numbers, [size for taps in w.taps for size in (1, taps)])
    candidates = m.select(m(_frames(b, image, w)).eq(y), numbers, area)
    first = m.reduce(candidates, kind="min", axes=[*range(3, 3 + 2 * count, 2)])
    share = m.select(first.eq(numbers), g, 0).value
    for at in reversed(range(count)):
        size = image.tensor.shape[2 + at]
        share = overlap_added(b, share, 2 + 2 * at, w.strides[at], w.dilations[at], size)
    return padded(b, share, [-pad for pad in (*w.before, *w.after)])
