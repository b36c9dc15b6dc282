"""Visits a rectangle of a kernel's index space in vectors.

Pointwise kernels, packing, epilogues and the matrix-vector product are all this one walk. An input
that runs down the rows instead of along them is loaded as square tiles and transposed in registers.
Where the columns count through several axes, as a convolution's taps and channels do, a row is cut
into runs inside which no index divides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Kernel, Values
from tensmith.kernel.point import Point
from tensmith.loop.builder import LoopBuilder, Var, lane
from tensmith.loop.transpose import transpose
from tensmith.targets.dot_instructions import WORD
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.sizes import Shape, Size

# An 8 x 8 tile fits every vector file, and takes three rounds of shuffles.
MAX_TILE = 8
# With this few ops a loop's own instructions would take longer than its work, so it is unrolled.
_COPY_OPS, _COPIED_VECTORS = 4, (8, 4, 2, 1)


@dataclass(frozen=True)
class Span:
    """`count` steps of an axis from `start`. For columns, the vector length divides `start`."""

    axis: str
    start: Size
    count: Size
    most: Size = 0  # what `count` can be at the most, where scratch is sized by it


# (row, column, points): the first two count from the spans' starts, and there is one vector of
# points for each of some consecutive rows.
Visit = Callable[[Size, Size, Sequence[Point]], None]


def vectors(
    b: LoopBuilder,
    count: Size,
    lanes: int,
    carry: list[Var] | None = None,
    hint: str = "v",
    most: Size | None = None,
) -> Iterator[tuple[Size, Shape]]:
    """(first position, tail) for the full vectors in [0, count), then for a partial one.
    `most` is a bound on `count` that the ranges do not know."""
    full = 0 if most is not None and sizes.at_most(most, lanes - 1) else count // lanes
    for vector in b.range(full, carry=carry, hint=hint):
        yield vector * lanes, ()
    for _ in b.when(count - full * lanes - 1, carry=carry):
        yield full * lanes, (count - full * lanes - 1 - lane,)


def transposed_reads(
    kernel: Kernel, value: Values, rows: str, columns: str, lanes: int
) -> list[Op]:
    return [
        read
        for read in kernel.reads(value)
        if not kernel.is_dense(read, f"${columns}", lanes)
        and kernel.stride(read, f"${rows}", min(lanes, MAX_TILE)) == 1
        and kernel.stride(read, f"${columns}", min(lanes, MAX_TILE)) is not None
    ]


def sweep(
    origin: Point,
    value: Values,
    rows: Span,
    columns: Span,
    lanes: int,
    visit: Visit,
    unroll: int = 1,
    aligned: bool = True,
    tiles: bool = True,
) -> None:
    """Calls `visit` all over the rectangle, going down each column in order.

    `value` is what `visit` will evaluate. It gets up to `unroll` rows at a time, or a whole tile.
    Unless it needs `aligned` vectors, one may start at any column, after a partial one. Without
    `tiles`, nothing is transposed, and vectors keep their length.
    """
    b, kernel = origin.frame.b, origin.frame.kernel
    flipped = transposed_reads(kernel, value, rows.axis, columns.axis, lanes) if tiles else []
    ops = [
        *kernel.cone(value),
        *(kernel.full_writes if value in (kernel.root, kernel.written) else ()),
    ]
    period = None if flipped or unroll > 1 else kernel.period(ops, f"${columns.axis}")
    if isinstance(period, int) and not aligned and lanes >= b.target.vectors.bytes:
        lanes = _lanes_for_runs(period, lanes)
    if period is not None and (
        period % lanes == 0 or (not aligned and 2 * sizes.limit(period) > lanes)
    ):
        _sweep_runs(origin, ops, rows, columns, lanes, period, visit)
        return

    def point(row: Size, column: Size, width: int, tail: Shape = ()) -> Point:
        at = {rows.axis: rows.start + row, columns.axis: columns.start + column}
        return origin.at(**at).vector(width, tail)

    if flipped:
        lanes = unroll = min(lanes, MAX_TILE)
    groups = rows.count // unroll if unroll > 1 else 0
    for group in b.range(groups, hint="rows"):
        first = group * unroll
        for column, tail in vectors(b, columns.count, lanes):
            points = [point(first + row, column + lane, lanes, tail) for row in range(unroll)]
            for read in flipped:
                tile = [
                    point(first + lane, _clamped(column + at, columns, tail), lanes)[read.result]
                    for at in range(lanes)
                ]
                for each, vector in zip(
                    points, transpose([v.widened(lanes) for v in tile]), strict=True
                ):
                    each.values[read.result] = vector
            visit(first, column, points)
    for row in b.range(rows.count, groups * unroll, hint="row"):
        for column, tail in vectors(b, columns.count, lanes):
            visit(row, column, [point(row, column + lane, lanes, tail)])


def _lanes_for_runs(period: int, lanes: int) -> int:
    """A vector of bytes that spans several runs would be gathered lane by lane."""
    halves = (lanes >> times for times in range(lanes.bit_length()) if lanes >> times >= WORD)
    return next((n for n in halves if period % n == 0 or period > 2 * n), lanes)


def _sweep_runs(
    origin: Point,
    ops: Sequence[Op],
    rows: Span,
    columns: Span,
    lanes: int,
    period: Size,
    visit: Visit,
) -> None:
    """Conditions that a whole run shares are tested once, and where they hold its code has none."""
    b, axis = origin.frame.b, columns.axis
    kernel = origin.frame.kernel.in_runs(f"${axis}", period, "$run")
    shared = kernel.conditions(ops, apart_from=[f"${axis}"])
    # Counted in units that divide every bound, no vector is partial. A copy's unit is unrolled.
    bounds = columns.start, columns.count, period
    units = [n * lanes for n in (_COPIED_VECTORS if len(ops) <= _COPY_OPS else (1,))]
    unit = next((n for n in units if all(bound % n == 0 for bound in bounds)), 1)
    start, count, length = (bound // unit for bound in bounds)
    is_whole = all(sizes.divide(bound, length)[1] == 0 for bound in (start, count))

    for row in b.range(rows.count, hint="row"):
        for run in b.range(sizes.ceildiv(start + count, length), start // length, hint="run"):
            first: Size = 0
            steps = length
            if not is_whole:
                first = b.let("first", sizes.maximum(start - run * length, 0))
                steps = b.let("steps", sizes.minimum(start + count - run * length, length) - first)
            line = origin.at(**{rows.axis: rows.start + row}, run=run)
            for holds in b.branch(b.holds(*(sizes.substitute(c, line.names) for c in shared))):
                frame = replace(origin.frame, kernel=kernel.assuming(shared) if holds else kernel)
                width = max(unit, lanes) if holds else lanes
                for column, tail in vectors(b, unit * steps, width):
                    for at in (unit * first + column + n for n in range(0, width, lanes)):
                        point = replace(line, frame=frame).at(**{axis: at + lane})
                        visit(row, run * period + at - columns.start, [point.vector(lanes, tail)])


def _clamped(column: Size, columns: Span, tail: Shape) -> Size:
    """A partial tile reads its last column again in place of the missing ones."""
    return sizes.minimum(column, columns.count - 1) if tail else column
