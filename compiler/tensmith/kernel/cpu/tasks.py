"""How an axis is cut into the blocks that tasks take."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.kernel.recipe import Grid
from tensmith.loop.builder import LoopBuilder
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, WORKERS
from tensmith_dialect.sizes import Size

from .sweep import Span


def threads_for_each(tasks: Size, share: Size = 1) -> Size:
    """Into how many parts to cut each of so many tasks, for every thread to get its `share`."""
    return sizes.ceildiv(share * sizes.symbol(WORKERS), sizes.maximum(tasks, 1))


def block_of(
    b: LoopBuilder, hint: str, total: Size, size: Size, number: Size, unit: int = 1
) -> Size:
    """How much of [0, total) lies in block `number` of blocks of `size`.

    If `unit` divides both, the result shows it, so that no code is made for partial vectors.
    """
    if b.ranges.nonnegative(size - total):
        return total
    if sizes.divide(total, size)[1] == 0:
        return size
    if sizes.divide(total, unit)[1] != 0 or sizes.divide(size, unit)[1] != 0:
        unit = 1
    units = sizes.minimum(size // unit, (total - size * number) // unit)
    return unit * b.let(hint, units, 0, size // unit)


def block_of_sum(
    b: LoopBuilder, hint: str, total: Size, size: int, number: Size, unit: int = 1
) -> Size:
    """As `block_of`, for a sum, which takes one block even if it is empty."""
    count = block_of(b, hint, total, size, number, unit)
    if count == size and not b.ranges.nonnegative(total - 1):  # whole blocks, or none
        return size * b.let("any", sizes.minimum(total // size, 1), 0, 1)
    return count


def deal_blocks(
    b: LoopBuilder,
    batches: Size,
    rows: tuple[str, Size, int],
    columns: tuple[str, Size, int],
    elements: int,
) -> tuple[Grid, Size, Span, Span]:
    """A task's batch, rows and columns, with about so many elements and as wide as can be. Each
    side is an axis, its extent, and the unit that it is cut in."""
    (down, height, least_rows), (along, width, lanes) = rows, columns
    wide = -(-elements // (least_rows * lanes)) * lanes
    tall = least_rows * sizes.maximum(wide // sizes.maximum(width, 1), 1)
    counts = {
        "g": batches,
        "row_block": sizes.ceildiv(height, tall),
        "column_block": sizes.ceildiv(width, wide),
    }
    g, row_block, column_block = b.split(TASK, **counts)
    tall = least_rows * b.let("tall", tall // least_rows, 1)
    return (
        Grid(sizes.product(counts.values())),
        g,
        Span(down, row_block * tall, block_of(b, "rows", height, tall, row_block, least_rows)),
        Span(along, column_block * wide, block_of(b, "columns", width, wide, column_block, lanes)),
    )


@dataclass(frozen=True)
class Side:
    """An axis of the result, in tiles of `unit` elements, of which a block has at most `limit`."""

    axis: str
    extent: Size
    unit: int
    limit: Size

    @property
    def tiles(self) -> Size:
        return sizes.ceildiv(self.extent, self.unit)

    def blocks_for(self, threads: Size = 1) -> Size:
        """The fewest blocks that `threads` share evenly, as far as there are tiles."""
        fewest = sizes.ceildiv(self.tiles, self.limit)
        return (
            fewest if threads == 1 else sizes.minimum(self.tiles, sizes.round_up(fewest, threads))
        )

    def share(self, b: LoopBuilder, block: Size, blocks: Size) -> Span:
        """One of `blocks` parts that are as even as whole tiles allow."""
        limit = sizes.minimum(self.limit, self.tiles) if isinstance(self.tiles, int) else self.limit
        most = self.unit * limit
        if blocks == 1:
            return Span(self.axis, 0, self.extent, most)
        blocks = b.task_count(blocks)
        first = b.let(f"{self.axis}_first", block * self.tiles // blocks)
        count = self.unit * b.let(
            f"{self.axis}_tiles", (block + 1) * self.tiles // blocks - first, 1, limit
        )
        if sizes.divide(self.extent, self.unit)[1] != 0:
            count = sizes.minimum(count, self.extent - first * self.unit)
            count = b.let(f"{self.axis}_count", count, 1, most)
        return Span(self.axis, first * self.unit, count, most)
