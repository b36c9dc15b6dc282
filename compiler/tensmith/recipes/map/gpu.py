"""Kernels with no reduction. Threads take the elements in the result's order.

A thread takes a vector of neighbours where every tensor allows that. Otherwise its few elements lie
a block apart, so that each of a warp's accesses is still contiguous. A read that runs across the
result's rows goes through a square tile in shared memory, and so do rows that are a thread's own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from tensmith.analysis.interior import without_padding
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.threads import (
    BlockSchedule,
    barrier,
    clamped,
    gpu_of,
    grid_for,
    own_item,
    whole_subgroups,
)
from tensmith.kernel.gpu.vector_access import access_lanes, check_access_lanes, cycles_of, tail_of
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe, is_power_of_two, one_of, require
from tensmith.loop.builder import lane, run_from
from tensmith.recipes.general.nest import Nest
from tensmith.recipes.general.staged import is_across, where_rows_fit, worth_staging
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I32

# "packets" of the whole tensor, vectors inside "rows", elements that lie "apart", or "tiles".
_LAYOUTS = ("packets", "rows", "apart", "tiles")
# A tile is as wide as shared memory has banks. A shorter side would leave most threads idle.
_SIDE, _SHORTEST_SIDE = 32, 12
_MOST_TILES = 4  # 33 KiB of f64
# Up to this much arithmetic, one load for each thread would leave the memory idle.
_LIGHT_CYCLES = 16


@dataclass(frozen=True)
class MapSchedule(BlockSchedule):
    lanes: int = 1  # the elements of a thread
    layout: str = one_of(_LAYOUTS, default="apart")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_access_lanes(self.lanes)
        require(self.layout in _LAYOUTS, f"layout is one of {', '.join(_LAYOUTS)}")
        require(self.layout != "tiles" or is_power_of_two(self.threads), "tiles take 2^n threads")


def _pitch(read: Op) -> int:
    """Of its tile: an odd number of words, so that a column lies in all the banks."""
    return _SIDE + max(I32.bytes // read.result.tensor.element.bytes, 1)


def _in_rows(kernel: Kernel, split: int) -> dict[str, list[str]]:
    axes = kernel.written_axes()
    return {"r": axes[:split], "i": axes[split:]}


def _strided(kernel: Kernel) -> list[Op]:
    """The reads that are not contiguous where the result is."""
    last, reads = kernel.written_axes()[-1:], kernel.reads(kernel.written)
    return [op for op in reads if last and not kernel.is_dense(op, last[0], _SIDE)]


def _unflattened(kernel: Kernel, reads: Sequence[Op]) -> Iterator[tuple[Kernel, list[str]]]:
    """The kernel and its result's axes. Then the same with an axis as the two that a reshape
    has joined, for each one that these reads take apart again."""
    yield kernel, (axes := kernel.written_axes())
    for at, axis in enumerate(axes):
        if (period := kernel.period(reads, axis)) and kernel.extents[axis] % period == 0:
            yield kernel.in_runs(axis, period, "$run"), [*axes[:at], "$run", *axes[at:]]


def _crossing(kernel: Kernel, target: Gpu) -> tuple[Callable[[], Kernel], list[Op]]:
    """The kernel over rows and columns of its result, and the reads that run down these."""
    strided = _strided(kernel)
    for each, axes in _unflattened(kernel, strided) if strided else ():
        for split in range(len(axes) - 1, 0, -1):
            found = [op for op in strided if each.stride(op, axes[split - 1]) in (1, -1)]
            sides = (sizes.limit(each.count(part)) for part in (axes[:split], axes[split:]))
            if found and min(sides) >= _SHORTEST_SIDE:
                ends = accumulate(_SIDE * _pitch(x) * x.result.tensor.element.bytes for x in found)
                fitting = min(sum(end <= target.shared_bytes for end in ends), _MOST_TILES)
                return partial(each.regroup, r=axes[:split], i=axes[split:]), found[:fitting]
    return partial(kernel.regroup, **_in_rows(kernel, -1)), []


def _with_own_rows(kernel: Kernel, target: Gpu) -> Nest | None:
    """A thread for all of a point's few channels, if staging their rows ends every strided read."""
    if not _strided(kernel):
        return None
    nest = Nest(kernel, keeps=False, unrolls_all=True)
    staged = worth_staging(nest, target)
    spared = {op for rows in staged for op in rows.ops}
    writes = (op for op in kernel.writes if op not in spared)
    are_dense = staged and all(kernel.is_dense(op, nest.parallel[-1], _SIDE) for op in writes)
    return nest if are_dense and not nest.looped and is_across(nest, staged) else None


