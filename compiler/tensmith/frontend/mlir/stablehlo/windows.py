"""The ops that slide a window: pooling and its gradient, running totals, and convolution."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.kernels import Kernel
from tensmith.frontend.mlir.nodes import Node
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I1, I64, TensorType
from tensmith_dialect.views import flipped, moved, reshaped

from .indexing import scattered
from .products import multiplied
from .reductions import KINDS, promoted, reduced, with_start
from .regions import join_of
from .shapes import dilated


@dataclass(frozen=True)
class Window:
    """Lists with an entry for each axis. `spread` dilates the tensor, and `dilations` the taps."""

    shape: Sequence[Size]
    strides: Sequence[int]
    spread: Sequence[int]
    dilations: Sequence[int]
    low: Sequence[Size]
    high: Sequence[Size]

    @property
    def axes(self) -> list[int]:
        """Those along which it does anything."""
        rows = zip(*vars(self).values(), strict=True)
        return [axis for axis, row in enumerate(rows) if row != (1, 1, 1, 1, 0, 0)]

    def around(self, g: Broadcasting, x: Value, fill: Value) -> Value:
        spread = dilated(g, x, fill, [n - 1 for n in self.spread])
        return g.padded(spread, fill, self.low, self.high)

    def counts(self, padded: Shape) -> Shape:
        rows = zip(padded, self.shape, self.strides, self.dilations, strict=True)
        return tuple(sizes.maximum((n - (w - 1) * d - 1) // s + 1, 0) for n, w, s, d in rows)

    def frames(self, g: Broadcasting, x: Value) -> tuple[Value, list[int]]:
        """Of a padded tensor, with the window's axis after each of the `axes`, and those axes."""
        for axis in reversed(self.axes):
            step, dilation = self.strides[axis], self.dilations[axis]
            x = g.frame(x, axis=axis, size=g.number(self.shape[axis]), step=step, dilation=dilation)
        return x, [axis + at + 1 for at, axis in enumerate(self.axes)]


def _stated(n: Node, shape: Sequence[Size], spread: str, dilations: str) -> Window:
    ones = [1] * len(shape)
    lists = (n.ints(name, ones) or ones for name in ("window_strides", spread, dilations))
    strides, apart, taps, pads = *lists, n.ints("padding", []) or [0, 0] * len(shape)
    return Window(shape, strides, apart, taps, pads[::2], pads[1::2])


def _pooling(n: Node) -> Window:
    return _stated(n, n.ints("window_dimensions"), "base_dilations", "window_dilations")


@importer("stablehlo.reduce_window")
def _reduce_window(t: Translator, n: Node, *operands: Value) -> list[Value]:
    return _reduced_windows(t, n, operands, _pooling(n))


@importer("the custom call @stablehlo.dynamic_reduce_window")
def _dynamic_reduce_window(t: Translator, n: Node, *operands: Value) -> list[Value]:
    shape, *lists, pads = map(t.g.sizes_in, operands[-5:])
    strides, spread, dilations = ([*map(t.g.number, each)] for each in lists)
    window = Window(shape, strides, spread, dilations, pads[::2], pads[1::2])
    region = t.function(n["called_computations"][0])
    return _reduced_windows(t, replace(n, regions=[region]), operands[:-5], window)


def _reduced_windows(t: Translator, n: Node, operands: Sequence[Value], w: Window) -> list[Value]:
    g, (region,), count = t.g, n.regions, len(n.results)
    xs, starts = (promoted(g, region, x) for x in (operands[:count], operands[count:]))
    join = join_of(region)
    if join and (
        y := _running(g, xs[0], w, join, starts[0]) or _pooled(g, xs[0], w, join, starts[0])
    ):
        return [y]
    padded = [w.around(g, *pair) for pair in zip(xs, starts, strict=True)]
    if 0 in (counts := w.counts(padded[0].tensor.shape)):
        return [g.spread(start, counts) for start in starts]
    frames = [w.frames(g, x) for x in padded]
    return reduced(t, region, [x for x, _ in frames], starts, frames[0][1])


def _running(g: Broadcasting, x: Value, w: Window, join: str, start: Value) -> Value | None:
    """A window that reaches back to the start of its axis, or on to the end, is a scan."""
    if len(w.axes) != 1 or {*w.strides, *w.spread, *w.dilations} != {1}:
        return None
    (axis,) = w.axes
    size, pads = x.tensor.shape[axis], (w.low[axis], w.high[axis])
    is_neutral = with_start(g, x, join, start) is x and x.tensor.element is not I1
    if w.shape[axis] != size or pads not in ((size - 1, 0), (0, size - 1)) or not is_neutral:
        return None
    return g.scan(x, kind=KINDS[join], axis=axis, reverse=pads[0] == 0)


def _pooled(g: Broadcasting, x: Value, w: Window, join: str, start: Value) -> Value | None:
    """As a `graph.max_pool`, which takes part in the choice of layouts."""
    others = [axis for axis in range(x.tensor.rank) if axis not in w.axes]
    if join != "max" or g.number_in(start) != -math.inf or len(others) != 2 or {*w.spread} != {1}:
        return None
    shape, strides, _, dilations, low, high = ([x[n] for n in w.axes] for x in vars(w).values())
    is_plain = all(isinstance(n, int) for n in (*shape, *low, *high)) and {*dilations} == {1}
    if not is_plain or not all(0 <= p < n for p, n in zip(low + high, shape * 2, strict=True)):
        return None
    if 0 in w.counts(g.padded(x, start, w.low, w.high).tensor.shape) or 0 in x.tensor.shape:
        return None
    order = [*others, *w.axes]
    y = g.max_pool(g.permuted(x, order), kernel_shape=shape, strides=strides, pads=low + high)
    return g.arranged(y, order)


