"""Ops that read all the channels of a pixel at places that data gives.

The images become a table with a row for each pixel, so that a gather moves whole vectors.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensmith.frontend.formulas import rounded_away
from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, TensorType, float_for
from tensmith_dialect.views import moved, reshaped, resized, shown_below


class _Tap(NamedTuple):
    """Along one axis. A pixel of -1, or one of the axis's length, is outside."""

    pixel: Value
    weight: Value


class _Table:
    """Images with a border of zeros, whose channels lie in groups."""

    def __init__(self, g: Graph, x: Value, groups: int = 1) -> None:
        self.g, self.groups, self.image = g, groups, x.tensor.shape[2:]
        self.element = float_for(x.tensor.element)
        rank, width = len(self.image), x.tensor.shape[1] // groups
        framed = g.pad(g.to(x, self.element), axes=[*range(2, rank + 2)], pads=[1] * 2 * rank)
        pixels = moved(g, reshaped(g, framed, 0, 2, x.tensor.shape[0] * groups, width), 1, -1)
        count = sizes.product(pixels.tensor.shape[:-1])
        self.rows = g.shaped(g.materialize(pixels), (count, width))

    def number(self, size: Size) -> Value:
        return self.g.to(self.g.size(size), self.element)

    def taps(self, at: Value, axis: int) -> list[_Tap]:
        """The pixels on each side of coordinates. NaN counts as outside."""
        g, end = self.g, self.number(self.image[axis])
        at = g.select(g.compare(at, -1, kind="gt"), g.min(at, end), -1)
        below = g.min(g.floor(at), g.sub(end, 1))
        pixel, beyond = g.to(below, I64), g.sub(at, below)
        return [_Tap(pixel, g.sub(1, beyond)), _Tap(g.add(pixel, 1), beyond)]

    def at(self, plane: Value, pixels: Sequence[Value]) -> Value:
        """The channels, on a last axis. `plane` counts the groups of all the images."""
        g = self.g
        for pixel, size in zip(pixels, self.image, strict=True):
            plane = g.add(g.mul(plane, g.size(size + 2)), g.add(pixel, 1))
        return g.gather(self.rows, shown_below(g, g.materialize(plane), self.rows.tensor.shape[0]))

    def corners(self, plane: Value, taps: Sequence[Sequence[_Tap]]) -> Iterator[Value]:
        """The terms of a linear interpolation."""
        g = self.g
        for corner in itertools.product(*taps):
            weight = g.materialize(functools.reduce(g.mul, (tap.weight for tap in corner)))
            channels = self.at(plane, [tap.pixel for tap in corner])
            yield g.mul(channels, g.unsqueeze(weight, axes=[-1]))


def _box_by_box(
    g: Graph, x: Value, bins: Shape, pooled: Callable[..., Value], *boxes: Value
) -> Value:
    """For boxes that differ in their number of samples. `pooled` takes a row of each of `boxes`.
    A step needs a row even in a loop without steps, so there always is one."""
    count = boxes[0].tensor.shape[0]
    rows = [resized(g, each, 0, sizes.maximum(count, 1)) for each in boxes]
    blank = g.filled(0, x.tensor.with_shape((sizes.maximum(count, 1), x.tensor.shape[1], *bins)))

    def step(number: Value, done: Value) -> list[Value]:
        own = (g.dynamic_slice(each, number, size=1) for each in rows)
        return [g.dynamic_update(done, _channels_first(g, pooled(*own), x), number)]

    return resized(g, g.repeat(count, [blank], step)[0], 0, count)


def _check_boxes(g: Graph, x: Value, boxes: Value, width: int, bins: Shape) -> None:
    if x.tensor.rank != 4 or boxes.tensor.rank != 2 or not g.equal(boxes.tensor.shape[1], width):
        raise CompileError(f"it takes images and rows of {width}, not {x.type} and {boxes.type}")
    if len(bins) != 2 or min(map(g.number, bins)) < 1:
        raise CompileError("its result needs a positive height and width")


