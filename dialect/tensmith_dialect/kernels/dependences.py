"""The axes along which each value in a kernel varies.

All that a loop carries varies along the same axes, as do all the results of a branch. The loads
and stores of one point happen in order, so each of them varies along every axis that a store does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.kernel import LOAD, STORE

Axes: TypeAlias = frozenset[str]


def stores_in(op: Op) -> bool:
    """Whether it is a store, or has one inside."""
    return op.name == STORE or any(x.name == STORE for block in op.regions for x in block.walk())


class Dependences:
    """`names_in` gives the names in an op's indices, and `over` the axes that it runs along."""

    def __init__(
        self,
        body: Block,
        axes: Iterable[str],
        names_in: Callable[[Op], Collection[str]],
        over: Callable[[Op], Collection[str]],
    ) -> None:
        self.of_op: dict[Op, Axes] = {}
        self.of_value: dict[Value, Axes] = {}
        self.stored = Axes()
        self._names_in, self._over = names_in, over
        # A later op can add to what a loop carries, and to the stores' axes.
        self._has_grown = True
        while self._has_grown:
            self._has_grown = False
            self._visit(body, {axis: frozenset([axis]) for axis in axes})

    def _visit(self, block: Block, named: dict[str, Axes]) -> Axes:
        """Gives the axes of what decides or leaves the block."""
        leaving = Axes()
        for op in block.ops:
            along = Axes().union(
                *(named.get(name, ()) for name in self._names_in(op)),
                *(self.of_value.get(operand, ()) for operand in op.operands),
            )
            if op.name == LOAD or stores_in(op):
                along |= self.stored
            if op.regions:
                along = self._of_control_flow(op, along | self.of_op.get(op, Axes()), named)
            if stores_in(op) and not along <= self.stored:
                self.stored, self._has_grown = self.stored | along, True
            over = self._over(op)
            along = along.union(over) if op.name == "kernel.scan" else along.difference(over)
            if op.name == "kernel.let":
                named[op["name"]] = along
            elif op.name in (flow.YIELD, flow.CONDITION):
                leaving |= along
            self.of_op[op] = along
            self.of_value.update(dict.fromkeys(op.results, along))
        return leaving

    def _of_control_flow(self, op: Op, along: Axes, named: dict[str, Axes]) -> Axes:
        if op.name in flow.LOOPS:
            self.of_value.update(dict.fromkeys(flow.carried_by(op), along))
        grown = along.union(*(self._visit(region, dict(named)) for region in op.regions))
        self._has_grown |= grown != along
        return grown
