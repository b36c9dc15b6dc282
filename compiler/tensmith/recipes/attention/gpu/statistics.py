"""Which thread stores a row's maximum and sum, of the several that hold them."""

from __future__ import annotations

from collections.abc import Iterator

from tensmith.kernel.point import Point
from tensmith.recipes.contraction.gpu.block_product import BlockTile
from tensmith_dialect.sizes import Size


def first_in_row(place: BlockTile, row: Size, rank: Size) -> Iterator[Point]:
    """Yields once, for code that the holder of `rank` 0 runs, in the first block along the row."""
    frame, (top, left) = place.origin.frame, place.corner
    if frame.kernel.statistics:
        for _ in frame.b.when(-rank, -left, frame.kernel.extents["$m"] - 1 - top - row):
            yield place.origin.at(m=top + row)
