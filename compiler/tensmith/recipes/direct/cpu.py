"""Depthwise convolutions and pools: vectors along the result's rows, a few rows at a time.

A row is a pixel's channels, or a line of an image whose channels come first. Windows that lie
inside the image take code that has no padding checks. Rows at its edge go one by one, in wider
vectors, so that each check serves several registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, check_lanes, require
from tensmith.loop.builder import lane
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Size

from .sums import is_clipped, is_unrolled, with_taps, write_directly

# Some microseconds of work, and a row that is longer than this is cut too.
_TASK_ELEMENTS = 16384
# The widest vector of the loop dialect, and how many a row needs for its last one to matter little.
_MOST_LANES, _LONG_ROW = 64, 4

_Margins = dict[Size, tuple[int, Size]]


@dataclass(frozen=True)
class DirectSchedule:
    lanes: int
    pixels: int

    def __post_init__(self) -> None:
        check_lanes(self.lanes)
        require(0 < self.pixels <= 8, "pixels is from 1 to 8")


def _widened(kernel: Kernel, width: Size, lanes: int) -> int:
    """Up to four vectors as one, if they divide a row. A large window's loops are worth a partial
    one at the end of a long row too: each step then has several chains to work on."""
    for wide in (x for x in (4 * lanes, 2 * lanes) if x <= _MOST_LANES):
        is_long = not is_unrolled(kernel) and sizes.limit(width) >= _LONG_ROW * wide
        if is_long or width % wide == 0:
            return wide
    return lanes


def _default_schedule(kernel: Kernel, target: Cpu) -> DirectSchedule:
    axes, lanes = kernel.written_axes(), kernel.lanes(target.vectors)
    height, width = kernel.count(axes[-2:-1]), kernel.count(axes[-1:])
    is_chain = kernel.sums[0].name == "kernel.contract"
    is_exact = kernel.sums[0].result.tensor.element.is_integer
    filling = target.vectors.bytes // kernel.sums[0].result.tensor.element.bytes
    if lanes < filling <= 2 * lanes and width % filling == 0:  # a register of narrow sums
        lanes = filling
    if is_clipped(kernel):
        return DirectSchedule(_widened(kernel, width, lanes), 1)
    if is_unrolled(kernel) or not is_chain:
        # Four chains of FMAs hide their latency. A tree in registers is wide enough with two.
        return DirectSchedule(lanes, 4 if is_chain or is_exact or not is_unrolled(kernel) else 2)
    # In loops, more rows cost little code. Each shares all the loads of its neighbours but one.
    rows = sizes.limit(height)
    return DirectSchedule(lanes, min(range(8, 3, -1), key=lambda n: -(-rows // n) * (n + 1)))


def _margins(kernel: Kernel, along: str, apart_from: str) -> _Margins:
    """The conditions that one of the two axes and the taps decide.

    Each is given as the (slope, offset) of a line that is its least value over the taps.
    """
    found = {}
    for condition in kernel.conditions(kernel.ops, apart_from=[apart_from]):
        least = condition
        for axis in kernel.summed:
            slope, offset = sizes.linear_in(least, axis) or (None, least)
            if isinstance(slope, int):
                least = offset + min(slope, 0) * (kernel.extents[axis] - 1)
        slope, offset = sizes.linear_in(least, along) or (None, least)
        if isinstance(slope, int) and sizes.names(offset).isdisjoint(kernel.summed):
            found[condition] = slope, offset
    return found


def _inside(margins: _Margins, g: Size, first: Size, count: int) -> Iterator[Size]:
    """None of these is negative where the conditions hold for `count` steps from `first`."""
    for slope, offset in margins.values():
        yield sizes.substitute(offset, {"$g": g}) + slope * first + min(slope, 0) * (count - 1)


def _lower(frame: Frame, schedule: DirectSchedule) -> Grid:
    axes = frame.kernel.written_axes()
    frame = with_taps(frame, g=axes[:-2], r=axes[-2:-1], c=axes[-1:])
    b, kernel, lanes, pixels = frame.b, frame.kernel, schedule.lanes, schedule.pixels
    batches, height, width, *_ = kernel.extents.values()
    margins = _margins(kernel, "$r", "$c")
    inner_rows = replace(frame, kernel=kernel.assuming(margins))
    sides = _margins(inner_rows.kernel, "$c", "$r")
    interior = replace(frame, kernel=inner_rows.kernel.assuming(sides))
    wide = _widened(kernel, width, lanes)

    # The groups of rows are shifted, so that one starts where the interior does.
    starts = (-(at // slope) for slope, at in margins.values() if slope > 0 and isinstance(at, int))
    shift = -max(starts, default=0) % pixels
    groups = sizes.ceildiv(height + shift, pixels)
    per_task = sizes.maximum(sizes.floordiv(_TASK_ELEMENTS // pixels, width), 1)
    counts = {
        "g": batches,
        "block": sizes.ceildiv(groups, per_task),
        "part": sizes.ceildiv(width, _TASK_ELEMENTS),
    }
    g, block, part = b.split(TASK, **counts)
    start, count = (
        part * _TASK_ELEMENTS,
        block_of(b, "width", width, _TASK_ELEMENTS, part, wide),
    )

    def write_group(first: Size, repeated: Size) -> None:
        for vector in b.range(sizes.ceildiv(count, lanes), hint="v"):
            c, spare = start + vector * lanes, count - (vector + 1) * lanes
            tail = () if count % lanes == 0 else (spare + lanes - 1 - lane,)
            for is_inside in b.branch(b.holds(spare, *_inside(sides, g, c, lanes))):
                row = (interior if is_inside else inner_rows).at(g=g, c=c + lane)
                row = row.vector(lanes, () if is_inside else tail)
                write_directly([row.at(r=first + at) for at in range(pixels)], repeated)

    for group in b.range(block_of(b, "groups", groups, per_task, block), hint="rows"):
        first = (block * per_task + group) * pixels - shift
        # A large window's last group moves back to be whole, since a row alone shares no load.
        moves = not is_unrolled(kernel) and (height + shift) % pixels != 0
        repeated = b.let("back", sizes.maximum(first + pixels - height, 0)) if moves else 0
        top = first - repeated
        inside = _inside(margins, g, top, pixels)
        for is_inside in b.branch(b.holds(top, height - pixels - top, *inside)):
            if is_inside:
                write_group(top, repeated)
                continue
            for r in b.range(
                sizes.minimum(first + pixels, height), sizes.maximum(first, 0), hint="r"
            ):
                for c, tail in vectors(b, count, wide):
                    point = frame.at(g=g, r=r, c=start + c + lane)
                    write_directly([point.vector(wide, tail)])
    return Grid(sizes.product(counts.values()))


RECIPE = Recipe(_default_schedule, _lower)
