"""A left operand that the register tile reads in place, although its depth counts several axes.

In a convolution's filter gradient, A[m, k] is the pixel that tap m sees from window k. Packing
would copy each pixel once for every tap, and for only a few columns. But the offset is a sum,

    A[m, k] = image[where row m lies in any window + where window k starts]

so the first term stays in a register while a tile runs, and the second comes from a table.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import Span
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64

from .panels import plain_read


def tabulated_read(
    kernel: Kernel, a: Value, tile: RegisterTile, rows: str, depth: str
) -> Op | None:
    """The read that `a` is, if its depth divides, and no stretch of that is contiguous."""
    read, m, k = plain_read(a), f"${rows}", f"${depth}"
    if not read or tile.instruction.depth > 1 or a.tensor.element is not tile.instruction.left:
        return None
    if kernel.positions_in(read) or (period := kernel.period([read], k)) is None:
        return None
    terms = (sizes.from_terms(dict([x])) for x in sizes.terms(kernel.accesses[read].offset))
    is_sum = not any({m, k} <= sizes.names(term) for term in terms)
    is_strided = kernel.in_runs(k, period, "$run").stride(read, k) not in (0, 1, None)
    return read if is_sum and is_strided else None


def through_table(origin: Point, read: Op, rows: Span, depth: Span) -> Callable[[Size, Size], Var]:
    """A's element at (row, k) in a block."""
    b, image = origin.frame.b, origin.frame.inputs[read.operands[0]]

    def offset(row: Size, k: Size) -> Size:
        return origin.at(**{rows.axis: row, depth.axis: k}).access(read)[0]

    table = b.alloc(depth.most, I64, "steps")
    for k in b.range(depth.count, hint="k"):
        b.store(table, k, b.index(offset(0, depth.start + k) - offset(0, 0)))

    @functools.lru_cache(maxsize=1)  # a tile asks for all its rows before its next step
    def step(k: Size) -> Size:
        return b.let("step", b.load(table, k), None)

    return lambda row, k: b.load(image, offset(rows.start + row, 0) + step(k))
