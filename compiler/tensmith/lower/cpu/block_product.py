"""One task's block of a matrix product, summed into scratch.

For each block of k, a panel of B stays in L1 while the rows of A stream past it from L2, tile by
tile. A product with a few rows goes to `few_rows`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64

from ...analysis.cost import op_cycles
from ...register_tiles import RegisterTile
from ...targets import CACHE_LINE
from ..builder import Buffer, LoopBuilder, Var, lane
from ..point import Point
from .few_rows import DepthBlock, FewRows, least_rows, streamed_rows
from .matrix import Matrix
from .panels import Panels, is_worth_packing, panels_of, plain_read, rows_of
from .register_tile import multiply, steps_per_turn
from .sweep import Span, sweep
from .tasks import block_of

# A's element at a row of the block and a step of the current block of k.
_Left = Callable[[Size, Size], Var]


@dataclass(frozen=True)
class BlockProduct:
    origin: Point
    left: Value | Matrix | _Left  # all but a Value hold just these rows and this depth
    right: Value
    tile: RegisterTile
    rows: Span
    columns: Span
    depth: Span
    block: int  # the steps of k in one chain of FMAs
    sums: Matrix  # with room for whole tiles
    adds: bool = False  # to what `sums` holds already
    packed: Panels | None = None  # the right operand, if its one block of k is packed already
    # Called with a row and a column of the block, for each row of a tile whose sums are complete.
    completed: Callable[[Size, Size], None] | None = None

    # So many tiles share the fetching of the next panel of packed weights. After the last panel
    # comes the first of this product's `successor`.
    fetching_tiles: int = 8
    successor: Point | None = None

    @property
    def b(self) -> LoopBuilder:
        return self.origin.frame.b

    def run(self, all_rows: Size, pack_left: bool | None = None) -> None:
        b, few = self.b, streamed_rows(all_rows, self.tile)
        # A block has rows, so a multiple of 49 of them is not 0.
        is_many = b.ranges.nonnegative(all_rows - few - 1) or least_rows(all_rows) > few
        for is_few in [False] if is_many else b.branch(b.holds(few - all_rows)):
            if is_few:
                self._stream(few)
            else:
                self._multiply(pack_left)

    def _depth_blocks(self) -> Iterator[tuple[Size, Span]]:
        """An empty sum still takes one block, which leaves zeros."""
        b, count, block = self.b, self.depth.count, self.block
        most = max(min(count, block), 1) if isinstance(count, int) else block
        blocks = (
            1
            if b.ranges.nonnegative(block - count)
            else sizes.maximum(sizes.ceildiv(count, block), 1)
        )
        for number in b.range(blocks, hint="k_block"):
            unit = math.gcd(count, block) if isinstance(count, int) else self.tile.lanes
            steps = block_of(b, "depth", count, block, number, unit)
            yield number, Span(self.depth.axis, self.depth.start + number * block, steps, most)

    def _left(self, depth: Span, packed: bool | None) -> _Left:
        if not isinstance(left := self.left, Value):
            load = left.load if isinstance(left, Matrix) else left
            return lambda row, k: load(row, depth.start - self.depth.start + k)
        if packed is None:
            axes = self.rows.axis, depth.axis, self.columns.axis
            packed = is_worth_packing(self.origin.frame.kernel, left, self.tile, *axes)
        return rows_of(self.origin, left, self.rows, depth, self.tile.lanes, packed)

    def _accumulate(
        self, number: Size, row: Size, column: Size, vectors: int, values: list[Var]
    ) -> None:
        """Adds a tile of block `number`'s sums to those of the blocks before it."""
        lanes = values[0].lanes
        places = [(row + at // vectors, column + at % vectors * lanes) for at in range(len(values))]
        for _ in self.b.when(0 if self.adds else number - 1, carry=values):
            values[:] = [
                self.sums.load(*at, lanes) + x for at, x in zip(places, values, strict=True)
            ]
        for at, x in zip(places, values, strict=True):
            self.sums.store(*at, x)

    def _multiply(self, pack_left: bool | None) -> None:
        b, tile, count = self.b, self.tile, self.rows.count
        short = replace(tile, rows=tile.rows - tile.rows // 3)
        whole = _whole_tiles(b, count, tile.rows, short.rows)
        for number, depth in self._depth_blocks():
            left = self._left(depth, pack_left)
            panels = self.packed or panels_of(self.origin, self.right, depth, self.columns, tile)
            for panel in b.range(sizes.ceildiv(self.columns.count, tile.columns), hint="panel"):
                panels.prepare(panel)
                ahead = self._next_panel(panels.source, depth, panel) if panels.source else None
                for at in b.range(whole, hint="tile"):
                    rows = [at * tile.rows + row for row in range(tile.rows)]
                    for _ in b.when(number - 1):  # the earlier sums arrive while the tile runs
                        for row in rows:
                            b.prefetch(
                                self.sums.buffer, self.sums.offset(row, panel * tile.columns)
                            )
                    sums = self._tile(
                        tile, left, rows, panels, panel, depth, ahead and (*ahead, at)
                    )
                    self._accumulate(number, rows[0], panel * tile.columns, tile.vectors, sums)
                    if self.completed:
                        for _ in b.when((number + 1) * self.block - self.depth.count):
                            for row in rows:
                                self.completed(row, panel * tile.columns)
                for at in b.range(
                    sizes.ceildiv(count - whole * tile.rows, short.rows), hint="tile"
                ):
                    first = whole * tile.rows + at * short.rows
                    # Rows past the end repeat the last one, and their sums are never read.
                    rows = [
                        first,
                        *(sizes.minimum(first + r, count - 1) for r in range(1, short.rows)),
                    ]
                    sums = self._tile(short, left, rows, panels, panel, depth, None)
                    self._accumulate(number, first, panel * tile.columns, tile.vectors, sums)

    def _next_panel(self, read: Op, depth: Span, panel: Size) -> tuple[Buffer, Size]:
        """Where packed weights have the panel that is read after this one."""
        b, columns, after = self.b, self.columns, depth.start + self.block

        def offset(origin: Point, k: Size, column: Size = 0) -> Var:
            point = origin.at(**{depth.axis: k, columns.axis: columns.start + column})
            return b.index(point.access(read)[0])

        column = (panel + 1) * self.tile.columns
        later = offset(self.origin, after)
        if self.successor:
            is_last = b.holds(after - self.depth.start - self.depth.count)
            later = b.select(is_last, offset(self.successor, self.depth.start), later)
        beside = offset(self.origin, depth.start, column)
        ahead = b.select(b.holds(columns.count - column - 1), beside, later)
        return self.origin.frame.inputs[read.operands[0]], b.let("ahead", ahead)

    def _tile(
        self,
        tile: RegisterTile,
        left: _Left,
        rows: Sequence[Size],
        panels: Panels,
        panel: Size,
        depth: Span,
        fetched: tuple[Buffer, Size, Size] | None,
    ) -> list[Var]:
        """The tile's sums. `fetched` is the next panel, and which part of it to fetch."""
        b, start = self.b, panels.start(panel)
        element = self.right.tensor.element  # narrow weights widen as they are loaded
        steps = steps_per_turn(tile) if tile == self.tile else 1
        pace = sizes.evaluate(sizes.ceildiv(tile.columns, self.fetching_tiles), {})

        def fetch(k: Size) -> None:
            if fetched:
                memory, ahead, turn = fetched
                for line in range(0, steps * pace, CACHE_LINE // memory.element.bytes):
                    b.prefetch(memory, ahead + (turn * depth.most + k) * pace + line, level=2)

        def right(k: Size, vector: int) -> Var:
            at = start + k * tile.columns + vector * tile.lanes + lane
            return b.load(panels.buffer, at, tile.lanes).convert(element)

        return multiply(
            self.origin.frame,
            tile,
            element,
            depth.count,
            lambda r, k: left(rows[r], k),
            right,
            steps,
            fetch,
        )

    def _stream(self, rows: int) -> None:
        few = replace(self, rows=replace(self.rows, count=rows, most=rows))
        # A prologue runs in vectors, and not once for each step of a chain.
        is_computed = isinstance(self.left, Value) and plain_read(self.left) is None

        def finish(number: Size, column: Size, sums: list[Var]) -> None:
            self._accumulate(number, 0, column, len(sums) // rows, sums)

        def blocks() -> Iterator[DepthBlock]:
            for number, depth in self._depth_blocks():
                yield DepthBlock(depth, few._left(depth, is_computed), partial(finish, number))

        FewRows(
            self.origin, self.right, self.tile, rows, self.columns, self.depth.axis, blocks
        ).run()


def _whole_tiles(b: LoopBuilder, count: Size, tall: int, short: int) -> Size:
    """How many tall tiles to take, where short ones cover the rest: 128 rows are 20 * 6 + 2 * 4."""
    most, rest = count // tall, count % tall
    one_fewer = (most - 1, -rest % short - (-rest - tall) % short - 1)
    if isinstance(count, int):
        return most - all(sizes.evaluate(condition, {}) >= 0 for condition in one_fewer)
    return b.let("whole", b.index(most) - b.holds(*one_fewer).convert(I64), 0, most)


def write_result(
    origin: Point,
    contraction: Op,
    tile: RegisterTile,
    rows: Span,
    columns: Span,
    sums: Matrix,
    finish: Callable[[Size, Var], Var] = lambda row, total: total,
) -> None:
    """Runs the epilogue over a block's sums, after `finish(row, sums)`, and stores the result."""
    kernel = origin.frame.kernel

    def write(row: Size, column: Size, points: Sequence[Point]) -> None:
        for at, point in enumerate(points):
            point.values[contraction.result] = finish(
                row + at, sums.load(row + at, column, point.lanes)
            )
            point.write()

    # A polynomial is one long chain. Two registers' worth at a time give the core two of them.
    heavy = any(op_cycles(op) > 1 for op in kernel.cone(kernel.root))
    sweep(
        origin,
        kernel.root,
        rows,
        columns,
        tile.lanes * (2 if heavy and tile.vectors % 2 == 0 else 1),
        write,
    )
