"""Checks a program against the interpreter.

Each node is compiled alone and held to its capsule's bound, on equal inputs. Chaining those results
gives the program's exact bits, because no pass may change one. So the whole program is compared bit
for bit. If it differs, each pass's output is run in the same way, to find the first that does.

A rewrite does change bits. The nodes that it makes are held to their own bounds, and its results to
the earlier ones loosely, which shows a wrong match but is no error bound. Text that is past
planning has kernels and parts of nodes, which have no bound either: they are compared as loosely.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensmith.driver import compile_module, results_of
from tensmith.options import Options
from tensmith.passes.discardable import CAPSULE, is_node, nodes_of
from tensmith.passes.manager import Step, run_pipeline, run_steps
from tensmith.pipeline import FRONT, PIPELINE, PLANNED
from tensmith.plan.planner import with_capsules
from tensmith.report.plan import remarks_in
from tensmith_dialect.errors import Location
from tensmith_dialect.interpreter import Evaluator, Interpreter, evaluate
from tensmith_dialect.ir import Module, Op
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.types import Array, element_in
from tensmith_runtime import load

from .single import SingleOps
from .verdicts import Claim, Verdict, compare_bits, limits_of, worst, worst_of

# Of the largest result. The least accurate rewrite, Winograd F(4x4), errs by a hundredth of this.
_NEAR = 1e-3
# Some sixteen roundings of a narrow type, or of activations to 8 bits.
_NEAR_IN = {"f16": 2.0**-7, "bf16": 2.0**-4, "graph.quantized_matmul": 2.0**-4}


@dataclass(frozen=True)
class Finding:
    op: Op | None  # the node; None where only the program's result is known to differ
    verdict: Verdict
    capsule: str = ""  # whose bound it was held to, if any
    stage: str = "lower"  # the pass whose output first shows it

    @property
    def location(self) -> Location | None:
        return None if self.op is None else self.op.location


@dataclass(frozen=True)
class Report:
    nodes: list[Finding]  # every node, against its bound
    failure: Finding | None


@dataclass(frozen=True)
class _Trace:
    """One run of a module, op by op: its results, and the last value that each node gave."""

    results: list[Array]
    values: dict[int, Array]


def _trace(
    module: Module, options: Options, inputs: Sequence[Array], evaluator: Evaluator
) -> _Trace:
    values = {}

    def recorded(op: Op, operands: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        computes = is_node(op) or op.name == "kernel.compute"
        results = (evaluator if computes else evaluate)(op, operands, sizes)
        if results and nodes_of(op):
            values[max(nodes_of(op))] = results[0]
        return results

    selected, _ = with_capsules(module, options)
    return _Trace(Interpreter(selected, options.constants, recorded)(*inputs), values)


def check(
    module: Module,
    options: Options,
    device: str,
    inputs: Mapping[str, Array],
    first: Sequence[Step] = (),
    threads: int | None = None,
) -> Report:
    """`first` are passes to run ahead of the pipeline, which have to keep every bit too."""
    module = run_pipeline(module, FRONT, options)
    # The sizes are fixed by now, and their names are gone.
    options = replace(options, dims={})
    arguments = [inputs[port.name] for port in module.entry.inputs]
    planned = run_pipeline(module, PLANNED, options)
    program = load(compile_module(run_pipeline(module, first, options), options), device, threads)
    near = tolerance(planned)
    alone, findings, seen = SingleOps(options, device), list[Finding](), set[tuple[int, ...]]()

    def judged(op: Op, operands: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        got = alone(op, operands, sizes)
        if CAPSULE in op.attributes and nodes_of(op) in seen:
            return got
        pairs = zip(got, evaluate(op, operands, sizes), strict=True)
        if CAPSULE in op.attributes:
            seen.add(nodes_of(op))
            claim = Claim.of(op, sizes, options.registry.capsules[op[CAPSULE]].numerics)
            verdicts = [claim.judge(operands, *pair) for pair in pairs]
        else:
            verdicts = [nearness(*pair, licensed=False, near=near) for pair in pairs]
        findings.append(Finding(op, worst(verdicts), op.attributes.get(CAPSULE, "")))
        return got

    baselines = [_trace(module, options, arguments, judged)]
    if any(remark["applied"] for remark in remarks_in(planned)):
        baselines.append(_trace(planned, options, arguments, judged))
    if outside := [finding for finding in findings if not finding.verdict.holds]:
        return Report(findings, outside[0])
    given = zip(program.inputs, arguments, strict=True)
    spared = [
        x if input.donate is None else np.array(x, input.dtype, order="C") for input, x in given
    ]
    mismatch = difference(results_of(program, spared), baselines[-1].results)
    if mismatch is None and len(baselines) == 1:
        return Report(findings, None)

    nodes = {node: f.op for f in findings if f.op for node in nodes_of(f.op)}
    baseline = baselines[0]
    for outcome in run_steps(module, [*first, *PIPELINE], options):
        stage = outcome.name
        if any(function.is_kernel for function in outcome.module.functions.values()):
            break
        if stage == "rewrite":
            if verdict := _far(baselines[-1], baseline, near):
                return Report(findings, Finding(None, verdict, stage=stage))
            if mismatch is None:
                return Report(findings, None)
            baseline = baselines[-1]
        trace = _trace(outcome.module, options, arguments, alone)
        if verdict := difference(trace.results, baseline.results):
            meant = stage == "fuse" and _trace(outcome.module, options, arguments, evaluate)
            if meant and not _far(meant, baseline, near):
                stage = "lower"  # the kernels mean the right thing, so their code is at fault
            finding = _first_node(trace, baseline, nodes, stage)
            return Report(findings, finding or Finding(None, verdict, stage=stage))
    return Report(findings, None if mismatch is None else Finding(None, mismatch))


def _first_node(
    trace: _Trace, baseline: _Trace, nodes: Mapping[int, Op], stage: str
) -> Finding | None:
    for node, value in sorted(trace.values.items()):
        same_shape = node in baseline.values and value.shape == baseline.values[node].shape
        if same_shape and (verdict := difference([value], [baseline.values[node]])):
            return Finding(nodes.get(node), verdict, stage=stage)
    return None


def difference(got: Sequence[Array], expected: Sequence[Array]) -> Verdict | None:
    for a, b in zip(got, expected, strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return Verdict(
                np.inf, got=f"{a.dtype}{list(a.shape)}", expected=f"{b.dtype}{list(b.shape)}"
            )
        if not (verdict := compare_bits(a, b)).holds:
            return verdict
    return None


def tolerance(planned: Module) -> float:
    """The share of the largest result by which two that need not have the same bits may differ."""
    ops = [op for function in planned.functions.values() for op in function.body.walk()]
    used = {op.name for op in ops} | {element_in(x.type).name for op in ops for x in op.results}
    return max(_NEAR_IN.get(name, _NEAR) for name in used)


def nearness(got: Array, expected: Array, licensed: bool, near: float) -> Verdict:
    """Of results that need not have the same bits. A licence may spread or drop what is not
    finite."""
    with np.errstate(all="ignore"):
        a, b = widen(got), widen(expected)
        finite = np.isfinite(a) & np.isfinite(b)
        allowed = near * np.abs(b[finite]).max(initial=0)
        share = np.where(finite & (a != b), np.abs(a - b) / allowed, 0)
    if not licensed and not finite.all():
        # An infinity is near to the largest floats of its sign, and to nothing else.
        huge = limits_of(expected.dtype)[2]
        x, y = (np.nan_to_num(each, posinf=huge, neginf=-huge) / huge for each in (a, b))
        is_apart = (np.isnan(a) != np.isnan(b)) | (~finite & ~np.isnan(a) & (np.abs(x - y) > near))
        share = np.where(is_apart, np.inf, share)
    return worst_of(share, 0, got, expected)


def _far(trace: _Trace, baseline: _Trace, near: float) -> Verdict | None:
    """Where two runs differ by more than rounding explains."""
    pairs = zip(trace.results, baseline.results, strict=True)
    verdicts = (nearness(*pair, licensed=True, near=near) for pair in pairs)
    return next((verdict for verdict in verdicts if not verdict.holds), None)
