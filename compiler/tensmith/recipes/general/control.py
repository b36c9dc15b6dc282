"""A kernel's loops and branches, with what they carry in registers.

Where the lanes of a vector may go different ways, a region runs under a mask, and only if some lane
is live. The others keep their values, and neither load nor store.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from tensmith.loop.builder import Var
from tensmith.loop.complex import Complex, ComplexVar
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.types import I64

from .nest import Index
from .polls import in_stretches, until_done
from .walk import Instance, Walk


def party(walk: Walk, op: Op, index: Index) -> Hashable:
    """Points share a loop whose steps are the same at all of them."""
    return op if _is_uniform(walk, op) else walk.key(op, index)


def _is_uniform(walk: Walk, op: Op) -> bool:
    kernel = walk.frame.kernel
    if op.name != flow.REPEAT:
        return False
    varying = any(walk.nest.axes[let] for let in kernel.positions_in(op))
    return not varying and kernel.names_in(op).isdisjoint(kernel.extents)


def run(walk: Walk, instances: Sequence[Instance]) -> list[list[Var]]:
    (op, index), indices = instances[0], [index for _, index in instances]
    if _is_uniform(walk, op):
        return _repeat(walk, op, indices)
    return [_branch(walk, op, index) if op.name == flow.IF else _loop(walk, op, index)]


def _parts(values: Iterable[Var], lanes: int) -> list[Var]:
    """The loop dialect carries no complex numbers."""
    split = ((x.parts.real, x.parts.imag) if isinstance(x, ComplexVar) else (x,) for x in values)
    return [part.widened(lanes) for parts in split for part in parts]


def _joined(like: Sequence[Value], parts: Iterator[Var]) -> list[Var]:
    return [
        ComplexVar(Complex(next(parts), next(parts)))
        if x.tensor.element.is_complex
        else next(parts)
        for x in like
    ]


def _through(walk: Walk, ops: Sequence[Op], indices: Sequence[Index]) -> list[Var]:
    """Runs a part of a region, and gives the operands of its last op at each point."""
    *body, end = ops
    walk.in_order(body, indices)
    return walk.evaluate((value, index) for index in indices for value in end.operands)


def _masked(walk: Walk, live: Var) -> Walk:
    """An access takes its mask as a size, which is negative in the lanes that are left out."""
    if live.lanes == 1:
        return walk.inside()
    b = walk.b
    size = b.let("live", b.select(live, b.constant(0, I64), -1), -1, 0)
    return walk.vector(walk.lanes, (size,))


def _among_live(walk: Walk, condition: Var) -> Var:
    is_masked = condition.lanes > 1 and walk.tail
    return condition & walk.b.holds(*walk.tail, lanes=walk.lanes) if is_masked else condition


def _repeat(walk: Walk, op: Op, indices: Sequence[Index]) -> list[list[Var]]:
    b, (body,), lanes = walk.b, op.regions, walk.width(op, indices[0])
    steps = walk.point(op, indices[0]).access(op)[0]
    state = _parts((walk.value(x, index) for index in indices for x in op.operands), lanes)
    for _ in b.when(steps - 1, carry=state):  # no load moves out of a loop that has no steps
        for step in in_stretches(walk, op, steps, state):
            inner, parts = (
                replace(walk.inside(), steps={**walk.steps, op["index"]: step}),
                iter(state),
            )
            for index in indices:
                inner.give(body.arguments, index, _joined(op.results, parts))
            state[:] = _parts(_through(inner, body.ops, indices), lanes)
    parts = iter(state)
    return [_joined(op.results, parts) for _ in indices]


def _loop(walk: Walk, op: Op, index: Index) -> list[Var]:
    """One that each point leaves when it will."""
    b, (body,), lanes = walk.b, op.regions, walk.width(op, index)
    asks = next((at + 1 for at, x in enumerate(body.ops) if x.name == flow.CONDITION), 0)
    entering = b.holds(*walk.tail, lanes=lanes).widened(lanes) if lanes > 1 else b.holds()
    initial = _parts((walk.value(x, index) for x in flow.initial_of(op)), lanes)
    state = [b.constant(0, I64), entering, *initial]
    for again in until_done(walk, op, state):
        number, live, *carried = state
        inner = _masked(walk, live)
        inner.give(flow.carried_by(op), index, _joined(op.results, iter(carried)))
        if op.name == flow.FOR:
            inner.give(body.arguments[:1], index, [number])
        elif op["index"] is not None:
            inner = replace(inner, steps={**walk.steps, op["index"]: b.let("step", number)})
        if op.name == flow.WHILE:
            (goes_on,) = _through(inner, body.ops[:asks], [index])
        elif op.name == flow.FOR:
            goes_on = number < walk.value(op.operands[0], index)
        else:
            goes_on = number < b.index(walk.point(op, index).access(op)[0], I64, lanes)
        # Where all lanes leave together, none has to keep its values from the others' steps.
        is_uniform = goes_on.lanes == 1
        live = live if is_uniform else live & goes_on
        is_needed = goes_on if is_uniform else b.any(live)
        for _ in filter(None, b.branch(is_needed, carried)):
            step = replace(inner.inside(), tail=walk.tail) if is_uniform else _masked(inner, live)
            new = _parts(_through(step, body.ops[asks:], [index]), lanes)
            pairs = zip(new, carried, strict=True)
            carried[:] = new if is_uniform else [b.select(live, x, old) for x, old in pairs]
        state[:] = number + 1, live, *carried
        again(is_needed)
    return _joined(op.results, iter(state[2:]))


def _branch(walk: Walk, op: Op, index: Index) -> list[Var]:
    b, lanes, condition = walk.b, walk.width(op, index), walk.value(op.operands[0], index)
    results = _parts((b.constant(0, x.tensor.element) for x in op.results), lanes)
    if condition.lanes == 1:
        for taken in b.branch(condition, results):
            results[:] = _parts(_through(walk.inside(), op.regions[not taken].ops, [index]), lanes)
        return _joined(op.results, iter(results))
    for region, side in zip(op.regions, (condition, ~condition), strict=True):
        live = _among_live(walk, side)
        for _ in filter(None, b.branch(b.any(live), results)):
            new = _parts(_through(_masked(walk, live), region.ops, [index]), lanes)
            results[:] = [b.select(live, x, old) for x, old in zip(new, results, strict=True)]
    return _joined(op.results, iter(results))
