"""A thread for each point, with the rows that are the points' own in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.own_rows import MOST_BYTES, OwnRows, rows_that_fit, staged_items
from tensmith.kernel.gpu.threads import gpu_of, shared_room
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid
from tensmith.targets import Gpu
from tensmith.targets.matrix_instructions import scalar_instruction
from tensmith_dialect import sizes
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.sizes import Shape, Size

from .nest import Nest
from .nested import runner_of
from .rows import Rows, rows_in
from .versions import either
from .walk import Walk


def grid_of(kernel: Kernel, tasks: Size, threads: int) -> Grid:
    products = (op.result.tensor.element for op in kernel.sums if op.name == "kernel.contract")
    return Grid(tasks, threads, tuple(scalar_instruction(x).name for x in products))


def worth_staging(nest: Nest, target: Gpu) -> list[Rows]:
    """A launch with less than an element for each of the device's threads waits only for latency,
    to which a barrier would add."""
    found = rows_in(nest)
    cells = nest.kernel.count(nest.parallel) * sizes.total(rows.width for rows in found)
    return [] if sizes.at_most(cells, target.filling_threads) else found


def is_across(nest: Nest, staged: Sequence[Rows] = ()) -> bool:
    """Whether neighbouring points read neighbouring elements, or the same, outside those rows."""
    kernel, spared = nest.kernel, {op for rows in staged for op in rows.ops}
    reads = (op for op in kernel.all_ops if op.name == "kernel.read" and op not in spared)
    return bool(nest.parallel) and all(kernel.is_dense(x, nest.parallel[-1], LANES) for x in reads)


def where_rows_fit(
    frame: Frame,
    nest: Nest,
    threads: int,
    otherwise: Callable[[], Grid],
    *,
    share: Size | None = None,
    where: Shape = (),
    short: Mapping[Size, int] = {},
    taken: int = 0,
) -> Grid:
    """A block has `share` points, or one for each thread. If their rows are too long for that, it
    may have fewer, as long as the device then still holds all points at once.

    `short` has bounds on sizes that a branch around the code sees to, and so many shared bytes are
    `taken` by its other side.
    """
    b, kernel, target = frame.b, nest.kernel, gpu_of(frame.b)
    room = min(MOST_BYTES, min(shared_room(target), target.portable_shared_bytes) - taken)
    found, count = worth_staging(nest, target), kernel.count(nest.parallel)
    if nest.longest:  # two more versions would cost more to compile than so rare a call gains
        found = [rows for rows in found if isinstance(rows.width, int) or rows.width in short]
    if not found or room <= 0:
        return otherwise()
    widest = [x.width if isinstance(x.width, int) else short.get(x.width, room) for x in found]
    capacities = _capacities(found, [threads * (x + 1) for x in widest], room)
    tensors = [_own_rows(frame, nest, *each) for each in zip(found, capacities, strict=True)]
    share = threads if share is None else share
    where = (*where, *(x for rows in found for x in rows.where))
    if any(cells < threads * (x + 1) for cells, x in zip(capacities, widest, strict=True)):
        resident = target.multiprocessors * (target.shared_bytes // room)
        least = sizes.minimum(sizes.maximum(sizes.ceildiv(count, resident), 1), share)
        where = (*where, *(x.capacity - least * (x.width + 1) for x in tensors))
        share = sizes.maximum(sizes.minimum(share, rows_that_fit(tensors)), 1)
    return either(b, where, partial(_lower, frame, nest, tensors, share, threads), otherwise)


def _capacities(found: Sequence[Rows], wanted: Sequence[int], room: int) -> list[int]:
    """In elements. Each tensor gets an equal part of the room that the smaller ones leave."""
    widths, given = [rows.tensor.tensor.element.bytes for rows in found], dict[int, int]()
    for at in sorted(range(len(found)), key=lambda at: wanted[at] * widths[at]):
        part = room // (len(found) - len(given)) // VECTOR_BYTES * VECTOR_BYTES
        given[at] = min(wanted[at], part // widths[at])
        room -= -(-given[at] * widths[at] // VECTOR_BYTES) * VECTOR_BYTES
    return [given[at] for at in range(len(found))]


def _own_rows(frame: Frame, nest: Nest, rows: Rows, capacity: int) -> OwnRows:
    kernel = nest.kernel
    buffers = {**frame.inputs, **dict(zip(kernel.op.results, frame.outputs, strict=True))}

    def row_of(number: Size) -> Size:
        digits = kernel.digits(nest.parallel, number)
        extents = [kernel.extents[axis] for axis in rows.axes]
        return sizes.linearize([digits[axis] for axis in rows.axes], extents)

    return OwnRows(buffers[rows.tensor], rows.width, capacity, row_of)


def _lower(frame: Frame, nest: Nest, tensors: Sequence[OwnRows], share: Size, threads: int) -> Grid:
    kernel, origin = nest.kernel, dict.fromkeys(nest.single, 0)
    count = kernel.count(nest.parallel)
    for staged, number in staged_items(frame, tensors, count, share, threads):
        Walk(staged, nest, runner_of).finish([origin | kernel.digits(nest.parallel, number)])
    return grid_of(kernel, sizes.ceildiv(count, share), threads)
