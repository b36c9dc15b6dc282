"""Convolutions and pools, and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensmith.frontend.graph import Graph
from tensmith.frontend.torch.node import Node, imports
from tensmith.frontend.windows import frames, overhangs, tap_axes, winners
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.layers.window_derivatives import (
    convolved,
    filter_gradient,
    input_gradient,
    spread_out,
    unframed,
)
from tensmith_dialect.ops.layers.windows import Window, stated_window
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import DType
from tensmith_dialect.views import moved, padded, reshaped


def _each(g: Graph, given: Sequence[Size] | int, rank: int) -> list[int]:
    """One number stands for every axis."""
    numbers = [given] if isinstance(given, int) else [*map(g.number, given)]
    return numbers * (rank // len(numbers))


def _sliding(g: Graph, n: Node, rank: int) -> dict[str, Any]:
    taps = n["kernel_size"] and _each(g, n["kernel_size"], rank)
    return {
        "kernel_shape": taps,
        "strides": _each(g, n["stride"] or taps, rank),
        "dilations": _each(g, n["dilation"] or 1, rank),
        "pads": _each(g, n["padding"], rank) * 2,
        "auto_pad": "NOTSET",
    }


def _with_fixed_taps(g: Graph, filters: Value) -> int:
    """The number of axes that they slide along."""
    return len([g.number(size) for size in filters.tensor.shape[2:]])


@imports("convolution")
def _convolution(g: Graph, n: Node, x: Value, filters: Value, bias: Value | None, *_: Any) -> Value:
    window = {**_sliding(g, n, _with_fixed_taps(g, filters)), "group": g.number(n["groups"])}
    if n["transposed"]:
        return _spread(g, x, filters, bias, window, n.shape)
    return g.conv(x, filters, *filter(None, [bias]), **window)


def _spread(
    g: Graph, x: Value, filters: Value, bias: Value | None, window: dict[str, Any], shape: Shape
) -> Value:
    """The transposed convolution whose result has this shape."""
    w = Window.of(window, shape, filters.tensor.shape)
    return spread_out(g, x, filters, w, window["group"], shape, *filter(None, [bias]))


@imports("convolution_backward")
def _convolution_backward(
    g: Graph, n: Node, dy: Value, x: Value, filters: Value, *_: Any
) -> list[Value | None]:
    rank, groups = _with_fixed_taps(g, filters), g.number(n["groups"])
    large, small = (dy, x) if n["transposed"] else (x, dy)
    w, wanted = (
        Window.of(_sliding(g, n, rank), large.tensor.shape, filters.tensor.shape),
        n["output_mask"],
    )
    if n["transposed"]:  # its output padding may have room for more windows
        w = replace(w, after=overhangs(w, large.tensor.shape, small.tensor.shape))
        of_x = functools.partial(convolved, g, dy, filters, w, groups)
    else:
        of_x = functools.partial(input_gradient, g, dy, filters, w, groups, x.tensor.shape)
    return [
        of_x() if wanted[0] else None,
        filter_gradient(g, large, small, w, groups) if wanted[1] else None,
        g.reduce(dy, kind="sum", axes=[0, *range(2, rank + 2)]) if wanted[2] else None,
    ]


def _rank(n: Node) -> int:
    return int(n.op.partition("pool")[2][0])


def _batched(g: Graph, x: Value, rank: int) -> Value:
    return x if x.tensor.rank == rank + 2 else g.unsqueeze(x, axes=[0])


@imports("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(g: Graph, n: Node, x: Value, *_: Any) -> list[Value]:
    x, window = _batched(g, x, _rank(n)), _sliding(g, n, _rank(n))
    y = g.max_pool(x, **window, ceil_mode=n["ceil_mode"])
    if not n.wants(1):
        return [y]
    return [y, winners(g, x, y, stated_window(window, x.tensor.shape), _places(g, x))]


def _places(g: Graph, images: Value) -> Value:
    """The number of each pixel in its plane."""
    plane = images.tensor.shape[2:]
    return g.shaped(g.positions(sizes.product(plane)), (1, 1, *plane))


@imports("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def _max_pool_backward(g: Graph, n: Node, dy: Value, x: Value, *_: Any) -> Value:
    """As the op's own derivative, with the winners that the forward pass has saved."""
    dy, x, winner = (_batched(g, each, _rank(n)) for each in (dy, x, n["indices"]))
    w = stated_window(_sliding(g, n, _rank(n)), x.tensor.shape)
    places = frames(g, _places(g, x), w, dy.tensor.shape, -1)
    dy, winner = (g.unsqueeze(each, axes=tap_axes(x.tensor.rank)) for each in (dy, winner))
    shares = g.select(g.compare(places, winner, kind="eq"), g.widened(dy), 0)
    return unframed(g, shares, w, x.tensor.shape)