@importer("stablehlo.select_and_scatter")
def _select_and_scatter(t: Translator, n: Node, x: Value, source: Value, start: Value) -> Value:
    """A kernel finds each window's choice as a flat position. Padding has the position -1."""
    g, k, w, (select, scatter) = t.g, Kernel(t), _pooling(n), n.regions
    type, place = x.tensor, k.axes(source.tensor.shape)

    def step(taps: Shape, best: Value, position: Value) -> list[Value]:
        rows = zip(place, w.strides, taps, w.low, strict=True)
        at = [index * stride + tap - low for index, stride, tap, low in rows]
        where = [*at, *(size - 1 - index for size, index in zip(type.shape, at, strict=True))]
        s, here = k.g, k.read(x, at, where)
        keeps = s.and_(k.run(select, best, here)[0], s.compare(position, 0, kind="ge"))
        moves = s.and_(s.not_(keeps), s.create("kernel.holds", (), {"where": where}).result)
        own = k.index(sizes.linearize(at, type.shape))
        return [s.select(moves, here, best), s.select(moves, own, position)]

    chosen = k.folded(w.shape, [k.g.scalar(0, type.element), k.g.scalar(-1, I64)], step)[1]
    (positions,) = k.written([chosen], [place])
    start, source = promoted(g, scatter, [start, source])
    flat, is_valid = g.spread(start, [type.count]), g.compare(positions, 0, kind="ge")
    (y,) = scattered(t, scatter, [flat], g.max(positions, 0), is_valid, [source])
    return g.reshaped(y, type.shape)


@importer("stablehlo.convolution", "stablehlo.dynamic_conv")
def _convolution(
    t: Translator, n: Node, x: Value, filters: Value, pads: Value | None = None
) -> Value:
    g, element = t.g, n.type.dtype
    ours, theirs, result = map(_order, re.findall(r"\[([^\]]*)\]", n["dimension_numbers"]))
    x, filters = g.permuted(g.to(x, element), ours), g.permuted(g.to(filters, element), theirs)
    w = _stated(n, filters.tensor.shape[2:], "lhs_dilation", "rhs_dilation")
    if pads:
        w = replace(w, low=g.sizes_in(pads)[::2], high=g.sizes_in(pads)[1::2])
    for axis, is_reversed in enumerate(n.ints("window_reversal", [])):
        filters = flipped(g, filters, 2 + axis) if is_reversed else filters
    groups, batches = n["feature_group_count"], n["batch_group_count"]
    if batches > 1:  # each part of the batch becomes a group of channels
        batch, channels = x.tensor.shape[:2]
        x = moved(g, reshaped(g, x, 0, 1, batches, batch // batches), 0, 1)
        x, groups = reshaped(g, x, 1, 3, batches * channels), batches
    return g.arranged(_convolved(g, x, filters, w, groups), result)


def _order(labels: str) -> list[int]:
    """The axes of `b, 0, 1, f` or `0, 1, i, o`, in the order that `graph.conv` has them in."""
    axes = {label.strip(): axis for axis, label in enumerate(labels.split(","))}
    return [axes[x] for x in (*("oi" if "o" in axes else "bf"), *map(str, range(len(axes) - 2)))]


def _convolved(g: Broadcasting, x: Value, filters: Value, w: Window, groups: int) -> Value:
    element, rank = x.tensor.element, len(w.shape)
    zero, lead = g.scalar(0, element), ([1, 1], [1, 1], [1, 1], [1, 1], [0, 0], [0, 0])
    whole = Window(*([*a, *b] for a, b in zip(lead, vars(w).values(), strict=True)))
    padded = whole.around(g, x, zero)
    batch, _, *pixels = whole.counts(padded.tensor.shape)
    shape = (batch, filters.tensor.shape[0], *pixels)
    if 0 in (*shape, *filters.tensor.shape, *x.tensor.shape):
        return g.filled(0, TensorType(shape, element))
    if element.is_complex or element is I1 or not 1 <= rank <= 3:
        return _as_product(g, padded, filters, whole, groups, shape)
    if {*w.spread} != {1} and {*w.strides, *w.dilations, groups} == {1}:
        for axis in range(2, 2 + rank):  # a transposed convolution skips the zeros
            filters = flipped(g, filters, axis)
        full = g.conv_transpose(x, moved(g, filters, 0, 1), strides=w.spread)
        low, high = (
            [p - n + 1 for p, n in zip(x, whole.shape, strict=True)]
            for x in (whole.low, whole.high)
        )
        return g.padded(full, zero, low, high)
    how, pads = {"strides": w.strides, "dilations": w.dilations, "group": groups}, [*w.low, *w.high]
    if {*w.spread} == {1} and all(isinstance(pad, int) and pad >= 0 for pad in pads):
        return g.conv(x, filters, pads=pads, **how)
    return g.conv(padded, filters, **how)


def _as_product(
    g: Broadcasting, padded: Value, filters: Value, w: Window, groups: int, shape: Shape
) -> Value:
    (frames, taps), (batch, outputs, *pixels) = w.frames(g, padded), shape
    places = [axis for axis in range(2, frames.tensor.rank) if axis not in taps]
    depth = sizes.product(filters.tensor.shape[1:])
    columns = g.permuted(frames, [0, 1, *taps, *places])
    columns = g.reshaped(columns, (batch, groups, depth, sizes.product(pixels)))
    return g.reshaped(
        multiplied(g, g.reshaped(filters, (groups, outputs // groups, depth)), columns), shape
    )
