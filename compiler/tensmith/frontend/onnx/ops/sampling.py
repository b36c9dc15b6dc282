"""GridSample, which samples images between their pixels."""

from __future__ import annotations

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, F64, I64

_CUBIC = -0.75  # the coefficient that GridSample fixes
_PERIOD = 4  # of an image from -1 to 1 and its mirror image
_MARGIN = 3  # so many pixels outside the image, no tap reaches it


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
    """The pixels around coordinates [..., 1] and their weights, along the last axis."""
    if mode == "nearest":
        return g.round(at), g.filled(1, at.tensor)
    reach = 1 if mode == "linear" else 2
    pixels = g.add(g.floor(at), g.to(g.sub(g.positions(2 * reach), reach - 1), at.tensor.element))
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


@imports("GridSample")
def _grid_sample(g: Graph, n: Node, x: Value, grid: Value) -> Value:
    mode, rank = n["mode"].removeprefix("bi"), x.tensor.rank
    if mode not in ("nearest", "linear", "cubic"):
        raise CompileError(f"it has no mode '{n['mode']}'")
    if rank < 3 or grid.tensor.rank != rank or g.number(grid.tensor.shape[-1]) != rank - 2:
        raise CompileError(f"a {grid.type} is no grid for a {x.type}")
    (batch, channels, *image), wanted = x.tensor.shape, grid.tensor.shape[1:-1]
    wide = F64 if F64 in (x.tensor.element, grid.tensor.element) else F32
    rows = (batch, 1, sizes.product(wanted))
    points = g.shaped(g.to(grid, wide), (*rows, rank - 2))

    def joined(name: str, earlier: Value, later: Value) -> Value:
        """Each tap along the earlier axes with each along a later one."""
        pairs = g.graph(name, g.unsqueeze(earlier, axes=[-1]), g.unsqueeze(later, axes=[-2]))
        return g.shaped(pairs, (*rows, sizes.product(pairs.tensor.shape[-2:])))

    factors: list[tuple[Value, Value, Value]] = []
    for axis, size in enumerate(image):
        along = g.part(points, 3, rank - 3 - axis, rank - 2 - axis)  # x comes first
        floats, weights = _taps(g, mode, _in_pixels(g, n, along, size))
        pixels = g.to(floats, I64)
        if n["padding_mode"] == "reflection":
            pixels = _reflected(g, pixels, size, n["align_corners"])
        safe = g.clamp(pixels, 0, g.size(size - 1))
        offsets = g.mul(safe, g.size(sizes.product(image[axis + 1 :])))
        factors.append((offsets, weights, g.compare(safe, pixels, kind="eq")))
    offsets, weights, inside = factors[0]
    for more in factors[1:]:
        each = zip(("add", "mul", "and"), (offsets, weights, inside), more, strict=True)
        offsets, weights, inside = (joined(*triple) for triple in each)
    taps = (batch, channels, *offsets.tensor.shape[2:])
    index = g.shaped(g.broadcast(offsets, shape=taps), (batch, channels, taps[2] * taps[3]))
    flat = g.shaped(x, (batch, channels, sizes.product(image)))
    samples = g.shaped(g.gather_elements(flat, index, axis=2), taps)
    samples = g.select(inside, samples, 0) if n["padding_mode"] == "zeros" else samples
    if mode != "nearest":
        weighted = g.reduce(g.mul(g.to(samples, wide), weights), kind="sum", axes=[-1])
        samples = g.to(weighted, x.tensor.element)
    return g.shaped(samples, (batch, channels, *wanted))
