"""A choice between two computations becomes a `graph.if`, unless the import can make it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, TensorType

from .contents import DataDependent, is_small
from .forms import Passed, common_form, flattened, rebuilt
from .graph import MAX_DISPUTES, Disputed, Graph
from .lists import Mismatch, Pattern
from .source import Undecided, Unsupported

Side: TypeAlias = Callable[[], Sequence[Passed]]
DIFFERENT_STEPS = "its steps need different graphs"


@dataclass(frozen=True)
class _Built:
    ops: list[Op]
    results: Sequence[Passed] | CompileError


def branch(g: Graph, condition: Value, yes: Side, no: Side) -> Sequence[Passed]:
    """Where no one graph holds both sides, it is built for one, and a guard notices the other."""
    if g.obstacle(condition):
        cause = g.cause_of(condition)
        if cause and not cause.inputs and g.late.keys().isdisjoint(cause.names):
            if (results := _if_alike(g, condition, yes, no)) is not None:
                return results
        else:
            try:
                return _both(g, condition, yes, no)
            except Mismatch:
                if g.is_repeated:  # a guard would hold every step to one side
                    return yes() if g.answer(g.size_in(g.to(condition, I64)) - 1) else no()
    return yes() if g.holds(condition) else no()


def forked(g: Graph, build: Side) -> Sequence[Passed]:
    """A whole region. If it comes to a dispute, it is built again for each answer, in the two sides
    of a `graph.if`. What came before stays, and lends them its sizes."""
    try:
        return build()
    except Disputed as dispute:
        slack = dispute.slack
    if len(g.answers) == MAX_DISPUTES:
        raise DataDependent(DIFFERENT_STEPS)

    def side(answer: bool) -> Sequence[Passed]:
        g.answers[slack] = answer
        try:
            return forked(g, build)
        finally:
            del g.answers[slack]

    try:
        condition = g.compare(g.size(slack), 0, kind="ge")
        return _both(g, condition, partial(side, True), partial(side, False))
    except Mismatch as mismatch:
        raise DataDependent(mismatch.message) from None


def _build(g: Graph, side: Side) -> _Built:
    """A side with a fault keeps its guards, under which alone it has that fault."""
    guessed = len(g.deciding)
    with g.nested() as ops, g.optionally():
        try:
            return _Built(ops, forked(g, side))
        except (Unsupported, DataDependent):
            raise
        except CompileError as error:
            g.reconsider(guessed)
            return _Built(ops, error)
        finally:
            del g.deciding[guessed:]


def _if_alike(g: Graph, condition: Value, yes: Side, no: Side) -> Sequence[Passed] | None:
    """A guard on sizes costs nothing at run time. So both sides are kept only if the ops after
    them lose nothing by it: neither a size, nor the contents of a shape."""
    try:
        sides = [_build(g, side) for side in (yes, no)]
    except (Undecided, CompileError):
        return None
    first, second = (side.results for side in sides)
    if isinstance(first, CompileError) or isinstance(second, CompileError):
        return None
    for a, b in zip(first, second, strict=True):
        if not (isinstance(a, Value) and isinstance(b, Value) and a.type == b.type):
            return None
        if is_small(a.tensor) and not a.tensor.element.is_float:
            return None
    return _joined(g, condition, [side.ops for side in sides], [first, second], set())


def _both(g: Graph, condition: Value, yes: Side, no: Side) -> Sequence[Passed]:
    outer = set(g.late)
    sides = [_build(g, side) for side in (yes, no)]
    ops = [side.ops for side in sides]
    match [side.results for side in sides]:
        case [CompileError() as error, CompileError()]:
            raise error
        case [CompileError() as error, _]:
            return _only(g, condition, ops[0], error, no)
        case [_, CompileError() as error]:
            return _only(g, g.not_(condition), ops[1], error, yes)
    results = [side.results for side in sides if not isinstance(side.results, CompileError)]
    return _joined(g, condition, ops, results, g.late.keys() - outer)


def _only(
    g: Graph, fails: Value, ops: list[Op], error: CompileError, side: Side
) -> Sequence[Passed]:
    """The side without a fault, after a check that the call does not take the other."""
    fail_if(g, fails, error.message, ops)
    return side()


def fail_if(g: Graph, fails: Value, reason: str, ops: Sequence[Op] = ()) -> None:
    """A call in which the flag is true runs `ops`, and then fails."""
    with g.nested() as failing:
        g.create(flow.FAIL, (), {"reason": reason})
    regions = [Block((), [*each, Op(flow.YIELD, (), {}, ())]) for each in ([*ops, *failing], [])]
    g.create(flow.IF, [fails], regions=regions)


def _joined(
    g: Graph,
    condition: Value,
    ops: Sequence[Sequence[Op]],
    results: Sequence[Sequence[Passed]],
    inner: set[str],
) -> Sequence[Passed]:
    if len(results[0]) != len(results[1]):
        raise CompileError("its branches must give equally many results")
    forms = [common_form(pair, inner) for pair in zip(*results, strict=True)]
    regions = []
    for own, items in zip(ops, results, strict=True):
        with g.nested() as ending:
            g.create(flow.YIELD, flattened(g, items, forms))
        regions.append(Block((), [*own, *ending]))
    # Axes that agree on each side take one name.
    names: dict[tuple[Size, Size], Size] = {}

    def common(a: Size, b: Size) -> Size:
        if a != b and (a, b) not in names:
            names[a, b] = g.late_size()
        return names.get((a, b), a)

    types = []
    for a, b in zip(*(region.ops[-1].operands for region in regions), strict=True):
        element = (Pattern.of(a) | Pattern.of(b)).element
        types.append(TensorType(tuple(map(common, a.tensor.shape, b.tensor.shape)), element))
    binds = {"binds": [sizes.as_atom(name) for name in names.values()]}
    return rebuilt(
        g.with_pinned(g.create(flow.IF, [condition], binds, types, regions).results), forms
    )
