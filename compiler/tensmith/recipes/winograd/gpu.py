"""Winograd convolution: a thread owns one tile of one filter, and a sum for each of its products.

For each slab of channels, every thread of a block first transforms one patch into shared memory,
from where all the block's filters read it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensmith.kernel.gpu.threads import barrier, clamped
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe, require
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size

from .transforms import Convolution, transform_input, transform_output

_FILTERS = 16  # of a block, and the channels of a slab


@dataclass(frozen=True)
class WinogradSchedule:
    tiles: int = 8  # of a block

    def __post_init__(self) -> None:
        require(self.tiles in (2, 4, 8), "tiles is 2, 4 or 8")


def _pixel(origin: Point, convolution: Convolution, i: Size, j: Size) -> Var:
    """The last tiles may reach past the image, into zeros."""
    b, extents = origin.frame.b, convolution.extents
    value = [b.constant(0, convolution.image.tensor.element)]
    for _ in b.when(extents["i"] - 1 - i, extents["j"] - 1 - j, carry=value):
        value[0] = origin.at(i=i, j=j)[convolution.image]
    return value[0]


def _lower(frame: Frame, schedule: WinogradSchedule) -> Grid:
    convolution = Convolution.of(frame.kernel)
    frame = frame.regroup(**convolution.groups)
    b, element, block = frame.b, convolution.image.tensor.element, convolution.op["block"]
    tile, side, extents = convolution.tile, convolution.side, convolution.extents
    counts, depth, slab = convolution.tile_counts, extents["c"], math.gcd(block, _FILTERS)
    tiles = sizes.product(counts)
    blocks = {
        "tile_block": sizes.ceildiv(tiles, schedule.tiles),
        "filter_block": sizes.ceildiv(extents["m"], _FILTERS),
    }
    tile_block, filter_block = b.split(TASK, **blocks)
    own, column = b.split(THREAD, own=schedule.tiles, column=_FILTERS)
    number, filter = tile_block * schedule.tiles + own, filter_block * _FILTERS + column
    n, down, across = b.digits(clamped(b, "tile", number, tiles), counts)
    m = clamped(b, "filter", filter, extents["m"])
    origin, y, x = frame.at(n=n, m=m), down * tile, across * tile
    patches = b.alloc(side**2 * schedule.tiles * _FILTERS, element, "patches", "shared")

    def place(t: int, channel: Size) -> Size:
        return (t * schedule.tiles + own) * _FILTERS + channel

    def stage(channel: Size) -> None:
        for _ in b.when(depth - 1 - channel):
            transform_input(
                side,
                lambda i, j: _pixel(origin.at(c=channel), convolution, y + i, x + j),
                lambda i, j, value: b.store(patches, place(i * side + j, column), value),
            )

    # -0 is the one number that adding leaves everything as it is.
    totals = [b.constant(-0.0, element)] * side**2
    for chain in b.range(sizes.maximum(sizes.ceildiv(depth, block), 1), carry=totals, hint="chain"):
        sums = [b.constant(0, element)] * side**2
        slabs = sizes.ceildiv(sizes.minimum(block, depth - chain * block), slab)
        for step in b.range(slabs, carry=sums, hint="slab"):
            first = chain * block + step * slab
            stage(first + column)
            barrier(b)
            for k in b.range(sizes.minimum(slab, depth - first), carry=sums, hint="k"):
                for t, total in enumerate(sums):
                    weight = origin.at(t=t, c=first + k)[convolution.filters]
                    sums[t] = b.fma(b.load(patches, place(t, k)), weight, total)
            barrier(b)
        totals[:] = [total + part for total, part in zip(totals, sums, strict=True)]

    # The epilogue is a loop over the tile, so that its code stands once.
    results = b.alloc(tile**2, element, "results")
    transform_output(
        side,
        lambda i, j: totals[i * side + j],
        lambda i, j, value: b.store(results, i * tile + j, value),
    )
    for _ in b.when(tiles - 1 - number, extents["m"] - 1 - filter):
        for i in b.range(sizes.minimum(tile, extents["y"] - y), hint="i"):
            for j in b.range(sizes.minimum(tile, extents["x"] - x), hint="j"):
                point = origin.at(y=y + i, x=x + j)
                point.values[convolution.op.result] = b.load(results, i * tile + j)
                point.write()
    return Grid(sizes.product(blocks.values()), schedule.tiles * _FILTERS)


RECIPE = Recipe(lambda kernel, target: WinogradSchedule(), _lower)
