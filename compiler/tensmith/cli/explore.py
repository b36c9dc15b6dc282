from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, NoReturn, cast

import click

from tensmith.audit.lint.remarks import lint
from tensmith.backends.executable import signature_of
from tensmith.cache.tuning import with_tuning
from tensmith.driver import compile_lowered, compile_program
from tensmith.explore.page import page_of
from tensmith.explore.record import Record
from tensmith.explore.stages import compilation_of
from tensmith.frontend.specialize import variables_in
from tensmith.passes.progress import progress
from tensmith.targets import Gpu
from tensmith_dialect.errors import Error, InputError, ResourceError
from tensmith_dialect.signature import Signature
from tensmith_runtime import Executable, Program

from .arrays import gather_inputs, input_flags, open_sizes
from .job import Job, passes_flag, subcommand, timing_flag
from .measure import Measurement, caveat_on, measure, seconds_flag
from .output import computed_by, numerics_text, write_file
from .plan import lint_flag
from .roofline import peaks_for, with_roofline

_PATIENCE = 20.0  # seconds for a first call on random inputs, on which a loop may never end


class _Subject(NamedTuple):
    record: Record
    signature: Signature
    outline: Callable[[], Executable]  # which may lack its constants
    compile: Callable[[], Program]


@subcommand()
@passes_flag
@timing_flag
@input_flags
@seconds_flag
@lint_flag
@click.option("--run/--no-run", default=True, help="Run the program, to time its launches.")
@click.option("-o", "--output", required=True, metavar="FILE.html", help="The page to write.")
def command(
    job: Job,
    passes: str,
    files: dict[str, str],
    seed: int,
    seconds: float,
    lints: bool,
    run: bool,
    output: str,
) -> None:
    """Write one page for a browser: the source, the IR after each pass, the graph, and each
    launch's code and time. --passes come before the pipeline."""
    record, signature, outline, compile = (_saved if job.is_saved else _compiled)(job, passes)
    if lints and job.options.target.is_simt:
        with job.timing.stage("lint"):
            record.index["lint"] = asdict(lint(outline(), cast("Gpu", job.options.target)))
    untimed, measured = _reason_against(job, run, open_sizes(signature, job, files)), None
    if untimed is None:
        try:
            measured = _measured(job, compile(), files, seed, seconds)
        except Error as error:
            untimed = str(error)
        except MemoryError:
            untimed = "the program's tensors do not fit in memory"
    write_file(output, page_of(_with_figures(record.data(), job, measured, untimed), record.chunks))
    if untimed and run:
        click.echo(f"note: the page has no times: {untimed}", err=True)


def _with_figures(
    index: Mapping[str, Any], job: Job, measured: Measurement | None, untimed: str | None
) -> dict[str, Any]:
    """Adds what `plan` and `bench` would print."""
    plan, call = index["plan"], None
    if measured:
        inputs = (port["name"] for port in index["ports"] if port["kind"] == "input")
        call = {"seconds": measured.call_seconds, "sizes": {**job.dims, **measured.sizes}}
        call["isRandom"] = any(name not in job.inputs for name in inputs)
    costs = (
        measured.launches if measured else (with_roofline(x, {}, None) for x in plan["launches"])
    )
    launches = [
        {**cost, **shown, "computes": computed_by({**cost, "nodes": shown["own"]}, plan["groups"])}
        for cost, shown in zip(costs, index["launches"], strict=True)
    ]
    numerics = {key: numerics_text(x["numerics"]) for key, x in plan["capsules"].items()}
    figures = {"launches": launches, "numerics": numerics, "call": call, "untimed": untimed}
    return {**index, **figures, "plan": {**plan, "launches": None}}


def _saved(job: Job, passes: str) -> _Subject:
    if passes:
        raise click.UsageError(f"{job.file} is compiled already, so it takes no --passes")
    record = Record.of_saved(str(job.file), saved := job.executable)
    return _Subject(record, saved.signature, lambda: saved, job.compile)


def _compiled(job: Job, passes: str) -> _Subject:
    steps, name = job.steps(passes), "<stdin>" if job.file == "-" else str(job.file)
    variant = job.imported(variables) if (variables := variables_in(steps)) else job.variant
    options = with_tuning(variant.options)
    with progress(job.timing):
        compilation = compilation_of(variant.module, steps, options, job.timing)
        with job.timing.stage("page"):
            record = Record.of_stages(name, job.opened.listing(), compilation, options)
    module, lowered = (compilation.stages[at].module for at in (len(steps), -1))

    def compile() -> Program:
        return compile_program(module, variant.options, job.runs_on, job.threads, job.timing)

    outline = partial(compile_lowered, lowered, options)
    return _Subject(record, signature_of(lowered.entry), outline, compile)


def _reason_against(job: Job, run: bool, sizes: list[str]) -> str | None:
    if not run:
        return "--no-run was given"
    if job.runs_on.endswith("-sim"):
        return f"{job.runs_on} is a simulator, whose time says nothing of a GPU's"
    if sizes:
        return f"nothing gives {', '.join(sizes)} a size: use --dim or --input"
    return None


def _measured(
    job: Job, program: Program, files: Mapping[str, str], seed: int, seconds: float
) -> Measurement:
    if reason := caveat_on(program):
        raise ResourceError(reason)
    inputs = gather_inputs(program.executable.signature, job, files, seed)
    is_random = not files.keys() >= inputs.keys()
    try:
        with _limited(is_random):
            program.count_launches(inputs)
        return measure(program, inputs, seconds, peaks_for(job))
    except InputError as error:
        if not is_random:
            raise
        raise InputError(f"a call on random inputs fails, so give --input: {error}") from None


@contextlib.contextmanager
def _limited(wanted: bool) -> Iterator[None]:
    """A call looks for signals as it runs. Only the main thread gets them."""

    def give_up(*_: object) -> NoReturn:
        raise ResourceError(
            f"a call on random inputs has not ended after {_PATIENCE:g} s, so give --input"
        )

    if not (wanted and threading.current_thread() is threading.main_thread()):
        yield
        return
    before = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, _PATIENCE)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
