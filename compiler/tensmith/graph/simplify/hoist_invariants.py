"""Loop-invariant code motion.

A loop may have no steps, so nothing that could fail runs ahead of it. An op with an index that may
be out of range is hoisted with that index made 0 where there is no step, and an inner loop with no
steps of its own. Whatever else can fail, or may never end, stays.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tensmith.analysis.bounds import Bounds
from tensmith.options import Options
from tensmith.passes.discardable import COPY
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite, rewrite_block
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Module, Op, Value
from tensmith_dialect.ops import definition_of, flow
from tensmith_dialect.ops.movement.dynamic import SLICE, UPDATE, Offset, offsets_of
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import size_names
from tensmith_dialect.verifier import size_names_in

from .redundancy import checks_index, without_repeats


@define_pass("hoist-invariants")
def hoist_invariants(module: Module, options: Options) -> Module:
    """Hoists loop-invariant ops out of their loops, unless that could make a call fail."""
    if all(op.name not in flow.LOOPS for op in module.entry.ops):
        return module
    bounds, times_bound = Bounds.of(module), Counter(flow.run_time_names(module.entry))
    optional = flow.in_branches(module.entry)

    def hoist(b: Builder, op: Op, operands: Sequence[Value]) -> None:
        _hoist_from(b, op, bounds.at(op), times_bound, op in optional)

    entry = rewrite(module.entry, hoist, among=lambda op: op.name in flow.LOOPS)
    # Two loops may each have had the same op, such as the packing of one weight.
    return module if entry is module.entry else module.with_functions(without_repeats(entry))


def _hoist_from(
    b: Builder, loop: Op, bounds: Bounds, times_bound: Counter[str], in_branch: bool
) -> None:
    (body,), steps = b.regions_of(loop.regions), loop.attributes.get("steps")
    count = b.current(loop.operands[0]) if loop.name == flow.FOR else None
    least = bounds[count].low if count else steps or 0
    varying: set[Value | str] = {*body.arguments, *flow.names_inside(loop)}
    # The invariant ops, and whether each is sure to run. A while runs up to its condition.
    invariant, runs = (
        dict[Op, bool](),
        loop.name == flow.WHILE or bounds.given.ranges.nonnegative(least - 1),
    )
    for op in body.ops:
        runs &= op.name != flow.CONDITION
        names = _names_in(op)
        is_late = op.name == "graph.require" and (in_branch or not names.isdisjoint(times_bound))
        if is_late and not runs and varying.isdisjoint(names):
            varying |= names  # only a step checks it, so the ops that rely on it stay too
        if (
            varying.isdisjoint((*op.reads, *names))
            and all(times_bound[name] == 1 for name in flow.names_bound_by(op))
            and _is_movable(op, runs, bounds)
            and (runs or loop.name != flow.WHILE or not _needs_guard(op, bounds))
        ):
            invariant[op] = runs
        else:
            varying.update(op.results, flow.names_bound_by(op))

    def move(inner: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op not in invariant:
            return None
        given, b.location, changes = list(operands), op.location, dict[str, Size]()
        if not invariant[op] and _needs_guard(op, bounds):
            if (at := 0 if op.name == flow.FOR else definition_of(op.name).index_operand) is None:
                if steps is None:
                    raise CompileError(
                        f"{flow.FOR} needs the pass 'name-steps' first", loop.location
                    )
                changes["steps"] = op["steps"] * sizes.minimum(sizes.maximum(steps, 0), 1)
            else:
                has_steps = b.graph("compare", count or b.graph("size", of=steps), 0, kind="gt")
                for index in [offset.position for offset in _offsets(op)] or [at]:
                    given[index] = b.graph("select", has_steps, given[index], 0)
        results = inner.keep(op, given, False, **changes)
        b.ops.append(inner.ops.pop())
        return results

    b.regions[loop.regions[0]] = rewrite_block(Builder(), body, move)


def _names_in(op: Op) -> set[str]:
    """The sizes that it needs from outside. An inner loop's step may have an outer one's name."""
    ops = list(Block((), [op]).walk())
    used = set[str]().union(*map(size_names_in, ops), *(size_names(x.type) for x in op.operands))
    return used.difference(*map(flow.names_inside, ops))


def _is_movable(op: Op, runs: bool, bounds: Bounds) -> bool:
    """Memory has been assigned around a launch, a copy or a write in place, so those stay."""
    if op.name == "kernel.compute":
        may_not_end = not runs and any(x.name == flow.WHILE for x in op.regions[0].walk())
        return (
            op["into"] is None
            and COPY not in op.attributes
            and not (may_not_end or checks_index(op))
        )
    if op.name == "graph.check_index" and not runs:  # the others require that 0 is in range
        room = op["size"] - op["span"] * sizes.minimum(op.result.tensor.count, 1)
        return any(map(bounds.given.ranges.nonnegative, (room, op["size"] - op["span"])))
    if op.name == "func.call":
        return bool(op["once"])
    if op.name in (flow.IF, flow.WHILE, flow.BIND):
        return runs or bool(op.attributes.get("clamp"))
    return op.name not in (flow.YIELD, flow.CONDITION, flow.FAIL, "loop.launch")


def _needs_guard(op: Op, bounds: Bounds) -> bool:
    """Whether it is an inner loop, or has an index that is not proved to be in range."""
    at = definition_of(op.name).index_operand
    if at is None or "axis" not in op.attributes:
        return at is not None or op.name == flow.REPEAT
    whole = Offset(at, op["axis"], op.operands[0].tensor.shape[op["axis"]], 1)
    return not all(
        bounds.lies_in(op.operands[index], -size if span == 1 else 0, size - span, size - span)
        for index, _, size, span in _offsets(op) or [whole]
    )


def _offsets(op: Op) -> list[Offset]:
    return offsets_of(op) if op.name in (SLICE, UPDATE) else []
