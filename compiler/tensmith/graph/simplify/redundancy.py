"""Removes what is computed twice, or for nothing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensmith.options import Options
from tensmith.passes.discardable import CAPSULE, RECOMPUTED
from tensmith.passes.manager import define_pass
from tensmith_dialect.attributes import identity
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Block, Function, Module, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.flow import names_bound_by, run_time_names
from tensmith_dialect.verifier import size_names_in

_CHECKS = ("graph.require", "graph.fail")


def repeat_key(op: Op, operands: Sequence[Value]) -> Hashable:
    """Ops without regions that have the same key give the same results."""
    meaning, stated = op.meaning, op.attributes.get
    if op.name == "graph.require":
        del meaning["reason"], meaning["pinned"]
    types = [result.type for result in op.results]
    return op.name, stated(CAPSULE), stated(RECOMPUTED), *operands, identity(meaning), *types


def without_repeats(function: Function) -> Function:
    def share(builder: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.regions:
            return None
        return builder.shared(repeat_key(op, operands), lambda: builder.keep(op, operands))

    return rewrite(function, share)


@define_pass("cse")
def cse(module: Module, options: Options) -> Module:
    """Replaces an op by an earlier one with the same operands and attributes."""
    graphs = (function for function in module.functions.values() if not function.is_kernel)
    return module.with_functions(*map(without_repeats, graphs))


def checks_index(op: Op) -> bool:
    """A check outlives its gather, which fusion may have found to be read nowhere."""
    if op.name == "loop.launch":
        return op["fault"] is not None
    return op.name == "graph.check_index" or any(
        checks_index(inner) for region in op.regions for inner in region.ops
    )


def dead_ops(function: Function) -> set[Op]:
    """An op that binds a size lives for as long as another one mentions that."""
    live, dead = set[Value | str](), set[Op]()
    names = run_time_names(function)

    def has_effects(op: Op) -> bool:
        """A loop or a branch has those of the checks inside it."""
        inside = (x for region in op.regions for x in region.walk())
        return definition_of(op.name).effects or any(x.name in _CHECKS for x in inside)

    def visit(block: Block) -> None:
        for op in reversed(block.ops):
            is_unused = live.isdisjoint(op.results) and live.isdisjoint(names_bound_by(op))
            if is_unused and not (has_effects(op) or checks_index(op)):
                dead.add(op)
                continue
            live.update(op.operands)
            # A kernel's function is passed sizes that its launch does not show.
            if names:
                live.update(names if op.name == "loop.launch" else size_names_in(op))
            for region in op.regions:
                if op.is_control_flow:
                    visit(region)
                elif names or op.name != "kernel.compute":  # which sees no value around it
                    for inner in region.walk():
                        live.update(inner.operands, size_names_in(inner) if names else ())

    visit(function.body)
    return dead


def without_dead_ops(function: Function) -> Function:
    if not (dead := dead_ops(function)):
        return function
    return rewrite(function, lambda b, op, operands: op.results, among=dead.__contains__)


@define_pass("dce")
def dce(module: Module, options: Options) -> Module:
    """Removes the ops whose results nothing uses, except checks of sizes and indices."""
    return module.with_functions(*map(without_dead_ops, module.functions.values()))
