"""Removes what is computed twice, or for nothing."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.discardable import CAPSULE
from tensmith.passes.manager import define_pass
from tensmith_dialect.attributes import identity
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.flow import BEGIN


def _share(function: Function) -> Function:
    seen: dict[object, Sequence[Value]] = {}

    def share(builder: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.regions or op.name == BEGIN:
            return None
        meaning = op.meaning | {CAPSULE: op.attributes.get(CAPSULE)}
        if op.name == "graph.require":
            del meaning["reason"], meaning["pinned"]
        key = (op.name, *operands, identity(meaning), *(result.type for result in op.results))
        if key not in seen:
            seen[key] = builder.keep(op, operands)
        return seen[key]

    return rewrite(function, share)


@define_pass("cse")
def cse(module: Module, options: Options) -> Module:
    """Replaces an op by an earlier one with the same operands and attributes."""
    return module.with_functions(*(_share(f) for f in module.functions.values() if not f.is_kernel))


def _checks_index(op: Op) -> bool:
    """A check outlives its gather, which fusion may have found to be read nowhere."""
    if op.name == "loop.launch":
        return op["fault"] is not None
    return op.name == "graph.check_index" or any(
        _checks_index(inner) for region in op.regions for inner in region.ops
    )


def without_dead_ops(function: Function) -> Function:
    live: set[Value] = set()
    kept = []
    for op in reversed(function.body.ops):
        if not live.isdisjoint(op.results) or definition_of(op.name).effects or _checks_index(op):
            kept.append(op)
            live.update(op.operands)
            live.update(
                v for region in op.regions for inner in region.walk() for v in inner.operands
            )
    return function if len(kept) == len(function.body.ops) else function.with_ops(kept[::-1])


@define_pass("dce")
def dce(module: Module, options: Options) -> Module:
    """Removes the ops whose results nothing uses, except checks of sizes and indices."""
    return module.with_functions(*map(without_dead_ops, module.functions.values()))
