from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import click

from tensmith.cache.tuning import store_records
from tensmith.passes.discardable import spans
from tensmith.tune.tuner import Subject, Tuner

from .arrays import gather_inputs, input_flags
from .job import Job, size_pairs, subcommand
from .output import print_table
from .roofline import peaks_for


@subcommand()
@input_flags
@click.option(
    "--at",
    multiple=True,
    metavar="NAME=SIZE",
    callback=size_pairs,
    help="The size to time a symbolic program at. Unlike --dim, it stays symbolic.",
)
@click.option(
    "--budget",
    type=click.FloatRange(0),
    default=60.0,
    show_default=True,
    metavar="SECONDS",
    help="How long to search.",
)
def command(job: Job, files: dict[str, str], seed: int, at: dict[str, int], budget: float) -> None:
    """Search for faster schedules, and store them for later compilations. Ctrl-C keeps the best."""
    target = job.options.target
    tuner = Tuner(
        job.module,
        job.options,
        lambda program: gather_inputs(program.executable.signature, job, files, seed, at),
        device=job.runs_on,
        threads=job.threads,
        peaks=peaks_for(job),
    )
    store_records(target, {})  # a folder that cannot take them is better found out now
    with contextlib.suppress(KeyboardInterrupt):
        _search(tuner, budget)
    ratios = tuner.confirmed()
    # A kernel on which the default held its own loses any earlier record.
    path = store_records(target, {k: tuner.best[k] if k in ratios else {} for k in tuner.subjects})
    columns = ("kernel", "nodes", ">default µs", ">tuned µs", "changes", "candidates")
    rows = ([*_row(subject, ratios.get(key))] for key, subject in tuner.subjects.items())
    print_table(f"Tuned for {target.name}", columns, rows)
    saved = sum(tuner.subjects[key].default_seconds * (1 - ratio) for key, ratio in ratios.items())
    before, after = (1e6 * (tuner.call_seconds - x) for x in (0, saved))
    click.echo(f"launches: {before:.1f} µs -> {after:.1f} µs    stored in {path}")
    for fault in tuner.faults:
        click.echo(f"error: {fault} changes the result, and was not kept", err=True)
    click.get_current_context().exit(1 if tuner.faults else 0)


def _search(tuner: Tuner, budget: float) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console, start = Console(stderr=True), time.monotonic()
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    # No thread redraws it, since that would disturb the timing.
    with Progress(*columns, console=console, auto_refresh=False) as progress:
        task = progress.add_task("", total=budget)
        for _ in tuner.rounds() if budget else ():
            tried = sum(subject.search.measured for subject in tuner.subjects.values())
            text = (
                f"{tried} candidates, {len(tuner.best)} of {len(tuner.subjects)} kernels improved"
            )
            progress.update(
                task, completed=time.monotonic() - start, description=text, refresh=True
            )
            if time.monotonic() - start >= budget:
                break


def _row(subject: Subject, ratio: float | None) -> Iterator[str]:
    search, microseconds = subject.search, 1e6 * subject.default_seconds
    changes = (f"{n} = {x}" for n, x in search.best.items() if x != search.space.default[n])
    pruned = (f"{count} {why}" for why, count in search.pruned.items())
    yield from (subject.family, spans(subject.nodes), f"{microseconds:.1f}")
    yield from (
        (f"{microseconds * ratio:.1f}", ", ".join(changes).lower()) if ratio else ("", "none")
    )
    yield ", ".join([f"{search.measured} timed", *pruned, *["none left"] * search.is_done])
