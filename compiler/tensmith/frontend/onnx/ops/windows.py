"""Ops that slide a window over images."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import IMPORTERS, Importer, Node, imports
from tensmith.frontend.source import Unsupported
from tensmith.frontend.windows import frames, overhangs, tap_axes, winners
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ops.layers.windows import Window, stated_window
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import F32, NARROW, TensorType

from .layers import lp_norm

_MOST_OVERLAPS = 64  # of Col2Im's blocks on one pixel, where each has code of its own

IMPORTERS.update(
    GlobalAveragePool=lambda g, n, x: g.global_average_pool(x),
    GlobalMaxPool=lambda g, n, x: g.global_max_pool(x),
    GlobalLpPool=lambda g, n, x: lp_norm(g, x, n["p"], range(2, x.tensor.rank)),
)


def sliding(n: Node, *more: str) -> dict[str, Any]:
    """A window's attributes. ONNX ignores `pads` beside `auto_pad`."""
    attributes = n.pick("kernel_shape", "strides", "dilations", "pads", *more)
    mode = n["auto_pad"] or "NOTSET"
    return attributes | {"auto_pad": mode, "pads": n["pads"] if mode == "NOTSET" else None}


@imports("Conv")
def _conv(g: Graph, n: Node, *inputs: Value | None) -> Value:
    return g.conv(*filter(None, inputs), **sliding(n, "group"))


@imports("ConvTranspose")
def _conv_transpose(g: Graph, n: Node, x: Value, *inputs: Value | None) -> Value:
    # Some exporters list the batch and the channels too.
    wanted = n["output_shape"] and n["output_shape"][2 - x.tensor.rank :]
    attributes = sliding(n, "group", "output_padding")
    return g.conv_transpose(x, *filter(None, inputs), **attributes, output_shape=wanted)


def _also_of_nothing(pool: Callable[[Graph, Node, Value], Value | list[Value]]) -> Importer:
    """An empty batch need not have pixels. A stride's worth of them gives one window more."""

    def importer(g: Graph, n: Node, x: Value) -> Value | list[Value]:
        shape = x.tensor.shape
        axes = [axis for axis in range(2, len(shape)) if shape[axis] == 0]
        if not (axes and g.equal(shape[0], 0)):
            return pool(g, n, x)
        strides, zeros = stated_window(sliding(n), shape).strides, [0] * len(axes)
        ys = pool(g, n, g.pad(x, axes=axes, pads=[*zeros, *(strides[axis - 2] for axis in axes)]))
        fewer = [*zeros, *[-1] * len(axes)]
        return [g.pad(y, axes=axes, pads=fewer) for y in (ys if isinstance(ys, list) else [ys])]

    return importer


@imports("AveragePool")
@_also_of_nothing
def _average_pool(g: Graph, n: Node, x: Value) -> Value:
    attributes = sliding(n, "ceil_mode", "count_include_pad")
    y = g.average_pool(x, **attributes)
    if n["ceil_mode"] and n["count_include_pad"] and not n["pads"] and n["auto_pad"] == "NOTSET":
        window = stated_window(attributes, x.tensor.shape)
        ends = overhangs(window, x.tensor.shape, y.tensor.shape)
        if any(not g.at_least(0, end, True) for end in ends):
            raise Unsupported(
                "without `pads`, ONNX's reference counts a window's overhang as padding and "
                "ONNX Runtime does not: state pads of 0 to leave it out"
            )
    return y


@imports("MaxPool")
@_also_of_nothing
def _max_pool(g: Graph, n: Node, x: Value) -> list[Value]:
    y = g.max_pool(x, **sliding(n, "ceil_mode"))
    if not n.wants(1):
        return [y]
    shape = x.tensor.shape
    places = g.shaped(g.positions(x.tensor.count), shape)
    first = winners(g, x, y, stated_window(sliding(n), shape), places)
    if n["storage_order"]:  # each image counts by columns
        order = [0, 1, *range(len(shape) - 1, 1, -1)]
        counted = g.shaped(g.positions(x.tensor.count), [shape[axis] for axis in order])
        first = g.gather(g.shaped(g.transpose(counted, perm=order), (x.tensor.count,)), first)
    return [y, first]


@imports("MaxUnpool")
def _max_unpool(g: Graph, n: Node, x: Value, index: Value, wanted: Value | None = None) -> Value:
    w, shape = stated_window(sliding(n), x.tensor.shape), x.tensor.shape
    axes = zip(shape[2:], w.strides, w.spans, w.before, w.after, strict=True)
    grown = ((count - 1) * stride + span - a - z for count, stride, span, a, z in axes)
    shape = g.shape_in(wanted) if wanted else (*shape[:2], *grown)
    zeros = g.filled(0, x.tensor.with_shape((sizes.product(shape),)))
    flat = (g.shaped(each, (x.tensor.count,)) for each in (index, x))
    return g.shaped(g.scatter_elements(zeros, *flat), shape)


