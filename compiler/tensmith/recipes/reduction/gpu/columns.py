"""Reductions down columns. A block takes a strip of them, with a thread for each lane.

A strip is as narrow as a sector allows, which gives the most blocks. Where its rows would then take
only parts of their sectors, it is wider, and each thread goes through several lanes in turn.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.fixed_order import Reduction, write_totals
from tensmith.kernel.gpu.threads import barrier, clamped, gpu_of, shared_out, shared_room
from tensmith.kernel.gpu.vector_access import tail_of
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid
from tensmith.loop.builder import Var, run_from
from tensmith.targets import Gpu
from tensmith.targets.description import KIB
from tensmith.targets.gpus import SECTOR_BYTES
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.numerics import HALVES, LANES
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType

from .teams import RowSchedule

# For the lanes' totals in a wide strip. It leaves room for all the blocks of a multiprocessor.
_TREE_BYTES = 8 * KIB


@dataclass(frozen=True)
class _Strip:
    """A block has so many `groups` of `width` vectors. It has several where a row is shorter."""

    width: Size
    groups: Size
    most: int  # vectors, in any call

    @staticmethod
    def of(kernel: Kernel, schedule: RowSchedule, target: Gpu) -> _Strip:
        side, lanes = schedule.threads // LANES, schedule.lanes
        if (rows := _widest_rows(kernel)) is None:
            return _Strip(side, 1, side)
        pitch, size = rows
        fitting = tree_bytes(kernel, schedule, target) // (LANES * lanes * _total_bytes(kernel))
        in_row = sizes.ceildiv(pitch, lanes)
        narrow, wide = (sizes.minimum(in_row, x) for x in (side, min(fitting, LANES)))
        is_wide = sizes.all_hold(
            pitch * size % SECTOR_BYTES + side * lanes * size % SECTOR_BYTES - 1,
            kernel.extents["$r"] - target.multiprocessors * wide * lanes,
        )
        width = sizes.maximum(narrow, is_wide * wide)
        most = side if is_wide == 0 else max(sizes.limit(wide), side)
        return _Strip(width, sizes.maximum(side // width, 1), most)


def _widest_rows(kernel: Kernel) -> tuple[Size, int] | None:
    """Among the matrices that it reads: the elements from row to row, and the bytes of each."""
    found = (
        (sizes.maximum(sizes.maximum(pitch, -pitch), 1), op.result.tensor.element.bytes)
        for op in kernel.ops
        if op.name == "kernel.read" and "$r" in kernel.depends[op]
        if (pitch := kernel.stride(op, "$k")) and sizes.names(pitch).isdisjoint(kernel.extents)
    )
    return max(found, key=lambda rows: sizes.limit(rows[0]), default=None)


def _accumulators(kernel: Kernel) -> list[DType]:
    return [*dict.fromkeys(op.result.tensor.element for op in kernel.sums)]


def _total_bytes(kernel: Kernel) -> int:
    return sum(element.bytes for element in _accumulators(kernel))


def tree_bytes(kernel: Kernel, schedule: RowSchedule, target: Gpu) -> int:
    """The most shared memory that a strip takes. A kernel may have several versions beside it."""
    narrow = schedule.threads * schedule.lanes * _total_bytes(kernel)
    return max(narrow, min(_TREE_BYTES, shared_room(target) // 4))


def down_columns(frame: Frame, schedule: RowSchedule) -> Grid:
    """The kernel's axis `$r` counts the columns, and `$k` runs down them."""
    b, kernel, lanes, threads = frame.b, frame.kernel, schedule.lanes, schedule.threads
    (columns, length), strip = kernel.extents.values(), _Strip.of(kernel, schedule, gpu_of(b))
    vectors = sizes.ceildiv(columns, lanes)
    blocks = sizes.ceildiv(vectors, strip.width * strip.groups)
    (block,), (thread,) = b.split(TASK, block=blocks), b.split(THREAD, item=threads)
    width = b.let("width", strip.width, 1, strip.most)
    side = b.let("side", strip.width * strip.groups, 1, strip.most)
    down = b.let("down", sizes.minimum(threads // width, LANES), 1, LANES)
    y = b.let("y", thread // width % down, 0, LANES - 1)
    reach = sizes.ceildiv(threads, width * down) * width  # beyond `side` if threads are left over
    x = b.let("x", thread // (width * down) * width + thread % width, 0, reach - 1)
    is_busy, x = side - 1 - x, b.let("x", sizes.minimum(x, side - 1), 0, strip.most - 1)
    first, own = clamped(b, "vector", block * side + x, vectors) * lanes, run_from(0, lanes)
    column = frame.at(r=first + own).vector(lanes, tail_of(first, lanes, columns))
    trees = {
        element: b.alloc(LANES * strip.most * lanes, element, "tree", "shared")
        for element in _accumulators(kernel)
    }

    def place(lane: Size) -> Size:
        return (lane * side + x) * lanes + own

    def own_lanes(count: int) -> Iterator[Size]:
        for turn in b.range(sizes.ceildiv(count, down), hint="turn"):
            for _ in b.when(is_busy, count - 1 - (lane := turn * down + y)):
                yield lane

    def reduce_block(op: Op, reduction: Reduction, start: Size, count: Size) -> Var:
        tree = trees[reduction.element]
        for lane in own_lanes(LANES):
            total = [reduction.identity(lanes)]
            for k in shared_out(b, count, lane, LANES, total):
                total[0] = reduction.join(total[0], column.at(k=start + k)[op.operands[0]])
            b.store(tree, place(lane), total[0])
        for half in HALVES:
            barrier(b)
            for lane in own_lanes(half):
                pair = (b.load(tree, place(at), lanes) for at in (lane, lane + half))
                b.store(tree, place(lane), reduction.join(*pair))
        barrier(b)
        result = b.load(tree, place(0), lanes)
        barrier(b)
        return result

    for op in kernel.sums:
        reduction = Reduction.of(b, op, length, lanes)
        column.values[op.result] = reduction.over_blocks(partial(reduce_block, op, reduction))
    written = length if kernel.writes_summed_axes else 1
    for _ in b.when(is_busy, vectors - 1 - block * side - x):
        for k in shared_out(b, written, y, down):
            column.at(k=k).write()
        for _ in b.when(-y) if kernel.row_writes else ():
            write_totals(column)
    return Grid(blocks, threads)
