"""Scatters. Each element of the result has one task, which applies its updates in their order.

Tasks divide the matrices first, then the columns of wide rows, and only then the rows. A task that
owns some of the rows reads all of the indices, and picks out its own without a branch. Rows are
dealt out by a hash, so that indices that crowd into one part of the tensor still reach every task.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import vectors
from tensmith.kernel.cpu.tasks import block_of, threads_for_each
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, check_lanes, require
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Buffer, LoopBuilder, Var, lane
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I32, I64, UI32

from .operands import Scatter

# The indices that a task takes in at a time. Without picking, the hardware's prefetcher gets the
# next ones while these are applied. Lists to pick from stay in L1, with so many bytes for each.
_PLAIN_CHUNK, _PICK_BYTES = 256, 16
# 2^32 over the golden ratio: the high bits of its multiples spread consecutive numbers evenly.
_GOLDEN = 0x9E3779B9
_HASH_BITS = 16
# Rows are fetched this many picks early. The hardware follows a row after its first few lines.
_AHEAD, _FETCHED_LINES = 64, 4


@dataclass(frozen=True)
class ScatterSchedule:
    lanes: int
    task_columns: int  # rows wider than this are cut
    block_elements: int  # neighbouring rows have one owner, in blocks of about this size
    split_rows: bool
    task_elements: int  # the least updated elements that are worth a task of their own

    def __post_init__(self) -> None:
        check_lanes(self.lanes)
        require(
            self.task_columns > 0 and self.task_columns % self.lanes == 0,
            "task_columns is a multiple of lanes",
        )
        require(self.block_elements > 0, "block_elements is positive")
        require(self.task_elements > 0, "task_elements is positive")


def _default_schedule(kernel: Kernel, target: Cpu) -> ScatterSchedule:
    assert kernel.routine is not None
    element, width = kernel.op.result.tensor.element, kernel.routine.operands[2].tensor.shape[2]
    line = target.line_bytes // element.bytes
    # Picking an index costs as much as applying a narrow row to a matrix that is in cache.
    is_cached = sizes.at_most(kernel.routine["rows"] * width * element.bytes, target.l2_bytes)
    split_rows = not is_cached or 2 * sizes.limit(width) > line
    return ScatterSchedule(target.vectors.lanes(element), 64 * line, 8 * line, split_rows, 32768)


def _pieces(b: LoopBuilder, count: Size, lanes: int) -> Iterator[tuple[Size, int, Shape]]:
    """(columns, lanes, tail) that cover a row. A load has to wait for a masked store to the same
    place, so a fixed width ends in ever shorter vectors instead."""
    if not isinstance(count, int):
        yield from ((first + lane, lanes, tail) for first, tail in vectors(b, count, lanes))
        return
    full = count // lanes
    for vector in range(full) if full <= 4 else b.range(full, hint="v"):
        yield vector * lanes + lane, lanes, ()
    first = full * lanes
    while first < count:
        short = 1 << (count - first).bit_length() - 1
        yield first + lane if short > 1 else first, short, ()
        first += short


class _Task:
    """Some columns of one matrix, in the `part` of its rows that it owns among so many `parts`."""

    def __init__(self, s: Scatter, schedule: ScatterSchedule, counts: dict[str, Size]) -> None:
        self.b = b = s.tensors.frame.b
        self.scatter, self.lanes, most = s, schedule.lanes, schedule.task_columns
        self.matrix, column_block, self.part = b.split(TASK, **counts)
        self.first_column = column_block * most
        self.columns = block_of(b, "columns", s.width, most, column_block, self.lanes)
        self.parts = b.let("parts", counts["part"], 1)
        width = s.width if isinstance(s.width, int) else self.lanes  # a row takes a vector at least
        block_rows = max(schedule.block_elements // max(width, 1), 1)
        self.block_bits = block_rows.bit_length() - 1

    def owns(self, block: Var) -> Var:
        hashed = (block.convert(UI32) * _GOLDEN) >> (32 - _HASH_BITS)
        owner = (hashed * self.b.index(self.parts, UI32)) >> _HASH_BITS
        return owner.eq(self.b.index(self.part, UI32))

    def apply_updates(self) -> None:
        """Whatever was fused into the indices, or into rows of one element, runs in vectors."""
        b, s, lanes = self.b, self.scatter, min(self.lanes, 16)
        most = _PLAIN_CHUNK if self.parts == 1 else self.b.target.l1_bytes // _PICK_BYTES
        targets = b.alloc(most, I64, "targets")
        values = b.alloc(most, s.result.element, "values") if s.width == 1 else None
        owned = b.alloc(most, I32, "owned") if self.parts != 1 else None
        for chunk in b.range(sizes.ceildiv(s.count, most), hint="chunk"):
            first, count = chunk * most, block_of(b, "count", s.count, most, chunk, lanes)
            for source in s.versions(self.matrix, first, first + count - 1):
                for at, tail in vectors(b, count, lanes):
                    numbers = first + at + lane
                    rows = source.row(self.matrix, numbers, lanes, tail)
                    b.store(targets, at + lane, rows)
                    if values:
                        update = source.update(self.matrix, numbers, 0, lanes, tail)
                        b.store(values, at + lane, update)
                    if owned:
                        b.store(owned, at + lane, self.owns(rows >> self.block_bits).convert(I32))
            for at in self.picked(owned, targets, first, count) if owned else b.range(count):
                row = self.target(targets, at)
                if values:
                    s.join_at(s.offset(self.matrix, row, 0), b.load(values, at))
                    continue
                for column, width, tail in _pieces(b, self.columns, self.lanes):
                    column += self.first_column
                    update = s.update(self.matrix, first + at, column, width, tail)
                    s.join_at(s.offset(self.matrix, row, column), update, tail)

    def target(self, targets: Buffer, at: Size) -> Size:
        return self.b.let("row", self.b.load(targets, at), 0, self.scatter.rows - 1)

    def picked(self, owned: Buffer, targets: Buffer, first: Size, count: Size) -> Iterator[Size]:
        """A loop over the positions whose flag is set. Each position is written to the end of a
        list, which grows past it only then."""
        b = self.b
        picks, end = b.alloc(b.target.l1_bytes // _PICK_BYTES, I32, "picks"), [b.constant(0, I64)]
        for at in b.range(count, carry=end, hint="at"):
            b.store(picks, b.let("end", end[0], 0, at), b.index(at, I32))
            end[0] += b.load(owned, at).convert(I64)
        length = b.let("length", end[0], 0, count)
        for pick in b.range(length, hint="pick"):
            now, later = (
                b.let("at", b.load(picks, n).convert(I64), 0, count - 1)
                for n in (pick, sizes.minimum(pick + _AHEAD, length - 1))
            )
            self.fetch(first + later, self.target(targets, later))
            yield now

    def fetch(self, number: Size, row: Size) -> None:
        """The hardware cannot foresee which updates are picked, nor where they go."""
        s, line = self.scatter, self.b.target.line_bytes // self.scatter.result.element.bytes
        reach = s.width if isinstance(s.width, int) else 2 * line  # which starts the prefetcher
        for column in range(0, min(reach, _FETCHED_LINES * line), line):
            self.b.prefetch(s.result, s.offset(self.matrix, row, self.first_column + column))
            if s.width != 1:
                s.prefetch_update(self.matrix, number, self.first_column + column)


def _lower(frame: Frame, schedule: ScatterSchedule) -> Grid:
    b, s = frame.b, Scatter.of(Tensors(frame))
    column_blocks = sizes.ceildiv(s.width, schedule.task_columns)
    parts: Size = 1
    if schedule.split_rows:
        idle = threads_for_each(s.batch * column_blocks)
        worth = s.count * s.width // schedule.task_elements
        parts = b.ranges.simplify(sizes.maximum(sizes.minimum(idle, worth), 1))
    counts = {"matrix": s.batch, "column_block": column_blocks, "part": parts}
    _Task(s, schedule, counts).apply_updates()
    return Grid(sizes.product(counts.values()))


RECIPE = Recipe(_default_schedule, _lower)
