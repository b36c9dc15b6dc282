"""A loop becomes a `graph.for` or a `graph.while`, if one body serves all its steps.

The body is imported again until its types settle: an axis that a step changes gets a size that the
loop binds. The rows that steps give, and what they only append to a carried tensor, are written to
a stack in place, so that a loop's copying grows in step with its length.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, TensorType
from tensmith_dialect.verifier import size_names_in
from tensmith_dialect.views import resized

from . import lists
from .branches import DIFFERENT_STEPS, forked
from .contents import DataDependent
from .forms import Form, Passed, common_form, flattened, form_of, rebuilt
from .graph import Graph
from .lists import Mismatch, Pattern, Tensors
from .source import Undecided


class Outcome(NamedTuple):
    """Of a step; or of a loop, with its stacks for rows."""

    carried: Sequence[Passed]
    rows: Sequence[Value] = ()
    goes_on: Value | None = None  # a flag, unless it always does


# From its number and what it carries.
Step: TypeAlias = Callable[[Value, Sequence[Passed]], Outcome]


@dataclass(frozen=True)
class _Body:
    """A step that takes and gives only tensors."""

    number: Value
    start: Sequence[Value]
    carried: Sequence[Value]
    ops: Sequence[Op]
    following: Sequence[Value]
    rows: Sequence[Value]
    goes_on: Value | None
    inner: set[str]  # the sizes that may change from step to step

    @property
    def binds(self) -> list[str]:
        return sorted(sizes.names_of(n for x in self.carried for n in x.tensor.shape) & self.inner)

    def varies(self, x: Value) -> bool:
        return not self.inner.isdisjoint(sizes.names_of(x.tensor.shape))


def loop(g: Graph, limit: Size | None, start: Outcome, step: Step) -> Outcome:
    """At most `limit` steps, for as long as the last outcome goes on.

    The first step stands apart if it changes a rank. All do if their graphs differ.
    """
    start = start._replace(goes_on=start.goes_on and _unless_true(g, start.goes_on))
    step = partial(_forked_step, g, step)
    if limit != 1 or start.goes_on:
        try:
            return _looped(g, limit, start, step)
        except Mismatch:
            pass
        except DataDependent:
            return _unrolled(g, limit, start, step)
    enters = (limit is None or g.at_least(limit, 1, True)) and _goes_on(g, start, g.holds)
    if not enters or limit == 1:
        return _unrolled(g, int(enters), start._replace(goes_on=None), step)
    with g.in_step(zero := g.size(0)):
        first = step(zero, start.carried)

    def later(number: Value, carried: Sequence[Passed]) -> Outcome:
        return step(g.add(number, 1), carried)

    rest = None if limit is None else limit - 1
    try:
        end = _looped(g, rest, first, later, skipped=1)
    except (Mismatch, DataDependent):
        return _unrolled(g, limit, start, step)
    pairs = zip(first.rows, end.rows, strict=True)
    return end._replace(rows=[g.concat(g.unsqueeze(a, axes=[0]), b, axis=0) for a, b in pairs])


def _forked_step(g: Graph, step: Step, number: Value, carried: Sequence[Passed]) -> Outcome:
    def results() -> Sequence[Passed]:
        outcome = step(number, carried)
        return [outcome.goes_on, *outcome.carried, *outcome.rows]

    goes_on, *rest = forked(g, results)
    rows = [x for x in rest[len(carried) :] if isinstance(x, Value)]
    return Outcome(rest[: len(carried)], rows, goes_on if isinstance(goes_on, Value) else None)


def _goes_on(g: Graph, outcome: Outcome, holds: Callable[[Value], bool]) -> bool:
    return outcome.goes_on is None or holds(outcome.goes_on)


def _takes_a_step(g: Graph, flag: Value) -> bool:
    """Where data decides, the graph ends the loop here until a call has gone further."""
    if isinstance(g.obstacle(flag), DataDependent) and not g.is_repeated:
        return g.at_least(g.size_in(g.to(flag, I64)), 1, False)
    return bool(g.numbers_in(flag)[0])


def _unrolled(g: Graph, limit: Size | None, last: Outcome, step: Step) -> Outcome:
    rows: list[Sequence[Value]] = []
    for at in itertools.count():
        if at == limit or not _goes_on(g, last, lambda flag: _takes_a_step(g, flag)):
            break
        if limit is not None and at >= g.number(limit):
            break
        with g.in_step(number := g.size(at)):
            last = step(number, last.carried)
        rows.append(last.rows)
    if rows:
        return Outcome(
            last.carried, [lists.stacked(g, Tensors(x)) for x in zip(*rows, strict=True)]
        )
    outer = set(g.late)
    with g.nested(), g.optionally():
        unused = [row.tensor for row in step(g.size(0), last.carried).rows]
    hidden = dict.fromkeys(g.late.keys() - outer, 0)
    empty = (
        type.substitute(hidden).with_shape((0, *type.substitute(hidden).shape)) for type in unused
    )
    return Outcome(last.carried, [g.filled(0, type) for type in empty])


def _looped(g: Graph, limit: Size | None, start: Outcome, step: Step, skipped: int = 0) -> Outcome:
    body, forms = _traced(g, start.carried, step, skipped)
    if any(map(body.varies, body.rows)):
        return _with_rows_in_lists(g, limit, start, step, len(body.rows), skipped)
    count, appended = len(body.rows), _appended(body)
    plain = _without(body, appended)
    enters = start.goes_on and _unless_true(g, start.goes_on)
    if limit is None or enters or body.goes_on:
        ends, stacks = _while(g, limit, enters, plain)
    else:
        ends, stacks = _for(g, limit, plain)
    for (at, join), stack in zip(appended.items(), stacks[count:], strict=True):
        axis = join["axis"] % body.start[at].tensor.rank
        ends.insert(at, g.concat(body.start[at], lists.merged(g, stack, axis), axis=axis))
    return Outcome(rebuilt(g.with_pinned(ends), forms), g.with_pinned(stacks[:count]))


def _with_rows_in_lists(
    g: Graph, limit: Size | None, start: Outcome, step: Step, count: int, skipped: int
) -> Outcome:
    """Only a step gives their shape, so no stack can be made ahead."""

    def append(number: Value, carried: Sequence[Passed]) -> Outcome:
        outcome = step(number, carried[:-count])
        pairs = zip(_lists_in(carried[-count:]), outcome.rows, strict=True)
        longer = (lists.joined(g, rows, Tensors((row,))) for rows, row in pairs)
        return Outcome([*outcome.carried, *longer], (), outcome.goes_on)

    begun = start._replace(carried=[*start.carried, *[Tensors(())] * count])
    ends = _looped(g, limit, begun, append, skipped).carried
    return Outcome(ends[:-count], [lists.stacked(g, rows) for rows in _lists_in(ends[-count:])])


def _lists_in(items: Sequence[Passed]) -> list[lists.TensorList]:
    return [x for x in items if isinstance(x, lists.TensorList)]


def _unless_true(g: Graph, flag: Value) -> Value | None:
    return None if g.constant_in(flag) else flag


# One body for all steps


def _traced(
    g: Graph, initial: Sequence[Passed], step: Step, skipped: int
) -> tuple[_Body, list[Form]]:
    forms = [*map(form_of, initial)]
    types: list[TensorType] | None = None
    inner = set[str]()
    while True:
        start = flattened(g, initial, forms)
        types, outer = types or [x.tensor for x in start], g.late.keys() - inner
        number, carried = Value(flow.COUNT), [*map(Value, types)]
        g.counters.add(number)
        with g.nested() as ops, g.in_step(g.add(number, skipped) if skipped else number):
            items = rebuilt(carried, forms)
            try:
                outcome = step(number, items)
            except Undecided as undecided:
                if undecided.names.isdisjoint(g.late.keys() - outer):
                    raise
                raise DataDependent(DIFFERENT_STEPS) from None
            inner = g.late.keys() - outer
            wider = [common_form(pair, inner) for pair in zip(items, outcome.carried, strict=True)]
            if wider != forms:
                forms, types = wider, None
                continue
            following = flattened(g, outcome.carried, forms)
            goes_on = outcome.goes_on and _unless_true(g, outcome.goes_on)
        body = _Body(number, start, carried, ops, following, outcome.rows, goes_on, inner)
        if (types := _widened(g, body)) is None:
            return body, forms
        inner = g.late.keys() - outer


def _widened(g: Graph, body: _Body) -> list[TensorType] | None:
    """The types to carry next, unless those of the body do. Axes that have agreed in every step so
    far share a name."""
    bound, names = body.binds, dict[tuple[Size, Size], Size]()

    def next_size(now: Size, then: Size) -> Size:
        if now == then and str(now) not in bound:
            return now
        if (now, then) not in names:
            is_free = str(now) in bound and now not in names.values()
            names[now, then] = now if is_free else g.late_size()
        return names[now, then]

    types = []
    for a, b in zip(body.carried, body.following, strict=True):
        element = (Pattern.of(a) | Pattern.of(b)).element
        types.append(TensorType(tuple(map(next_size, a.tensor.shape, b.tensor.shape)), element))
    return None if types == [x.type for x in body.carried] else types


def _appended(body: _Body) -> dict[int, Op]:
    """The carried tensors that a step only makes longer, each with the concat that does."""
    ops = [*Block((), body.ops).walk()]
    uses = Counter([*(x for op in ops for x in op.operands), *body.following, *body.rows])
    mentions = Counter(name for op in ops for name in size_names_in(op))
    mentions.update(name for x in body.carried for name in sizes.names_of(x.tensor.shape))
    found = {}
    for at, (x, longer) in enumerate(zip(body.carried, body.following, strict=True)):
        if (op := longer.op) and op.name == "graph.concat" and op.operands[:-1] == (x,):
            names = sizes.names_of(x.tensor.shape) & body.inner
            is_alone = uses[x] == uses[longer] == 1 and all(mentions[n] == 2 for n in names)
            if is_alone and op in body.ops and not body.varies(op.operands[1]):
                found[at] = op
    return found


def _without(body: _Body, appended: dict[int, Op]) -> _Body:
    """What it appends become its last rows."""

    def kept(values: Sequence[Value]) -> list[Value]:
        return [x for at, x in enumerate(values) if at not in appended]

    return replace(
        body,
        start=kept(body.start),
        carried=kept(body.carried),
        following=kept(body.following),
        ops=[op for op in body.ops if op not in appended.values()],
        rows=[*body.rows, *(op.operands[1] for op in appended.values())],
    )


# The ops. Each gives the carried tensors at the end, and the stacks.


def _stack_types(body: _Body, length: Size) -> list[TensorType]:
    return [row.tensor.with_shape((length, *row.tensor.shape)) for row in body.rows]


def _written(g: Graph, body: _Body, stacks: Sequence[Value]) -> list[Value]:
    pairs = zip(stacks, body.rows, strict=True)
    return [g.dynamic_update(x, g.unsqueeze(row, axes=[0]), body.number) for x, row in pairs]


def _for(g: Graph, count: Size, body: _Body) -> tuple[list[Value], list[Value]]:
    if body.rows and not g.is_late(count) and not g.at_least(count, 1, True):
        count = 0  # no row fits
    stacks = [*map(Value, _stack_types(body, count))]
    empty = [g.filled(0, stack.tensor) for stack in stacks]
    if count == 0:
        return [*body.start], empty
    with g.nested() as ending:
        g.create(flow.YIELD, [*body.following, *_written(g, body, stacks)])
    region = Block([body.number, *body.carried, *stacks], [*body.ops, *ending])
    operands = [g.size(count), *body.start, *empty]
    ends = g.create(flow.FOR, operands, {"binds": body.binds}, regions=[region]).results
    return [*ends[: len(body.start)]], [*ends[len(body.start) :]]


def _while(
    g: Graph, limit: Size | None, enters: Value | None, body: _Body
) -> tuple[list[Value], list[Value]]:
    """With rows there are two loops. The inner one fills the stacks, and the outer doubles them."""
    start = [g.size(0), enters or g.literal(np.array(True)), *body.start]
    if not body.rows:
        return [*_steps(g, limit, body, start)[2:]], []
    room, names = g.late_size(), {name: g.late_size() for name in body.binds}
    state = [Value(flow.COUNT), Value(flow.FLAG)]
    state += [Value(x.tensor.substitute(names)) for x in body.carried]
    stacks = [*map(Value, _stack_types(body, room))]
    with g.nested() as ops:
        _ask(g, limit, *state[:2])
        longer = [resized(g, stack, 0, more := 2 * room + 4) for stack in stacks]
        most = more if limit is None else sizes.minimum(more, limit)
        g.create(flow.YIELD, _steps(g, most, body, state, longer))
    empty = [g.filled(0, type) for type in _stack_types(body, 0)]
    binds = {"binds": [*map(str, (room, *names.values()))]}
    outer = g.create(flow.WHILE, [*start, *empty], binds, regions=[Block([*state, *stacks], ops)])
    count = g.counted(outer.results[0])
    filled = [g.part(stack, 0, 0, count) for stack in outer.results[len(state) :]]
    return [*outer.results[2 : len(state)]], filled


def _ask(g: Graph, limit: Size | None, number: Value, flag: Value) -> None:
    if limit is not None:
        flag = g.and_(flag, g.compare(number, g.size(limit), kind="lt"))
    g.create(flow.CONDITION, [flag])


def _steps(
    g: Graph, limit: Size | None, body: _Body, start: Sequence[Value], given: Sequence[Value] = ()
) -> Sequence[Value]:
    """It carries the step's number, the flag, the body's tensors, and the `given` stacks."""
    flag, stacks = Value(flow.FLAG), [Value(stack.type) for stack in given]
    with g.nested() as ops:
        _ask(g, limit, body.number, flag)
        ops += body.ops
        counted = [g.add(body.number, 1), body.goes_on or flag]
        g.create(flow.YIELD, [*counted, *body.following, *_written(g, body, stacks)])
    region = Block([body.number, flag, *body.carried, *stacks], ops)
    return g.create(flow.WHILE, [*start, *given], {"binds": body.binds}, regions=[region]).results
