"""A matrix product with a few rows has little use for each element of B, so it streams B unpacked.

Lanes run along the columns, each with the chain of FMAs that a register tile would give it. What
differs is the walk, which follows B's memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span, sweep, transposed_reads, vectors
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var, lane
from tensmith.loop.transpose import transpose
from tensmith.recipes.points import AtPoint
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import DType

from .operands import as_run, runs_in
from .panels import (
    comes_from_panels,
    fetch_later_line,
    is_interleaved,
    lies_pages_apart,
    panel_rows,
    panels_of,
    plain_read,
)
from .register_tile import add_products, multiply

# Rows of B that are added to the sums between two visits to them, where those lie in scratch.
_STREAMED_ROWS = 8
# Four chains hide each other's latency, and leave registers for decoding. Plain weights wait for
# memory, which is fastest when a step takes this much, from one wide panel or several narrow ones.
_STREAMED_BYTES = 256
# In a transposed matrix each column is a stream, and all may fall into one set of the cache.
_TRANSPOSED_COLUMNS, _COLLIDING_COLUMNS = 16, 8
_MOST_ROWS = 4


def least_rows(rows: Size) -> int:
    """A number that divides `rows`, whatever its sizes are."""
    return math.gcd(*(coefficient for _, coefficient in sizes.terms(rows)))


def streamed_rows(rows: Size, tile: RegisterTile) -> int:
    """The one number of rows for which a product streams: the least that it can have, if few.

    That is 1 for M rows, and 3 for the 3 * T queries that share their keys.
    """
    least = least_rows(rows)
    return least if 0 < least <= min(_MOST_ROWS, tile.rows) else 1


def has_many_rows(rows: Size, tile: RegisterTile) -> bool:
    """Whether a product never streams. A block has rows, so a multiple of 49 of them is not 0."""
    return least_rows(rows) > streamed_rows(rows, tile)


@dataclass(frozen=True)
class DepthBlock:
    depth: Span
    left: Callable[[Size, Size], Var]  # A's element at a row and a step of the block
    finish: Callable[[Size, list[Var]], None]  # takes the sums from a column on, row after row


@dataclass(frozen=True)
class FewRows(AtPoint):
    right: Value
    tile: RegisterTile
    rows: int
    columns: Span
    depth_axis: str
    blocks: Callable[[], Iterator[DepthBlock]]

    @property
    def element(self) -> DType:
        return self.tile.instruction.accumulator

    def run(self) -> None:
        self.b.multiplies_in("register tile")
        kernel, axes = self.kernel, (self.depth_axis, self.columns.axis)
        if comes_from_panels(kernel, self.right, self.tile, *axes):
            self._down_panels()
        elif flipped := transposed_reads(kernel, self.right, *axes, self.tile.lanes):
            self._down_columns(flipped)
        else:
            self._along_rows()

    def _zeros(self, count: int, lanes: int) -> list[Var]:
        return [self.b.constant(0, self.element, lanes)] * (self.rows * count)

    def _extend(self, sums: list[Var], block: DepthBlock, k: Size, column: int, y: Var) -> None:
        """Adds a run's products to each row's chain for one of the vectors of columns."""
        frame, instruction = self.origin.frame, self.tile.instruction
        for row, at in enumerate(range(column, len(sums), len(sums) // self.rows)):
            x = block.left(row, k).convert(instruction.left)
            sums[at] = add_products(frame, instruction, x, y, sums[at])

    def _extend_by(
        self, sums: list[Var], block: DepthBlock, k: Size, column: int, rows: Sequence[Var]
    ) -> None:
        """As `_extend`, for consecutive rows of B."""
        instruction = self.tile.instruction
        for step in range(0, len(rows), instruction.depth):
            run = [y.widened(sums[0].lanes) for y in rows[step : step + instruction.depth]]
            self._extend(sums, block, k + step, column, as_run(run, instruction))

    def _down_panels(self) -> None:
        b, tile = self.b, self.tile

        def strip(first: Size, count: int) -> None:
            columns = Span(self.columns.axis, self.columns.start + first, count * tile.columns)
            for block in self.blocks():
                if is_interleaved(self.kernel, self.right, tile, self.depth_axis, columns.axis):
                    block.finish(first, self._in_runs(block, columns, count))
                    continue
                sums = self._zeros(count * tile.vectors, tile.lanes)
                walk = panel_rows(self.origin, self.right, block.depth, columns, tile, sums)
                for k, row in walk:
                    for column, y in enumerate(row):
                        self._extend(sums, block, k, column, y)
                block.finish(first, sums)

        panels = sizes.ceildiv(self.columns.count, tile.columns)
        vector_bytes = tile.lanes * self.element.bytes
        is_decoded = plain_read(narrow_source(self.right) or self.right) is None
        chains = 4 if is_decoded else min(max(_STREAMED_BYTES // vector_bytes, 4), 8)
        together = max(chains // (self.rows * tile.vectors), 1)
        for number in b.range(panels // together, hint="strip"):
            strip(number * together * tile.columns, together)
        for panel in b.range(panels, panels // together * together, hint="panel"):
            strip(panel * tile.columns, 1)

    def _in_runs(self, block: DepthBlock, columns: Span, count: int) -> list[Var]:
        """So many interleaved panels side by side, as one wide tile."""
        tile, length = self.tile, self.tile.lanes * self.tile.instruction.depth
        panels = panels_of(self.origin, self.right, block.depth, columns, tile)

        def right(k: Size, vector: int) -> Var:
            panel, at = divmod(vector, tile.vectors)
            start = panels.start(panel) + k * tile.columns + at * length
            return self.b.load(panels.buffer, start + lane, length)

        wide = replace(tile, rows=self.rows, vectors=count * tile.vectors)
        return multiply(self.origin.frame, wide, block.depth.count, block.left, right, 1)

    def _down_columns(self, flipped: Sequence[Op]) -> None:
        """Square tiles of the reads that run along k are transposed in registers."""
        b, kernel = self.b, self.kernel
        collides = lies_pages_apart(kernel, self.right, self.columns.axis, self.b.target.page_bytes)
        width = math.gcd(_COLLIDING_COLUMNS if collides else _TRANSPOSED_COLUMNS, self.tile.columns)
        lanes = min(self.tile.lanes, width)
        for first, partial in vectors(b, self.columns.count, width, hint="strip"):
            starts = [first + at for at in range(0, width, lanes)]
            for block in self.blocks():
                sums, depth = self._zeros(len(starts), lanes), block.depth
                for number in b.range(depth.count // lanes, carry=sums, hint="tile"):
                    k = depth.start + number * lanes
                    for at in range(width):
                        start_of_line = self._point(k, first + at, 1, ())
                        fetch_later_line(start_of_line, flipped, self.depth_axis, self.columns.axis)
                    for column, start in enumerate(starts):
                        square = self._tile(flipped, k, start, lanes, partial)
                        self._extend_by(sums, block, number * lanes, column, square)
                rest, run = depth.count // lanes * lanes, self.tile.instruction.depth
                for k, count in runs_in(b, rest, depth.count, run, sums):
                    steps = [depth.start + k + step for step in range(count)]
                    for column, start in enumerate(starts):
                        points = (self._point(at, start + lane, lanes, partial) for at in steps)
                        self._extend_by(sums, block, k, column, [x[self.right] for x in points])
                block.finish(first, sums)

    def _point(self, k: Size, column: Size, lanes: int, partial: Shape) -> Point:
        """A partial strip has its last column again in place of the missing ones."""
        column = sizes.minimum(column, self.columns.count - 1) if partial else column
        at = {self.depth_axis: k, self.columns.axis: self.columns.start + column}
        return self.origin.at(**at).vector(lanes)

    def _tile(
        self, flipped: Sequence[Op], k: Size, column: Size, lanes: int, partial: Shape
    ) -> list[Var]:
        rows = [self._point(k + step, column + lane, lanes, partial) for step in range(lanes)]
        lines = [self._point(k + lane, column + at, lanes, partial) for at in range(lanes)]
        for read in flipped:
            tile = transpose([line[read.result].widened(lanes) for line in lines])
            for row, vector in zip(rows, tile, strict=True):
                row.values[read.result] = vector
        return [row[self.right] for row in rows]

    def _along_rows(self) -> None:
        b, lanes, columns, rows = self.b, self.tile.lanes, self.columns, range(self.rows)
        chains = Matrix.allocate(b, self.rows, columns.most, self.element, "chains")
        reads = self.kernel.reads(self.right)

        def extend(
            block: DepthBlock, first: Size, k: Size, column: Size, points: Sequence[Point]
        ) -> None:
            sums, k = [chains.load(row, column, points[0].lanes) for row in rows], first + k
            for step in range(len(points)):
                start = self._point(block.depth.start + k + step, column, 1, ())
                fetch_later_line(start, reads, columns.axis, self.depth_axis)
            self._extend_by(sums, block, k, 0, [point[self.right] for point in points])
            for row, total in enumerate(sums):
                chains.store(row, column, total)

        for block in self.blocks():
            chains.clear(self.rows, columns.count, lanes)
            depth, run = block.depth, self.tile.instruction.depth
            # A sweep leaves single rows over, so a second one takes the last runs.
            whole = depth.count if run == 1 else depth.count // _STREAMED_ROWS * _STREAMED_ROWS
            for first, count, unroll in (
                (0, whole, _STREAMED_ROWS),
                (whole, depth.count - whole, run),
            ):
                span = Span(depth.axis, depth.start + first, count)
                visit = functools.partial(extend, block, first)
                sweep(self.origin, self.right, span, columns, lanes, visit, unroll)
            for at in b.range(sizes.ceildiv(columns.count, lanes), hint="v"):
                block.finish(at * lanes, [chains.load(row, at * lanes, lanes) for row in rows])
