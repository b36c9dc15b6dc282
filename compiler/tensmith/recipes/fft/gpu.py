"""Fourier transforms of rows that fit a block's shared memory.

In each sweep a thread takes its butterflies' points into registers, and after a barrier puts the
results back, so one copy of the rows is enough. Which rows take one kernel decides bits, and is the
same on every target. So where one is too long for shared memory, it lies in the workspace.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.banks import banks_for, padding_for
from tensmith.kernel.gpu.own_rows import MOST_BYTES
from tensmith.kernel.gpu.threads import barrier, check_threads, clamped, gpu_of, whole_subgroups
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, require
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import lane
from tensmith.loop.complex import Complex
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import BufferType

from .gpu_layouts import Layout, Placed, placed
from .stockham import Algorithm, Rows, Sweep

_POINTS_PER_THREAD = 8
# Rows that lie side by side go together as far as shared memory allows, for coalesced accesses.
_BLOCK_BYTES = {False: 8 * 1024, True: 32 * 1024}
_PADDED_SHARE = 4  # a row grows by at most one part in so many


@dataclass(frozen=True)
class FftSchedule:
    threads: int
    rows: int  # of a block

    def __post_init__(self) -> None:
        check_threads(self.threads)
        require(self.rows > 0, "rows is positive")


def _plane(rows: Rows, target: Gpu) -> int:
    """The points that shared memory holds, as two planes of whole vectors."""
    return target.shared_bytes // 2 // VECTOR_BYTES * VECTOR_BYTES // rows.transform.part.bytes


def _shared_rows(rows: Rows, target: Gpu) -> int:
    """So many fit in it, with the least padding."""
    return _plane(rows, target) // (rows.slots | 1)


def _default_schedule(kernel: Kernel, target: Gpu) -> FftSchedule:
    rows = Rows(kernel)
    row_bytes = 2 * rows.transform.part.bytes * rows.slots
    fitting = min(_BLOCK_BYTES[any(rows.lie_side_by_side)] // row_bytes, _shared_rows(rows, target))
    banks = banks_for(rows.transform.part)
    if banks <= min(MOST_BYTES // row_bytes, _shared_rows(rows, target)):
        fitting = max(fitting // banks, 1) * banks
    elif fitting:
        fitting = 1 << fitting.bit_length() - 1
    count = max(min(fitting, sizes.limit(sizes.product(rows.shape))), 1)
    threads = whole_subgroups(target, -(-count * rows.padded // _POINTS_PER_THREAD))
    return FftSchedule(min(threads, target.most_threads), count)


def _arranged(rows: Rows, count: int, target: Gpu) -> tuple[int, list[Placed], int]:
    """For a block with `count` rows: in how many of them neighbouring threads take the same step,
    the stages' layouts, and the cells from row to row. The rows that go together have their own
    shares of the banks if that pitch is an odd multiple of a share."""
    together = math.gcd(count, banks_for(rows.transform.part))
    share, fitting = banks_for(rows.transform.part) // together, _plane(rows, target) // count
    rounding = 2 * share if together > 1 and share > 1 else 1
    room = min(rows.slots + rows.slots // _PADDED_SHARE, fitting - rounding + 1)
    placement = placed(rows.stages, share, max(room, rows.slots))
    cells = max([rows.slots, *(x.before.cells for x in placement)])
    pitch = cells + (share - cells) % rounding
    return together, placement, pitch if pitch <= fitting else cells


def _lower(frame: Frame, schedule: FftSchedule) -> Grid:
    b, rows, threads = frame.b, Rows(frame.kernel), schedule.threads
    algorithm, total = Algorithm(Tensors(frame), rows), sizes.product(rows.shape)
    blocks = sizes.ceildiv(total, schedule.rows)
    (block,), (thread,) = b.split(TASK, block=blocks), b.split(THREAD, item=threads)
    part, names = rows.transform.part, ("real", "imag")
    start: Size = 0
    together, placement, pitch = _arranged(rows, schedule.rows, gpu_of(b))
    is_across, in_order = together == banks_for(part), Layout.in_order(1)
    padding = padding_for(b, pitch, part) if is_across else lambda row: 0
    size = schedule.rows * (pitch | is_across)
    if _shared_rows(rows, gpu_of(b)):
        planes = [b.alloc(size, part, name, "shared") for name in names]
    else:
        planes = [b.argument(BufferType(blocks * size, part), name) for name in names]
        start = block * size

    def place(row: Size, slot: Size) -> Size:
        return start + row * pitch + padding(row) + slot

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

    def run(
        sweep: Sweep, before: Layout = in_order, after: Layout = in_order, k_first: bool = False
    ) -> None:
        pending = []
        for loop in sweep:
            count = schedule.rows * loop.outer * loop.inner
            for item in (first + thread for first in range(0, count, threads)):
                real_item = sizes.minimum(item, count - 1)  # an idle thread stores nothing
                order = 1 - 2 * k_first
                counts = (schedule.rows // together, *(loop.outer, loop.inner)[::order], together)
                group, *step, row = b.digits(real_item, counts)
                row, (outer, inner) = group * together + row, step[::order]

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
        for x in placement:
            run(algorithm.butterflies(x.stage, inverse), x.before, x.after, x.k_first)

    def in_memory(slot: Size, kind: str, side_by_side: bool) -> Size:
        """A pair of neighbouring real numbers goes as a vector."""
        is_pair = rows.transform.kind == kind and rows.transform.is_paired and not side_by_side
        return slot + lane if is_pair else slot

    first, (across_in, across_out) = block * schedule.rows, rows.lie_side_by_side
    for row, slot in elements(rows.slots_in, across_in):
        at = sizes.delinearize(clamped(b, "row", first + row, total), rows.shape)
        store(row, slot, algorithm.read(at, in_memory(slot, "rfft", across_in)))
    barrier(b)
    algorithm.run(run, stages)
    for row, slot in elements(rows.slots_out, across_out):
        for _ in b.when(total - 1 - first - row):
            at = sizes.delinearize(first + row, rows.shape)
            algorithm.write(at, in_memory(slot, "irfft", across_out), load(row, slot))
    return Grid(blocks, threads)


RECIPE = Recipe(_default_schedule, _lower)
