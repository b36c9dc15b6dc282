"""Where an op stands among loops and branches, and one time that it runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Block, Module, Op
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.structure import stated_condition
from tensmith_dialect.types import Array

Steps: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Scope:
    loops: tuple[Op, ...] = ()  # around the op, the outermost first
    varying: frozenset[str] = frozenset()  # the sizes that the run gives: steps, and from data
    facts: tuple[Condition, ...] = ()  # about those, on which a kernel's accesses may rest


OUTERMOST = Scope()


@dataclass(frozen=True)
class Execution:
    op: Op
    operands: Sequence[Array]
    sizes: Mapping[str, int]
    scope: Scope
    module: Module

    @property
    def steps(self) -> Steps:
        """Each loop's, counted from 0."""
        return tuple(self.sizes[x["index"]] for x in self.scope.loops if x.attributes.get("index"))


def scopes_in(module: Module) -> dict[Op, Scope]:
    graphs = (function for function in module.functions.values() if not function.is_kernel)
    return dict(each for function in graphs for each in _scopes(function.body, OUTERMOST))


def _scopes(block: Block, scope: Scope) -> Iterator[tuple[Op, Scope]]:
    for op in block.ops:
        yield op, scope
        for region in op.regions if op.is_control_flow else ():
            loops, facts = scope.loops + (op,) * (op.name in flow.LOOPS), scope.facts
            if op.name == flow.REPEAT:
                facts += (Condition(op["steps"], "ge", sizes.symbol(op["index"]) + 1, "a step"),)
            yield from _scopes(
                region, Scope(loops, scope.varying.union(flow.names_inside(op)), facts)
            )
        if names := flow.names_bound_by(op):
            scope = replace(scope, varying=scope.varying.union(names))
        if op.name == "graph.require" and scope.varying & sizes.names_of((op["left"], op["right"])):
            scope = replace(scope, facts=(*scope.facts, stated_condition(op.attributes)))
