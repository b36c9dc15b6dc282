"""Gives each node a number that follows it through every later pass, into the plan."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.discardable import NODES, SCHEDULE, STATED, is_node, nodes_of
from tensmith.passes.manager import define_pass
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module, Op, Value


def _is_due(op: Op) -> bool:
    return STATED in op.attributes or (NODES not in op.attributes and is_node(op))


@define_pass("number-nodes")
def number_nodes(module: Module, options: Options) -> Module:
    """Numbers the entry function's nodes in graph order, and sets their schedules apart."""
    if not any(map(_is_due, module.entry.ops)):
        return module
    taken = (n for f in module.functions.values() for op in f.ops for n in nodes_of(op))
    numbers = itertools.count(max(taken, default=-1) + 1)

    def number(builder: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if STATED in op.attributes and not is_node(op):
            raise CompileError(f"the schedule is refused: {op.name} has no kernel", op.location)
        nodes = nodes_of(op) or (next(numbers),)
        attributes = {name: value for name, value in op.attributes.items() if name != STATED}
        results = builder.keep(op, operands, True)
        builder.ops[-1].attributes = {**attributes, NODES: nodes}
        if STATED in op.attributes:
            builder.discardable = {}
            builder.create(SCHEDULE, (), {"nodes": nodes, "settings": op[STATED]})
        return results

    return module.with_functions(rewrite(module.entry, number, among=_is_due))
