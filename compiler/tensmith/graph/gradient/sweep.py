"""Goes forward through a block, and then back. Each op on the way forward leaves a pullback.

A pullback takes its results' cotangents, and adds to those of the values that it read. Cotangents
are listed by the original values, while the ops that are built read what stands for those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensmith.analysis.softmax import spelled_softmax
from tensmith.graph.simplify.specialize import as_type
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.movement.views import BIJECTIONS
from tensmith_dialect.pullback import pull_back
from tensmith_dialect.types import size_names

from .activity import Activity
from .checkpoints import Checkpointed
from .copies import Renaming, copy, free_values, keep, needed_for, sizes_bound, sizes_read
from .cotangents import Cotangents
from .counting import Step, count_of
from .recomputation import Stages, build_backward, step_again

Pullback: TypeAlias = Callable[[Cotangents], None]
# Ahead of a loop, each of these is gone back through once. Its steps then add to single rows.
_HOISTED = (*BIJECTIONS, "graph.slice", "graph.cast")


class Sweep:
    def __init__(self, b: Builder, activity: Activity) -> None:
        self.b, self.activity, self.renamed = b, activity, Renaming()

    def stages(
        self, ops: Sequence[Op], seeds: Sequence[tuple[Value, Value]], wanted: Sequence[Value]
    ) -> Stages:
        """From the cotangents of some values to those of the `wanted`. It appends no op."""
        b, own = self.b, {*sizes_bound(ops)}
        with b.nested() as forward:
            pullbacks = self._forward(ops)
        with b.nested() as backward:
            cotangents = Cotangents(b)
            for value, seed in seeds:
                if not own.isdisjoint(size_names(value.type)):  # a copy gives it another name
                    seed = b.graph("reshape", seed, shape=value.tensor.shape, allowzero=True)
                cotangents.add(value, seed)
            for pullback in reversed(pullbacks):
                pullback(cotangents)
            end = b.create(flow.YIELD, [cotangents[x] for x in wanted])
        return Stages(forward, [*needed_for(end.operands, backward), end])

    def _forward(self, ops: Sequence[Op]) -> list[Pullback]:
        pullbacks, read = list[Pullback](), {x for op in ops for x in op.operands}
        for op in ops:
            is_active = bool(self.activity.among(op.results))
            if is_active and op.name in flow.LOOPS:
                pullbacks += self._loop(op)
                continue
            keep(self.b, op, self.renamed)
            if is_active and op.name == flow.IF:
                pullbacks.append(self._branch(op))
            elif is_active:
                pullbacks.append(self._plain(_as_one(op, read), op.results))
        return pullbacks

    def _plain(self, op: Op, given: Sequence[Value]) -> Pullback:
        """`given` are the values that have the op's results."""
        b, activity = self.b, self.activity
        operands, results = self.renamed.all(op.operands), self.renamed.all(given)
        active = [x in activity.active for x in op.operands]
        is_masked = activity.is_masked(op, given)

        def pullback(cotangents: Cotangents) -> None:
            b.location, arriving = op.location, [*map(cotangents.get, given)]
            shares = pull_back(b, op, operands, results, arriving, active, is_masked)
            for value, share in zip(op.operands, shares, strict=True):
                if share:
                    cotangents.add(value, share)

        return pullback

    def _branch(self, op: Op) -> Pullback:
        """The side that was taken runs again, so nothing of it is kept."""
        b, free = self.b, self.activity.among(free_values([op]))

        def side(region: Block, cotangents: Cotangents) -> Block:
            *ops, end = region.ops
            passed = [*zip(free, free, strict=True), *zip(end.operands, op.results, strict=True)]
            seeds = [(x, seed) for x, whose in passed if (seed := cotangents.get(whose))]
            stages = self.stages(ops, seeds, free)
            with b.nested() as both:
                b.ops += stages.forward
                build_backward(b, stages)
            with b.nested() as built:
                copy(b, [*needed_for(both[-1].operands, both), both[-1]], Renaming())
            return Block((), built)

        def pullback(cotangents: Cotangents) -> None:
            if any(map(cotangents.get, op.results)):
                regions, types = [side(x, cotangents) for x in op.regions], [x.type for x in free]
                b.location = op.location
                totals = b.create(flow.IF, self.renamed.all(op.operands), {}, types, regions)
                for value, total in zip(free, totals.results, strict=True):
                    cotangents[value] = total

        return pullback

    def _loop(self, op: Op) -> list[Pullback]:
        """The backward loop carries the carried tensors' cotangents, and the sums of those of the
        values that the body reads from around it."""
        b, active, renamed = self.b, self.activity.active, self.renamed
        b.location = op.location
        count = count_of(b, op, renamed)
        ahead, plain = _without_invariant_views(Step.of(b, op), active)
        pullbacks = self._forward(ahead)
        moving = [at for at, x in enumerate(plain.carried) if active & {x, op.results[at]}]
        own = {*plain.carried, *(x for each in plain.ops for x in each.results)}
        read = dict.fromkeys((*free_values(plain.ops), *plain.following))
        free = self.activity.among(x for x in read if x not in own)
        wanted = [*free, *(plain.carried[at] for at in moving)]
        arriving = [Value(x.type) for x in wanted]
        seeded = [*free, *(plain.following[at] for at in moving)]
        stages = self.stages(plain.ops, [*zip(seeded, arriving, strict=True)], wanted)

        *back, end = stages.backward
        forward = replace(plain, ops=stages.forward, following=renamed.all(plain.following))
        again = step_again(stages, plain.number, plain.carried)
        backward = Step(plain.number, arriving, [*again, *back], end.operands)
        b.location, initial = op.location, flow.initial_of(op)
        loop = Checkpointed(b, count, plain, forward, backward, renamed)
        start = [as_type(b, renamed[x], y.tensor) for x, y in zip(initial, op.results, strict=True)]
        for old, new in zip(op.results, loop.run_forward(start), strict=True):
            renamed[old], new.name = new, old.name

        def pullback(cotangents: Cotangents) -> None:
            if any(map(cotangents.get, op.results)):
                b.location, ends = op.location, [*free, *(op.results[at] for at in moving)]
                totals = loop.run_backward([cotangents[x] for x in ends])
                for value, total in zip(free, totals, strict=False):
                    cotangents[value] = total
                for at, share in zip(moving, totals[len(free) :], strict=True):
                    cotangents.add(initial[at], share)

        return [*pullbacks, pullback]


def _as_one(op: Op, read: set[Value]) -> Op:
    """A softmax that is spelled out in one block is gone back through as a whole. That is cheaper,
    and is the form in which attention's backward pass is found."""
    if (found := spelled_softmax(op)) is None or found[0] not in read:
        return op
    return Op("graph.softmax", found[:1], {"axis": found[1]}, [op.result.type], (), op.location)


def _without_invariant_views(step: Step, active: set[Value]) -> tuple[list[Op], Step]:
    varying, ahead, rest = set[Value | str](step.carried), list[Op](), list[Op]()
    for op in step.ops:
        is_view = op.name in _HOISTED and op.result in active and not op.conditions
        if is_view and varying.isdisjoint((*op.operands, *sizes_read(op))):
            ahead.append(op)
        else:
            rest.append(op)
            varying.update(op.results, flow.names_bound_by(op))
    return ahead, replace(step, ops=rest)
