"""The pass: it puts the chosen kernels in each loop's place, and leaves a remark on the outcome."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from tensmith.graph.decompose.index_checks import with_safe_indices
from tensmith.graph.simplify.redundancy import without_dead_ops
from tensmith.options import Options
from tensmith.passes.discardable import REMARK, is_external, nodes_of
from tensmith.passes.manager import define_pass
from tensmith.plan.planner import nodes_on_host
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Block, Module, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.movement.views import VIEWS

from . import LOOPS

if TYPE_CHECKING:
    from .choice import Fused

PASS = "fuse-loops"


@define_pass(PASS)
def fuse_loops(module: Module, options: Options) -> Module:
    """Moves a loop whose elements are independent, or few, into a kernel."""
    ops = module.entry.ops
    is_done = any(
        op.name == "loop.launch" or (op.name == REMARK and op["rewrite"] == PASS) for op in ops
    )
    if is_done or all(op.name not in LOOPS for op in ops):
        return module
    from .choice import Fused, Planner  # late: most programs have no loop

    module = with_safe_indices(module)
    outcomes = dict(Planner(module, options).outcomes(module.entry.body))
    hosted = nodes_on_host(module, options)

    def replace(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if (outcome := outcomes.get(op)) is None:
            return None
        nodes = sorted({node for x in op.regions[0].tensor_ops() for node in nodes_of(x)})
        said = {"rewrite": PASS, "nodes": nodes, "applied": isinstance(outcome, Fused)}
        if isinstance(outcome, str):
            b.create(REMARK, (), said | {"reason": f"the host runs the loop: {outcome}"})
            return None
        b.create(REMARK, (), said | {"reason": _summary(outcome)})
        if outcome.streams == -1:
            b.ops += outcome.checks
            results = _in_kernels(b, outcome, hosted)
        else:
            b.ops += (x for x in outcome.checks if x.name != REMARK)  # the loop keeps those
            results = _in_either(b, op, outcome, hosted)
        return [results.get(x, y) for x, y in zip(flow.carried_by(op), operands, strict=True)]

    return module.with_functions(without_dead_ops(rewrite(module.entry, replace)))


def _in_kernels(b: Builder, fused: Fused, hosted: Collection[int]) -> dict[Value, Value]:
    results: dict[Value, Value] = {}
    for draft in fused.drafts:
        results = draft.build(b, hosted) | results
        if draft.count is not None:
            most = b.graph("reduce", results[draft.count], kind="max", keepdims=False)
            b.renamed[fused.steps] = most
    return results


def _in_either(b: Builder, loop: Op, fused: Fused, hosted: Collection[int]) -> dict[Value, Value]:
    """A branch between the host's loop and the kernels."""
    wanted, regions = [x for draft in fused.drafts for x in draft.carried], []
    initial = {x: b.current(x) for x in loop.operands}
    for is_on_host in (True, False):
        with b.nested() as ops:
            b.renamed |= {x: _made_here(b, value) for x, value in initial.items()}
            if is_on_host:
                last = b.keep(loop, [*map(b.current, loop.operands)], True)
                results = dict(zip(flow.carried_by(loop), last, strict=True))
            else:
                results = _in_kernels(b, fused, hosted)
            b.discardable = {}
            b.create(flow.YIELD, [results[x] for x in wanted])
        regions.append(Block([], ops))
    b.renamed |= initial
    streams = b.graph("compare", b.graph("size", of=fused.streams), 0, kind="ge")
    return dict(zip(wanted, b.create(flow.IF, [streams], regions=regions).results, strict=True))


def _made_here(b: Builder, value: Value) -> Value:
    """So that a tensor of zeros is filled only in the branch that needs it."""
    op = value.op
    if op is None or is_external(op) or op.name not in (*VIEWS, "graph.constant"):
        return value
    return b.keep(op, op.operands, True)[0]


def _summary(fused: Fused) -> str:
    drafts = fused.drafts
    if all(draft.is_flat for draft in drafts):
        return "no step needs another, so a kernel takes all at once"
    early = ", and an element leaves it once it is finished"
    is_early = any(draft.leaves_early or draft.states.live for draft in drafts)
    unless = ", unless the call's rows are long enough to stream" * (fused.streams != -1)
    kernels = "kernels" if drafts[1:] else "one kernel"
    return f"the loop runs inside {kernels}{early * is_early}{unless}"
