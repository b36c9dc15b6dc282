"""GridSample, which samples images between their pixels."""

from __future__ import annotations

from functools import partial, reduce

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.movement.positions import row_major
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, float_for
from tensmith_dialect.views import moved

_CUBIC = -0.75  # the coefficient that GridSample fixes
_PERIOD = 4  # of an image from -1 to 1 and its mirror image
_MARGIN = 3  # so many pixels outside the image, no tap reaches it
_FEW_CHANNELS = 7  # more fill a vector
_PIXELS_PER_TAP = 8  # so many are transposed in the time that one is gathered
_USUAL_AREA = 128 * 128  # of an image whose size only the call gives


def _in_pixels(g: Graph, n: Node, at: Value, size: Size) -> Value:
    """Where -1 and 1 were the image's ends. Far away, floats lie more than a pixel apart, so such a
    coordinate moves to a near one with the same sample. NaN counts as far before the image."""
    element = at.tensor.element
    if n["padding_mode"] == "reflection":
        at = g.sub(at, g.mul(g.round(g.mul(at, 1 / _PERIOD)), _PERIOD))  # this is exact
        at = g.select(g.is_nan(at), -1, at)
    scaled = g.mul(g.add(at, 1), g.to(g.size(size - n["align_corners"]), element))
    at = g.mul(scaled if n["align_corners"] else g.sub(scaled, 1), 0.5)
    if n["padding_mode"] == "reflection":
        return at
    nearer = g.min(at, g.to(g.size(size - 1 + _MARGIN), element))
    return g.select(g.compare(at, -_MARGIN, kind="gt"), nearer, -_MARGIN)


def _taps(g: Graph, mode: str, at: Value) -> tuple[Value, Value]:
    """The pixels around coordinates [batch, 1, point] and their weights, along the middle axis."""
    if mode == "nearest":
        return g.round(at), g.filled(1, at.tensor)
    reach = 1 if mode == "linear" else 2
    steps = g.sub(g.positions(2 * reach, 0, 2), reach - 1)
    pixels = g.add(g.floor(at), g.to(steps, at.tensor.element))
    d = g.abs(g.sub(pixels, at))
    if mode == "linear":
        return pixels, g.sub(1, d)
    near = g.fma(g.mul(g.fma(d, _CUBIC + 2, -_CUBIC - 3), d), d, 1)
    far = g.mul(g.fma(g.fma(g.sub(d, 5), d, 8), d, -4), _CUBIC)
    return pixels, g.select(g.compare(d, 1, kind="le"), near, far)


def _reflected(g: Graph, pixels: Value, size: Size, on_centres: bool) -> Value:
    """Mirrored at the outer pixels' centres, or at their edges."""
    period = sizes.maximum(2 * size - 2, 1) if on_centres else 2 * size
    turned = g.mod(pixels, g.size(period))
    return g.min(turned, g.sub(g.size(period if on_centres else period - 1), turned))


def _with_each(g: Graph, name: str, earlier: Value, later: Value) -> Value:
    """Each tap along the earlier axes with each along a later one."""
    pairs = g.graph(name, g.unsqueeze(earlier, axes=[2]), g.unsqueeze(later, axes=[1]))
    batch, *taps, count = pairs.tensor.shape
    return g.shaped(pairs, (batch, sizes.product(taps), count))


def _repays_transposing(channels: Size, area: Size, offsets: Value) -> bool:
    taps = sizes.limit(sizes.product(offsets.tensor.shape[1:]))
    pixels = area if isinstance(area, int) else _USUAL_AREA
    return not sizes.at_most(channels, _FEW_CHANNELS) and taps * _PIXELS_PER_TAP >= pixels


def _as_planes(g: Graph, x: Value, offsets: Value) -> Value:
    """[batch, channel, tap, point], an element at a time."""
    batch, channels, _ = x.tensor.shape
    index = g.positions(batch, 0, 4), g.positions(channels, 1, 4), g.unsqueeze(offsets, axes=[1])
    return g.gather(g.shaped(x, (x.tensor.count,)), row_major(g, index, x.tensor.shape))


def _as_rows(g: Graph, x: Value, offsets: Value) -> Value:
    """[batch, tap, point, channel], from a copy in which a pixel's channels lie side by side."""
    batch, channels, area = x.tensor.shape
    rows = g.shaped(g.materialize(moved(g, x, 1, 2)), (batch * area, channels))
    return g.gather(rows, row_major(g, [g.positions(batch, 0, 3), offsets], (batch, area)))


@imports("GridSample")
def _grid_sample(g: Graph, n: Node, x: Value, grid: Value) -> Value:
    mode, rank = n["mode"].removeprefix("bi"), x.tensor.rank
    if mode not in ("nearest", "linear", "cubic"):
        raise CompileError(f"it has no mode '{n['mode']}'")
    if rank < 3 or grid.tensor.rank != rank or g.number(grid.tensor.shape[-1]) != rank - 2:
        raise CompileError(f"a {grid.type} is no grid for a {x.type}")
    (batch, channels, *image), wanted = x.tensor.shape, grid.tensor.shape[1:-1]
    wide = float_for(x.tensor.element, grid.tensor.element)
    count, area = sizes.product(wanted), sizes.product(image)
    points = g.shaped(g.to(grid, wide), (batch, 1, count, rank - 2))
    taps = []
    for axis, size in enumerate(image):
        along = g.part(points, 3, rank - 3 - axis, rank - 2 - axis)  # x comes first
        floats, weights = _taps(g, mode, _in_pixels(g, n, g.squeeze(along, axes=[3]), size))
        pixels = g.to(floats, I64)
        if n["padding_mode"] == "reflection":
            pixels = _reflected(g, pixels, size, n["align_corners"])
        safe = g.clamp(pixels, 0, g.size(size - 1))
        offsets = g.mul(safe, g.size(sizes.product(image[axis + 1 :])))
        taps.append((offsets, weights, g.compare(safe, pixels, kind="eq")))
    joins = (partial(_with_each, g, name) for name in ("add", "mul", "and"))
    shared = map(reduce, joins, zip(*taps, strict=True))
    # Fusion would compute these again for each channel.
    offsets, weights, inside = shared if channels == 1 else map(g.materialize, shared)
    in_rows = mode != "nearest" and _repays_transposing(channels, area, offsets)
    fetch, place = (_as_rows, 3) if in_rows else (_as_planes, 1)
    samples = fetch(g, g.shaped(x, (batch, channels, area)), offsets)
    if n["padding_mode"] == "zeros":
        samples = g.select(g.unsqueeze(inside, axes=[place]), samples, 0)
    if mode != "nearest":
        terms = g.mul(g.to(samples, wide), g.unsqueeze(weights, axes=[place]))
        total = g.reduce(terms, kind="sum", axes=[1 if in_rows else 2], keepdims=False)
        samples = g.to(total, x.tensor.element)
    if in_rows:
        samples = moved(g, g.materialize(samples), 2, 1)
    return g.shaped(samples, (batch, channels, *wanted))
