"""A map of a concat, along its columns, as the channels of several images are, or along its rows.

Under lane masks, every vector would compute every part, and a part that looks positions up would
gather. So the columns are cut where the parts meet, and each stretch has the code of its own part.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Access, Kernel
from tensmith.kernel.cpu.sweep import Span
from tensmith.kernel.point import Point
from tensmith.recipes.points import within
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.sizes import Size

_MAX_STRETCHES = 16


def _is_concat(select: Op) -> bool:
    """A pad selects a constant."""
    return all(x.op and x.op.name != "graph.constant" for x in select.operands)


def _choice_by_row(kernel: Kernel) -> Op | None:
    """The `kernel.holds` of the last concat that is still open, and that a whole row shares."""
    decided = kernel.decided({})
    for op in reversed(kernel.cone(kernel.written, (), decided)):
        holds = kernel.choices.get(op) if op not in decided and _is_concat(op) else None
        if holds and "$c" not in kernel.depends[holds] and not kernel.positions_in(holds):
            return holds
    return None


def rows_by_part(origin: Point, rows: Span) -> Iterator[tuple[Point, Span]]:
    """Where the parts lie one below the other: a loop over the rows, with a branch for each."""
    b, spare = origin.frame.b, iter(range(_MAX_STRETCHES - 1))

    def parts(point: Point) -> Iterator[Point]:
        kernel = point.frame.kernel
        if (holds := _choice_by_row(kernel)) is None or next(spare, None) is None:
            yield point.at()
            return
        others = replace(kernel, accesses={**kernel.accesses, holds: Access(0, (-1,))})
        for is_first in b.branch(b.holds(*point.access(holds)[1])):
            own = kernel.assuming(kernel.accesses[holds].where)
            yield from parts(within(point, own if is_first else others))

    if _choice_by_row(origin.frame.kernel) is None:
        yield origin, rows
        return
    for r in (rows.start + row for row in b.range(rows.count, hint="row")):
        yield from ((point, Span("r", r, 1)) for point in parts(origin.at(r=r)))


@dataclass(frozen=True)
class Joined:
    """Of a kernel whose columns are `$c`."""

    lines: Mapping[Size, tuple[int, int]]  # the conditions that the column alone decides
    cuts: Sequence[int]

    @staticmethod
    def of(kernel: Kernel, lanes: int) -> Joined | None:
        width, lines = kernel.extents["$c"], dict[Size, tuple[int, int]]()
        if not isinstance(width, int) or width < lanes:
            return None
        for condition in kernel.conditions(kernel.ops):
            match sizes.linear_in(condition, "$c"):
                case (int(slope), int(rest)) if slope:
                    lines[condition] = slope, rest
        turns = {
            -(rest // slope) if slope > 0 else rest // -slope + 1
            for op, holds in kernel.choices.items()
            if _is_concat(op)
            for slope, rest in filter(None, map(lines.get, kernel.accesses[holds].where))
        }
        cuts = sorted(at for at in turns if 0 < at < width)
        return Joined(lines, [0, *cuts, width]) if 0 < len(cuts) < _MAX_STRETCHES else None

    def stretches(self, origin: Point, columns: Span) -> Iterator[tuple[Point, Span]]:
        b, end = origin.frame.b, columns.start + columns.count
        for first, stop in itertools.pairwise(self.cuts):
            start = b.let("start", sizes.maximum(columns.start, first), first)
            count = b.let("count", sizes.maximum(sizes.minimum(end, stop) - start, 0))
            for _ in b.when(count - 1):  # a load without its guard cannot move out of a branch
                yield self._between(origin, first, stop - 1), Span(columns.axis, start, count)

    def _between(self, origin: Point, first: int, last: int) -> Point:
        """The point with the conditions decided that hold or fail all the way there."""
        kernel, holding, failing = origin.frame.kernel, set[Size](), set[Size]()
        for condition, (slope, rest) in self.lines.items():
            ends = slope * first + rest, slope * last + rest
            if min(ends) >= 0 or max(ends) < 0:
                (holding if min(ends) >= 0 else failing).add(condition)
        kernel = kernel.assuming(holding)
        accesses = {
            op: access if failing.isdisjoint(access.where) else replace(access, where=(-1,))
            for op, access in kernel.accesses.items()
        }
        return within(origin, replace(kernel, accesses=accesses)).at()
