"""Padded convolutions and pools, in terms of a pad, a bare convolution, frames and a reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.convolution import Window
from tensmith_dialect.ops.layers.pooling import pool_window, rounds_up
from tensmith_dialect.ops.reductions.reduction import identity
from tensmith_dialect.sizes import Size
from tensmith_dialect.views import per_channel


def is_padded(op: Op) -> bool:
    return any(op["pads"] or ()) or op["auto_pad"] != "NOTSET"


def is_bare_convolution(op: Op) -> bool:
    return len(op.operands) == 2 and not is_padded(op)


def padded(b: Builder, x: Value, pads: Sequence[Size], fill: float = 0) -> Value:
    """Along the axes after the channels."""
    if all(pad == 0 for pad in pads):
        return x
    return b.graph("pad", x, *([fill] if fill else []), axes=[*range(2, x.tensor.rank)], pads=pads)


def bare_convolution(b: Builder, op: Op, x: Value, filters: Value, bias: Sequence[Value]) -> Value:
    window = Window.of(op.attributes, x.tensor.shape, filters.tensor.shape)
    x = padded(b, x, [*window.before, *window.after])
    y = b.graph("conv", x, filters, **op.meaning | {"pads": None, "auto_pad": None})
    return b.graph("add", y, per_channel(b, bias[0], y.tensor.rank)) if bias else y


def pool(b: Builder, op: Op, x: Value) -> Value:
    shape, element = x.tensor.shape, x.tensor.element
    window = pool_window(op.attributes, shape)
    overhang: list[Size] = [0] * len(window.taps)
    if rounds_up(op.attributes):
        axes = zip(op.result.tensor.shape[2:], window.strides, window.room(shape), strict=True)
        overhang = [(count - 1) * stride - room for count, stride, room in axes]
    pads = [*window.before, *(a + z for a, z in zip(window.after, overhang, strict=True))]

    def reduce(x: Value, pads: Sequence[Size], kind: str) -> Value:
        x = padded(b, x, pads, identity(kind, element))
        axes = zip(window.taps, window.strides, window.dilations, strict=True)
        for at, (size, step, dilation) in enumerate(axes):
            x = b.graph("frame", x, axis=2 + 2 * at, size=size, step=step, dilation=dilation)
        return b.graph("reduce", x, kind=kind, axes=[*range(3, x.tensor.rank, 2)], keepdims=False)

    if op.name == "graph.max_pool":
        return reduce(x, pads, "max")
    # The divisor is the same sum over an image of ones, as large as what counts.
    counted, uncounted = shape[2:], pads
    if op["count_include_pad"]:
        counted = tuple(map(sizes.total, zip(counted, window.before, window.after, strict=True)))
        uncounted = [*[0] * len(overhang), *overhang]
    if all(isinstance(pad, int) and pad <= 0 for pad in uncounted):
        count = b.scalar(math.prod(window.taps), element)
    else:
        ones = b.graph("broadcast", b.scalar(1, element), shape=[1, 1, *counted])
        count = reduce(ones, uncounted, "sum")
    return b.graph("div", reduce(x, pads, "sum"), count)
