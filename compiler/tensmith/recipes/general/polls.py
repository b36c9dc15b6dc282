"""Lets Ctrl-C stop a kernel's loops. A launch on a GPU runs to its end.

A loop that may be long runs in stretches, and reports the work of each to `loop.poll`. The loop
over one stretch has no call in it, and so keeps its registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensmith.analysis.cost import work_in_step
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.sizes import Size

from .walk import Walk

# The steps and terms between two polls, each of which reads the clock: milliseconds, or less.
_PERIOD = 1 << 16


def _pace(walk: Walk, op: Op) -> tuple[Size, Size]:
    """The work of a step, and the steps of a stretch."""
    work = sizes.minimum(work_in_step(walk.frame.kernel, op), _PERIOD)
    work = walk.b.let("work", work, 1, _PERIOD)
    return work, walk.b.let("stretch", _PERIOD // work, 1, _PERIOD)


def in_stretches(walk: Walk, op: Op, steps: Size, carry: list[Var]) -> Iterator[Size]:
    """`LoopBuilder.range` for one of the kernel's loops."""
    b = walk.b
    if b.target.is_simt or sizes.at_most(steps * work_in_step(walk.frame.kernel, op), _PERIOD):
        yield from b.range(steps, carry=carry, hint="step")
        return
    work, length = _pace(walk, op)
    last = b.let("last", b.index(steps - 1), 0, steps - 1)  # rounding `steps` up could overflow
    for stretch in b.range(last // length + 1, carry=carry, hint="stretch"):
        first = b.let("first", b.index(stretch * length), 0, steps - 1)
        end = b.let("end", b.index(first + sizes.minimum(length, steps - first)), 1, steps)
        yield from b.range(end, first, carry=carry, hint="step")
        b.effect("poll", [b.index((end - first) * work)], period=_PERIOD)


def until_done(walk: Walk, op: Op, carry: list[Var]) -> Iterator[Callable[[Var], None]]:
    """`LoopBuilder.repeat` for one of the kernel's loops. `carry` begins with the step's number."""
    b = walk.b
    if b.target.is_simt:
        yield from b.repeat(carry)
        return
    work, length = map(b.index, _pace(walk, op))

    def ask(goes_on: Var) -> None:
        carry.append(goes_on)
        again(goes_on & (carry[0] < end))

    for resume in b.repeat(carry):
        first = carry[0]
        end = first + length
        carry.append(b.holds())  # whether the last step has asked for another
        for again in b.repeat(carry):  # noqa: B007
            carry.pop()
            yield ask
        goes_on = carry.pop()
        b.effect("poll", [(carry[0] - first) * work], period=_PERIOD)
        resume(goes_on)
