"""Ends long loops early. Op by op, a step takes thousands of times as long as in compiled code."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence

from tensmith.passes.discardable import is_node
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops import flow

from .scopes import Execution, scopes_in

# Judging an op on this many elements takes twice as long as on one. The work is some seconds.
_ELEMENTS_PER_OP, _WORK = 8000, 6000
# Carried tensors change places from step to step, in cycles of up to three.
_FEWEST_STEPS = 4
_GUESS = 64  # for a size from data


def _steps_of(loop: Op, limit: int, known: Mapping[str, int]) -> int:
    steps = sizes.substitute(loop.attributes.get("steps", limit), known)
    return max(min(steps, limit), 0) if isinstance(steps, int) else limit


def affordable_steps(module: Module, known: Mapping[str, int]) -> int:
    """How many steps each loop may take, where `known` has the arguments' sizes."""
    work: dict[tuple[Op, ...], float] = {}
    for op, scope in scopes_in(module).items():
        if scope.loops and (is_node(op) or not op.name.startswith("graph.")):
            count = sizes.total(value.tensor.count for value in (*op.operands, *op.results))
            elements = sizes.estimate(sizes.substitute(count, known), _GUESS)
            work[scope.loops] = work.get(scope.loops, 0) + 1 + elements / _ELEMENTS_PER_OP

    def total(limit: int) -> float:
        times = (sizes.product(_steps_of(x, limit, known) for x in loops) for loops in work)
        return sum(
            sizes.evaluate(n, {}) * each for n, each in zip(times, work.values(), strict=True)
        )

    return max(bisect(range(_WORK + 1), float(_WORK), key=total) - 1, _FEWEST_STEPS)


def _may_exceed(loop: Op, limit: int, known: Mapping[str, int]) -> bool:
    return _steps_of(loop, limit + 1, known) > limit


def shortened(module: Module, limit: int, known: Mapping[str, int]) -> Module:
    """With no loop of more than `limit` steps. It is `module` itself if none can have more."""
    entry, parents = module.entry, module.entry.parents()

    def shorten(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name == flow.REPEAT and _may_exceed(op, limit, known):
            return b.keep(op, operands, True, steps=sizes.minimum(op["steps"], limit))
        if op.name != flow.CONDITION:
            return None
        step = b.graph("size", of=sizes.symbol(parents[op]["index"]))
        goes_on = b.graph("and", *operands, b.graph("compare", step, limit, kind="lt"))
        return b.create(op.name, [goes_on]).results

    if not any(_may_exceed(op, limit, known) for op in entry.ops if op.name in flow.LOOPS):
        return module
    return module.with_functions(rewrite(entry, shorten, module.functions))


def has_ended(
    module: Module, limit: int, known: Mapping[str, int], runs: Iterable[Execution]
) -> bool:
    """Whether a run of the shortened module has reached the limit in a loop that had more."""
    long = {
        x.location
        for x in module.entry.ops
        if x.name in flow.LOOPS and _may_exceed(x, limit, known)
    }
    steps = (each for run in runs for each in zip(run.scope.loops, run.steps, strict=False))
    return any(step + 1 >= limit and loop.location in long for loop, step in steps)
