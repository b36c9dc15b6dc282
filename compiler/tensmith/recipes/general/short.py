"""Where inner axes are too short for a special recipe's vectors, the general one takes over."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.fixed_order import UNROLLED_LENGTH
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size

from .columns import best_columns, kept_in, shares_columns
from .cpu import lower_nest, schedule_for
from .nest import Nest, lengths_of_row
from .versions import either

# Rows up to this length are worth turning, and up to that if every row of a task meets them.
_TURNED_ROW, _SHARED_ROW = 24, 128
# Rows that are written too pay for a scatter of each element.
_SCATTERED_ROW = 6
_FEWEST_COLUMNS = 3


def longest_short_row(kernel: Kernel, target: Cpu) -> int:
    """Up to which length a reduction's rows are better turned to lie side by side, or 0."""
    length = kernel.count(kernel.summed)
    # A strip turns the rows that it writes, if it knows their length.
    most = 0 if kernel.writes_summed_axes else _SHARED_ROW
    if not kernel.row_axes() or (isinstance(length, int) and length > most):
        return 0
    nest = Nest(kernel, keeps=True, longest=_TURNED_ROW)
    schedule = schedule_for(nest, target)
    columns = best_columns(nest, schedule.lanes)
    if not schedule.across_rows or not kept_in(nest, columns, schedule.lanes):
        return 0
    if kernel.writes_summed_axes:
        return _SCATTERED_ROW
    longest = _SHARED_ROW if shares_columns(nest, columns, schedule.lanes) else _TURNED_ROW
    return 0 if isinstance(length, int) and length > longest else longest


def unless_short_rows(frame: Frame, longest: int, lower: Callable[[], Grid]) -> Grid:
    """`unless_short` for a reduction."""
    more = _gains(frame, longest) if longest else ()
    undecided = [x for x in more if not frame.b.ranges.nonnegative(x)]
    return unless_short(frame, lengths_of_row(frame.kernel), longest, lower, *undecided)


def _gains(frame: Frame, longest: int) -> Iterator[Size]:
    """None of these is negative if turning pays. Where the same few columns come again in each of
    many rows, vectors along them stay part empty, and vectors along the sum may be fuller."""
    kernel, nest = frame.kernel, Nest(frame.kernel, keeps=True, longest=longest)
    assert isinstance(frame.b.target, Cpu)
    length, lanes = kernel.count(kernel.summed), schedule_for(nest, frame.b.target).lanes
    columns = best_columns(nest, lanes)
    if rows := [axis for axis in nest.parallel if axis not in columns]:
        yield sizes.maximum(kernel.count(columns), UNROLLED_LENGTH) - length
        if not isinstance(length, int):
            yield kernel.count(columns) - _FEWEST_COLUMNS
        if shares_columns(nest, columns, lanes):
            yield _TURNED_ROW * sizes.maximum(kernel.count(rows), 1) - length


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
