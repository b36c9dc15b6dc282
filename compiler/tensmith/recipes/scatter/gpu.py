"""Scatters. Without atomics, one thread applies all the updates of an element, in their order.

With sorted indices, a row's updates are one run. Each element of the updates then has a thread:
those of a run's first update go through the run, and the others leave at once. Otherwise each
column of each matrix has a thread. Neither way does the work grow with the number of rows.
"""

from __future__ import annotations

from tensmith.kernel.gpu.threads import BlockSchedule, grid_for, own_item
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size

from .atomics import in_any_order
from .operands import Scatter

# A long run waits for memory, so it has this many updates on their way at once.
_AHEAD = 8


def _apply_run(s: Scatter, matrix: Size, number: Size, column: Size) -> None:
    b, row = s.tensors.frame.b, s.row(matrix, number)
    at = s.offset(matrix, b.let("row", row, 0, s.rows - 1), column)

    def is_in_run(other: Size) -> Var:
        inside = sizes.maximum(sizes.minimum(other, s.count - 1), 0)
        return b.holds(other, s.count - 1 - other) & s.row(matrix, inside).eq(row)

    if s.replaces:
        for is_overwritten in b.branch(is_in_run(number + 1)):
            if not is_overwritten:
                b.store(s.result, at, s.update(matrix, number, column))
        return
    for is_taken in b.branch(is_in_run(number - 1)):
        if is_taken:
            continue
        state = [b.load(s.result, at), b.index(number)]
        for again in b.repeat(state):
            first = b.let("first", state[1], 0, s.count - 1)
            for is_long in b.branch(is_in_run(first + _AHEAD - 1), state):
                steps = _AHEAD if is_long else 1
                for update in [s.update(matrix, first + step, column) for step in range(steps)]:
                    state[0] = s.join(state[0], update)
                state[1] += steps
            again(is_in_run(b.let("next", state[1])))
        b.store(s.result, at, state[0])


def _apply_all(s: Scatter, matrix: Size, column: Size) -> None:
    b = s.tensors.frame.b
    for number in b.range(s.count, hint="number"):
        row = b.let("row", s.row(matrix, number), 0, s.rows - 1)
        s.join_at(s.offset(matrix, row, column), s.update(matrix, number, column))


def _lower(frame: Frame, schedule: BlockSchedule) -> Grid:
    b, s = frame.b, Scatter.of(Tensors(frame))
    if s.tensors.op["atomic"]:
        return in_any_order(s, schedule.threads)
    is_sorted = s.tensors.op["sorted"]
    shape = (s.batch, s.count if is_sorted else 1, s.width)
    for at in own_item(b, sizes.product(shape), schedule.threads):
        matrix, number, column = b.digits(at, shape)
        if is_sorted:
            _apply_run(s, matrix, number, column)
        else:
            _apply_all(s, matrix, column)
    return grid_for(sizes.product(shape), schedule.threads)


RECIPE = Recipe(lambda kernel, target: BlockSchedule(), _lower)