def _across(g: Graph, x: Value, axis: int) -> Value:
    """[boxes, bins, samples] of one axis, among the boxes, both axes' bins and both's samples."""
    return g.unsqueeze(x, axes=[2 - axis, 4 - axis])


def _channels_first(g: Graph, y: Value, x: Value) -> Value:
    return moved(g, g.materialize(g.to(y, x.tensor.element)), -1, 1)


@imports("RoiAlign")
def _roi_align(g: Graph, n: Node, x: Value, boxes: Value, batches: Value) -> Value:
    bins, mode = (n["output_height"], n["output_width"]), n["mode"]
    _check_boxes(g, x, boxes, 4, bins)
    if mode not in ("avg", "max"):
        raise CompileError(f"it has no mode '{mode}'")
    table, count = _Table(g, x), boxes.tensor.shape[0]
    corners = g.mul(g.to(boxes, table.element), n["spatial_scale"])
    is_centred = n["coordinate_transformation_mode"] == "half_pixel"
    corners = g.sub(corners, 0.5) if is_centred else corners
    planes = g.check_index(g.shaped(batches, (count,)), size=x.tensor.shape[0])

    def pooled(corners: Value, planes: Value) -> Value:
        taps, grid = [], []
        for axis, along in enumerate(bins):  # a box has x before y
            start, end = (g.part(corners, 1, at - axis, at - axis + 1) for at in (1, 3))
            extent = g.sub(end, start) if is_centred else g.max(g.sub(end, start), 1)
            start, step = (g.unsqueeze(each, axes=[2]) for each in (start, g.div(extent, along)))
            grid.append(n["sampling_ratio"] or g.counted(g.shaped(g.to(g.ceil(step), I64), ())))
            first = g.add(start, g.mul(g.to(g.positions(along, 0, 2), table.element), step))
            middles = g.add(g.to(g.positions(grid[-1]), table.element), 0.5)
            at = g.add(first, g.div(g.mul(middles, step), table.number(grid[-1])))
            # Up to a pixel outside the image, a sample is the edge's. Beyond that it is 0.
            end = table.number(table.image[axis])
            is_near = g.compare(g.clamp(at, -1, end), at, kind="eq")
            at = g.select(is_near, g.clamp(at, 0, g.sub(end, 1)), -1)
            taps.append(table.taps(_across(g, at, axis), axis))
        terms = table.corners(g.along(planes, 0, 5), taps)
        samples = functools.reduce(g.add if mode == "avg" else g.max, terms)
        samples = reshaped(g, samples, 3, 5, total := sizes.product(grid))
        if mode == "avg":
            sums = g.reduce(samples, kind="sum", axes=[3], keepdims=False)
            return g.div(sums, table.number(sizes.maximum(total, 1)))
        peaks = g.reduce(samples, kind="max", axes=[3], keepdims=False)
        return g.select(g.compare(g.size(total), 0, kind="gt"), peaks, 0)

    if n["sampling_ratio"]:
        return _channels_first(g, pooled(corners, planes), x)
    return _box_by_box(g, x, bins, pooled, corners, planes)


@imports("MaxRoiPool")
def _max_roi_pool(g: Graph, n: Node, x: Value, boxes: Value) -> Value:
    _check_boxes(g, x, boxes, 5, bins := tuple(n["pooled_shape"]))
    table = _Table(g, x)
    planes = g.check_index(g.to(g.part(boxes, 1, 0, 1), I64), size=x.tensor.shape[0])
    scaled = g.mul(g.to(boxes, table.element), n["spatial_scale"])
    corners = rounded_away(g, scaled)

    def pooled(own: Value, plane: Value) -> Value:
        pixels = []
        for axis, along in enumerate(bins):
            start, end = (g.part(own, 1, at - axis, at - axis + 1) for at in (2, 4))
            step = g.div(g.max(g.add(g.sub(end, start), 1), 1), along)
            edges = g.mul(g.to(g.positions(along + 1, 0, 2), table.element), step)
            low, high = (
                g.to(g.clamp(g.add(edge, start), 0, table.number(table.image[axis])), I64)
                for edge in (
                    g.floor(g.part(edges, 0, 0, -1)),
                    g.ceil(g.part(edges, 0, 1, along + 1)),
                )
            )
            widest = g.counted(g.max(g.reduce(g.sub(high, low), kind="max", keepdims=False), 1))
            # A narrower bin repeats its last pixel, and an empty one takes the border's 0.
            pixel = g.min(g.add(low, g.positions(widest)), g.sub(high, 1))
            pixel = g.select(g.compare(low, high, kind="lt"), pixel, -1)
            pixels.append(_across(g, g.unsqueeze(pixel, axes=[0]), axis))
        samples = table.at(g.shaped(plane, ()), pixels)
        samples = reshaped(g, samples, 3, 5, sizes.product(samples.tensor.shape[3:5]))
        return g.reduce(samples, kind="max", axes=[3], keepdims=False)

    return _box_by_box(g, x, bins, pooled, corners, planes)


