"""Kernels with no reduction: pointwise chains, views and gathers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.interior import interior
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.axes import contiguous_run
from tensmith.kernel.cpu.sweep import MAX_TILE, Span, sweep, transposed_reads
from tensmith.kernel.cpu.tasks import deal_blocks
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe, check_lanes, power_of_two_for, require
from tensmith.recipes.points import with_invariants, within
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size

from .joined import Joined, rows_by_part
from .narrow import MAX_COLUMNS, gains_by_zipping, lower_zipped
from .padded import Padding

# A task's rows, where an input is transposed: a cache line of each of its rows is used up.
_TILE_ROWS = 16
# So many rows repay a loop of their own, in place of a division for each.
_FEWEST_ROWS = 4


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
    lanes = max(kernel.lanes(target.vectors) * chains, target.vectors.bytes * bool(kernel.lookups))
    return MapSchedule(min(lanes, 64), task_elements=8192)


def _sweep(origin: Point, rows: Span, columns: Span, lanes: int) -> None:
    def write(row: Size, column: Size, points: Sequence[Point]) -> None:
        for point in points:
            point.write()

    kernel = origin.frame.kernel
    tiles = not sizes.at_most(kernel.extents["$r"], min(lanes, MAX_TILE) - 1)
    sweep(origin, kernel.written, rows, columns, lanes, write, aligned=False, tiles=tiles)


def _split_axes(kernel: Kernel) -> tuple[Kernel, list[str]]:
    """An axis that an index divides, as one of a tiled or a reshaped tensor is, becomes two. The
    sweep sees to long runs of the last axis, and needs all of it to turn an input in tiles."""
    axes = kernel.written_axes()
    is_turned = any(
        transposed_reads(kernel, kernel.written, axis[1:], axes[-1][1:], MAX_TILE)
        for axis in axes[:-1]
    )
    for at in reversed(range(len(axes) - is_turned)):
        while (period := kernel.period(kernel.ops, axis := axes[at])) is not None:
            runs, rest = sizes.divide(kernel.extents[axis], period)
            if rest != 0 or (axis == axes[-1] and not sizes.at_most(period, MAX_COLUMNS)):
                break
            axes.insert(at, f"{axis}_run")
            kernel = kernel.in_runs(axis, period, axes[at], runs)
    return kernel, axes


def _as_narrow_rows(kernel: Kernel, axes: list[str]) -> Kernel | None:
    """With the last few elements as its columns, unless they belong to a longer run."""
    counts = enumerate(kernel.count(axes[at:]) for at in range(len(axes)))
    few = (at for at, count in counts if isinstance(count, int) and count <= MAX_COLUMNS)
    first = next(few, len(axes))
    outer, columns = axes[:first], axes[first:]
    if not outer or kernel.count(columns) in (0, 1) or outer[-1] in contiguous_run(kernel, axes):
        return None
    plane = contiguous_run(kernel, outer)
    return kernel.regroup(g=outer[: -len(plane)], r=plane, c=columns)


def _planes(origin: Point, rows: Span) -> Iterator[tuple[Point, Span]]:
    """Where rows count through several axes, a loop over the runs in which no index divides."""
    b, kernel, stop = origin.frame.b, origin.frame.kernel, rows.start + rows.count
    period = kernel.period(kernel.ops, "$r")
    if period is None or sizes.at_most(period, _FEWEST_ROWS - 1):
        yield origin, rows
        return
    in_runs = within(origin, kernel.in_runs("$r", period, "$plane"))
    for plane in b.range(sizes.ceildiv(stop, period), rows.start // period, hint="plane"):
        first = b.let("first", sizes.maximum(rows.start - plane * period, 0))
        count = b.let("height", sizes.minimum(stop - plane * period, period) - first, 0)
        yield in_runs.at(plane=plane), Span("r", first, count)


def _beside_a_transpose(
    kernel: Kernel, outer: list[str], down: str, columns: list[str], schedule: MapSchedule
) -> tuple[dict[str, list[str]], int]:
    """The groups of axes where an input runs `down` the rows, and how many rows stay together."""
    rows = contiguous_run(kernel, outer[: outer.index(down) + 1])
    batch = [axis for axis in outer if axis not in rows]
    height, width = kernel.count(rows), kernel.count(columns)
    fills_task = sizes.smallest(width) * _TILE_ROWS >= schedule.task_elements
    if batch and sizes.at_most(height, MAX_TILE - 1) and not fills_task:
        # So few rows make no tile, and a tiny task.
        together = sizes.limit(sizes.round_up(_TILE_ROWS, height))
        return {"g": [], "r": [*batch, *rows], "c": columns}, together
    if 2 * sizes.limit(width) < schedule.lanes:
        # Tiles would be mostly empty: load along, store apart.
        return {"g": batch, "r": columns, "c": rows}, 1
    return {"g": batch, "r": rows, "c": columns}, _TILE_ROWS


def _lower(frame: Frame, schedule: MapSchedule) -> Grid:
    (kernel, axes), b, lanes = _split_axes(frame.kernel), frame.b, schedule.lanes
    if (narrow := _as_narrow_rows(kernel, axes)) and gains_by_zipping(narrow, lanes):
        return lower_zipped(replace(frame, kernel=narrow), lanes, schedule.task_elements)
    frame, columns = replace(frame, kernel=kernel), contiguous_run(kernel, axes)
    outer = axes[: len(axes) - len(columns)]
    plain = interior(kernel, axes[-1]).kernel if outer else kernel
    strided = [
        op
        for op in kernel.reads(kernel.written)
        if outer and not plain.is_dense(op, axes[-1], lanes)
    ]
    down = [axis for axis in outer if any(kernel.stride(op, axis) == 1 for op in strided)][-1:]
    groups, together = {"g": list[str](), "r": outer, "c": columns}, 1
    if down:
        groups, together = _beside_a_transpose(kernel, outer, down[0], columns, schedule)
    plane = contiguous_run(kernel, outer)
    in_planes = {"g": outer[: len(outer) - len(plane)], "r": plane, "c": columns}
    lanes = power_of_two_for(sizes.limit(kernel.count(groups["c"])), 2, lanes)
    grouped = frame.regroup(**groups)
    joined = Joined.of(grouped.kernel, lanes)
    padding = None if strided or joined else Padding.of(kernel, in_planes, lanes)
    frame = frame.regroup(**in_planes) if padding else grouped
    batches, height, width = frame.kernel.extents.values()

    sides = ("r", height, together), ("c", width, lanes)
    grid, g, block, along = deal_blocks(b, batches, *sides, schedule.task_elements)
    if padding:
        padding.write(frame.at(g=g), block, along, lanes)
        return grid
    origin = with_invariants(frame.at(g=g), kernel.written)
    for part, stretch in joined.stretches(origin, along) if joined else [(origin, along)]:
        for in_plane in _planes(part, block):
            for point, span in [in_plane] if down or joined else rows_by_part(*in_plane):
                _sweep(point, span, stretch, lanes)
    return grid


RECIPE = Recipe(_default_schedule, _lower)
