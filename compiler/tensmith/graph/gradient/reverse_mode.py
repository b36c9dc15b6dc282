"""Builds ops and their gradient, for the pass `grad` and for traced NumPy code."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith_dialect.backward import filled
from tensmith_dialect.builder import Builder, rewrite_block
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow

from .activity import Activity
from .growth import with_fixed_sizes
from .recomputation import build_backward
from .sweep import Sweep


def with_gradients(
    b: Builder, ops: Sequence[Op], results: Sequence[Value], wrt: Sequence[Value]
) -> tuple[list[Value], list[Value]]:
    """Builds the ops, and then the gradient of the first result, which has one element.

    It gives what stands for the results, and a gradient for each of `wrt`, which the ops do not
    define. The builder's `taken_sizes` must have every size's name.
    """
    activity = Activity(ops, wrt, results[0])
    inner = (op for op in Block((), ops).tensor_ops() if op.name in flow.LOOPS and op["binds"])
    if growing := {op for op in inner if activity.among(op.results)}:
        ops, results = _without_growth(b, ops, results, growing)
        activity = Activity(ops, wrt, results[0])
    sweep = Sweep(b, activity)
    stages = sweep.stages(ops, [(results[0], filled(b, results[0].tensor, 1))], wrt)
    b.ops += stages.forward
    build_backward(b, stages)
    return sweep.renamed.all(results), [*b.ops.pop().operands]


def _without_growth(
    b: Builder, ops: Sequence[Op], results: Sequence[Value], loops: set[Op]
) -> tuple[Sequence[Op], Sequence[Value]]:
    def fix(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op not in loops:
            return None
        b.keep(op, operands)
        return with_fixed_sizes(b, b.ops.pop())

    own = Builder(b.functions)
    own.taken_sizes = b.taken_sizes
    return rewrite_block(own, Block((), ops), fix).ops, [*map(own.current, results)]