@imports("DeformConv")
def _deform_conv(
    g: Graph,
    n: Node,
    x: Value,
    filters: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    """The samples under each window are stored as a row, and multiplied by the filters."""
    rank, groups, shifted = x.tensor.rank - 2, n["group"], n["offset_group"]
    window = n.pick("kernel_shape", "strides", "dilations", "pads", "group")
    batch, outputs, *wanted = g.conv(x, filters, **window).tensor.shape
    channels, kernel = g.number(x.tensor.shape[1]), [*map(g.number, filters.tensor.shape[2:])]
    if shifted < 1 or channels % shifted:
        raise CompileError(f"{channels} channels do not make {shifted} offset groups")
    table, taps, places = _Table(g, x, shifted), sizes.product(kernel), sizes.product(wanted)

    def by_place(what: str, given: Value, each: int) -> Value:
        """[batch, place, tap, group, each]"""
        shape = (batch, shifted * taps * each, *wanted)
        if given.tensor.rank != len(shape) or not all(map(g.equal, given.tensor.shape, shape)):
            raise CompileError(f"its {what} must have the shape {list(shape)}, not {given.type}")
        split = g.shaped(g.to(given, table.element), (batch, shifted, taps, each, places))
        return g.transpose(split, perm=[0, 4, 2, 1, 3])

    def along(axis: int, shape: Sequence[Size], steps: Sequence[int] | None) -> Value:
        counted = g.iota(type=TensorType(tuple(shape), I64), axis=axis)
        return g.shaped(g.mul(counted, steps[axis] if steps else 1), (sizes.product(shape),))

    shifts, each_axis = by_place("offsets", offsets, rank), []
    for axis in range(rank):
        start = g.sub(along(axis, wanted, n["strides"]), n["pads"][axis] if n["pads"] else 0)
        plain = g.add(g.along(start, 0, 3), g.along(along(axis, kernel, n["dilations"]), 0, 2))
        shift = g.squeeze(g.part(shifts, 4, axis, axis + 1), axes=[4])
        each_axis.append(table.taps(g.add(g.to(plain, table.element), shift), axis))
    planes = g.shaped(g.positions(batch * shifted), (batch, 1, 1, shifted))
    samples = functools.reduce(g.add, table.corners(planes, each_axis))
    samples = g.materialize(g.mul(samples, by_place("mask", mask, 1)) if mask else samples)
    depth, columns = taps * (channels // groups), outputs // groups
    rows = moved(g, g.shaped(samples, (batch, places, taps, groups, channels // groups)), 3, 0)
    weights = g.shaped(g.to(filters, table.element), (groups, columns, channels // groups, taps))
    weights = g.shaped(g.transpose(weights, perm=[0, 3, 2, 1]), (groups, depth, columns))
    y = g.matmul(g.shaped(rows, (groups, batch * places, depth)), weights)
    y = g.transpose(g.shaped(y, (groups, batch, places, columns)), perm=[1, 0, 3, 2])
    y = g.shaped(y, (batch, outputs, *wanted))
    y = g.add(y, g.along(g.to(bias, table.element), 1, rank + 2)) if bias else y
    return g.to(y, x.tensor.element)
