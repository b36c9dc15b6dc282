"""Kernels with a scan.

Where a row is contiguous a tile is one logical vector, and shuffles scan it in registers. Otherwise
vectors run across neighbouring rows. The order of the arithmetic is the same either way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.fixed_order import Reduction
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.loop.builder import Var, lane
from tensmith.recipes.reduction.cpu.rows import RowSchedule, deal_strips, row_schedule, side_by_side
from tensmith.recipes.reduction.cpu.strips import Strip
from tensmith_dialect import sizes
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Size

from .order import DISTANCES, Scan, pieces_of, prefixes


def _lower(frame: Frame, schedule: RowSchedule) -> Grid:
    if schedule.across_rows:
        frame = side_by_side(frame)
        pieces = pieces_of(frame.kernel)[0]
        grid, strip, piece = deal_strips(frame, schedule, pieces)
        _across_rows(Scan.of(strip.origin, piece), strip if pieces != 1 else strip.turned())
        return grid
    b, frame = frame.b, frame.regroup(r=frame.kernel.row_axes(), k=frame.kernel.summed)
    rows, (pieces, longest) = frame.kernel.extents["$r"], pieces_of(frame.kernel)
    per_task = sizes.maximum(schedule.task_elements // sizes.maximum(longest, 1), 1)
    piece, block = b.split(TASK, piece=pieces, row_block=sizes.ceildiv(rows, per_task))
    tall = b.let("tall", per_task, 1)
    for r in b.range(block_of(b, "rows", rows, tall, block), hint="row"):
        _along_row(Scan.of(frame.at(r=block * tall + r), piece))
    return Grid(pieces * sizes.ceildiv(rows, per_task))


def _earlier_blocks(scan: Scan, strip: Strip) -> Matrix | None:
    """A line for each block, with the reduction of those before it. None if there is only one."""
    b, reduction, (operand,) = scan.b, scan.reduction, scan.op.operands
    if (blocks := reduction.blocks) == 1:
        return None

    def terms(k: Size) -> Iterator[tuple[Size, Var]]:
        points = strip.points(scan.at(k), operand, scan.direction)
        return ((at, point[operand]) for at, point in points)

    followed = replace(reduction, length=sizes.maximum(blocks - 1, 0) * reduction.block)
    totals = strip.reduce_blocks(followed, terms)
    earlier = Matrix.allocate(b, blocks, totals.pitch, reduction.element, "earlier")
    pairwise = replace(reduction, length=blocks, block=1, width=strip.lanes)
    for at in strip.columns():

        def pass_on(number: Size, count: Size, after: Callable[[Var], Var], at: Size = at) -> Var:
            earlier.store(number, at, after(reduction.identity(strip.lanes)))
            return totals.load(sizes.maximum(sizes.minimum(number, blocks - 2), 0), at, strip.lanes)

        pairwise.with_prefixes(pass_on)
    return earlier


def _across_rows(scan: Scan, strip: Strip) -> None:
    """A tile is read into scratch, scanned there a vector at a time, and written."""
    b, reduction, lanes, (operand,) = scan.b, scan.reduction, strip.lanes, scan.op.operands
    length, block, join = reduction.length, reduction.block, reduction.join
    nothing, earlier = reduction.identity(lanes), _earlier_blocks(scan, strip)
    height = min(LANES, block, length) if isinstance(length, int) else min(LANES, block)
    tile = strip.lines(height, reduction.element, "tile")
    chain = strip.lines(1, reduction.element, "chain")

    for number in b.range(reduction.blocks, hint="block"):
        start, count = number * block, block_of(b, "count", length, block, number)
        strip.fill(chain, 0, nothing)
        for first, filled in scan.tiles(count, []):
            for k in b.range(filled, hint="k"):
                step = scan.at(start + first + k)
                for at, point in strip.points(step, operand, scan.direction):
                    tile.store(k, at, point[operand], lanes)
            for at in strip.columns():
                blocks = earlier.load(number, at, lanes) if earlier else nothing
                tiles, before = chain.load(0, at, lanes), nothing
                elements = (tile.load(k, at, lanes) for k in range(height))
                for k, inside in enumerate(prefixes(reduction, elements)):
                    own, before = before if scan.op["exclusive"] else inside, inside
                    tile.store(k, at, join(blocks, join(tiles, own)))
                chain.store(0, at, join(tiles, before))
            for k in b.range(filled, hint="k"):
                step, root = scan.at(start + first + k), strip.kernel.root
                for at, point in strip.points(step, root, scan.direction, writes=True):
                    point.values[scan.op.result] = tile.load(k, at, lanes)
                    strip.write(point, at)
    strip.finish()


def _along_row(scan: Scan) -> None:
    b, reduction = scan.b, scan.reduction
    nothing = reduction.identity(LANES)

    def scan_block(start: Size, count: Size, blocks: Var) -> Var:
        carry = [nothing, nothing]
        for k, tail in vectors(b, count, LANES, carry=carry):
            (tiles, total), point = carry, scan.at(start + k + lane).vector(LANES, tail)
            x = point[scan.op.operands[0]].widened(LANES)
            x = b.select(b.holds(*tail, lanes=LANES), x, nothing) if tail else x
            inside = _scan_lanes(reduction, x)
            last = b.shuffle(inside, inside, [LANES - 1] * LANES)
            if scan.op["exclusive"]:
                inside = b.shuffle(nothing, inside, range(LANES - 1, 2 * LANES - 1))
            scan.write(point, blocks, tiles, inside)
            carry[:] = reduction.join(tiles, last), reduction.join(total, x)
        return reduction.across_lanes(carry[1])

    scan.over_blocks(scan_block)


def _scan_lanes(reduction: Reduction, x: Var) -> Var:
    b = reduction.b
    for d in DISTANCES:
        joined = reduction.join(b.shuffle(x, x, (at & -2 * d | d - 1 for at in range(LANES))), x)
        x = b.shuffle(x, joined, (at + LANES if at & d else at for at in range(LANES)))
    return x


RECIPE = Recipe(row_schedule, _lower)
