"""Products in tiles on a CPU. `analysis/tiles.py` says what they are.

A tile is one block of the fixed order each way, so it adds one chain to each sum, whichever way
that runs. A task takes all the tiles of a batch, and gives every product. With fewer batches than
threads it takes one row or column of tiles, and gives only the products that are complete there.
The tiles are then made twice, and the bits are the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Kernel
from tensmith.analysis.tiles import Outer, TiledProducts
from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span, sweep, transposed_reads, vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe, require
from tensmith.loop.builder import LoopBuilder, Var, lane
from tensmith.recipes.contraction.cpu.operands import named
from tensmith.recipes.contraction.cpu.panels import Panels, in_scratch
from tensmith.recipes.contraction.cpu.register_tile import multiply, steps_per_turn
from tensmith.recipes.points import AtPoint
from tensmith.targets import Cpu
from tensmith.targets.register_tiles import register_tile
from tensmith_dialect import sizes
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.loop import TASK, WORKERS
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1

from .cells import OVERHANG, Cells
from .reach import may_admit

# Taller cells spread a panel's way into L1 over more work, and waste more beside a diagonal.
_CELL_TILES = 4


@dataclass(frozen=True)
class CellSchedule:
    cell_rows: int

    def __post_init__(self) -> None:
        require(OVERHANG <= self.cell_rows <= 256, f"cell_rows is from {OVERHANG} to 256")


def _default_schedule(kernel: Kernel, target: Cpu) -> CellSchedule:
    return CellSchedule(_CELL_TILES * register_tile(target, kernel.root.tensor.element).rows)


@dataclass(frozen=True)
class _Share:
    """A task's blocks along one axis, and whether it gives the results that keep that axis."""

    first: Size
    count: Size
    gives: Size  # not negative if so


def _lower(frame: Frame, schedule: CellSchedule) -> Grid:
    products = TiledProducts.of(frame.kernel)
    if products.lies_along("m") > products.lies_along("k"):
        products = TiledProducts.of(frame.kernel, turned=True)
    tasks, g, shares = _deal(frame.b, products)
    origin = replace(frame, kernel=products.kernel).at(g=g)
    cells = Cells(origin, products, schedule.cell_rows)
    _Task(origin, products, cells, shares).run()
    return Grid(tasks, instructions=named(*cells.instructions))


def _deal(b: LoopBuilder, products: TiledProducts) -> tuple[Size, Size, dict[str, _Share]]:
    """The number of tasks, and this one's batch and shares."""
    extents, kept = products.kernel.extents, {outer.kept for outer in products.outers}
    batches, blocks = (
        extents["$g"],
        {x: sizes.ceildiv(extents[f"${x}"], products.block) for x in "mk"},
    )
    if len(kept) == 1:
        g, task = b.split(TASK, g=batches, block=(tasks := blocks[min(kept)]))
        shares = {x: _Share(task, 1, 0) if x in kept else _Share(0, blocks[x], -1) for x in "mk"}
        return batches * tasks, g, shares
    is_split = sizes.minimum(sizes.maximum(sizes.symbol(WORKERS) - batches, 0), 1)
    last = blocks["m"] + blocks["k"] - 1
    g, task = b.split(TASK, g=batches, block=(tasks := 1 + is_split * last))
    is_whole, shares = b.holds(-is_split), {}
    # Under a causal mask the first columns and the last rows are the most work, so they go first.
    for axis, own in ("k", task), ("m", last - task):
        is_own = ~is_whole & b.holds(blocks[axis] - 1 - own)
        first = b.let("first", b.select(is_own, b.index(own), 0), 0, blocks[axis])
        count = b.let("blocks", b.select(is_own, 1, b.index(blocks[axis])), 0, blocks[axis] - first)
        gives = b.let("gives", b.select(is_own | is_whole, b.index(0), -1), -1, 0)
        shares[axis] = _Share(first, count, gives)
    return batches * tasks, g, shares


