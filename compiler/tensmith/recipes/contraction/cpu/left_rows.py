"""A contraction's left operand, whose elements the register tile broadcasts one by one."""

from __future__ import annotations

from collections.abc import Callable

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import MAX_TILE, Span
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var, run_from
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size

from .panels import pack, paired_lanes, plain_read

# So many panels of B repay a copy of A.
PANELS_PER_COPY = 4


def is_worth_packing(
    kernel: Kernel, a: Value, tile: RegisterTile, rows: str, depth: str, columns: str
) -> bool:
    read = plain_read(a)
    if (
        read is None
        or kernel.stride(read, f"${depth}") != 1
        or a.tensor.element is not tile.instruction.left
    ):
        return True
    if isinstance(kernel.stride(read, f"${rows}"), int):
        return False
    # Rows at an unknown distance cost the inner loop an addition each.
    return sizes.limit(kernel.extents[f"${columns}"]) > PANELS_PER_COPY * tile.columns


def rows_of(
    origin: Point, value: Value, rows: Span, depth: Span, tile: RegisterTile, packed: bool
) -> Callable[[Size, Size], Var]:
    """A's run of elements from (row, k) in a block."""
    b, run, lanes = origin.frame.b, tile.instruction.depth, tile.word_lanes
    kernel = origin.frame.kernel
    if not packed:
        return lambda row, k: origin.at(
            **{rows.axis: rows.start + row, depth.axis: run_from(depth.start + k, run)}
        ).vector(run)[value]
    side = min(lanes, MAX_TILE)
    strides = {kernel.stride(read, f"${rows.axis}", side) for read in kernel.reads(value)}
    if run == 1 and strides - {0} == {1} and value.tensor.element is tile.instruction.left:
        return _rows_side_by_side(origin, value, rows, depth, side)
    lanes = paired_lanes(kernel, value, tile, lanes)
    pitch = sizes.round_up(depth.most, lanes)
    # A row's last vector may reach into the next row, which is packed after it.
    buffer = b.alloc(rows.most * pitch + lanes, tile.instruction.left, "packed_a")
    pack(origin, value, rows, depth, lanes, buffer, lambda row, k: row * pitch + k, aligned=False)
    return lambda row, k: b.load(buffer, run_from(row * pitch + k, run), run)


def _rows_side_by_side(
    origin: Point, value: Value, rows: Span, depth: Span, side: int
) -> Callable[[Size, Size], Var]:
    """The tile broadcasts A's elements one by one, so a transposed A can stay so, in panels."""
    b, kernel = origin.frame.b, origin.frame.kernel
    skipped: Size = 0
    if kernel.period(kernel.cone(value), f"${rows.axis}") is not None:
        # A vector must lie in one run of memory and in one panel, so both count from row 0.
        start = side * b.let("first_panel", rows.start // side)
        skipped = b.let("skipped", rows.start - start, 0, side - 1)
        rows = Span(rows.axis, start, rows.count + skipped, rows.most + side - 1)
    length = (depth.most + b.target.line_bytes // side) * side
    buffer = b.alloc(sizes.ceildiv(rows.most, side) * length, value.tensor.element, "packed_a")

    def place(k: Size, row: Size) -> Size:
        return row // side * length + k * side + row % side

    pack(origin, value, depth, rows, side, buffer, place)
    return lambda row, k: b.load(buffer, place(k, row + skipped))
