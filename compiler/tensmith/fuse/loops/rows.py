"""A carried tensor that each step changes only by updates: it stays in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.dynamic import UPDATE, offsets_of
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size

# An axis up to this long may become scalars, which still fit in a register file.
MAX_UNROLLED = 16


def is_small(extent: Size) -> bool:
    return isinstance(extent, int) and extent <= MAX_UNROLLED


@dataclass(frozen=True)
class Walk:
    """Step t writes the `span` rows of `axis` from `first` + `stride` t, and no row twice."""

    axis: int
    first: Size
    stride: int
    span: int

    def start(self, step: Size) -> Size:
        return self.first + self.stride * step

    def is_untouched(self, row: Size, step: Size, ranges: Ranges) -> bool:
        """Whether no step before this one has written `row`."""
        lowest, highest = (self.first, self.start(step - 1))[:: 1 if self.stride > 0 else -1]
        return ranges.nonnegative(lowest - 1 - row) or ranges.nonnegative(row - highest - self.span)

    def is_recent(self, row: Size, step: Size) -> bool:
        """Whether `row` lies a few steps behind, at every step alike."""
        behind = self.start(step) - row
        return isinstance(behind, int) and abs(behind) <= MAX_UNROLLED * abs(self.stride)

    def rows_left(self, steps: Size, size: Size, ranges: Ranges) -> list[Size] | None:
        """The rows that no step writes, if they are few."""
        lowest, highest = (self.first, self.start(steps - 1))[:: 1 if self.stride > 0 else -1]
        ranges = ranges.assuming(size - 1)
        gaps = [ranges.simplify(gap) for gap in (lowest, size - highest - self.span)]
        match gaps:
            case [int(before), int(after)] if abs(self.stride) == self.span:
                left: list[Size] = [*range(before), *(size - 1 - n for n in range(after))]
                return left if is_small(len(left)) else None
        return None


@dataclass(frozen=True)
class Rows:
    updates: Sequence[Op]  # in their order
    stepped: frozenset[int]  # the axes on which they have offsets
    walk: Walk | None

    @staticmethod
    def of(
        carried: Value, yielded: Value, step: str, size_of: Callable[[Value], Size | None]
    ) -> Rows | None:
        """None also for a few rows that are written in no regular order: registers hold those."""
        updates: list[Op] = []
        while (op := yielded.op) and op.name == UPDATE:
            updates.insert(0, op)
            yielded = op.operands[0]
        if yielded is not carried or not updates:
            return None
        offsets = [(op, x) for op in updates for x in offsets_of(op) if x.span != x.size]
        stepped, walk = frozenset(x.axis for _, x in offsets), None
        if not all(is_small(op.operands[1].tensor.shape[a]) for op in updates for a in stepped):
            return None
        if len(offsets) == len(updates) == 1:
            ((op, offset),) = offsets
            start = size_of(op.operands[offset.position])
            match None if start is None else sizes.linear_in(start, step), offset.span:
                case (int(stride), first), int(span) if abs(stride) >= span > 0:
                    walk = Walk(offset.axis, first, stride, span)
        is_short = all(is_small(carried.tensor.shape[axis]) for axis in stepped)
        return None if is_short and walk is None else Rows(updates, stepped, walk)
