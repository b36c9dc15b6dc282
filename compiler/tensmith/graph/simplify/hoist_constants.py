"""Work that depends only on constants runs once, when the program is built.

It moves into a function that the entry calls with `once`. That function is compiled like any
other, so binding a constant changes no bit. It runs on this machine, so a product whose capsule
names a GPU's instruction stays where it is.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensmith.analysis.constants import constant_products, constant_values, worth_storing
from tensmith.options import Options
from tensmith.passes.discardable import NODES, nodes_of
from tensmith.passes.manager import define_pass
from tensmith.plan.planner import stated_instructions
from tensmith.targets.dot_instructions import BF16_DOTS
from tensmith_dialect.attributes import Symbol
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Block, Function, Module, Op, Value, default_outputs, fresh_name

from .redundancy import repeat_key, without_dead_ops


@define_pass("hoist-constants")
def hoist_constants(module: Module, options: Options) -> Module:
    """Moves computation on constants into a function that runs once, at build time."""
    entry, instruction = module.entry, stated_instructions(module, options.registry)
    products = constant_products(constant := constant_values(entry))
    if pinned := {op for op in products if instruction(op) not in (None, *BF16_DOTS)}:
        constant = constant_values(entry, pinned)
    if not (stored := worth_storing(entry, constant)):
        return module
    copier, copies = Builder(), dict[Value, Value]()
    made: dict[Hashable, Op] = {}  # two branches that pack one weight share the result
    for op in entry.ops:
        if not constant.isdisjoint(op.results):
            operands = [copies[operand] for operand in op.operands]
            if (copy := made.get(key := repeat_key(op, operands))) is None:
                copier.keep(op, operands, True)
                copy = made[key] = copier.ops[-1]
            elif nodes := tuple(dict.fromkeys((*nodes_of(copy), *nodes_of(op)))):
                copy.attributes = {**copy.attributes, NODES: nodes}
            copies.update(zip(op.results, copy.results, strict=True))
    results = [*dict.fromkeys(copies[value] for value in stored)]
    copier.create("func.return", results)
    name = fresh_name("setup", module.functions)
    setup = Function(name, Block((), copier.ops), (), default_outputs(len(results)))
    setup = without_dead_ops(setup)

    caller = Builder({name: setup})
    call = caller.create("func.call", (), {"callee": Symbol(name), "once": True})
    given = dict(zip(results, call.results, strict=True))
    hoisted = {value: given[copies[value]] for value in stored}

    def replace(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value]:
        kept = builder.keep(op, operands)
        return [hoisted.get(old, new) for old, new in zip(op.results, kept, strict=True)]

    entry = rewrite(entry, replace, among={value.op for value in hoisted}.__contains__)
    return module.with_functions(without_dead_ops(entry.with_ops([call, *entry.body.ops])), setup)
