"""A block of a map that reads through pads, as a stencil does.

Whole vectors in the interior run with no guard and no folded index. What is left is walked down its
columns, so that a column's masks and folds are computed once. Cells whose column folds are computed
one at a time, since a vector of them would be a gather.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensmith.analysis.interior import Interior, interior, mostly_holds
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import Span
from tensmith.kernel.point import Point
from tensmith.loop.builder import LoopBuilder, lane
from tensmith.recipes.points import within
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size


@dataclass(frozen=True)
class _Range:
    start: Size
    stop: Size

    def part(self, b: LoopBuilder, start: Size, stop: Size) -> _Range:
        """What it shares with [start, stop). Even if that is nothing, its ends lie in order."""
        start = b.let("start", sizes.maximum(sizes.minimum(start, self.stop), self.start))
        return _Range(start, b.let("stop", sizes.maximum(sizes.minimum(stop, self.stop), start)))

    def around(self, b: LoopBuilder, part: _Range) -> Iterator[_Range]:
        """What lies before a part and what lies after it, as two steps of one loop."""
        for side in b.range(2 * (self != part), hint="side"):
            start = self.start + side * (part.stop - self.start)
            yield _Range(start, part.start + side * (self.stop - part.start))

    def steps(self, b: LoopBuilder, hint: str) -> Iterator[Size]:
        return b.range(self.stop, self.start, hint=hint)

    @property
    def spare(self) -> Size:
        """Negative if it is empty."""
        return self.stop - self.start - 1


@dataclass(frozen=True)
class Padding:
    """Of a kernel with planes `$g`, rows `$r` and columns `$c`."""

    rows: Interior
    columns: Interior  # of any row
    inner: Interior  # the columns of the rows in `rows`
    planes: Sequence[Size]  # the guards that a whole plane shares, and that most planes pass

    @staticmethod
    def of(kernel: Kernel, groups: dict[str, list[str]], lanes: int) -> Padding | None:
        if sizes.at_most(kernel.count(groups["c"]), 2 * lanes - 1) or all(
            interior(kernel, axis).kernel.accesses == kernel.accesses for axis in kernel.extents
        ):
            return None
        grouped = kernel.regroup(**groups)
        columns = interior(grouped, "$c")
        if columns.kernel.period(kernel.ops, "$c") is not None:
            return None
        planes = [
            guard
            for op, access in kernel.accesses.items()
            for original, guard in zip(access.where, grouped.accesses[op].where, strict=True)
            if any(mostly_holds(kernel, original, axis) for axis in groups["g"])
        ]
        rows = interior(grouped.assuming(planes), "$r")
        return Padding(rows, columns, interior(rows.kernel, "$c"), [*dict.fromkeys(planes)])

    def write(self, origin: Point, rows: Span, columns: Span, lanes: int) -> None:
        b, unfolds = origin.frame.b, self.columns.unfolds or self.inner.unfolds
        all_rows, cells = (_Range(x.start, x.start + x.count) for x in (rows, columns))
        passes: Size = 1
        for guard in self.planes:
            passes = sizes.minimum(passes, sizes.substitute(guard, origin.names) + 1)
        inner_rows = all_rows.part(b, self.rows.start, self.rows.stop * sizes.maximum(passes, 0))
        inner_cells = cells.part(
            b,
            sizes.maximum(self.columns.start, self.inner.start),
            sizes.minimum(self.columns.stop, self.inner.stop),
        )
        masked = inner_cells if unfolds else cells
        vectors = _Range(masked.start // lanes, sizes.ceildiv(masked.stop, lanes))
        whole = vectors.part(b, sizes.ceildiv(inner_cells.start, lanes), inner_cells.stop // lanes)

        def down_columns(
            kernel: Kernel, inside: Interior, rows: _Range, strips: Iterable[_Range]
        ) -> None:
            straight = inside.kernel if unfolds else kernel
            for strip in strips:
                for _ in b.when(masked.spare, strip.spare):
                    for vector in strip.steps(b, "edge"):
                        c = vector * lanes + lane
                        tail = (masked.stop - 1 - c, *[c - masked.start] * unfolds)
                        for r in rows.steps(b, "row"):
                            within(origin, straight).at(r=r, c=c).vector(lanes, tail).write()
            for strip in cells.around(b, masked):
                for c in strip.steps(b, "folded"):
                    for r in rows.steps(b, "row"):
                        within(origin, kernel).at(r=r, c=c).write()

        interior_point = within(origin, self.inner.kernel)
        # Each part stands in a branch, which a load that has lost its guard cannot move out of.
        for _ in b.when(inner_rows.spare):
            for _ in b.when(whole.spare):
                for r in inner_rows.steps(b, "row"):
                    for vector in whole.steps(b, "v"):
                        interior_point.at(r=r, c=vector * lanes + lane).vector(lanes).write()
            down_columns(self.rows.kernel, self.inner, inner_rows, vectors.around(b, whole))
        for edge in all_rows.around(b, inner_rows):
            for _ in b.when(edge.spare):
                down_columns(origin.frame.kernel, self.columns, edge, [vectors])
