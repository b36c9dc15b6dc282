"""Spells out the windows of a convolution or a pool, for what the ops themselves do not give."""

from __future__ import annotations

from tensmith_dialect.ir import Value
from tensmith_dialect.ops.layers.windows import Window
from tensmith_dialect.ops.reductions.reduction import identity
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import I64

from .graph import Graph


def overhangs(window: Window, images: Shape, pooled: Shape) -> Shape:
    """How far past the end of each axis the last window reaches."""
    axes = zip(images[2:], pooled[2:], window.strides, window.spans, strict=True)
    reached = ((count - 1) * stride + span - n for n, count, stride, span in axes)
    return tuple(end - before for end, before in zip(reached, window.before, strict=True))


def frames(g: Graph, x: Value, window: Window, pooled: Shape, fill: float) -> Value:
    """[N, C, H, W] becomes [N, C, windows, taps, windows, taps]."""
    axes = list(range(2, x.tensor.rank))
    x = g.pad(x, fill, axes=axes, pads=[*window.before, *overhangs(window, x.tensor.shape, pooled)])
    each = zip(axes, window.taps, window.strides, window.dilations, strict=True)
    for axis, taps, stride, dilation in reversed([*each]):
        x = g.frame(x, axis=axis, size=taps, step=stride, dilation=dilation)
    return x


def tap_axes(rank: int) -> list[int]:
    return list(range(3, 2 * rank - 2, 2))


def winners(g: Graph, x: Value, peaks: Value, window: Window, places: Value) -> Value:
    """For each window of a max pool, the least of the `places` at which its peak stands."""
    element, pooled, over = x.tensor.element, peaks.tensor.shape, tap_axes(x.tensor.rank)
    taps = frames(g, x, window, pooled, identity("max", element))
    wins = g.compare(taps, g.unsqueeze(peaks, axes=over), kind="eq")
    wins = g.or_(wins, g.is_nan(taps)) if element.is_float else wins
    never = I64.limits[1]
    places = frames(g, places, window, pooled, never)
    return g.reduce(g.select(wins, places, never), kind="min", axes=over, keepdims=False)
