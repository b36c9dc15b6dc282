"""Updates donated state as soon as it can be, so that what the update reads dies early.

A training step is written as all the gradients and then all the updates. Run so, it holds every
gradient at once, and each has left the cache by the time that its update reads it.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensmith.analysis.liveness import aliases, donations
from tensmith.options import Options
from tensmith.passes.discardable import REMARK
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.ops.flow import names_bound_by

_KERNEL = "kernel.compute"
_SOURCES = ("graph.constant", "graph.parameter", REMARK)
# A few scalars, such as a step's rate, may be kept from the start.
_NEGLIGIBLE_BYTES = 64


@define_pass("hoist-updates")
def hoist_updates(module: Module, options: Options) -> Module:
    """Runs the updates of donated state as early as possible, if that takes no extra memory."""
    entry = module.entry
    if not donations(entry):
        return module
    order, ops = _Order(entry), list[Op]()
    for moves, stretch in itertools.groupby(entry.body.ops, _moves):
        ops += (order.of if moves else order.kept)([*stretch])
    return module if ops == [*entry.body.ops] else module.with_functions(entry.with_ops(ops))


def _moves(op: Op) -> bool:
    """Nothing passes a loop, a branch, a condition on sizes or another provider's launch."""
    return op.name in _SOURCES or (op.name == _KERNEL and not names_bound_by(op))


class _Order:
    def __init__(self, function: Function) -> None:
        self.results, self.done = {*function.results}, set[Op]()
        self.donors = {function.results[at]: x for x, at in donations(function).items()}
        self.readers = defaultdict[Value, set[Op]](set)  # those that are still to come
        self.leads_to_update = set[Op]()
        wanted = {*self.donors}
        for op in reversed(function.body.ops):
            for value in op.reads:
                self.readers[value].add(op)
            if not wanted.isdisjoint(op.results):
                self.leads_to_update.add(op)
                wanted.update(op.reads)

    def placed(self, op: Op) -> Op:
        self.done.add(op)
        for value in op.reads:
            self.readers[value].discard(op)
        return op

    def kept(self, stretch: Sequence[Op]) -> Iterator[Op]:
        return map(self.placed, stretch)

    def of(self, stretch: Sequence[Op]) -> Iterator[Op]:
        """In their order, but after each come those that it has made ready and worth running."""
        position = {op: at for at, op in enumerate(stretch)}
        heirs = {self.donors[x]: op for op in stretch for x in op.results if x in self.donors}
        asked = [*range(len(stretch))]
        for due in stretch:
            while due not in self.done:
                popped = (stretch[heapq.heappop(asked)] for _ in range(len(asked)))
                op = next((x for x in popped if x not in self.done and self._is_early(x)), due)
                sources = {x.op: None for x in op.operands if x.op and x.op not in self.done}
                yield from self.kept([*sources, op])
                last = (x for x in op.operands if len(self.readers[x]) <= 1)
                others = [y for x in (*last, *op.results) for y in self.readers[x]]
                for other in (*others, *filter(None, map(heirs.get, op.operands))):
                    if other in position:
                        heapq.heappush(asked, position[other])

    def _is_early(self, op: Op) -> bool:
        """Whether it can run now, be the last to read what it overwrites, and free as much as it
        takes. A result's memory is there from the start."""
        makers = (x.op for x in op.operands if x.op)
        if op.name != _KERNEL or op not in self.leads_to_update:
            return False
        if not all(x in self.done or x.name in _SOURCES for x in makers):
            return False
        overwritten = [*(op.operands[at] for at in aliases(op)), *map(self.donors.get, op.results)]
        if any(self.readers[x] - {op} for x in overwritten if x):
            return False
        dying = {
            x for x in op.operands if x.op and x.op.name == _KERNEL and self.readers[x] == {op}
        }
        taken = sizes.total(x.tensor.bytes for x in op.results if x not in self.results)
        freed = sizes.total(x.tensor.bytes for x in dying)
        return sizes.limit(taken) <= sizes.limit(freed) + _NEGLIGIBLE_BYTES