def _default_schedule(kernel: Kernel, target: Gpu) -> MapSchedule:
    if _crossing(kernel, target)[1]:
        return MapSchedule(layout="tiles")
    axes, many = kernel.written_axes(), target.filling_threads
    count = kernel.count(axes)
    if isinstance(count, int) and count <= many:
        return MapSchedule()
    for layout, split in (("packets", 0), ("rows", -1))[: len(axes)]:
        grouped = kernel.regroup(**_in_rows(kernel, split))
        lanes, length = access_lanes(grouped, "$i"), kernel.count(axes[split:])
        if lanes > 1 and (length % lanes == 0 or sizes.limit(length) >= whole_subgroups(target, 1)):
            return MapSchedule(lanes=lanes, layout=layout)
    if _with_own_rows(kernel, target):
        return MapSchedule()
    is_light = cycles_of(kernel.ops) <= _LIGHT_CYCLES and sizes.limit(count) > 4 * many
    return MapSchedule(lanes=4 if is_light else 1)


def _writer(frame: Frame, groups: dict[str, list[str]]) -> Callable[[Point], None]:
    """A thread whose elements all lie clear of any padding runs code without guards or folds."""
    kernel, conditions = without_padding(frame.kernel)
    if not conditions:
        return Point.write
    b, inside = frame.b, replace(frame, kernel=kernel).regroup(**groups)

    def write(point: Point) -> None:
        digits: dict[str, Size] = {}
        for name, axes in groups.items():
            extents = [kernel.extents[axis] for axis in axes]
            digits |= zip(axes, sizes.delinearize(point.names[f"${name}"], extents), strict=True)
        clear = b.holds(*(sizes.substitute(c, digits) for c in conditions), lanes=point.lanes)
        for at_edge in b.branch(b.any(~clear)):
            (point if at_edge else replace(point, frame=inside)).at().write()

    return write


def _lower(frame: Frame, schedule: MapSchedule) -> Grid:
    if schedule.layout == "tiles":
        return _in_tiles(frame, schedule.threads)
    if schedule.layout == "apart":
        groups = {"i": frame.kernel.written_axes()}
        write = _writer(frame, groups)
        apart = partial(for_each_element, frame.regroup(**groups), schedule, write, schedule.lanes)
        nest = _with_own_rows(frame.kernel, gpu_of(frame.b)) if schedule.lanes == 1 else None
        return where_rows_fit(frame, nest, schedule.threads, apart) if nest else apart()
    groups = _in_rows(frame.kernel, -1 if schedule.layout == "rows" else 0)
    frame, write = frame.regroup(**groups), _writer(frame, groups)
    b, lanes, (rows, length) = frame.b, schedule.lanes, frame.kernel.extents.values()
    counts = [rows, sizes.ceildiv(length, lanes)]
    for number in own_item(b, sizes.product(counts), schedule.threads):
        row, vector = b.digits(number, counts)
        point = frame.at(r=row, i=run_from(vector * lanes, lanes))
        write(point.vector(lanes, tail_of(vector * lanes, lanes, length)))
    return grid_for(sizes.product(counts), schedule.threads)


def for_each_element(
    frame: Frame, schedule: BlockSchedule, write: Callable[[Point], None], lanes: int = 1
) -> Grid:
    """Gives each thread `lanes` steps of the axis `$i`, which lie a block apart."""
    b, count, threads = frame.b, frame.kernel.extents["$i"], schedule.threads
    blocks = sizes.ceildiv(count, threads * lanes)
    (block,), (thread,) = b.split(TASK, block=blocks), b.split(THREAD, item=threads)
    first = block * threads * lanes + thread
    for _ in b.when(count - 1 - first):
        i = first + threads * lane if lanes > 1 else first
        write(frame.at(i=i).vector(lanes, (count - 1 - i,) * (lanes > 1)))
    return Grid(blocks, threads)


def _in_tiles(frame: Frame, threads: int) -> Grid:
    in_rows, reads = _crossing(frame.kernel, gpu_of(frame.b))
    frame = replace(frame, kernel=in_rows())
    b, (rows, columns), height = frame.b, frame.kernel.extents.values(), threads // _SIDE
    counts = {"down": sizes.ceildiv(rows, _SIDE), "across": sizes.ceildiv(columns, _SIDE)}
    top, left = (_SIDE * tile for tile in b.split(TASK, **counts))
    y, x = b.split(THREAD, y=height, x=_SIDE)
    tiles = {
        op: b.alloc(_SIDE * _pitch(op), op.result.tensor.element, "tile", "shared") for op in reads
    }
    row, steps = clamped(b, "row", top + x, rows), [y + at for at in range(0, _SIDE, height)]
    points = [frame.at(r=row, i=clamped(b, "column", left + at, columns)) for at in steps]
    for op, tile in tiles.items():
        for at, element in zip(steps, [point[op.result] for point in points], strict=True):
            b.store(tile, at * _pitch(op) + x, element)
    barrier(b)
    for step in b.range(_SIDE // height, hint="step"):
        at = step * height + y
        for _ in b.when(rows - 1 - top - at, columns - 1 - left - x):
            point = frame.at(r=top + at, i=left + x)
            for op, tile in tiles.items():
                point.values[op.result] = b.load(tile, x * _pitch(op) + at)
            point.write()
    return Grid(sizes.product(counts.values()), threads)


RECIPE = Recipe(_default_schedule, _lower)
