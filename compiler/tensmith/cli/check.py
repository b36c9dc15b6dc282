from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from tensmith.audit.check import Report, check, tolerance
from tensmith.audit.findings import LLVM, Finding, subject_of
from tensmith.audit.verdicts import Verdict, difference, nearness
from tensmith.driver import compile_program, results_of
from tensmith.mlir.export import export
from tensmith.mlir.run import run_in_mlir
from tensmith.passes.manager import run_pipeline
from tensmith.pipeline import FRONT, PLANNED
from tensmith_dialect.errors import Error, Note, counted, in_steps
from tensmith_dialect.signature import Signature
from tensmith_runtime import Program

from .arrays import gather_inputs, input_flags
from .job import Job, passes_flag, subcommand
from .output import print_table


@subcommand()
@input_flags
@passes_flag
@click.option("--source", metavar="FILE", help="For a saved program: what it was built from.")
@click.option(
    "--against",
    type=click.Choice(["interpreter", "mlir"]),
    default="interpreter",
    show_default=True,
    help="mlir compares the results with those of upstream MLIR's own compiler.",
)
@click.option(
    "--finite", is_flag=True, help="Also name the first op that makes a NaN or an infinity."
)
@click.option(
    "--steps",
    "limit",
    type=click.IntRange(1),
    metavar="N",
    help="End each loop after N steps. By default, after as many as take a few seconds.",
)
@click.option(
    "--thorough", is_flag=True, help="Run every loop, and all loop IR, to its end. This is slow."
)
def command(
    job: Job,
    files: dict[str, str],
    seed: int,
    passes: str,
    against: str,
    finite: bool,
    limit: int | None,
    thorough: bool,
) -> None:
    """Compare a program with the interpreter, and name the first node and pass that diverge.

    --passes runs ahead of the usual pipeline, and is checked with it. A saved program has to give
    the same bits as its --source, which is checked in its place.
    """
    if job.is_saved != (job.source is not None):
        raise click.UsageError("a saved program needs its --source, and nothing else takes one")
    if against == "mlir" and (finite or limit or thorough):
        raise click.UsageError("--finite, --steps and --thorough do not go with --against mlir")
    saved, job = (job.compile(), job.original) if job.is_saved else (None, job)
    steps = job.steps(passes)
    signature = Signature.of(run_pipeline(job.module, FRONT, job.options).entry)
    inputs = gather_inputs(signature, job, files, seed)
    if against == "mlir":
        module = run_pipeline(job.module, steps, job.options)
        program = saved or compile_program(module, job.options, job.runs_on, job.threads)
        _compare_with_mlir(program, job, inputs)
        return
    report = check(
        job.module,
        job.options,
        job.runs_on,
        inputs,
        steps,
        job.threads,
        finite=finite,
        steps=limit,
        thorough=thorough,
    )
    rows = (
        (
            key or "none: compared loosely",
            len(group),
            f"{max(f.verdict.ulps for f in group):.3g}",
            f"{max(f.verdict.share for f in group):.3g}",
        )
        for key in dict.fromkeys(finding.capsule for finding in report.nodes)
        for group in [[finding for finding in report.nodes if finding.capsule == key]]
    )
    if report.nodes:
        columns = "capsule", ">nodes", ">worst ulp", ">share of bound"
        print_table("Each node alone, against the interpreter", columns, rows)
    if report.failure is not None:
        raise _error(report.failure)
    if saved is not None:
        _compare(saved, job, inputs)
    _print_limits(report)
    if report.nodes:
        count = counted(len(report.nodes), "node")
        click.echo(f"ok: {count} within bounds, and the whole program gives the same bits")
    else:  # as in loop IR
        click.echo("ok: the program gives the interpreter's results")


def _print_limits(report: Report) -> None:
    if report.steps is not None:
        steps = counted(report.steps, "step")
        click.echo(f"note: loops were ended after {steps}; --steps allows more", err=True)
    if unfinished := report.kernels - report.whole_kernels:
        share = f"{unfinished} of {counted(report.kernels, 'kernel')}"
        click.echo(f"note: the loop IR of {share} ran in part; --thorough runs it all", err=True)


def _error(failure: Finding) -> Error:
    what = "a result" if failure.op is None else subject_of(failure.op)
    how = f"is outside the bound of {failure.capsule}" if failure.capsule else "diverges"
    stage = "LLVM's code generation" if failure.stage == LLVM else f"the pass '{failure.stage}'"
    message = f"{what} {how}{in_steps(failure.steps)} after {stage}: {failure.verdict}"
    notes = []
    if failure.fewest_steps:
        notes.append(f"the results are right until loops take step {failure.fewest_steps - 1}")
    if not failure.is_certain:
        notes.append("legalize or LLVM may be at fault instead; --thorough or smaller sizes tell")
    return Error(message, failure.location, map(Note, notes))


def _compare_with_mlir(program: Program, job: Job, inputs: Mapping[str, Any]) -> None:
    """The program goes first: it refuses a bad index, where MLIR's code would abort."""
    got = results_of(program, [x.copy() for x in inputs.values()])
    expected = run_in_mlir(export(job.module, job.options), inputs, job.options.constants)
    near = tolerance(run_pipeline(job.module, PLANNED, job.options), job.options)
    for output, ours, theirs in zip(program.outputs, got, expected, strict=True):
        if output.type.element.part.is_float and ours.shape == theirs.shape:
            verdict = nearness(ours, theirs, licensed=False, near=near)
        else:
            verdict = difference([ours], [theirs]) or Verdict()
        if not verdict.holds:
            raise Error(f"the result '{output.name}' differs from MLIR's: {verdict}")
    click.echo(f"ok: MLIR agrees on {counted(len(got), 'result')}")


def _compare(saved: Program, source: Job, inputs: Mapping[str, Any]) -> None:
    arguments = saved.executable.signature.arrange((), inputs)
    got, expected = (
        results_of(program, [x.copy() for x in arguments])  # a donated one is written
        for program in (saved, source.compile())
    )
    if len(got) != len(expected):
        raise Error(f"the saved program gives {counted(len(got), 'result')}, not {len(expected)}")
    if verdict := difference(got, expected):
        raise Error(f"the saved program does not give the bits of {source.file}: {verdict}")
