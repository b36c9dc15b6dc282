"""A contraction's operands as the register tile reads them: in place, or packed into scratch.

B is read in panels: `width` columns side by side, one row of them after another. For an
instruction that takes a run of k at once, so many rows are interleaved. Packing runs an operand's
prologue, so whatever was fused into it costs nothing in the inner loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import MAX_TILE, Span, sweep, transposed_reads
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.point import Point
from tensmith.loop.builder import Buffer, Var, lane
from tensmith.recipes.points import prefetch, within
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.sizes import Size

from .operands import as_run, runs_in

_ROWS_AHEAD = 4
# Decoding fills the core's window with too few loads to hide memory's latency. So it prefetches.
_DECODED_AHEAD = 3072
# Lines of at most so many bytes, such as a head's keys, are fetched so many lines early.
_SHORT_BYTES, _LINES_AHEAD = 1024, 40
_PANEL, _COLUMN, _RUN, _STEP = map(sizes.symbol, ("$panel", "$column", "$run", "$step"))


def plain_read(value: Value) -> Op | None:
    op = value.op
    return op if op is not None and op.name == "kernel.read" and not op["where"] else None


def _reads_panels(kernel: Kernel, read: Op, width: int, columns: str) -> bool:
    """Whether each `width` columns are a whole row of its input, which pads the last ones."""
    is_gathered = bool(kernel.positions_in(read))
    if read["where"] or is_gathered or read.operands[0].tensor.stored.shape[-1:] != (width,):
        return False
    is_one = kernel.ranges.nonnegative(width - kernel.extents[f"${columns}"])
    at = {f"${columns}": (0 if is_one else _PANEL) * width + _COLUMN}
    offset = kernel.accesses[read].substitute(at, kernel.ranges.below("$column", width)).offset
    start = offset - _COLUMN
    return "$column" not in sizes.names(start) and sizes.divide(start, width)[1] == 0


def _reads_along(kernel: Kernel, value: Value, axis: str) -> list[Op]:
    return [read for read in kernel.reads(value) if f"${axis}" in kernel.depends[read]]


def is_interleaved(
    kernel: Kernel, value: Value, tile: RegisterTile, depth: str, columns: str
) -> bool:
    """Whether it is weights that were packed for the tile's dot instruction."""
    read, width, run = plain_read(value), tile.columns, tile.instruction.depth
    if run == 1 or not read or kernel.positions_in(read):
        return False
    is_one = kernel.ranges.nonnegative(width - kernel.extents[f"${columns}"])
    at = {
        f"${columns}": (0 if is_one else _PANEL) * width + _COLUMN,
        f"${depth}": _RUN * run + _STEP,
    }
    ranges = kernel.ranges.below("$column", width).below("$step", run)
    ranges = ranges.below("$run", kernel.extents[f"${depth}"] // run)
    inside = ranges.simplify((_RUN * width + _COLUMN) * run + _STEP)
    start = kernel.accesses[read].substitute(at, ranges).offset - inside
    is_apart = sizes.names(start).isdisjoint(("$column", "$run", "$step"))
    return is_apart and read.operands[0].tensor.stored.shape[-2:] == (width, run)


def comes_from_panels(
    kernel: Kernel, value: Value, tile: RegisterTile, depth: str, columns: str
) -> bool:
    """Whether it is packed weights, or is computed from such, as narrow and quantized ones are."""
    reads = _reads_along(kernel, value, columns)
    is_plain = bool(reads) and all(_reads_panels(kernel, x, tile.columns, columns) for x in reads)
    return is_plain or is_interleaved(kernel, value, tile, depth, columns)


def panel_rows(
    origin: Point,
    value: Value,
    depth: Span,
    columns: Span,
    tile: RegisterTile,
    carry: list[Var] | None = None,
) -> Iterator[tuple[Size, list[Var]]]:
    """A loop over the rows of whole panels: (k, the vectors of the instruction's run from there).

    It takes k in runs, so that what a run shares, such as a block's scale, is computed once.
    """
    b, kernel, axis, lanes = origin.frame.b, origin.frame.kernel, depth.axis, tile.lanes
    period = kernel.period(kernel.cone(value), f"${axis}")
    starts = [columns.start + at for at in range(0, sizes.evaluate(columns.count, {}), lanes)]

    length = tile.instruction.depth

    def row(point: Point, k: Size, count: int = length) -> list[Var]:
        def vector(step: int, start: Size) -> Var:
            at = {axis: k + step, columns.axis: start + lane}
            return point.at(**at).vector(lanes)[value].widened(lanes)

        runs = ([vector(step, start) for step in range(count)] for start in starts)
        return [as_run(each, tile.instruction) for each in runs]

    is_even = isinstance(period, int) and depth.start % period == depth.count % period == 0
    if not isinstance(period, int) or not is_even or period % length:
        for k, count in runs_in(b, 0, depth.count, length, carry):
            yield k, row(origin, depth.start + k, count)
        return
    read = _reads_along(kernel, value, columns.axis)[0]
    in_runs = within(origin, kernel.in_runs(f"${axis}", period, "$run"))
    for run in b.range(depth.count // period, carry=carry, hint="run"):
        line = in_runs.at(run=depth.start // period + run)
        for k, _ in runs_in(b, 0, period, length, carry):
            for step, start in itertools.product(range(length), starts[:: tile.vectors]):
                codes = line.at(**{axis: k + step, columns.axis: start}).access(read)[0]
                b.prefetch(origin.frame.inputs[read.operands[0]], codes + _DECODED_AHEAD)
            yield run * period + k, row(line, k)


def lies_pages_apart(kernel: Kernel, a: Value, rows: str, page: int) -> bool:
    """Whether its rows compete for the same few sets of the cache."""
    read = plain_read(a)
    pitch = kernel.stride(read, f"${rows}") if read else None
    return isinstance(pitch, int) and pitch != 0 and pitch * a.tensor.element.bytes % page == 0


def fetch_later_line(point: Point, reads: Sequence[Op], along: str, across: str) -> None:
    """A walk over several short lines at once is lost on the hardware's prefetcher. Fetching them
    into L2 is twice as fast as into L1, which can wait for fewer at a time."""
    frame, kernel = point.frame, point.frame.kernel
    for read in reads:
        buffer, pitch = frame.inputs[read.operands[0]], kernel.stride(read, f"${across}")
        is_short = sizes.at_most(kernel.extents[f"${along}"] * buffer.element.bytes, _SHORT_BYTES)
        is_dense = kernel.stride(read, f"${along}") == 1 and not kernel.positions_in(read)
        if is_short and is_dense and pitch:
            frame.b.prefetch(buffer, point.access(read)[0] + _LINES_AHEAD * pitch, level=2)


def pack(
    origin: Point,
    value: Value,
    rows: Span,
    columns: Span,
    lanes: int,
    buffer: Buffer,
    place: Callable[[Size, Size], Size],
    aligned: bool = True,
    is_far: bool = False,
) -> None:
    """Stores `value` at place(row, column), in whole vectors. What `is_far` may be uncached."""
    b, kernel = origin.frame.b, origin.frame.kernel
    # The hardware's prefetcher has to start afresh on each short run of a wide matrix.
    pitches = {read: kernel.stride(read, f"${rows.axis}") or 0 for read in kernel.reads(value)}
    page = b.target.page_bytes // buffer.element.bytes
    wide = [read for read, pitch in pitches.items() if sizes.limit(pitch) >= page]
    flipped = transposed_reads(kernel, value, rows.axis, columns.axis, lanes)
    axes = (rows.axis, columns.axis) if flipped else (columns.axis, rows.axis)

    def put(row: Size, column: Size, points: Sequence[Point]) -> None:
        for at, point in enumerate(points):
            if wide:
                ahead = origin.at(**{rows.axis: rows.start + row + at + _ROWS_AHEAD})
                ahead = ahead.at(**{columns.axis: columns.start + column})
                prefetch(ahead, wide, columns.axis, point.lanes, level=2)
            elif is_far:
                down, right = (row, column + at) if flipped else (row + at, column)
                start = {rows.axis: rows.start + down, columns.axis: columns.start + right}
                fetch_later_line(origin.at(**start), flipped or kernel.reads(value), *axes)
            x = point[value].convert(buffer.element)
            b.store(buffer, place(row + at, column) + lane, x, point.lanes)

    sweep(origin, value, rows, columns, lanes, put, aligned=aligned)


def paired_lanes(kernel: Kernel, value: Value, tile: RegisterTile, lanes: int) -> int:
    """A polynomial is one long chain. Two registers' worth at a time give the core two of them."""
    is_heavy = any(op_cycles(op) > 1 for op in kernel.cone(value) if kernel.depends[op])
    return 2 * lanes if is_heavy and lanes == tile.lanes and tile.vectors % 2 == 0 else lanes


@dataclass(frozen=True)
class Panels:
    """B's block. Each of the functions takes the number of a panel."""

    buffer: Buffer
    start: Callable[[Size], Size]  # the offset of its first row
    source: Op | None = None  # the read of packed weights that it comes from
    prepare: Callable[[Size], None] = lambda panel: None  # runs before it is read


def _packed_weights(
    origin: Point, value: Value, depth: Span, columns: Span, tile: RegisterTile
) -> Panels:
    """Floats are read in place. Others are decoded a panel at a time, which stays in the cache."""
    b, kernel, width = origin.frame.b, origin.frame.kernel, tile.columns
    read = _reads_along(kernel, value, columns.axis)[0]

    def start(panel: Size) -> Size:
        point = origin.at(**{columns.axis: columns.start + panel * width, depth.axis: depth.start})
        return point.access(read)[0]

    is_plain, run = (narrow_source(value) or value).op is read, tile.instruction.depth
    if is_interleaved(kernel, value, tile, depth.axis, columns.axis) or (
        run == 1 and is_plain and kernel.stride(read, f"${depth.axis}") == width
    ):
        return Panels(origin.frame.inputs[read.operands[0]], start, read)
    buffer = b.alloc(sizes.round_up(depth.most, run) * width, tile.instruction.right, "panel")

    def decode(panel: Size) -> None:
        own = Span(columns.axis, columns.start + panel * width, width)
        for k, row in panel_rows(origin, value, depth, own, tile):
            for at, vector in enumerate(row):
                b.store(buffer, _in_panel(0, tile, k, at * tile.lanes) + lane, vector)

    return Panels(buffer, lambda panel: 0, read, decode)


def panels_of(
    origin: Point, value: Value, depth: Span, columns: Span, tile: RegisterTile
) -> Panels:
    is_packed = comes_from_panels(origin.frame.kernel, value, tile, depth.axis, columns.axis)
    return (_packed_weights if is_packed else in_scratch)(origin, value, depth, columns, tile)


def in_scratch(
    origin: Point, value: Value, depth: Span, columns: Span, tile: RegisterTile
) -> Panels:
    """All the panels, packed now."""
    b, kernel, width = origin.frame.b, origin.frame.kernel, tile.columns
    run = tile.instruction.depth
    # An extra row keeps the panels out of each other's sets.
    length = (sizes.round_up(depth.most, run) + run) * width
    buffer = b.alloc(
        sizes.ceildiv(columns.most, width) * length, tile.instruction.right, "packed_b"
    )
    panels, read = Panels(buffer, lambda panel: panel * length), plain_read(value)

    def place(k: Size, column: Size) -> Size:
        return _in_panel(column // width * length, tile, k, column % width)

    if read and kernel.stride(read, f"${columns.axis}") == 1 and tile.is_one_vector and run == 1:
        pack(origin, value, depth, columns, width, buffer, place, is_far=True)
        return panels
    # A partial panel is cleared first: stale bits could be subnormals, which are slow.
    for _ in b.when(columns.count % width - 1):
        for vector in b.range(sizes.round_up(depth.count, run) * tile.vectors, hint="zero"):
            at = columns.count // width * length + vector * tile.lanes + lane
            b.store(buffer, at, b.constant(0, buffer.element, tile.lanes))
    if run > 1:
        _interleave(origin, value, depth, columns, tile, buffer, place)
        return panels
    if not transposed_reads(kernel, value, depth.axis, columns.axis, tile.lanes):
        lanes = paired_lanes(kernel, value, tile, tile.lanes)
        pack(origin, value, depth, columns, lanes, buffer, place, is_far=True)
        return panels
    # Each column is a stream of its own, so a few are taken at a time, from end to end.
    side = min(tile.lanes, MAX_TILE)
    for strip in b.range(sizes.ceildiv(columns.count, side), hint="strip"):
        count = block_of(b, "strip", columns.count, side, strip, side)
        own = Span(columns.axis, columns.start + strip * side, count)
        first = b.let("first", place(0, strip * side))
        pack(origin, value, depth, own, side, buffer, partial(_in_panel, first, tile), is_far=True)
    return panels


def _in_panel(first: Size, tile: RegisterTile, k: Size, column: Size) -> Size:
    run = tile.instruction.depth
    return first + (k // run * tile.columns + column) * run + k % run


def _interleave(
    origin: Point,
    value: Value,
    depth: Span,
    columns: Span,
    tile: RegisterTile,
    buffer: Buffer,
    place: Callable[[Size, Size], Size],
) -> None:
    """As `pack`, where each run of rows is zipped in registers."""
    b, run = origin.frame.b, tile.instruction.depth

    def put(k: Size, column: Size, points: Sequence[Point]) -> None:
        rows = [point[value].convert(buffer.element).widened(point.lanes) for point in points]
        if len(rows) % run:  # those that a transposed tile leaves over
            for at, row in enumerate(rows):
                b.store(buffer, place(k + at, column) + lane * run, row)
            return
        for at in range(0, len(rows), run):
            b.store(
                buffer, place(k + at, column) + lane, as_run(rows[at : at + run], tile.instruction)
            )

    for _ in b.when(depth.count % run - 1):  # zeros complete the last run
        for vector in b.range(sizes.ceildiv(columns.count, tile.lanes), hint="zero"):
            at = place(depth.count // run * run, vector * tile.lanes) + lane
            b.store(buffer, at, b.constant(0, buffer.element, tile.lanes * run))
    sweep(origin, value, depth, columns, tile.lanes, put, unroll=run)
