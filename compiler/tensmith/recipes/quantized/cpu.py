"""A task quantizes its rows of activations into scratch, and then runs down its panels of weights.

A panel is one run of memory. Tiles of rows share each vector of its codes, and a row that is left
over takes the panel's whole width.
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
from tensmith.loop.builder import lane
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.ops.products.quantized import PANEL, RUN, WORD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I32

from .integer_dots import Activations, Product, in_panel

_TILE_VECTORS = 2


@dataclass(frozen=True)
class DotSchedule:
    lanes: int
    tile_rows: int
    block_rows: int
    block_columns: int  # each block of columns quantizes the rows again
    biased: bool

    def __post_init__(self) -> None:
        require(self.lanes in (2, 4, 8, 16), "lanes is 2, 4, 8 or 16")
        require(0 < self.tile_rows <= 16, "tile_rows is from 1 to 16")
        require(0 < self.block_rows <= 4096, "block_rows is from 1 to 4096")
        require(0 < self.block_columns <= 65536, "block_columns is from 1 to 65536")


def _default_schedule(kernel: Kernel, target: Cpu) -> DotSchedule:
    # A sum has a float and an integer register. A few more hold codes, activations and scales.
    rows = min((target.vectors.registers - 4) // (2 * _TILE_VECTORS), 6)
    return DotSchedule(target.vectors.lanes(F32), rows, 96, 2048, target.byte_dots == "vnni")


class _Task:
    def __init__(self, product: Product, schedule: DotSchedule, rows: Span) -> None:
        self.product, self.b, self.lanes, self.rows = product, product.b, schedule.lanes, rows
        b, depth, total = product.b, product.depth, F32 if product.layout.has_minimum else I32
        self.words = Matrix.allocate(b, rows.most, depth // WORD, I32, "words")
        self.steps = Matrix.allocate(b, rows.most, depth // RUN, F32, "steps")
        self.totals = Matrix.allocate(b, rows.most, depth // product.group, total, "totals")
        self.sums = Matrix.allocate(b, rows.most, PANEL, F32, "sums")

    def quantize(self) -> None:
        for row in self.b.range(self.rows.count, hint="row"):
            for run in self.b.range(self.product.depth // RUN, hint="run"):
                words, step, totals = self.product.quantize(self.rows.start + row, run)
                self.words.store(row, run * words.lanes, words)
                self.steps.store(row, run, step)
                for at, total in enumerate(totals):
                    self.totals.store(row, run * len(totals) + at, total)

    def activations(self, row: Size, k: Size) -> Activations:
        words = [self.words.load(row, k // WORD + at) for at in range(self.product.group // WORD)]
        total = self.totals.load(row, k // self.product.group)
        return Activations(words, self.steps.load(row, k // RUN), total)

    def tile(self, first: Size, height: int, start: Size, column: Size, count: int) -> None:
        """Sums `count` vectors from a column of the panel at `start`."""
        b, product, lanes = self.b, self.product, self.lanes
        columns = [(in_panel(start)[0], column + at * lanes) for at in range(count)]
        sums = [b.constant(0, F32, lanes)] * (height * count)
        for block in b.range(product.depth // product.block, carry=sums, hint="block"):
            for group in b.range(product.block // product.group, carry=sums, hint="group"):
                k = group * product.group
                rows = [
                    self.activations(first + r, block * product.block + k) for r in range(height)
                ]
                product.extend(sums, columns, block, k, rows)
        for at, total in enumerate(sums):
            self.sums.store(first + at // count, columns[at % count][1], total)

    def write(self, start: Size, count: Size) -> None:
        for row in self.b.range(self.rows.count, hint="row"):
            for column, tail in vectors(self.b, count, PANEL):
                index = self.product.index(self.rows.start + row, start + column + lane)
                self.product.tensors.write(index, {0: self.sums.load(row, column, PANEL)}, tail)


def _lower(frame: Frame, schedule: DotSchedule) -> Grid:
    b, product, tall = frame.b, Product(Tensors(frame), schedule.biased), schedule.tile_rows
    down = Side("m", product.rows, tall, sizes.ceildiv(schedule.block_rows, tall))
    width = product.tensors.op["columns"]
    across = Side("n", width, PANEL, sizes.ceildiv(schedule.block_columns, PANEL))
    row_blocks = down.blocks_for()
    column_blocks = across.blocks_for(threads_for_each(row_blocks))
    row_block, column_block = b.split(TASK, row_block=row_blocks, column_block=column_blocks)
    rows = down.share(b, row_block, row_blocks)
    columns = across.share(b, column_block, column_blocks)
    task, step = _Task(product, schedule, rows), _TILE_VECTORS * schedule.lanes
    task.quantize()
    for panel in b.range(sizes.ceildiv(columns.count, PANEL), hint="panel"):
        start = columns.start + panel * PANEL
        for tile in b.range(rows.count // tall, hint="tile"):
            for part in b.range(PANEL // step, hint="part"):
                task.tile(tile * tall, tall, start, part * step, _TILE_VECTORS)
        for row in b.range(rows.count, rows.count // tall * tall, hint="row"):
            task.tile(row, 1, start, 0, PANEL // schedule.lanes)
        task.write(start, block_of(b, "width", columns.count, PANEL, panel, PANEL))
    return Grid(row_blocks * column_blocks)


RECIPE = Recipe(_default_schedule, _lower)
