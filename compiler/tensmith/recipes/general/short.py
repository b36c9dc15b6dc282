"""Where inner axes are too short for a special recipe's vectors, the general one takes over."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid
from tensmith.targets import Cpu
from tensmith_dialect.sizes import Size

from .columns import best_columns, kept_in, shares_columns
from .cpu import lower_nest, schedule_for
from .nest import Nest
from .versions import either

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
    """`lower`, unless no length is above `longest` and none of `more` is negative."""

    def in_general() -> Grid:
        assert isinstance(frame.b.target, Cpu)
        nest = Nest(frame.kernel, keeps=True, longest=longest)
        return lower_nest(frame, nest, schedule_for(nest, frame.b.target))

    where = [*(longest - length for length in lengths), *more]
    return either(frame.b, where, in_general, lower) if longest else lower()
