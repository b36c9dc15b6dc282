"""The schedule that reductions and scans share, and how it deals out strips of rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.axes import contiguous_run
from tensmith.kernel.cpu.tasks import Side, threads_for_each
from tensmith.kernel.fixed_order import prefers_across_rows
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, check_lanes, require
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Size

from .strips import Strip, can_turn, fits_scratch

# A strip of rows that each lie contiguous in memory has about this many elements.
_TURNED_ELEMENTS = 2048
# Two threads' strips lie this far apart, so that they share few cache lines.
_LEAST_ROWS = 32


@dataclass(frozen=True)
class RowSchedule:
    across_rows: bool
    lanes: int
    vectors: int  # in a strip across rows
    task_elements: int  # along rows, and across very short ones

    def __post_init__(self) -> None:
        check_lanes(self.lanes)
        require(min(self.vectors, self.task_elements) > 0, "vectors and task_elements are positive")


def row_schedule(kernel: Kernel, target: Cpu, unrolls: bool = False) -> RowSchedule:
    """If it `unrolls`, a vector across contiguous rows is two cache lines."""
    # A result that is written once for each row, as argmax's is, does not count.
    widest = kernel.widest
    if not kernel.writes_summed_axes:
        terms = [x.result for op in kernel.sums for x in kernel.reads(op.operands[0])]
        widest = max((x.tensor.element for x in terms), key=lambda e: e.part.bytes, default=widest)
    lanes, rows = target.vectors.lanes(widest), kernel.row_axes()
    across = prefers_across_rows(kernel, lanes) or _gathers_less_in_tiles(kernel, target, lanes)
    element = max(4, widest.bytes)
    width = _TURNED_ELEMENTS // max(sizes.limit(kernel.count(kernel.summed)), 1)
    if across and all(kernel.is_dense(op, rows[-1], lanes) for op in kernel.accesses):
        side_by_side = sizes.limit(kernel.count(contiguous_run(kernel, rows)))
        lanes = 2 * target.line_bytes // element if unrolls else lanes
        width = target.page_bytes // 2 // element  # longer runs are read no faster
        while lanes > 2 and lanes // 2 >= side_by_side:
            lanes //= 2
    elif across and isinstance(kernel.count(kernel.summed), int):
        lanes *= 2  # short rows pass through scratch, in loops that have little to do
    return RowSchedule(across, lanes, max(width // lanes, 1), task_elements=8192)


def _gathers_less_in_tiles(kernel: Kernel, target: Cpu, lanes: int) -> bool:
    """Whether some accesses run along the rows and others across them, as beside a transpose.
    Vectors along a row would gather the latter, while a strip turns the former in registers."""
    rows, length = kernel.row_axes(), kernel.count(kernel.summed)
    if not rows or not kernel.summed or not fits_scratch(length, _LEAST_ROWS, target):
        return False
    turned = side_by_side_in(kernel)
    along = [op for op in turned.accesses if not turned.is_dense(op, "$r", lanes)]
    return (
        not sizes.at_most(turned.extents["$r"], lanes - 1)
        and any(turned.stride(op, "$k") not in (0, 1, -1, None) for op in turned.accesses)
        and all(can_turn(turned, op) for op in along)
    )


def side_by_side_in(kernel: Kernel) -> Kernel:
    """With the axes `$g`, `$r` and `$k`, where `$r` has the rows that follow each other."""
    axes = kernel.row_axes()

    def strided(run: list[str]) -> int:
        return sum(kernel.stride(op, run[-1]) not in (0, 1, -1) for op in kernel.accesses)

    last, *others = [contiguous_run(kernel, axes[:n]) for n in range(len(axes), 0, -1)] or [[]]
    long = [run for run in others if not sizes.at_most(kernel.count(run), _LEAST_ROWS - 1)]
    inner = min([last, *long], key=strided) if long else last
    return kernel.regroup(g=[axis for axis in axes if axis not in inner], r=inner, k=kernel.summed)


def side_by_side(frame: Frame) -> Frame:
    return replace(frame, kernel=side_by_side_in(frame.kernel))


def deal_strips(frame: Frame, schedule: RowSchedule, pieces: Size = 1) -> tuple[Grid, Strip, Size]:
    """A task's strip, and which of so many independent pieces of its rows it takes."""
    b, (batches, rows, _) = frame.b, frame.kernel.extents.values()
    unit = max(schedule.lanes, _LEAST_ROWS)
    side = Side("r", rows, unit, -(-schedule.vectors * schedule.lanes // unit))
    strips = side.blocks_for(threads_for_each(batches * pieces))
    strips = 1 if side.tiles == 1 else strips
    g, piece, number = b.split(TASK, g=batches, piece=pieces, strip=strips)
    strip = Strip(frame.at(g=g), side.share(b, number, strips), schedule.lanes)
    return Grid(batches * pieces * strips), strip, piece
