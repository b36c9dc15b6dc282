"""A map whose rows are a concat, as the channels of several images are.

Under lane masks, every vector would compute every part, and a part that looks positions up would
gather. So the columns are cut where the parts meet, and each stretch has the code of its own part.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import Span
from tensmith.kernel.point import Point
from tensmith.recipes.points import within
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size

_MAX_STRETCHES = 16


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
            if all(x.op and x.op.name != "graph.constant" for x in op.operands)  # it is no pad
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