@dataclass(frozen=True)
class _Task(AtPoint):
    products: TiledProducts
    cells: Cells
    shares: Mapping[str, _Share]

    def run(self) -> None:
        b, products = self.b, self.products
        by_row, by_column = ([_Sums(self, x) for x in products.outers if x.kept == a] for a in "mk")
        careful = self.has_odd_factor()
        for number, rows in self.blocks("m"):
            for sums in self.given(by_row):
                sums.clear(number, rows)
        for _, columns in self.blocks("k"):
            for sums in self.given(by_column):
                sums.clear(0, columns)
            keys = self.cells.pack(columns)
            rights = {sums: sums.pack(columns) for sums in self.given(by_row)}
            for number, rows in self.blocks("m"):
                ends = ((x.start, x.start + x.count - 1) for x in (rows, columns))
                for matters in b.branch(may_admit(self.origin, products, *ends) | careful):
                    if matters:
                        self.cells.fill(rows, columns, keys, careful)
                        for sums in self.given(by_row):
                            sums.add(number, rows, columns, rights[sums])
                        for sums in self.given(by_column):
                            sums.add(0, columns, rows, sums.pack(rows))
            for sums in self.given(by_column):
                sums.write(0, columns)
        for number, rows in self.blocks("m"):
            for sums in self.given(by_row):
                sums.write(number, rows)

    def blocks(self, axis: str, carry: list[Var] | None = None) -> Iterator[tuple[Size, Span]]:
        """A loop over the task's own, each with its number among those."""
        share, side, length = self.shares[axis], self.products.block, self.extent(axis)
        for number in self.b.range(share.count, carry=carry, hint=f"{axis}_block"):
            count = block_of(self.b, axis, length, side, share.first + number, LANES)
            yield number, Span(axis, (share.first + number) * side, count, side)

    def given(self, alike: Sequence[_Sums]) -> Iterator[_Sums]:
        """Products that keep one axis, for code to run if this task gives them."""
        for _ in self.b.when(self.shares[alike[0].outer.kept].gives) if alike else ():
            yield from alike

    def extent(self, axis: str) -> Size:
        return self.kernel.extents[f"${axis}"]

    def has_odd_factor(self) -> Var:
        """0 times a number that is not finite is NaN, so beside such a one nothing is skipped."""
        b, lanes = self.b, self.cells.lanes
        found = [b.constant(0, I1, lanes)]
        for outer in self.products.outers:
            for _, depth in self.blocks(outer.summed, found):
                lines, along = depth, Span(outer.columns, 0, self.extent(outer.columns))
                if transposed_reads(self.kernel, outer.right, lines.axis, along.axis, lanes):
                    lines, along = along, lines
                for line in b.range(lines.count, carry=found, hint="line"):
                    for at, tail in vectors(b, along.count, lanes, carry=found):
                        place = {
                            lines.axis: lines.start + line,
                            along.axis: along.start + at + lane,
                        }
                        x = self.origin.at(**place).vector(lanes, tail)[outer.right]
                        found[0] |= (x * 0).ne(0) & b.holds(*tail, lanes=lanes)
        return b.any(found[0])


class _Sums:
    """Of one outer product. Those that keep m are held for all the task's blocks."""

    def __init__(self, task: _Task, outer: Outer) -> None:
        self.origin, self.cells, self.outer, self.b = task.origin, task.cells, outer, task.b
        element, width = outer.op.result.tensor.element, task.extent(outer.columns)
        self.tile = register_tile(self.b.target, element, width)
        self.columns = Span(outer.columns, 0, width, sizes.round_up(width, self.tile.columns))
        self.height = task.products.block + OVERHANG
        blocks: Size = 1
        if outer.kept == "m" and task.shares["m"].count != 1:
            blocks = sizes.ceildiv(task.extent("m"), task.products.block)
        self.sums = Matrix.allocate(
            self.b, blocks * self.height, self.columns.most, element, "sums"
        )

    def clear(self, number: Size, kept: Span) -> None:
        rows = sizes.round_up(kept.count, self.tile.rows)
        self.sums.moved(number * self.height, 0).clear(rows, self.columns.most, self.tile.lanes)

    def pack(self, depth: Span) -> Panels:
        return in_scratch(self.origin, self.outer.right, depth, self.columns, self.tile)

    def add(self, number: Size, kept: Span, depth: Span, panels: Panels) -> None:
        """The tile's chains, without the zeros at either end."""
        b, tile = self.b, self.tile
        for panel in b.range(sizes.ceildiv(self.columns.count, tile.columns), hint="panel"):
            for at in b.range(sizes.ceildiv(kept.count, tile.rows), hint="tile"):
                top = at * tile.rows
                start, count = self.cells.reach(kept, top, tile.rows, depth)
                sums = self.sums.moved(number * self.height + top, panel * tile.columns)
                for _ in b.when(count - 1):
                    right = Matrix(b, panels.buffer, tile.columns, panels.start(panel))
                    self._add_chains(sums, top, start, count, right.moved(start, 0))

    def _add_chains(self, sums: Matrix, top: Size, start: Size, count: Size, right: Matrix) -> None:
        tile, left, keeps_rows = (
            self.tile,
            self.cells.lefts[self.outer.left],
            self.outer.kept == "m",
        )

        def a(row: int, k: Size) -> Var:
            return (
                left.load(top + row, start + k) if keeps_rows else left.load(start + k, top + row)
            )

        def b(k: Size, vector: int) -> Var:
            return right.load(k, vector * tile.lanes, tile.lanes)

        chains = multiply(self.origin.frame, tile, count, a, b, steps_per_turn(tile))
        for at, chain in enumerate(chains):
            row, column = at // tile.vectors, at % tile.vectors * tile.lanes
            sums.store(row, column, sums.load(row, column, tile.lanes) + chain)

    def write(self, number: Size, kept: Span) -> None:
        sums, outer = self.sums.moved(number * self.height, 0), self.outer

        def write(row: Size, column: Size, points: Sequence[Point]) -> None:
            for at, point in enumerate(points):
                point.values[outer.op.result] = sums.load(row + at, column, point.lanes)
                point.write(outer.write)

        sweep(self.origin, outer.write.operands[0], kept, self.columns, self.tile.lanes, write)


RECIPE = Recipe(_default_schedule, _lower)
