"""A map with rows of a few elements, such as coordinates, colours or the parts of complex numbers.

A vector along such a row is mostly empty. So vectors run down each of the columns, and shuffles zip
them for the store. A column is a constant there, which decides a concat's or a pad's conditions.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.interior import interior
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.tasks import deal_blocks
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, is_power_of_two
from tensmith.loop.builder import Var, is_shuffled, lane
from tensmith.recipes.points import within
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.sizes import Size

# Each column has its own code, and each vector of the result takes a shuffle for each.
MAX_COLUMNS = 8
# Cycles for an element of a gather, for a step of a loop, and for an access's mask.
_GATHERED, _STEP, _MASKED = 4, 2, 1


def _cycles(kernel: Kernel, ops: Sequence[Op], axis: str, filled: int) -> int:
    """For a vector of so many elements along an axis."""
    lanes = 1 << (filled - 1).bit_length()

    def of(op: Op) -> int:
        if op.name != "kernel.read" or kernel.is_dense(op, axis, lanes):
            return op_cycles(op)
        step = kernel.stride(op, axis, lanes)
        return 3 * sizes.limit(step or 0) if is_shuffled(step, lanes) else _GATHERED * filled

    return sum(of(op) for op in ops if kernel.depends[op])


def gains_by_zipping(kernel: Kernel, lanes: int) -> bool:
    """Of a kernel with planes `$g`, rows `$r` and a fixed number of columns `$c`."""
    _, height, width = map(sizes.limit, kernel.extents.values())
    for write in kernel.writes:
        strides = [kernel.stride(write, axis) for axis in ("$r", "$c")]
        if strides != [width, 1] or kernel.accesses[write].where:
            return False
    inside, every = interior(kernel, "$r").kernel, kernel.cone(kernel.written)
    columns = (inside.cone(kernel.written, (), inside.decided({"$c": c})) for c in range(width))
    shuffles = (width - 1) * len(kernel.writes)
    zipped = _STEP + sum(_cycles(inside, ops, "$r", lanes) + shuffles for ops in columns)
    accesses = sum(op.name == "kernel.read" for op in every) + len(kernel.writes)
    masks = 0 if is_power_of_two(width) else _MASKED * accesses
    return zipped < min(height, lanes) * (_STEP + masks + _cycles(kernel, every, "$c", width))


def lower_zipped(frame: Frame, lanes: int, task_elements: int) -> Grid:
    b, kernel = frame.b, frame.kernel
    planes, height, width = kernel.extents.values()
    assert isinstance(width, int)
    per_task = -(-task_elements // width)
    grid, _, outer, rows = deal_blocks(b, 1, ("g", planes, 1), ("r", height, lanes), per_task)
    inside = interior(kernel, "$r")
    for g in b.range(outer.count, hint="g"):
        for vector in b.range(sizes.ceildiv(rows.count, lanes), hint="v"):
            row, left = rows.start + vector * lanes, rows.count - vector * lanes
            first = frame.at(g=outer.start + g, r=row)
            clear = (
                ()
                if inside.kernel.accesses == kernel.accesses
                else (row - inside.start, inside.stop - lanes - row)
            )
            for is_plain in b.branch(b.holds(left - lanes, *clear)):
                _write(
                    within(first, inside.kernel) if is_plain else first,
                    lanes,
                    None if is_plain else left,
                )
    return grid


def _write(first: Point, lanes: int, left: Size | None) -> None:
    """A vector's worth of rows, or as many as are `left`."""
    frame, kernel, width = (
        first.frame,
        first.frame.kernel,
        sizes.limit(first.frame.kernel.extents["$c"]),
    )
    down = first.at(r=first.names["$r"] + lane).vector(
        lanes, () if left is None else (left - 1 - lane,)
    )
    columns = [down.at(c=c) for c in range(width)]
    # A write may replace what another one reads, so all values come first.
    values = [[point[x].widened(lanes) for point in columns] for x in kernel.written]
    for write, parts in zip(kernel.full_writes, values, strict=True):
        output, at = frame.outputs[kernel.touched[write]], first.at(c=0).destination(write)
        for start in range(0, width * lanes, lanes):
            where = () if left is None else (width * left - 1 - start - lane,)
            frame.b.store(output, at + start + lane, _zipped(parts, start), where=where)


def _zipped(columns: Sequence[Var], start: int) -> Var:
    """One vector's worth of the rows, from an element on."""
    b, lanes = columns[0].b, columns[0].lanes
    places = [divmod(start + n, len(columns)) for n in range(lanes)]
    zipped, held = columns[0], [row for row, _ in places]
    for number, column in enumerate(columns[1:], 1):
        picks = (lanes + row if own == number else held[n] for n, (row, own) in enumerate(places))
        zipped, held = b.shuffle(zipped, column, picks), [*range(lanes)]
    return zipped
