"""Where a special recipe's inner axes are too short for its vectors, the general one takes over."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size

from .columns import best_columns, kept_in, shares_columns
from .cpu import lower_nest, schedule_for
from .nest import Nest

# Rows up to this length are worth turning, and up to that if every row of a task meets them.
_TURNED_ROW, _SHARED_ROW = 24, 128


def longest_short_row(kernel: Kernel, target: Cpu) -> int:
    """Up to which length a reduction's rows are better turned to lie side by side, or 0."""
    length = kernel.count(kernel.summed)
    if (
        kernel.writes_summed_axes
        or not kernel.row_axes()
        or (isinstance(length, int) and length > _SHARED_ROW)
    ):
        return 0
    nest = Nest(kernel, keeps=True, longest=_TURNED_ROW)
    schedule = schedule_for(nest, target)
    columns = best_columns(nest, schedule.lanes)
    if not schedule.across_rows or not kept_in(nest, columns, schedule.lanes):
        return 0
    longest = _SHARED_ROW if shares_columns(nest, columns, schedule.lanes) else _TURNED_ROW
    return 0 if isinstance(length, int) and length > longest else longest


def unless_short(
    frame: Frame, lengths: Sequence[Size], longest: int, lower: Callable[[], Grid], *more: Size
) -> Grid:
    """`lower`, unless no length is above `longest` and none of `more` is negative. Where only the
    call tells, the kernel has the code for both."""
    b, grids = frame.b, dict[bool, Grid]()
    if not longest:
        return lower()
    assert isinstance(b.target, Cpu)
    nest, spare = (
        Nest(frame.kernel, keeps=True, longest=longest),
        [*(longest - n for n in lengths), *more],
    )
    if any(isinstance(x, int) and x < 0 for x in spare):
        return lower()
    for is_short in b.branch(b.holds(*spare)):
        grids[is_short] = (
            lower_nest(frame, nest, schedule_for(nest, b.target)) if is_short else lower()
        )
    if False not in grids:
        return grids[True]
    fits = sizes.product(sizes.minimum(sizes.maximum(x + 1, 0), 1) for x in spare)
    return Grid(sizes.maximum(fits * grids[True].tasks, (1 - fits) * grids[False].tasks))
