"""Loop-invariant code motion.

A loop may have no steps, so nothing that could fail runs ahead of it. An op with an index that may
be out of range is hoisted with that index made 0 where there is no step, and an inner loop with its
count made 0. Whatever else can fail stays.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.analysis.bounds import Bounds
from tensmith.options import Options
from tensmith.passes.discardable import COPY
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite, rewrite_block
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.flow import FOR, YIELD

from .redundancy import checks_index, without_repeats


@define_pass("hoist-invariants")
def hoist_invariants(module: Module, options: Options) -> Module:
    """Moves the ops that no step changes out of their loops, where that cannot make a call fail."""
    if all(op.name != FOR for op in module.entry.ops):
        return module
    bounds = Bounds.of(module)

    def hoist(b: Builder, op: Op, operands: Sequence[Value]) -> None:
        if op.name == FOR:
            _hoist_from(b, op, operands[0], bounds)

    entry = rewrite(module.entry, hoist)
    # Two loops may each have had the same op, such as the packing of one weight.
    return module if entry is module.entry else module.with_functions(without_repeats(entry))


def _hoist_from(b: Builder, loop: Op, count: Value, bounds: Bounds) -> None:
    (body,), has_steps = b.regions_of(loop.regions), bounds.is_positive(count)
    varying, invariant = set(body.arguments), set[Op]()
    for op in body.ops:
        if varying.isdisjoint(op.reads) and _is_movable(op, has_steps, bounds):
            invariant.add(op)
        else:
            varying.update(op.results)

    def move(inner: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op not in invariant:
            return None
        given, b.location = list(operands), op.location
        if not has_steps and (at := _guarded_operand(op, bounds)) is not None:
            given[at] = b.graph("select", b.graph("compare", count, 0, kind="gt"), given[at], 0)
        results = inner.keep(op, given)
        b.ops.append(inner.ops.pop())
        return results

    b.regions[loop.regions[0]] = rewrite_block(Builder(), body, move)


def _is_movable(op: Op, has_steps: bool, bounds: Bounds) -> bool:
    """Memory has been assigned around a launch, a copy or a write in place, so those stay."""
    if op.name == "kernel.compute":
        return op["into"] is None and COPY not in op.attributes and not checks_index(op)
    if op.name == "graph.check_index" and not has_steps:  # the others require that 0 is in range
        room = op["size"] - op["span"] * sizes.minimum(op.result.tensor.count, 1)
        return any(map(bounds.given.ranges.nonnegative, (room, op["size"] - op["span"])))
    if op.name == "func.call":
        return bool(op["once"])
    return op.name not in (YIELD, "loop.launch")


def _guarded_operand(op: Op, bounds: Bounds) -> int | None:
    """The operand that has to be 0 for `op` to be harmless, unless it is proved to be in range."""
    at = 0 if op.name == FOR else definition_of(op.name).index_operand
    if at is None or "axis" not in op.attributes:
        return at
    size, span = op.operands[0].tensor.shape[op["axis"]], op.attributes.get("size", 1)
    if op.name == "graph.dynamic_update":
        span = op.operands[1].tensor.shape[op["axis"]]
    is_safe = bounds.lies_in(op.operands[at], -size if span == 1 else 0, size - span, size - span)
    return None if is_safe else at
