"""Chooses which forward values the backward pass keeps, and which it computes again.

That is a minimum cut. Each value that the backward pass reads must be either kept, at the price of
its bytes, or computed again from others, at the price of its op. A flow runs from those values
against the data flow: through a value at most its price, and out of the graph at an op at most
that op's. What the greatest flow can still reach is computed again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import TypeAlias

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.softmax import attention_in, spelled_softmax
from tensmith.passes.discardable import RECOMPUTED
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of, flow
from tensmith_dialect.types import size_names

from .copies import Renaming, free_values, keep, sizes_read

# To write a vector and read it back much later takes about as long as this many instructions.
_KEEPING_CYCLES = 32
# A longer chain of cheap ops is cut by a kept value. All its links would be live together.
_MAX_CHAIN_CYCLES = 2 * _KEEPING_CYCLES
# The price of an op that is computed again only if its results cannot be kept.
_COSTLY = 1 << 200
_VIEWS = ("generator", "reshape", "transpose", "view", "piecewise")

_Node: TypeAlias = Value | Op | str | None  # a string is a size, and None is the way out


@dataclass(frozen=True)
class Stages:
    """A block's two passes. The backward one ends in a yield of cotangents."""

    forward: Sequence[Op]
    backward: Sequence[Op]


def _cycles(op: Op) -> float:
    form = definition_of(op.name).form
    if form in _VIEWS or op.name == flow.BIND or not (op.operands or op.regions):
        return 0
    if spelled_softmax(op):  # it stays whole, as the op does
        return inf
    return op_cycles(op) if form in ("pointwise", "gather") else inf


def _elements(value: Value) -> int:
    return max(1, sizes.estimate(value.tensor.count))


def _prices(ops: Sequence[Op]) -> dict[Op, float]:
    chains, prices = dict[Value, float](), dict[Op, float]()
    for op in ops:
        chain = (cycles := _cycles(op)) + max((chains.get(x, 0) for x in op.operands), default=0)
        if chain > _MAX_CHAIN_CYCLES:
            prices[op] = _COSTLY
        else:
            lanes = (_elements(x) * max(4, x.tensor.element.bytes) for x in op.results)
            prices[op] = int(cycles) * sum(lanes)
            chains |= dict.fromkeys(op.results, chain)
    return prices


class _Network:
    def __init__(self) -> None:
        self.room: dict[_Node, dict[_Node, float]] = {}
        self.reached = dict[_Node, _Node]()  # for good: no way out is left from these

    def join(self, here: _Node, there: _Node, capacity: float = inf) -> None:
        self.room.setdefault(here, {})[there] = capacity
        self.room.setdefault(there, {}).setdefault(here, 0)

    def drain(self, start: _Node) -> None:
        """Edmonds and Karp's method. Most searches end within a few ops."""
        while start not in self.reached:
            before, pending = dict[_Node, _Node]({start: start}), deque([start])
            while pending and None not in before:
                for there, room in self.room.get(here := pending.popleft(), {}).items():
                    if room and there not in before and there not in self.reached:
                        before[there] = here
                        pending.append(there)
            if None not in before:
                self.reached |= before
                return
            path: list[tuple[_Node, _Node]] = [(before[None], None)]
            while (there := path[-1][0]) != start:
                path.append((before[there], there))
            amount = min(self.room[here][there] for here, there in path)
            for here, there in path:
                for a, b, change in (here, there, -amount), (there, here, amount):
                    self.room[a][b] += change if self.room[a][b] != inf else 0


def _cut(stages: Stages, prices: dict[Op, float], carried: Iterable[Value] | None) -> list[Op]:
    """With `carried` it is a loop's step, whose values and sizes are gone after it."""
    network, own = _Network(), dict[str, Op]()

    def needs(ops: Sequence[Op]) -> list[Value | str]:
        names = {name for op in ops for name in sizes_read(op) if name in own} if own else ()
        return [*free_values(ops), *sorted(names)]

    def price(value: Value) -> float:
        is_fixed = own.keys().isdisjoint(size_names(value.type))
        return _KEEPING_CYCLES * max(1, sizes.estimate(value.tensor.bytes)) if is_fixed else inf

    for value in carried or ():
        network.join(value, None, price(value))
    for op in stages.forward:
        network.join(op, None, prices[op])
        for each in needs([op]):
            network.join(op, each)
        for name in flow.names_bound_by(op) if carried is not None else ():
            network.join(name, own.setdefault(name, op))
        for value in op.results:
            network.join(value, op, price(value))
    for each in needs(stages.backward):
        network.drain(each)
    return [op for op in stages.forward if op in network.reached]


def step_again(step: Stages, number: Value, carried: Collection[Value]) -> list[Op]:
    """The ops of a loop's step that its backward step runs again. What they read goes on a tape."""
    prices, varying = _prices(step.forward), set[Value | str]([number, *carried])
    for op in step.forward:
        if varying.isdisjoint((*op.reads, *sizes_read(op))):
            prices[op] = 0  # it will be hoisted
        else:
            varying.update(op.results, flow.names_bound_by(op))
    prices |= dict.fromkeys(attention_in(step.forward), 0)  # so the tape has no S x S matrix
    return _cut(step, prices, carried)


def build_backward(b: Builder, stages: Stages) -> None:
    """The backward pass, where the forward one is in scope. An op that runs again stands just
    before its first user, and is marked, so that `cse` does not take it for the original."""
    again = _cut(stages, _prices(stages.forward), None)
    waiting, renamed = {op: at for at, op in enumerate(again) if op.operands}, Renaming()
    for op in stages.backward:
        due, pending = {}, [*op.reads]
        while pending:
            if (source := pending.pop().op) in waiting:
                due[waiting.pop(source)] = source
                pending += source.operands
        for _, source in sorted(due.items()):
            results = b.keep(source, renamed.all(source.operands), True, **{RECOMPUTED: True})
            renamed.update(zip(source.results, results, strict=True))
        keep(b, op, renamed)
