"""Gives each node a number that follows it through every later pass, into the plan."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.discardable import AUDIT, NODES, SCHEDULE, STATED, is_node, nodes_of
from tensmith.passes.manager import define_pass
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module, Op, Value


def _unnumbered(ops: Sequence[Op]) -> set[Op]:
    """The nodes without a number of their own. Where a pass has made several ops of one node, the
    last keeps its number. Once the module is planned they all do, since they share its capsule."""
    nodes = list(filter(is_node, ops))
    owners = {nodes_of(op): op for op in nodes}
    if len(owners) == len(nodes) or any(op.name == AUDIT for op in ops):
        return {op for op in nodes if NODES not in op.attributes}
    return {*nodes} - {op for numbers, op in owners.items() if numbers}


@define_pass("number-nodes")
def number_nodes(module: Module, options: Options) -> Module:
    """Numbers the nodes in graph order, and moves explicit schedules into ops of their own."""
    unnumbered = _unnumbered(module.entry.ops)
    due = unnumbered.union(op for op in module.entry.ops if STATED in op.attributes)
    if not due:
        return module
    taken = (n for f in module.functions.values() for op in f.ops for n in nodes_of(op))
    numbers = itertools.count(max(taken, default=-1) + 1)

    def number(builder: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if STATED in op.attributes and not is_node(op):
            raise CompileError(f"the schedule is refused: {op.name} has no kernel", op.location)
        nodes = (next(numbers),) if op in unnumbered else nodes_of(op)
        attributes = {name: value for name, value in op.attributes.items() if name != STATED}
        results = builder.keep(op, operands, True)
        builder.ops[-1].attributes = {**attributes, NODES: nodes}
        if STATED in op.attributes:
            builder.discardable = {}
            builder.create(SCHEDULE, (), {"nodes": nodes, "settings": op[STATED]})
        return results

    return module.with_functions(rewrite(module.entry, number, among=due.__contains__))
