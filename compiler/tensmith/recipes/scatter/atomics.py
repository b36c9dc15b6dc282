"""Scatters whose result no order can change: each thread joins its updates to their cells at once.

Where the result is small, as a histogram is, all threads would wait for the same few cells. Each
block then fills a table of its own in shared memory, and joins that to the result.
"""

from __future__ import annotations

from tensmith.kernel.gpu.threads import barrier, gpu_of, shared_out
from tensmith.kernel.recipe import Grid
from tensmith.loop.builder import Buffer, Var
from tensmith.targets.description import KIB
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.ops.reductions.reduction import JOINS, identity
from tensmith_dialect.sizes import Size

from .operands import Scatter

# Every GPU has this much, and most have it for each of the blocks that share a multiprocessor.
_TABLE_BYTES = 16 * KIB
_RESIDENT_BLOCKS = 4
# A table costs a store, a load and an atomic for each cell, and so needs as many updates.
_UPDATES_PER_CELL = 3


def in_any_order(s: Scatter, threads: int) -> Grid:
    b, shape, kind = s.tensors.frame.b, (s.batch, s.count, s.width), s.tensors.op["kind"]
    element, items, cells = s.result.element, sizes.product(shape), s.batch * s.rows * s.width
    join, capacity = _join_floats if element.is_float else _atomic, _TABLE_BYTES // element.bytes
    most = _RESIDENT_BLOCKS * gpu_of(b).multiprocessors
    blocks = sizes.minimum(sizes.ceildiv(items, threads), most)
    (block,), (thread,) = b.split(TASK, block=blocks), b.split(THREAD, item=threads)

    def spread(into: Buffer) -> None:
        # If the grid has fewer blocks than `most`, each thread has one step.
        for item in shared_out(b, items, block * threads + thread, most * threads):
            matrix, number, column = b.digits(item, shape)
            row = b.let("row", s.row(matrix, number), 0, s.rows - 1)
            join(kind, into, s.offset(matrix, row, column), s.update(matrix, number, column))

    def through_table() -> None:
        table = b.alloc(min(sizes.limit(cells), capacity), element, "table", "shared")
        nothing = identity(next(name for name, x in JOINS.items() if x == kind), element)
        for cell in shared_out(b, cells, thread, threads):
            b.store(table, cell, b.constant(nothing, element))
        barrier(b)
        spread(table)
        barrier(b)
        for cell in shared_out(b, cells, thread, threads):
            total = b.load(table, cell)
            for is_touched in b.branch(total.ne(nothing)):
                if is_touched:
                    join(kind, s.result, cell, total)

    needs = (capacity - cells, items - _UPDATES_PER_CELL * cells * blocks)
    is_ruled_out = any(b.ranges.nonnegative(-1 - need) for need in needs)
    for is_private in [False] if is_ruled_out else b.branch(b.holds(*needs)):
        if is_private:
            through_table()
        else:
            spread(s.result)
    return Grid(blocks, threads)


def _atomic(kind: str, buffer: Buffer, at: Size, x: Var) -> Var:
    return x.b.effect("atomic", (buffer, x), x.element, at=x.b.ranges.simplify(at), kind=kind)[0]


def _join_floats(kind: str, buffer: Buffer, at: Size, x: Var) -> None:
    """A float with its sign clear is ordered among all others as a signed integer is, and one with
    its sign set as an unsigned one is, backwards. That puts -0 below +0, and NaNs at both ends. So
    an update's NaN gets the sign that wins, and whoever displaces another NaN brings one back."""
    b, element = x.b, x.element
    signed, unsigned = element.signed, element.unsigned
    opposite, winner = ("min", signed.limits[1]) if kind == "max" else ("max", -1)

    def join(bits: Var, is_negative: bool) -> Var:
        how, type = (opposite, unsigned) if is_negative else (kind, signed)
        return _atomic(how, buffer, at, bits.bitcast(type))

    bits, old = b.select(x.ne(x), winner, x.bitcast(signed)), list[Var]()
    for is_negative in b.branch(bits < 0, old):
        old[:] = [join(bits, is_negative).bitcast(element)]
    for was_nan in b.branch(old[0].ne(old[0])):
        if was_nan:
            join(bits.like(winner), winner < 0)
