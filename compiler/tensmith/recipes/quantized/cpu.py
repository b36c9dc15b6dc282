"""A task quantizes its rows of activations into scratch, and then runs down its panels of weights.

A panel is one run of memory. Tiles of rows share a stretch of it that is decoded into scratch. A
row that is left over, or the only one, decodes the panel's whole width in registers.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span, vectors
from tensmith.kernel.cpu.tasks import Side, block_of, threads_for_each
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, require
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Var, lane
from tensmith.targets import Cpu
from tensmith.targets.dot_instructions import code_instruction
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.ops.products.quantized import PANEL, RUN
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I8, UI8

from .activations import QuantizedRows
from .integer_dots import Product, extend
from .weights import Decoded, Place, Weights, weights_of

# So deep a stretch of a panel, once decoded, leaves some of L1 to the rows that stream past it.
_DECODED_DEPTH = 640


@dataclass(frozen=True)
class DotSchedule:
    lanes: int
    tile_rows: int
    block_rows: int
    block_columns: int  # each block of columns quantizes the rows again
    biased: bool
    tile_vectors: int = 2

    def __post_init__(self) -> None:
        require(self.lanes in (2, 4, 8, 16), "lanes is 2, 4, 8 or 16")
        require(0 < self.tile_rows <= 16, "tile_rows is from 1 to 16")
        require(0 < self.block_rows <= 4096, "block_rows is from 1 to 4096")
        require(0 < self.block_columns <= 65536, "block_columns is from 1 to 65536")
        divides = self.tile_vectors > 0 and PANEL % (self.tile_vectors * self.lanes) == 0
        require(divides, f"a tile's columns divide {PANEL}")


def _default_schedule(kernel: Kernel, target: Cpu) -> DotSchedule:
    # A sum has a float and an integer register. A few more hold codes, activations and scales.
    rows = min((target.vectors.registers - 4) // (2 * DotSchedule.tile_vectors), 6)
    signed, unsigned = (code_instruction(target, byte, UI8.limits[1]) for byte in (I8, UI8))
    biased = bool(unsigned.features and not signed.features)
    return DotSchedule(target.vectors.lanes(F32), rows, 96, 2048, biased)


class _Task:
    def __init__(self, product: Product, schedule: DotSchedule, rows: Span) -> None:
        self.product, self.schedule, self.rows, self.lanes = product, schedule, rows, schedule.lanes
        self.weights = weights_of(product.tensors, schedule.biased)
        self.b, self.blocks = self.weights.b, product.depth // self.weights.block
        self.activations = QuantizedRows(product, self.weights, rows, schedule.lanes)
        self.sums = Matrix.allocate(self.b, rows.most, PANEL, F32, "sums")

    def _extend(
        self, sums: list[Var], weights: Weights, columns: list[Place], first: Size, k: Size
    ) -> None:
        rows = [self.activations.at(first + at, k) for at in range(len(sums) // len(columns))]
        # Where a dot is several instructions, LLVM spills in a tile that is unrolled further.
        is_crowded = isinstance(weights, Decoded) and not weights.instruction.features
        extend(sums, weights, columns, rows, RUN // 2 if is_crowded else RUN)

    def stream(self, panel: Size, row: Size) -> None:
        b, weights, lanes = self.b, self.weights, self.lanes
        sums = [b.constant(0, F32, lanes)] * (PANEL // lanes)
        for block in b.range(self.blocks, carry=sums, hint="block"):
            for group in b.range(weights.block // weights.group, carry=sums, hint="group"):
                k = group * weights.group
                columns = [Place(panel, at, lanes, block, k) for at in range(0, PANEL, lanes)]
                self._extend(sums, weights, columns, row, block * weights.block + k)
        for at, total in enumerate(sums):
            self.sums.store(row, at * lanes, total)

    def multiply(self, panel: Size, tiles: Size) -> None:
        b, most = self.b, _DECODED_DEPTH // self.weights.block
        if isinstance(self.blocks, int) and self.blocks:  # stretches of about one length
            most = -(-self.blocks // -(-self.blocks // most))
        decoded = Decoded(self.weights, most)
        if self.blocks != most:
            self.sums.clear(tiles * self.schedule.tile_rows, PANEL, PANEL)
        for stretch in b.range(sizes.ceildiv(self.blocks, most), hint="stretch"):
            count = block_of(b, "blocks", self.blocks, most, stretch)
            blocks = Span("k", stretch * most, count, most)
            decoded.fill(panel, blocks.start, blocks.count, self.lanes)
            for tile in b.range(tiles, hint="tile"):
                self._tile(decoded, panel, blocks, tile)

    def _tile(self, decoded: Decoded, panel: Size, blocks: Span, tile: Size) -> None:
        """It goes on with the chains that the stretches before it left in `sums`."""
        b, weights, lanes, tall = self.b, self.weights, self.lanes, self.schedule.tile_rows
        wide, groups = self.schedule.tile_vectors * lanes, weights.block // weights.group
        for part in b.range(PANEL // wide, hint="part"):
            starts = [part * wide + at for at in range(0, wide, lanes)]
            places = [(tile * tall + row, at) for row in range(tall) for at in starts]
            is_whole, zero = self.blocks == blocks.most, b.constant(0, F32, lanes)
            sums = [zero if is_whole else self.sums.load(*at, lanes) for at in places]
            for group in b.range(blocks.count * groups, carry=sums, hint="group"):
                step = part * blocks.count * groups + group
                self._fetch(panel, blocks.start + blocks.count, step, groups * PANEL // wide)
                columns = [Place(panel, at, lanes, group, 0) for at in starts]
                k = blocks.start * weights.block + group * weights.group
                self._extend(sums, decoded, columns, tile * tall, k)
            for at, total in zip(places, sums, strict=True):
                self.sums.store(*at, total)

    def _fetch(self, panel: Size, block: Size, step: Size, steps: int) -> None:
        """The next stretch comes from memory while a tile runs, a block in so many `steps`."""
        weights, line = self.weights, self.b.target.line_bytes
        for buffer, offset, count in weights.streams(panel, block):
            pace = -(-count // steps)
            for at in range(0, pace, line // buffer.element.bytes):
                self.b.prefetch(buffer, offset + step * pace + at, level=2)

    def write(self, start: Size, count: Size) -> None:
        for row in self.b.range(self.rows.count, hint="row"):
            for column, tail in vectors(self.b, count, PANEL):
                sums = self.sums.load(row, column, PANEL)
                self.product.write(self.rows.start + row, start + column + lane, sums, tail)


def _lower(frame: Frame, schedule: DotSchedule) -> Grid:
    b, product, tall = frame.b, Product(Tensors(frame)), schedule.tile_rows
    down = Side("m", product.rows, tall, sizes.ceildiv(schedule.block_rows, tall))
    across = Side("n", product.columns, PANEL, sizes.ceildiv(schedule.block_columns, PANEL))
    # Where there are enough blocks of rows, each thread gets as many.
    owners = sizes.minimum(sizes.maximum(down.blocks_for(), 1), threads_for_each(1))
    row_blocks = down.blocks_for(owners)
    column_blocks = across.blocks_for(threads_for_each(row_blocks))
    row_block, column_block = b.split(TASK, row_block=row_blocks, column_block=column_blocks)
    rows = down.share(b, row_block, row_blocks)
    columns = across.share(b, column_block, column_blocks)
    task, tiles = _Task(product, schedule, rows), rows.count // tall
    for at in b.range(sizes.ceildiv(columns.count, PANEL), hint="panel"):
        panel = columns.start // PANEL + at
        for _ in b.when(tiles - 1):
            task.multiply(panel, tiles)
        for row in b.range(rows.count, tiles * tall, hint="row"):
            task.stream(panel, row)
        task.write(panel * PANEL, block_of(b, "width", columns.count, PANEL, at, PANEL))
    return Grid(row_blocks * column_blocks)


RECIPE = Recipe(_default_schedule, _lower)
