"""Runs a counted loop backwards, in memory that grows as the square root of its steps.

The T steps are taken in segments of K. The forward pass keeps the state at the start of each
segment, which has C bytes. The backward pass runs a segment forward again, puts the R bytes that
each backward step reads on a tape, and then takes the segment's steps in reverse. That needs
C T / K + R K bytes, which is least at K = sqrt(T C / R).

So a loop whose steps each touch one row of a large state has long segments, and only a few copies
of that state. With a single segment the forward pass writes the tape, and nothing runs again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensmith_dialect import sizes
from tensmith_dialect.backward import filled
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I64
from tensmith_dialect.views import with_shape

from .copies import Renaming, free_values
from .counting import Step, bound_size, build_loop, size_value


def _stacks(b: Builder, length: Size, rows: Sequence[Value]) -> list[Value]:
    return [filled(b, x.tensor.with_shape((length, *x.tensor.shape))) for x in rows]


def _put(b: Builder, stacks: Sequence[Value], at: Value, rows: Sequence[Value]) -> list[Value]:
    return [
        b.graph("dynamic_update", stack, with_shape(b, row, (1, *stack.tensor.shape[1:])), at)
        for stack, row in zip(stacks, rows, strict=True)
    ]


def _rows(b: Builder, stacks: Sequence[Value], at: Value) -> list[Value]:
    return [
        with_shape(b, b.graph("dynamic_slice", x, at, size=1), x.tensor.shape[1:]) for x in stacks
    ]


def _segments(b: Builder, steps: Size, state: Size, taped: Size) -> tuple[Size, Size]:
    """The length of a segment, and how many there are. Neither is 0, since a row has to fit in its
    stack even where no step reads one. They decide no bit of the gradient."""
    if isinstance(steps, int) and isinstance(state, int) and isinstance(taped, int):
        length = max(1, min(steps, math.ceil(math.sqrt(steps * state / max(taped, 1)))))
        return length, max(1, -(-steps // length))
    t, c, r = (b.graph("cast", size_value(b, x), to=F32) for x in (steps, state, taped))
    best = b.graph("sqrt", b.graph("mul", t, b.graph("div", c, b.graph("max", r, 1))))
    last = size_value(b, steps - 1)
    more = bound_size(b, b.graph("min", b.graph("cast", best, to=I64), last), "segment")
    others = bound_size(b, b.graph("div", last, size_value(b, more + 1)), "segments")
    return more + 1, others + 1


class Checkpointed:
    """`backward` is a step over the cotangents. It has the number of `forward`, and reads some of
    its values. `plain` is `forward` without what only the backward step needs."""

    def __init__(
        self, b: Builder, count: Value, plain: Step, forward: Step, backward: Step, outer: Renaming
    ) -> None:
        self.b, self.count, self.outer = b, count, outer
        self.plain, self.forward, self.backward = plain, forward, backward
        own = {*forward.carried, *(x for op in forward.ops for x in op.results)}
        self.taped = [x for x in free_values(backward.ops) if x in own]
        self.state = forward.state_for(self.taped)
        self.length: Size = 0
        self.segments: Size = 1
        self.kept: Sequence[Value] = ()  # the checkpoints, or the tapes of the only segment

    def run_forward(self, initial: Sequence[Value]) -> Sequence[Value]:
        b, carried = self.b, len(initial)
        if not self.taped:
            return self._run_plain(None, self.count, initial)
        state = [initial[at] for at in self.state]
        held = (sizes.total(x.tensor.bytes for x in each) for each in (state, self.taped))
        self.length, self.segments = _segments(b, bound_size(b, self.count, "steps"), *held)

        def segment(number: Value, *given: Value) -> Sequence[Value]:
            stacks = _put(b, given[carried:], number, [given[at] for at in self.state])
            return *self._run_plain(*self._span(number), given[:carried]), *stacks

        if self.segments == 1:
            tapes = _stacks(b, self.length, self.taped)
            results = self._run_taping(self.forward, None, self.count, [*initial, *tapes])
        else:
            stacks = _stacks(b, self.segments, state)
            results = build_loop(b, size_value(b, self.segments), [*initial, *stacks], segment)
        self.kept = results[carried:]
        return results[:carried]

    def run_backward(self, cotangents: Sequence[Value]) -> Sequence[Value]:
        b, carried = self.b, len(cotangents)
        if self.segments == 1:
            return self._run_reversed(None, self.count, cotangents, self.kept)
        step = self.forward.only(self.state, self.taped)

        def segment(number: Value, *given: Value) -> Sequence[Value]:
            span = self._span(number)
            start = [*_rows(b, self.kept, number), *given[carried:]]
            tapes = self._run_taping(step, *span, start)[len(self.state) :]
            return *self._run_reversed(*span, given[:carried], tapes), *tapes

        initial = [*cotangents, *_stacks(b, self.length, self.taped)]
        return self._counting_down(size_value(b, self.segments), initial, segment)[:carried]

    def _span(self, segment: Value) -> tuple[Value, Value]:
        """Its first step, and how many it has."""
        b, length = self.b, size_value(self.b, self.length)
        first = b.graph("mul", segment, length)
        return first, b.graph("min", length, b.graph("sub", self.count, first))

    def _number(self, first: Value | None, at: Value) -> Value:
        return self.b.graph("add", first, at) if first else at

    def _counting_down(
        self, count: Value, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        b, last = self.b, self.b.graph("sub", count, 1)
        return build_loop(b, count, initial, lambda n, *x: step(b.graph("sub", last, n), *x))

    def _run_plain(
        self, first: Value | None, count: Value, initial: Sequence[Value]
    ) -> Sequence[Value]:
        def step(at: Value, *carried: Value) -> Sequence[Value]:
            made = self.plain.run(self.b, self.outer, self._number(first, at), carried)
            return made.all(self.plain.following)

        return build_loop(self.b, count, initial, step)

    def _run_taping(
        self, forward: Step, first: Value | None, count: Value, initial: Sequence[Value]
    ) -> Sequence[Value]:
        """It carries the step's tensors, and then the tapes."""
        b, carried = self.b, len(forward.carried)

        def step(at: Value, *given: Value) -> Sequence[Value]:
            made = forward.run(b, Renaming(), self._number(first, at), given[:carried])
            return *made.all(forward.following), *_put(b, given[carried:], at, made.all(self.taped))

        return build_loop(b, count, initial, step)

    def _run_reversed(
        self, first: Value | None, count: Value, initial: Sequence[Value], tapes: Sequence[Value]
    ) -> Sequence[Value]:
        def step(at: Value, *carried: Value) -> Sequence[Value]:
            read = Renaming(zip(self.taped, _rows(self.b, tapes, at), strict=True))
            made = self.backward.run(self.b, read, self._number(first, at), carried)
            return made.all(self.backward.following)

        return self._counting_down(count, initial, step)
