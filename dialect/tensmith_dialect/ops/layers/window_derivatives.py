"""The derivatives of convolutions and of the max pool."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensmith_dialect.backward import Backward, Share, filled, summed
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.movement.view_derivatives import overlap_added
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.terms import Terms
from tensmith_dialect.types import I32, TensorType
from tensmith_dialect.views import (
    OpBuilder,
    flipped,
    moved,
    padded,
    per_channel,
    reshaped,
    resized,
    with_shape,
)

from .windows import Window, frames, frames_last, stated_window, transposed_window


def of_conv(d: Backward, x: Value, filters: Value, *bias: Value) -> Sequence[Share]:
    window = Window.of(d.op.attributes, x.tensor.shape, filters.tensor.shape)

    def at_pixels(g: Value) -> Value:
        taps = filled(d.b, filters.tensor.with_shape((1, 1, *filters.tensor.shape[2:])), 1)
        shape = (x.tensor.shape[0], 1, *x.tensor.shape[2:])
        return input_gradient(d.b, summed(d.b, g, [1]), taps, window, 1, shape)

    return (
        partial(input_gradient, d.b, d.cotangent, filters, window, d["group"], x.tensor.shape),
        lambda: filter_gradient(d.b, d.spared(x, at_pixels), d.cotangent, window, d["group"]),
        partial(_of_bias, d),
    )


def of_conv_transpose(d: Backward, x: Value, filters: Value, *bias: Value) -> Sequence[Share]:
    window = transposed_window(d.op.attributes, x.tensor.shape, filters.tensor.shape)
    return (
        partial(convolved, d.b, d.cotangent, filters, window, d["group"]),
        partial(filter_gradient, d.b, d.cotangent, x, window, d["group"]),
        partial(_of_bias, d),
    )


def of_filter_gradient(d: Backward, x: Value, dy: Value) -> Sequence[Share]:
    window = stated_window(d.op.attributes, x.tensor.shape)
    return (
        partial(input_gradient, d.b, dy, d.cotangent, window, d["group"], x.tensor.shape),
        partial(convolved, d.b, x, d.cotangent, window, d["group"]),
    )


def _of_bias(d: Backward) -> Value:
    return summed(d.b, d.cotangent, [0, *range(2, d.cotangent.tensor.rank)], keepdims=False)


def _sliding(b: OpBuilder, x: Value, w: Window) -> tuple[Value, dict[str, Any]]:
    """The image and the attributes, for a window whose pads may be negative or symbolic."""
    pads = [*w.before, *w.after]
    if not all(isinstance(pad, int) and pad >= 0 for pad in pads):
        x, pads = padded(b, x, pads), []
    return x, {"pads": pads, "strides": w.strides, "dilations": w.dilations}


def convolved(b: OpBuilder, x: Value, filters: Value, w: Window, groups: int) -> Value:
    x, how = _sliding(b, x, w)
    return b.graph("conv", x, filters, group=groups, **how)


def spread_out(
    b: OpBuilder, x: Value, filters: Value, w: Window, groups: int, shape: Shape, *bias: Value
) -> Value:
    """The transposed convolution whose result has this shape, whatever the window's end pads."""
    how = {"strides": w.strides, "dilations": w.dilations, "group": groups}
    axes = zip(x.tensor.shape[2:], w.strides, w.spans, w.before, shape[2:], strict=True)
    ends = [(n - 1) * stride + span - before - size for n, stride, span, before, size in axes]
    if all(isinstance(pad, int) for pad in (*w.before, *ends)) and min(w.before) >= 0:
        pads, extra = [*w.before, *(max(n, 0) for n in ends)], [max(-n, 0) for n in ends]
        return b.graph("conv_transpose", x, filters, *bias, pads=pads, output_padding=extra, **how)
    # The op crops what is fixed, and so does not compute it.
    starts = [pad if isinstance(pad, int) and pad >= 0 else 0 for pad in w.before]
    y = b.graph("conv_transpose", x, filters, pads=[*starts, *[0] * len(ends)], **how)
    y = padded(b, y, [*map(operator.sub, starts, w.before), *(-n for n in ends)])
    return b.graph("add", y, per_channel(b, bias[0], len(shape))) if bias else y


def input_gradient(
    b: OpBuilder, g: Value, filters: Value, w: Window, groups: int, shape: Shape
) -> Value:
    if any(stride > 1 for stride in w.strides):
        return spread_out(b, g, filters, w, groups, shape)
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
    return convolved(b, g, filters, replace(w, before=before, after=after), groups)


def filter_gradient(b: OpBuilder, x: Value, g: Value, w: Window, groups: int) -> Value:
    (batch, outputs, *moves), inputs = g.tensor.shape, x.tensor.shape[1] // groups
    x = reshaped(b, x, 1, 2, groups * inputs)
    if not all(isinstance(taps, int) for taps in w.taps):
        # No frame has a symbolic length, but the cotangent can be a convolution's filter.
        x = moved(b, moved(b, reshaped(b, x, 1, 2, groups, inputs), 2, 0), 2, 1)
        turned = Window(moves, w.dilations, w.strides, w.before, w.after)
        y = convolved(b, reshaped(b, x, 1, 3, groups * batch), moved(b, g, 1, 0), turned, groups)
        for axis, taps in enumerate(w.taps, 2):
            y = resized(b, y, axis, taps)
        return moved(b, y, 1, 0)
    if inputs != 1 or outputs != groups or groups == 1:
        x, how = _sliding(b, x, w)
        return b.graph("conv_filter_gradient", x, g, kernel_shape=w.taps, group=groups, **how)
    # A depthwise layer has no matrix in it. Stored so, its sums lie side by side as channels do.
    seen = frames_last(b, padded(b, x, [*w.before, *w.after]), w)
    g = with_shape(b, moved(b, g, 1, -1), (batch, *moves, *[1] * len(moves), groups))
    sums = summed(b, b.graph("mul", seen, g), [*range(1 + len(moves))], keepdims=False)
    return with_shape(b, moved(b, b.graph("materialize", sums), -1, 0), (groups, 1, *w.taps))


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
    candidates = m.select(m(frames(b, image, w)).eq(y), numbers, area)
    first = m.reduce(candidates, kind="min", axes=[*range(3, 3 + 2 * count, 2)])
    return unframed(b, m.select(m.materialize(first).eq(numbers), g, 0).value, w, x.tensor.shape)


def unframed(b: OpBuilder, shares: Value, w: Window, shape: Shape) -> Value:
    """The transpose of `frames` of padded images: each element sums the taps that see it."""
    for at in reversed(range(len(w.taps))):
        where = w.strides[at], w.dilations[at], shape[2 + at], -w.before[at]
        shares = overlap_added(b, shares, 2 + 2 * at, *where)
    return shares
