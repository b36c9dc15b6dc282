"""Fourier transforms of rows that fit a block's shared memory.

In each sweep a thread takes its butterflies' points into registers, and after a barrier puts the
results back, so one copy of the rows is enough. Which rows take one kernel decides bits, and is the
same on every target. So where one is too long for shared memory, it lies in the workspace.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.own_rows import MOST_BYTES, banks_for, padding_for
from tensmith.kernel.gpu.threads import barrier, check_threads, clamped, gpu_of, whole_subgroups
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, is_power_of_two, require
from tensmith.kernel.routine import Tensors
from tensmith.loop.complex import Complex
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import BufferType

from .stockham import Algorithm, Rows, Stage, Sweep

Layout: TypeAlias = Callable[[Size], Size]

_POINTS_PER_THREAD = 8
# Rows that lie side by side go together as far as shared memory allows, for coalesced accesses.
_BLOCK_BYTES = {False: 8 * 1024, True: 32 * 1024}


@dataclass(frozen=True)
class FftSchedule:
    threads: int
    rows: int  # of a block

    def __post_init__(self) -> None:
        check_threads(self.threads)
        require(self.rows > 0, "rows is positive")


def _pitch(rows: Rows) -> int:
    """The most that a row takes with its padding."""
    return rows.slots | 1


def _in_order(slot: Size) -> Size:
    return slot


def _layout_for(stage: Stage, rows: Rows) -> Layout:
    """Where a stage finds its slots. Its threads read short runs that lie a power of two apart,
    and so in the same few banks, unless each line of the banks is rotated by one more run."""
    line, apart = banks_for(rows.transform.part), stage.rest * stage.radix
    if stage.done == 1 or stage.rest >= line or rows.padded % line or not is_power_of_two(apart):
        return _in_order
    return lambda slot: slot // line * line + (slot + slot // max(apart, line) * stage.rest) % line


def _shared_rows(rows: Rows, target: Gpu) -> int:
    """So many fit in shared memory, as two planes of whole vectors."""
    plane = target.shared_bytes // 2 // VECTOR_BYTES * VECTOR_BYTES
    return plane // (_pitch(rows) * rows.transform.part.bytes)


def _default_schedule(kernel: Kernel, target: Gpu) -> FftSchedule:
    rows = Rows(kernel)
    row_bytes = 2 * rows.transform.part.bytes * rows.slots
    fitting = min(_BLOCK_BYTES[any(rows.lie_side_by_side)] // row_bytes, _shared_rows(rows, target))
    banks = banks_for(rows.transform.part)
    if banks <= min(MOST_BYTES // row_bytes, _shared_rows(rows, target)):
        fitting = max(fitting // banks, 1) * banks
    count = max(min(fitting, sizes.limit(sizes.product(rows.shape))), 1)
    threads = whole_subgroups(target, -(-count * rows.padded // _POINTS_PER_THREAD))
    return FftSchedule(min(threads, target.most_threads), count)


def _lower(frame: Frame, schedule: FftSchedule) -> Grid:
    b, rows, threads = frame.b, Rows(frame.kernel), schedule.threads
    algorithm, total = Algorithm(Tensors(frame), rows), sizes.product(rows.shape)
    blocks = sizes.ceildiv(total, schedule.rows)
    (block,), (thread,) = b.split(TASK, block=blocks), b.split(THREAD, item=threads)
    size, part, names = schedule.rows * _pitch(rows), rows.transform.part, ("real", "imag")
    start: Size = 0
    padding = padding_for(b, rows.slots, part)
    # With a row for each bank, neighbouring threads take the same step in neighbouring rows.
    is_across = schedule.rows % banks_for(part) == 0
    if _shared_rows(rows, gpu_of(b)):
        planes = [b.alloc(size, part, name, "shared") for name in names]
    else:
        planes = [b.argument(BufferType(blocks * size, part), name) for name in names]
        start = block * size

    def place(row: Size, slot: Size) -> Size:
        return start + row * rows.slots + padding(row) + slot

    def load(row: Size, slot: Size) -> Complex:
        return Complex(*(b.load(plane, place(row, slot)) for plane in planes))

    def store(row: Size, slot: Size, z: Complex) -> None:
        b.store(planes[0], place(row, slot), z.real)
        b.store(planes[1], place(row, slot), z.imag)

    def elements(count: int, side_by_side: bool) -> Iterator[tuple[Size, Size]]:
        """This thread's share of the block's (row, slot)s. Neighbours are so in memory too."""
        order = 1 - 2 * side_by_side
        for turn in b.range(-(-schedule.rows * count // threads), hint="turn"):
            item = turn * threads + thread
            for _ in b.when(schedule.rows * count - 1 - item):
                row, slot = b.digits(item, (schedule.rows, count)[::order])[::order]
                yield row, slot

    def run(sweep: Sweep, before: Layout = _in_order, after: Layout = _in_order) -> None:
        pending = []
        for loop in sweep:
            count = schedule.rows * loop.outer * loop.inner
            for item in (first + thread for first in range(0, count, threads)):
                real_item = sizes.minimum(item, count - 1)  # an idle thread stores nothing
                if is_across:
                    outer, inner, row = b.digits(real_item, (loop.outer, loop.inner, schedule.rows))
                else:
                    row, outer, inner = b.digits(real_item, (schedule.rows, loop.outer, loop.inner))

                def from_row(slot: Size, row: Size = row) -> Complex:
                    return load(row, before(slot))

                pending.append((count - 1 - item, row, loop.step(from_row, outer, inner)))
        barrier(b)
        for is_busy, row, stores in pending:
            for _ in b.when(is_busy):
                for slot, z in stores:
                    store(row, after(slot), z)
        barrier(b)

    def stages(inverse: bool) -> None:
        rotated = (_in_order if is_across else _layout_for(stage, rows) for stage in rows.stages)
        layouts = [*rotated, _in_order]
        for stage, before, after in zip(rows.stages, layouts, layouts[1:], strict=False):
            run(algorithm.butterflies(stage, inverse), before, after)

    first = block * schedule.rows
    for row, slot in elements(rows.slots_in, rows.lie_side_by_side[0]):
        at = clamped(b, "row", first + row, total)
        store(row, slot, algorithm.read(sizes.delinearize(at, rows.shape), slot))
    barrier(b)
    algorithm.run(run, stages)
    for row, slot in elements(rows.slots_out, rows.lie_side_by_side[1]):
        for _ in b.when(total - 1 - first - row):
            algorithm.write(sizes.delinearize(first + row, rows.shape), slot, load(row, slot))
    return Grid(blocks, threads)


RECIPE = Recipe(_default_schedule, _lower)
