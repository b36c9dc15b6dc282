"""Neighbouring rows side by side, for reductions and scans whose vectors run across the rows.

A step along the rows takes a whole strip of them, so that it reads a long run of memory. Whatever
a single vector would keep in registers, a strip keeps in a line of scratch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from tensmith.analysis.kernel import Kernel, Values
from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import MAX_TILE, Span, vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.fixed_order import Reduction
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var, lane
from tensmith.loop.transpose import transpose
from tensmith.recipes.points import AtPoint, prefetch
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import HALVES, LANES
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import DType

# Elements between a prefetch and its use. The hardware does not follow a jump to another page.
_FETCHED_AHEAD = 1024
# The chains' tree is unrolled, for a register's worth of rows at a time.
_TREE_LANES = 8


def fits_scratch(length: Size, rows: int, target: Target) -> bool:
    """Whether a line of f32 for each step takes a quarter of the cache at most."""
    return isinstance(length, int) and 4 * length * rows <= target.private_cache_bytes // 4


def can_turn(kernel: Kernel, op: Op) -> bool:
    """Whether square tiles can do this access, which then runs along the rows."""
    is_tiled = op.name == "kernel.read" or [op] == kernel.full_writes
    return is_tiled and kernel.stride(op, "$k") == 1 and not kernel.positions_in(op)


@dataclass(frozen=True)
class Strip(AtPoint):
    """Some of a kernel's rows `$r`, each of which runs along `$k`."""

    rows: Span
    lanes: int
    # The values that scratch holds: a line for each step, or one line for all of them.
    kept: dict[Value, Matrix] = field(default_factory=dict)
    result: Matrix | None = None  # where it waits for `finish`

    def lines(self, count: Size, element: DType, name: str) -> Matrix:
        return Matrix.allocate(self.b, count, self.rows.most, element, name)

    def columns(self) -> Iterator[Size]:
        """Where each vector lies in a line of scratch."""
        for vector in self.b.range(sizes.ceildiv(self.rows.count, self.lanes), hint="v"):
            yield vector * self.lanes

    def fill(self, lines: Matrix, line: Size, x: Var) -> None:
        for at in self.columns():
            lines.store(line, at, x, self.lanes)

    def points(
        self, step: Point, value: Values, direction: int = 0, writes: bool = False
    ) -> Iterator[tuple[Size, Point]]:
        """(column, point) for each vector of one step towards `value`.

        Meanwhile, memory brings what a later step in this `direction` along `$k` reads and writes.
        """
        kernel, k = step.frame.kernel, step.names.get("$k", 0)
        ops = [
            *kernel.cone(value, self.kept),
            *(kernel.full_writes if writes and not self.result else ()),
        ]
        moving = [op for op in ops if direction and "$k" in kernel.depends[op]]
        ahead = direction * -(-_FETCHED_AHEAD // sizes.limit(self.rows.most))
        for at, tail in vectors(self.b, self.rows.count, self.lanes):
            prefetch(step.at(r=self.rows.start + at, k=k + ahead), moving, "r", self.lanes)
            yield at, self.point(step, value, at, tail)

    def point(self, step: Point, value: Values, at: Size, tail: Shape) -> Point:
        """One vector of a step, with what is kept towards `value`."""
        kernel, k = step.frame.kernel, step.names.get("$k", 0)
        needed = kernel.used_by(value, self.kept)
        point = step.at(r=self.rows.start + at + lane).vector(self.lanes, tail)
        for kept, lines in self.kept.items():
            if kept in needed:
                line = k if "$k" in kernel.axes_of(kept) else 0
                point.values[kept] = lines.load(line, at, self.lanes)
        return point

    @property
    def is_short(self) -> bool:
        return fits_scratch(self.kernel.extents["$k"], sizes.limit(self.rows.most), self.b.target)

    def turned(self) -> Strip:
        """Short rows that are contiguous in memory are read now, and written by `finish`, as square
        tiles. Else each vector would be a gather or a scatter."""
        kernel, length = self.kernel, self.kernel.extents["$k"]
        if not self.is_short or sizes.limit(length) < 2:
            return self
        kept, result = dict(self.kept), None
        for op in kernel.accesses:
            if not can_turn(kernel, op) or kernel.is_dense(op, "$r", self.lanes):
                continue
            if [op] == kernel.full_writes:
                result = self.lines(length, kernel.root.tensor.element, "result")
            else:
                lines = kept[op.result] = self.lines(length, op.result.tensor.element, "turned")
                for column, k, points in self._tiles(op):
                    for n, x in enumerate(transpose([point[op.result] for point in points])):
                        lines.store(k + n, column, x)
        return replace(self, kept=kept, result=result)

    def _tiles(self, op: Op) -> Iterator[tuple[Size, Size, list[Point]]]:
        """(column, k, a vector along each row). The last tiles overlap, or repeat the last row."""
        b, length = self.b, sizes.limit(self.kernel.extents["$k"])
        side = min(self.lanes, MAX_TILE, 1 << length.bit_length() - 1)
        for column in b.range(sizes.ceildiv(self.rows.count, side), hint="column"):
            rows = [sizes.minimum(column * side + n, self.rows.count - 1) for n in range(side)]
            for step in b.range(-(-length // side), hint="step"):
                k = b.let("k", sizes.minimum(step * side, length - side), 0, length - side)
                for r in rows[:: max(b.target.line_bytes // (4 * length), 1)]:  # of the next strip
                    later = self.origin.at(r=self.rows.start + self.rows.most + r, k=k)
                    prefetch(later, [op], "k", 1)
                points = [self.origin.at(r=self.rows.start + r, k=k + lane) for r in rows]
                yield column * side, k, [point.vector(side) for point in points]

    def write(self, point: Point, at: Size) -> None:
        if self.result:
            self.result.store(point.names["$k"], at, point[point.frame.kernel.root], self.lanes)
        else:
            point.write()

    def finish(self) -> None:
        """A repeated row is written last by the lane that is its own."""
        for column, k, points in self._tiles(self.kernel.write) if self.result else ():
            assert self.result is not None
            tile = [self.result.load(k + n, column, len(points)) for n in range(len(points))]
            for point, x in reversed([*zip(points, transpose(tile), strict=True)]):
                point.values[point.frame.kernel.root] = x
                point.write()

    def reduce_blocks(
        self, reduction: Reduction, terms: Callable[[Size], Iterable[tuple[Size, Var]]]
    ) -> Matrix:
        """A line for each block, with its reduction. `terms(k)` gives (column, vector)s."""
        b, lanes, element = self.b, self.lanes, reduction.element
        length, block, nothing = reduction.length, reduction.block, reduction.identity(lanes)
        chains, part = self.lines(LANES, element, "chains"), min(lanes, _TREE_LANES)
        width = sizes.round_up(self.kernel.extents["$r"], lanes)
        width = sizes.minimum(self.rows.most, width)
        totals = Matrix.allocate(b, sizes.maximum(reduction.blocks, 1), width, element, "totals")
        for number in b.range(reduction.blocks, hint="block"):
            count = block_of(b, "count", length, block, number)
            # In a short block no chain has a second link, and some have none.
            is_short = isinstance(count, int) and 0 < count <= LANES
            used = sizes.minimum(sizes.maximum(count, 1), LANES)
            for chain in () if is_short else b.range(used, hint="chain"):
                self.fill(chains, chain, nothing)
            for k in b.range(count, hint="k"):
                for at, x in terms(block * number + k):
                    before = nothing if is_short else chains.load(k % LANES, at, lanes)
                    chains.store(k % LANES, at, reduction.join(before, x))
            if not isinstance(used, int):
                self._join_chains(reduction, chains, used)
                used = 1
            parts = sizes.ceildiv(self.rows.count, part)
            for vector in b.range(parts, hint="v"):
                ends = [chains.load(chain, vector * part, part) for chain in range(used)]
                totals.store(number, vector * part, reduction.tree(ends))
            # The last vector is read whole, and its spare lanes may steer a math function.
            whole = sizes.ceildiv(self.rows.count, lanes) * (lanes // part)
            for vector in b.range(whole, parts, hint="spare"):
                totals.store(number, vector * part, reduction.identity(part))
        return totals

    def _join_chains(self, reduction: Reduction, chains: Matrix, used: Size) -> None:
        """The tree over as many chains as the call gives, which ends in the first."""
        b = self.b
        for half in HALVES:
            for chain in b.range(sizes.minimum(half, used - half), hint="chain"):
                for at in self.columns():
                    pair = (chains.load(chain + n, at, self.lanes) for n in (0, half))
                    chains.store(chain, at, reduction.join(*pair))
