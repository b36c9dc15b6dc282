"""Kernels with no reduction: pointwise chains, views and gathers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.interior import interior
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import Span, sweep, vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe, check_lanes, require
from tensmith.loop.builder import lane
from tensmith.loop.complex import doubled, interleaved
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Size

from .joined import Joined
from .padded import Padding

# A task's rows, where an input is transposed: a cache line of each of its rows is used up.
_TILE_ROWS = 16


@dataclass(frozen=True)
class MapSchedule:
    lanes: int
    task_elements: int

    def __post_init__(self) -> None:
        check_lanes(self.lanes)
        require(self.task_elements > 0, "task_elements is positive")


def _default_schedule(kernel: Kernel, target: Cpu) -> MapSchedule:
    # A polynomial is one long chain. Two registers' worth at a time give the core two of them.
    chains = 2 if any(op_cycles(op) > 1 for op in kernel.ops) else 1
    return MapSchedule(target.vectors.lanes(kernel.widest) * chains, task_elements=8192)


def contiguous_run(kernel: Kernel, axes: list[str]) -> list[str]:
    """The longest run of trailing `axes` that every access steps through as if it were one."""

    def joins(outer: str, inner: str) -> bool:
        for op, access in kernel.accesses.items():
            step = kernel.stride(op, inner)
            if step is None or kernel.stride(op, outer) != step * kernel.extents[inner]:
                return False
            if not sizes.names_of(access.where).isdisjoint((outer, inner)):
                return False
        return True

    run = axes[-1:]
    for axis in reversed(axes[:-1]):
        if not joins(axis, run[0]):
            break
        run.insert(0, axis)
    return run


def _write(row: Size, column: Size, points: Sequence[Point]) -> None:
    for point in points:
        point.write()


def _lower_pairs(frame: Frame, schedule: MapSchedule) -> Grid:
    """Rows of two, such as complex numbers as floats: vectors run down both, and are zipped."""
    b, lanes = frame.b, schedule.lanes
    batches, height, _ = frame.kernel.extents.values()
    tall = sizes.round_up(sizes.ceildiv(schedule.task_elements, 2), lanes)
    g, block = b.split(TASK, g=batches, block=sizes.ceildiv(height, tall))
    for row, tail in vectors(b, block_of(b, "rows", height, tall, block, lanes), lanes):
        first = frame.at(g=g, r=block * tall + row)
        down = first.at(r=block * tall + row + lane).vector(lanes, tail)
        left, right = (down.at(c=c)[frame.kernel.root].widened(lanes) for c in (0, 1))
        at = first.at(c=lane).destination(frame.kernel.write)
        b.store(frame.output, at, interleaved(left, right), where=doubled(tail))
    return Grid(batches * sizes.ceildiv(height, tall))


def _lower(frame: Frame, schedule: MapSchedule) -> Grid:
    kernel, b, lanes = frame.kernel, frame.b, schedule.lanes
    axes = kernel.written_axes()
    columns = contiguous_run(kernel, axes)
    outer = axes[: len(axes) - len(columns)]
    plain = interior(kernel, axes[-1]).kernel if outer else kernel
    strided = [
        op
        for op in kernel.reads(kernel.written)
        if outer and not plain.is_dense(op, axes[-1], lanes)
    ]
    down = [axis for axis in outer if any(kernel.stride(op, axis) == 1 for op in strided)][-1:]
    rows = contiguous_run(kernel, outer[: outer.index(down[0]) + 1]) if down else outer
    batch = [axis for axis in outer if axis not in rows]
    if down and 2 * sizes.limit(kernel.count(columns)) < lanes:
        # Tiles would be mostly empty, as with an image's three colours: load along, store apart.
        rows, columns, down = columns, rows, []
    groups, plane = {"g": batch, "r": rows, "c": columns}, contiguous_run(kernel, outer)
    in_planes = {"g": outer[: len(outer) - len(plane)], "r": plane, "c": columns}
    if plane and kernel.count(columns) == 2 and not down and len(kernel.writes) == 1:
        pairs = frame.regroup(**in_planes)
        if [pairs.kernel.stride(kernel.write, axis) for axis in ("$r", "$c")] == [2, 1]:
            return _lower_pairs(pairs, schedule)
    grouped = frame.regroup(**groups)
    joined = Joined.of(grouped.kernel, lanes)
    padding = None if strided or joined else Padding.of(kernel, in_planes, lanes)
    frame = frame.regroup(**in_planes) if padding else grouped
    batches, height, width = frame.kernel.extents.values()

    least_rows = _TILE_ROWS if down else 1
    wide = sizes.round_up(sizes.ceildiv(schedule.task_elements, least_rows), lanes)
    tall = least_rows * sizes.maximum(wide // sizes.maximum(width, 1), 1)
    counts = {
        "g": batches,
        "row_block": sizes.ceildiv(height, tall),
        "column_block": sizes.ceildiv(width, wide),
    }
    g, row_block, column_block = b.split(TASK, **counts)
    tall = least_rows * b.let("tall", tall // least_rows, 1)
    block = (
        Span("r", row_block * tall, block_of(b, "rows", height, tall, row_block, least_rows)),
        Span("c", column_block * wide, block_of(b, "columns", width, wide, column_block, lanes)),
    )
    if padding:
        padding.write(frame.at(g=g), *block, lanes)
    else:
        origin, (down_rows, along) = frame.at(g=g), block
        for point, span in joined.stretches(origin, along) if joined else [(origin, along)]:
            sweep(point, kernel.written, down_rows, span, lanes, _write, aligned=False)
    return Grid(sizes.product(counts.values()))


RECIPE = Recipe(_default_schedule, _lower)