@imports("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
def _adaptive_max_pool_backward(g: Graph, n: Node, dy: Value, *_: Any) -> Value:
    def flat(x: Value) -> Value:
        start = x.tensor.rank - _rank(n)
        return reshaped(g, x, start, x.tensor.rank, sizes.product(x.tensor.shape[start:]))

    zeros = flat(g.filled(0, n.type))
    return g.scatter_elements(zeros, flat(n["indices"]), flat(dy), axis=-1, reduction="add")


@imports("avg_pool2d", "avg_pool3d")
def _average_pool(g: Graph, n: Node, x: Value, *_: Any) -> Value:
    x, window = _batched(g, x, _rank(n)), _sliding(g, n, _rank(n))
    if n["divisor_override"] is None:
        counting = {name: n[name] for name in ("ceil_mode", "count_include_pad")}
        return g.average_pool(x, **window, **counting)
    w, pooled = stated_window(window, x.tensor.shape), (1, 1, *n.shape[-_rank(n) :])
    x = padded(g, g.widened(x), [*w.before, *overhangs(w, x.tensor.shape, pooled)])
    means = g.average_pool(x, **{**window, "pads": None})
    return g.mul(means, math.prod(w.taps) / n["divisor_override"])


@imports("avg_pool2d_backward", "avg_pool3d_backward")
def _average_pool_backward(g: Graph, n: Node, dy: Value, x: Value, *_: Any) -> Value:
    rank, window = _rank(n), _sliding(g, n, _rank(n))
    dy, shape = _batched(g, g.widened(dy), rank), _batched(g, x, rank).tensor.shape
    w, counts = stated_window(window, shape), []
    for at, (length, count) in enumerate(zip(shape[2:], dy.tensor.shape[2:], strict=True)):
        first = g.sub(g.mul(g.positions(count, at, rank), w.strides[at]), g.size(w.before[at]))
        margin = w.before[at] if n["count_include_pad"] else 0
        end = g.min(g.add(first, w.taps[at]), g.size(length + margin))
        counts.append(g.sub(end, g.max(first, g.size(-margin))))
    divisor = n["divisor_override"] or g.to(functools.reduce(g.mul, counts), dy.tensor.element)
    ones = g.filled(1, dy.tensor.with_shape((shape[1], 1, *w.taps)))
    return _spread(
        g, g.div(dy, divisor), ones, None, {**window, "group": g.number(shape[1])}, shape
    )


def _shares(g: Graph, length: Size, count: Size, element: DType) -> Value:
    """[length, count]: what each element counts for in each of an adaptive pool's means."""
    at, windows = g.positions(length, 0, 2), g.positions(count)
    first = g.div(g.mul(windows, g.size(length)), g.size(count))
    end = g.div(g.add(g.mul(windows, g.size(length)), g.size(length + count - 1)), g.size(count))
    is_inside = g.and_(g.compare(at, first, kind="ge"), g.compare(at, end, kind="lt"))
    return g.select(is_inside, g.reciprocal(g.to(g.sub(end, first), element)), 0)


def _by_axis(g: Graph, n: Node, x: Value, resized: Callable[[Value, Size, Size], Value]) -> Value:
    """`resized` takes a tensor, its last axis's length, and that of the result's."""
    x = g.widened(x)
    for axis in range(-_rank(n), 0):
        x = moved(g, resized(moved(g, x, axis, -1), x.tensor.shape[axis], n.shape[axis]), -1, axis)
    return x


@imports("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average_pool(g: Graph, n: Node, x: Value, wanted: Shape) -> Value:
    """Windows may differ in length. Each is gathered at the longest, and its rest left out."""
    if n.type.count == 0:
        return g.filled(0, n.type)
    pairs = [
        *zip(map(g.number, x.tensor.shape[-len(wanted) :]), map(g.number, wanted), strict=True)
    ]
    if all(length % count == 0 for length, count in pairs):
        taps = [length // count for length, count in pairs]
        return g.average_pool(_batched(g, x, len(taps)), kernel_shape=taps, strides=taps)

    def means(x: Value, length: Size, count: Size) -> Value:
        places, last = _adaptive_windows(g, length, count)
        taps = g.gather(x, g.min(places, last), axis=-1)
        is_inside = g.compare(places, last, kind="le")
        total, terms = (
            g.reduce(each, kind="sum", axes=[-1], keepdims=False)
            for each in (g.select(is_inside, taps, 0), g.to(is_inside, x.tensor.element))
        )
        return g.div(total, terms)

    return _by_axis(g, n, x, means)


def _adaptive_windows(g: Graph, length: Size, count: Size) -> tuple[Value, Value]:
    """For each, the places from its start on, as many as the longest has; and its last place."""
    length, count = g.number(length), g.number(count)
    scaled = g.mul(g.positions(count, 0, 2), length)
    places = g.add(g.div(scaled, count), g.positions(min(length // count + 2, length)))
    return places, g.div(g.add(scaled, length - 1), count)


@imports("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(g: Graph, n: Node, x: Value, wanted: Shape) -> list[Value]:
    """From the last axis to the first, so that the first of equal peaks wins."""
    if n.type.count == 0:
        return [g.filled(0, n.type)] * 2
    plane = x.tensor.shape[-len(wanted) :]
    index = g.broadcast(g.shaped(g.positions(sizes.product(plane)), plane), shape=x.tensor.shape)
    for axis in range(-1, -1 - len(wanted), -1):
        places = g.min(*_adaptive_windows(g, plane[axis], wanted[axis]))
        x, index = (g.gather(each, places, axis=axis) for each in (x, index))
        best = g.reduce(x, kind="argmax", axes=[axis])
        picked = (g.gather_elements(each, best, axis=axis) for each in (x, index))
        x, index = (g.squeeze(each, axes=[axis]) for each in picked)
    return [x, index]


@imports("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _adaptive_average_pool_backward(g: Graph, n: Node, dy: Value, _: Any) -> Value:
    def spread(x: Value, count: Size, length: Size) -> Value:
        return g.matmul(x, g.transpose(_shares(g, length, count, x.tensor.element)))

    return _by_axis(g, n, dy, spread)
