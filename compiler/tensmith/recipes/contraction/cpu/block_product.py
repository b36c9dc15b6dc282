"""One task's block of a matrix product, summed into scratch.

For each block of k, a panel of B stays in L1 while the rows of A stream past it from L2, tile by
tile. A product with a few rows goes to `few_rows`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span
from tensmith.kernel.cpu.tasks import Side, block_of_sum
from tensmith.kernel.point import Point
from tensmith.loop.builder import LoopBuilder, Var, lane
from tensmith.recipes.points import AtPoint
from tensmith.targets.dot_instructions import in_one_row
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64

from .few_rows import DepthBlock, FewRows, has_many_rows, streamed_rows
from .left_rows import is_worth_packing, rows_of
from .offsets import tabulated_read, through_table
from .panels import Panels, is_interleaved, panels_of, plain_read
from .register_tile import Fetch, multiply, steps_per_turn

# A's run of elements at a row of the block, from a step of the current block of k on.
_Left = Callable[[Size, Size], Var]
# A tile of its own adds a quarter to a kernel's code, and has to save a twentieth of its time.
_WASTED_SHARE = 20
# Beyond this depth, a tile takes several times as long as memory needs for its results.
SHALLOW = 128


@dataclass(frozen=True)
class BlockProduct(AtPoint):
    # A Matrix holds just these rows and this depth. A function takes any of them by its index.
    left: Value | Matrix | Callable[[Size, Size], Var]
    right: Value
    tile: RegisterTile
    rows: Span
    columns: Span
    depth: Span
    block: int  # the steps of k in one chain of FMAs
    sums: Matrix  # with room for whole tiles
    adds: bool = False  # to what `sums` holds already
    packed: Panels | None = None  # the right operand, if its one block of k is packed already
    part_rows: int | None = None  # that stay in L2 while all the panels pass; by default, all
    # Called for each row of a tile that is about to complete, with the block's column and a count.
    fetch: Callable[[Size, Size, int], None] | None = None
    # Takes each complete tile in place of `sums`: its rows, the block's column and its vectors.
    finish: Callable[[Span, Size, Sequence[Sequence[Var]]], None] | None = None

    # So many tiles share the fetching of the next panel of packed weights. After the last panel
    # comes the first of this product's `successor`.
    fetching_tiles: int = 8
    successor: Point | None = None

    @property
    def run_length(self) -> int:
        return self.tile.instruction.depth

    def run(self, all_rows: Size, pack_left: bool | None = None) -> None:
        b, few = self.b, streamed_rows(all_rows, self.tile)
        is_many = has_many_rows(all_rows, self.tile) or b.ranges.nonnegative(all_rows - few - 1)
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
            steps = block_of_sum(b, "depth", count, block, number, unit)
            yield number, Span(self.depth.axis, self.depth.start + number * block, steps, most)

    def _left(self, depth: Span, packed: bool | None) -> _Left:
        if isinstance(left := self.left, Matrix):
            return partial(
                left.moved(0, depth.start - self.depth.start).load, lanes=self.run_length
            )
        if not isinstance(left, Value):
            return lambda row, k: left(self.rows.start + row, depth.start + k)
        if packed is None:
            axes = self.rows.axis, depth.axis, self.columns.axis
            packed = is_worth_packing(self.kernel, left, self.tile, *axes)
        return rows_of(self.origin, left, self.rows, depth, self.tile, packed)

    def _in_place(self, depth: Span) -> _Left | None:
        """With no division in the tile's loop. A depth of one step has no loop."""
        if not isinstance(self.left, Value) or depth.count == 1:
            return None
        read = tabulated_read(self.kernel, self.left, self.tile, self.rows.axis, depth.axis)
        return through_table(self.origin, read, self.rows, depth) if read else None

    def _accumulate(
        self, number: Size, row: Size, column: Size, vectors: int, values: list[Var]
    ) -> None:
        """Adds a tile of block `number`'s sums to those of the blocks before it."""
        b, lanes = self.b, values[0].lanes
        places = [(row + at // vectors, column + at % vectors * lanes) for at in range(len(values))]
        for _ in b.when(0 if self.adds else number - 1, carry=values):
            values[:] = [
                self.sums.load(*at, lanes) + x for at, x in zip(places, values, strict=True)
            ]
        for is_complete in b.branch(b.holds(self._last(number))) if self.finish else [False]:
            if self.finish and is_complete:
                tile = [values[at : at + vectors] for at in range(0, len(values), vectors)]
                height = b.let("height", sizes.minimum(len(tile), self.rows.count - row), 1)
                self.finish(Span(self.rows.axis, self.rows.start + row, height), column, tile)
            else:
                for at, x in zip(places, values, strict=True):
                    self.sums.store(*at, x)

    def _last(self, number: Size) -> Size:
        """Not negative for the last block of k."""
        return (number + 1) * self.block - self.depth.count

    def _multiply(self, pack_left: bool | None) -> None:
        columns = self.columns
        for number, depth in self._depth_blocks():
            panels = self.packed or panels_of(self.origin, self.right, depth, columns, self.tile)
            for part in self._parts():
                left = part._in_place(depth) if pack_left is False else None
                part._multiply_panels(number, depth, left or part._left(depth, pack_left), panels)

    def _parts(self) -> Iterator[BlockProduct]:
        tiles = sizes.ceildiv(self.part_rows or self.rows.most, self.tile.rows)
        if not self.part_rows or self.b.ranges.nonnegative(tiles * self.tile.rows - self.rows.most):
            yield self
            return
        side = Side("part", self.rows.count, self.tile.rows, tiles)
        for at in self.b.range(parts := self.b.let("parts", side.blocks_for(), 1), hint="part"):
            own = side.share(self.b, at, parts)
            rows = replace(own, axis=self.rows.axis, start=self.rows.start + own.start)
            yield replace(self, rows=rows, sums=self.sums.moved(own.start, 0))

    def _multiply_panels(self, number: Size, depth: Span, left: _Left, panels: Panels) -> None:
        b, tile, count = self.b, self.tile, self.rows.count
        short = replace(tile, rows=tile.rows - tile.rows // 3)
        whole = _whole_tiles(b, count, tile.rows, short.rows)
        length = self.run_length

        def run(own: RegisterTile, rows: Sequence[Size], panel: Size, *fetches: Fetch) -> None:
            start = panels.start(panel)
            # A short tile runs too seldom to be worth as much code. So does a loop of two turns.
            steps = max(
                steps_per_turn(replace(own, rows=tile.rows)) // (1 if own == tile else 2), 1
            )
            steps = 1 if b.ranges.nonnegative(3 * steps * length - 1 - depth.most) else steps
            own = own.joined

            def a(row: int, k: Size) -> Var:
                return left(rows[row], k)

            def right(k: Size, vector: int) -> Var:
                at = start + k * tile.columns + vector * own.lanes * length + lane
                return b.load(panels.buffer, at, own.lanes * length)

            count = sizes.round_up(depth.count, length)
            sums = multiply(self.origin.frame, own, count, a, right, steps, fetches)
            self._accumulate(number, rows[0], panel * tile.columns, own.vectors, sums)

        def begin(panel: Size) -> Callable[[Size, int, Size, int], None] | None:
            panels.prepare(panel)
            return self._next_panel(panels.source, depth, panel) if panels.source else None

        def clamped(first: Size, rows: int) -> list[Size]:
            """Rows past the end repeat the last one, and their sums are never read."""
            return [first, *(sizes.minimum(first + row, count - 1) for row in range(1, rows))]

        narrow = self._last_tile()
        wide = sizes.ceildiv(self.columns.count - (narrow.columns if narrow else 0), tile.columns)
        for panel in b.range(wide, hint="panel"):
            ahead = begin(panel)
            for at in b.range(whole, hint="tile"):
                rows = [at * tile.rows + row for row in range(tile.rows)]
                fetches: list[Fetch] = [partial(ahead, at, self.fetching_tiles)] if ahead else []
                if spread := self._spread_fetch(at, panel * tile.columns):
                    fetches.append(spread)
                else:
                    self._fetch_for_tile(number, rows, panel * tile.columns)
                run(tile, rows, panel, *fetches)
            for at in b.range(sizes.ceildiv(count - whole * tile.rows, short.rows), hint="tile"):
                rows = clamped(whole * tile.rows + at * short.rows, short.rows)
                # A few tall tiles do not fetch the next panel to its end.
                run(short, rows, panel, *([partial(ahead, 1 - at, 2)] if ahead else []))
        if narrow:
            for _ in b.when(self.columns.count - wide * tile.columns - 1):
                ahead = begin(panel := b.let("last", wide, 0))
                for at in b.range(sizes.ceildiv(count, tile.rows), hint="tile"):
                    rows = clamped(at * tile.rows, tile.rows)
                    self._fetch_for_tile(number, rows, panel * tile.columns)
                    fetches = [partial(ahead, at, self.fetching_tiles)] if ahead else []
                    run(narrow, rows, panel, *fetches)

    def _last_tile(self) -> RegisterTile | None:
        """One for the last panel, if the vectors that it leaves empty are worth the code."""
        tile, columns = self.tile, self.kernel.extents[f"${self.columns.axis}"]
        if not isinstance(columns, int):
            return replace(tile, vectors=1) if tile.vectors > 1 else None
        empty = -columns % tile.columns // tile.lanes
        is_worth = empty * tile.lanes * _WASTED_SHARE >= columns > 0
        return replace(tile, vectors=tile.vectors - empty) if is_worth else None

    def _next_panel(
        self, read: Op, depth: Span, panel: Size
    ) -> Callable[[Size, int, Size, int], None]:
        """Packed weights come from memory, so the tiles of one panel fetch the next. That lies
        beside it, or in the next block of k, or in the successor."""
        b, width, memory = self.b, self.tile.columns, self.origin.frame.inputs[read.operands[0]]
        column, deeper = (panel + 1) * width, depth.start + self.block

        def offset(origin: Point, k: Size, column: Size = 0) -> Var:
            point = origin.at(**{depth.axis: k, self.columns.axis: self.columns.start + column})
            return b.index(point.access(read)[0])

        later = offset(self.origin, deeper)
        if self.successor:
            is_last = b.holds(deeper - self.depth.start - self.depth.count)
            later = b.select(is_last, offset(self.successor, self.depth.start), later)
        beside = offset(self.origin, depth.start, column)
        start = b.let("ahead", b.select(b.holds(self.columns.count - column - 1), beside, later))

        def fetch(share: Size, shares: int, k: Size, steps: int) -> None:
            """For some steps of a tile, which is to fetch one of so many equal shares."""
            # A large share has to come fast, and the hardware follows two streams faster than one.
            streams = 2 if shares <= 2 else 1
            pace = -(-width // (shares * streams))
            for stream in range(streams):
                at = start + ((stream * shares + share) * depth.most + k) * pace
                for line in range(0, steps * pace, b.target.line_bytes // memory.element.bytes):
                    b.prefetch(memory, at + line, level=2)

        return fetch

    def _fetch_for_tile(self, number: Size, rows: Sequence[Size], column: Size) -> None:
        """The earlier sums, and what the epilogue needs, arrive while the tile runs."""
        for _ in self.b.when(number - 1):
            for row in rows:
                self.b.prefetch(self.sums.buffer, self.sums.offset(row, column))
        if self.fetch:
            for _ in self.b.when(self._last(number)):
                for row in rows:
                    self.fetch(self.rows.start + row, column, self.tile.columns)

    def _spread_fetch(self, at: Size, column: Size) -> Fetch | None:
        """A shallow tile would mostly wait for a burst of the epilogue's lines. So each turn
        fetches one: a group of tiles takes the next group's rows, and each tile one line of all."""
        tile, fetch, depth = self.tile, self.fetch, self.depth.count
        line = self.b.target.line_bytes // self.kernel.root.tensor.element.bytes
        group = tile.columns // line
        least, most = (
            group * tile.rows * steps_per_turn(tile),
            min(SHALLOW, self.block // self.run_length),
        )
        steps = depth // self.run_length
        if not (fetch and group > 1 and isinstance(steps, int) and least <= steps <= most):
            return None
        first = self.rows.start + (at // group + 1) * group * tile.rows
        return lambda k, turn: fetch(first + k // turn, column + at % group * line, line)

    def _stream(self, rows: int) -> None:
        few, axis = replace(self, rows=replace(self.rows, count=rows, most=rows)), self.depth.axis
        if not is_interleaved(self.kernel, self.right, self.tile, axis, self.columns.axis):
            plain = in_one_row(self.tile.instruction)  # it waits for memory anyway
            few = replace(few, tile=replace(self.tile, instruction=plain))
        # A prologue runs in vectors, and not once for each step of a chain.
        is_computed = isinstance(self.left, Value) and plain_read(self.left) is None

        def finish(number: Size, column: Size, sums: list[Var]) -> None:
            self._accumulate(number, 0, column, len(sums) // rows, sums)

        def blocks() -> Iterator[DepthBlock]:
            for number, depth in self._depth_blocks():
                yield DepthBlock(depth, few._left(depth, is_computed), partial(finish, number))

        FewRows(self.origin, self.right, few.tile, rows, self.columns, axis, blocks).run()


def _whole_tiles(b: LoopBuilder, count: Size, tall: int, short: int) -> Size:
    """How many tall tiles to take, where short ones cover the rest: 128 rows are 20 * 6 + 2 * 4."""
    most, rest = count // tall, count % tall
    one_fewer = (most - 1, -rest % short - (-rest - tall) % short - 1)
    if isinstance(count, int):
        return most - all(sizes.evaluate(condition, {}) >= 0 for condition in one_fewer)
    return b.let("whole", b.index(most) - b.holds(*one_fewer).convert(I64), 0, most)