@imports("LpPool")
@_also_of_nothing
def _lp_pool(g: Graph, n: Node, x: Value) -> Value:
    pooled = g.max_pool(x, **sliding(n, "ceil_mode")).tensor.shape
    taps = frames(g, x, stated_window(sliding(n), x.tensor.shape), pooled, 0)
    return g.shaped(lp_norm(g, taps, n["p"], tap_axes(x.tensor.rank)), pooled)


@imports("Col2Im")
def _col2im(g: Graph, n: Node, x: Value, image_shape: Value, block_shape: Value) -> Value:
    """Each pixel is the sum of the column elements that lie on it, in the order of the taps."""
    image, block = g.shape_in(image_shape), g.numbers_in(block_shape)
    if x.tensor.rank != 3 or len(image) != len(block) or min(block, default=0) < 1:
        raise CompileError("it takes columns of rank 3, and an image and a block of one rank")
    w = Window.of(sliding(n), (0, 0, *image), (0, 0, *block))
    counts = [room // s + 1 for room, s in zip(w.room((0, 0, *image)), w.strides, strict=True)]
    images = (x.tensor.shape[0], x.tensor.shape[1] // sizes.product(block))
    layers = [-(-taps // stride) for taps, stride in zip(block, w.strides, strict=True)]
    has_phases = all(1 in pair for pair in zip(w.strides, w.dilations, strict=True))
    if has_phases and math.prod(layers) <= _MOST_OVERLAPS and 2 + 2 * len(block) <= MAX_RANK:
        wide = g.to(x, F32) if x.tensor.element in NARROW else x  # a pixel rounds once
        wide = _overlapped(g, g.shaped(wide, (*images, *block, *counts)), w, image, layers)
        return g.to(wide, x.tensor.element)
    return _scattered(
        g, g.shaped(x, (*images, math.prod(block), sizes.product(counts))), w, image, counts
    )


def _overlapped(g: Graph, x: Value, w: Window, image: Shape, layers: Sequence[int]) -> Value:
    """Of [N, C, *taps, *columns]. Along an axis of stride s, pixel q * s + p is the sum over j of
    tap j * s + p in column q - j * dilation. So each j is a shifted slice of the taps."""
    rank, (batch, channels), counts = len(image), x.tensor.shape[:2], x.tensor.shape[-len(image) :]
    taps, columns = [*range(2, 2 + rank)], [*range(2 + rank, 2 + 2 * rank)]
    lengths = [n + (most - 1) * d for n, most, d in zip(counts, layers, w.dilations, strict=True)]
    total = g.filled(0, x.tensor.with_shape((batch, channels, *w.strides, *lengths)))
    for layer in itertools.product(*map(range, layers)):
        before = [*map(operator.mul, layer, w.strides)]
        after = [a + s - n for a, s, n in zip(before, w.strides, w.taps, strict=True)]
        part = g.pad(x, axes=taps, pads=[*(-a for a in before), *after])
        before = [*map(operator.mul, layer, w.dilations)]
        after = [m - n - a for m, n, a in zip(lengths, counts, before, strict=True)]
        total = g.add(total, g.pad(part, axes=columns, pads=[*before, *after]))
    if math.prod(layers) > 1 and math.prod(w.strides) > 1:
        total = g.materialize(total)  # the sums run along the columns, and the phases interleave
    total = g.transpose(total, perm=[0, 1, *itertools.chain(*zip(columns, taps, strict=True))])
    covered = [*map(operator.mul, lengths, w.strides)]
    ends = (a + n - size for a, n, size in zip(w.before, image, covered, strict=True))
    total = g.shaped(total, (batch, channels, *covered))
    return g.pad(total, axes=taps, pads=[*(-pad for pad in w.before), *ends])


def _scattered(g: Graph, x: Value, w: Window, image: Shape, counts: Sequence[sizes.Size]) -> Value:
    """Of [N, C, taps, columns], whose elements are added to their places in the padded image."""
    padded = [a + size + z for a, size, z in zip(w.before, image, w.after, strict=True)]

    def offsets(extents: Sequence[sizes.Size], steps: Sequence[int]) -> Value:
        total = g.size(0)
        for axis, (extent, step) in enumerate(zip(extents, steps, strict=True)):
            pitch = g.size(step * sizes.product(padded[axis + 1 :]))
            total = g.add(total, g.mul(g.positions(extent, axis, len(extents)), pitch))
        return g.shaped(total, (sizes.product(extents),))

    places = g.add(g.along(offsets(w.taps, w.dilations), 0, 2), offsets(counts, w.strides))
    images = x.tensor.shape[:2]
    zeros = g.filled(0, TensorType((*images, sizes.product(padded)), x.tensor.element))
    summed = g.shaped(g.scatter(zeros, places, x, kind="add", axis=2), (*images, *padded))
    crops = [-pad for pad in (*w.before, *w.after)]
    return g.pad(summed, axes=list(range(2, len(image) + 2)), pads=crops)
