"""Checks a program against the interpreter.

Each node is compiled alone and held to its capsule's bound, on equal inputs. Chaining those results
gives the program's exact bits, because no pass may change one. So the whole program is compared bit
for bit. If it differs, each pass's output is run in the same way, to find the first that does.
The interpreter of the loop dialect tells the stages apart that follow fusion.

A rewrite does change bits. The nodes that it makes are held to their own bounds, and its results to
the earlier ones loosely, which shows a wrong match but is no error bound. Text that is past
planning has kernels and parts of nodes, which have no bound either: they are compared as loosely.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensmith.driver import compile_module, lower_module, results_of
from tensmith.options import Options
from tensmith.passes.discardable import CAPSULE, nodes_of
from tensmith.passes.manager import Step, run_pipeline, run_steps
from tensmith.pipeline import FRONT, PIPELINE, PLANNED
from tensmith.plan.planner import audit_rows
from tensmith.report.plan import remarks_in
from tensmith_dialect.interpreter import Launcher
from tensmith_dialect.ir import Module, Op
from tensmith_dialect.signature import Signature
from tensmith_dialect.types import Array, element_in
from tensmith_runtime import load

from .findings import Finding
from .launches import LaunchAudit, SingleLaunches
from .non_finite import refuse_non_finite
from .scopes import Execution
from .short_loops import affordable_steps, has_ended, shortened
from .single import SingleOps
from .traces import Runner, Trace, interpreted, run_module
from .verdicts import Claim, Verdict, difference, nearness, worst

# Of the largest result. The least accurate rewrite, Winograd F(4x4), errs by a hundredth of this.
_NEAR = 1e-3
# Some sixteen roundings of a narrow type, or of activations to 8 bits.
_NEAR_IN = {"f16": 2.0**-7, "bf16": 2.0**-4}
_NEAR_IN |= dict.fromkeys(("graph.quantized_matmul", "graph.matmul_nbits", "qdq"), 2.0**-4)
# For the loop dialect's interpreter: a few seconds for a program's kernels together, and up to a
# minute for one that is known to be wrong.
_WORK, _WORK_ON_A_FAULT = 300_000, 5_000_000


@dataclass(frozen=True)
class Report:
    nodes: list[Finding]  # every node that ran, against its bound
    failure: Finding | None
    steps: int | None  # after which loops were ended, if any was
    kernels: int  # how many the loop dialect's interpreter began,
    whole_kernels: int  # and of how many it finished a launch


class _Failed(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def check(
    module: Module,
    options: Options,
    device: str,
    inputs: Mapping[str, Array],
    first: Sequence[Step] = (),
    threads: int | None = None,
    *,
    finite: bool = False,
    steps: int | None = None,
    thorough: bool = False,
) -> Report:
    """`first` are passes to run ahead of the pipeline, which have to keep every bit too. Loops end
    after `steps`, which by default are as many as take a few seconds. `thorough` lifts that default
    and the limit on interpreting loop IR.

    A fault in loop IR raises an error, and with `finite` so does an op that makes a NaN or an
    infinity.
    """
    module = run_pipeline(module, FRONT, options)
    # The sizes are fixed by now, and their names are gone.
    options, signature = replace(options, dims={}), Signature.of(module.entry)
    arguments = [inputs[port.name] for port in module.entry.inputs]
    known = signature.bind(arguments)
    checker = _Checker(options, device, arguments, first, threads, thorough)
    if finite:
        checker.search_non_finite(module if steps is None else shortened(module, steps, known))
    if steps is None and not thorough:
        steps = affordable_steps(module, known)
    try:
        checker.check(module, steps, known)
        failure = None
    except _Failed as failed:
        failure = failed.finding
    audit, nodes = checker.audit, [*checker.findings.values()]
    return Report(nodes, failure, checker.cut, len(audit.allowances), len(audit.compared))


@dataclass
class _Checker:
    options: Options
    device: str
    arguments: Sequence[Array]
    first: Sequence[Step]
    threads: int | None
    thorough: bool
    findings: dict[Op, Finding] = field(default_factory=dict)  # each op's worst step
    cut: int | None = None

    def __post_init__(self) -> None:
        self.alone = SingleOps(self.options, self.device)
        self.launches = SingleLaunches(self.options, self.device)
        self.audit = self.auditor(_WORK)

    def auditor(self, work: float) -> LaunchAudit:
        return LaunchAudit(self.launches, math.inf if self.thorough else work)

    def trace(self, module: Module, runner: Runner, launcher: Launcher | None = None) -> Trace:
        return Trace.of(module, self.options, self.arguments, runner, launcher or self.launches)

    def versions(self, module: Module) -> list[Module]:
        """The module, and what it is rewritten to, if that has other bits."""
        planned = run_pipeline(module, PLANNED, self.options)
        return [module, planned] if any(x["applied"] for x in remarks_in(planned)) else [module]

    def search_non_finite(self, module: Module) -> None:
        for version in self.versions(module):
            run_module(
                version, self.options, self.arguments, self.alone.run, self.audit, refuse_non_finite
            )

    def check(self, module: Module, steps: int | None, known: Mapping[str, int]) -> None:
        options = self.options
        near = tolerance(run_pipeline(module, PLANNED, options), options)
        short = module if steps is None else shortened(module, steps, known)
        # Launches that were written by hand are interpreted before their code runs.
        baselines = [self.judged(short, near)]
        own = {nodes_of(op) for function in module.functions.values() for op in function.ops}
        self.findings = {op: x for op, x in self.findings.items() if nodes_of(op) in own}
        if steps is not None and has_ended(module, steps, known, baselines[0].executions):
            module, self.cut = short, steps
        baselines += [self.judged(version, near) for version in self.versions(module)[1:]]
        lowered = lower_module(run_pipeline(module, self.first, options), options)
        self.trace(lowered, self.alone.run, self.audit)
        if self.audit.failure:
            raise _Failed(self.audit.failure)
        mismatch = difference(self.compiled(module), baselines[-1].results)
        try:
            if mismatch is not None or len(baselines) > 1:
                self.blame_a_pass(module, baselines, near, mismatch)
        except _Failed as failed:
            if mismatch is None or failed.finding.steps:
                raise
            # A loop that runs inside a kernel shows no steps, and nor does a fault of the host's.
            taken = max((max(x.steps) + 1 for x in baselines[0].executions if x.steps), default=0)
            fewest = bisect_left(
                range(taken), True, key=lambda n: self.differs(shortened(module, n, known))
            )
            raise _Failed(replace(failed.finding, fewest_steps=fewest)) from None

    def compiled(self, module: Module) -> list[Array]:
        passed = run_pipeline(module, self.first, self.options)
        program = load(compile_module(passed, self.options), self.device, self.threads)
        given = zip(program.executable.signature.inputs, self.arguments, strict=True)
        spared = [
            x if input.donate is None else np.array(x, input.dtype, order="C") for input, x in given
        ]
        return results_of(program, spared)

    def differs(self, module: Module) -> bool:
        chained = self.trace(self.versions(module)[-1], self.alone.run)
        return difference(self.compiled(module), chained.results) is not None

    def judged(self, module: Module, near: float) -> Trace:
        """A run that holds each op to its bound, at every step."""
        seen = {nodes_of(op) for op in self.findings if CAPSULE in op.attributes}

        def judge(run: Execution) -> Sequence[Array]:
            op, got, capsule = run.op, self.alone.run(run), run.op.attributes.get(CAPSULE, "")
            if capsule and nodes_of(op) in seen:
                return got
            pairs = zip(got, interpreted(run), strict=True)
            claim = capsule and Claim.of(
                op, run.sizes, self.options.registry.capsules[capsule].numerics
            )
            verdict = worst(
                difference([a], [b]) or Verdict()
                if a.shape != b.shape
                else replace(claim, result=at).judge(run.operands, a, b)
                if claim
                else nearness(a, b, licensed=False, near=near)
                for at, (a, b) in enumerate(pairs)
            )
            if op not in self.findings or verdict.share > self.findings[op].verdict.share:
                self.findings[op] = Finding(op, verdict, capsule, steps=run.steps)
            if not verdict.holds:
                raise _Failed(self.after_fusion(self.findings[op], run))
            return got

        return self.trace(module, judge, self.audit)

    def after_fusion(self, finding: Finding, run: Execution) -> Finding:
        """`finding` with the stage that spoils an op whose code is wrong."""
        audit = self.auditor(_WORK_ON_A_FAULT)
        if run.op.name == "loop.launch":
            audit(run.module, run.op, run.operands, run.sizes)
        elif alone := self.alone.module_for(run.op, run.sizes, run.scope):
            lowered = lower_module(alone.module, alone.options)
            audit.compiled = SingleLaunches(alone.options, alone.device)
            arguments = alone.arguments(run.operands, run.sizes)
            Trace.of(lowered, alone.options, arguments, self.alone.run, audit)
        if audit.failure:
            return replace(finding, stage=audit.failure.stage)
        return replace(finding, is_certain=audit.compared == audit.allowances.keys())

    def blame_a_pass(
        self, module: Module, baselines: Sequence[Trace], near: float, mismatch: Verdict | None
    ) -> None:
        baseline, before = baselines[0], module
        for outcome in run_steps(module, [*self.first, *PIPELINE], self.options):
            stage = outcome.name
            if stage == "rewrite":
                if verdict := _far(baselines[-1], baseline, near):
                    raise _Failed(Finding(None, verdict, stage=stage))
                if mismatch is None:
                    return
                baseline = baselines[-1]
            if outcome.module.functions == before.functions:
                continue
            before = outcome.module
            trace = self.trace(before, self.alone.run)
            if verdict := difference(trace.results, baseline.results):
                finding = Finding(None, verdict, stage=stage)
                raise _Failed(self.departure(before, trace, baseline, near, finding))
        if mismatch is not None:  # each launch is right, but not the memory that they share
            raise _Failed(Finding(None, mismatch, stage=PIPELINE[-1].transform.name))

    def departure(
        self, module: Module, trace: Trace, baseline: Trace, near: float, finding: Finding
    ) -> Finding:
        """`finding` at the first op whose result the pass has changed."""
        if (found := trace.first_departure(baseline)) is None:
            return finding
        run, node, verdict = found
        finding = Finding(node, verdict, stage=finding.stage, steps=run.steps)
        if run.op.name == "kernel.compute" and not _far(
            self.trace(module, interpreted), baseline, near
        ):
            finding = replace(finding, stage="lower")  # the kernels mean the right thing
        return self.after_fusion(finding, run) if finding.stage == "lower" else finding


def tolerance(planned: Module, options: Options) -> float:
    """The share of the largest result by which two that need not have the same bits may differ."""
    ops = [op for function in planned.functions.values() for op in function.body.walk()]
    used = {op.name for op in ops} | {element_in(x.type).name for op in ops for x in op.results}
    rows = audit_rows(planned, options.registry)
    used |= {"bf16" for row in rows if row.capsule.needs_bf16_dots}
    used |= {remark["name"] for remark in remarks_in(planned) if remark["applied"]}
    return max(_NEAR_IN.get(name, _NEAR) for name in used)


def _far(trace: Trace, baseline: Trace, near: float) -> Verdict | None:
    """Where two runs differ by more than rounding explains."""
    pairs = zip(trace.results, baseline.results, strict=True)
    verdicts = (nearness(*pair, licensed=True, near=near) for pair in pairs)
    return next((verdict for verdict in verdicts if not verdict.holds), None)
