"""`python -m benchmarks.record`: measures suite after suite into figures.json."""

from __future__ import annotations

import multiprocessing
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import click

from tensmith_runtime.threads import thread_count

from . import c_speed, jit_calls, llm, startup
from .catalog import RACES
from .engines import ENGINES
from .figures import FILE, Figures, Row, race_row, tidied
from .graphs import GRAPHS
from .memory import add_peaks
from .options import chosen, folder_option
from .page import BLOCKS
from .race import PATIENCE, NoTime, Workers, race
from .report import machine
from .sweep import FAMILIES, SWEEP_ROUNDS

_PACKAGES = "llvmlite", "onnxruntime", "openvino", "torch", "jax", "numpy", "scipy", "ducc0"


@dataclass(frozen=True)
class Suite:
    """`measure` takes a row, the rounds, and workers that last as long as the suite."""

    rows: Collection[str]
    rounds: int
    measure: Callable[[str, int, Workers], Row]


def _raced(name: str, rounds: int, with_peaks: bool = False) -> Suite:
    suite = RACES[name]

    def measure(row: str, rounds: int, shared: Workers) -> Row:
        shares, workload = suite.processes == "shared", suite.workloads[row]
        with nullcontext(shared) if shares else Workers(suite.processes == "cold") as workers:
            entries = race(workload, [ENGINES[x] for x in suite.engines], rounds, workers)
        if with_peaks:
            try:
                add_peaks(workload, entries)
            except NoTime as error:  # the times stand without them
                click.echo(f"no peak memory ({error}), ", nl=False, err=True)
        return race_row(entries)

    return Suite(suite.workloads, rounds, measure)


def _apart(rows: Collection[str], rounds: int, function: Callable[[str, int], Row]) -> Suite:
    """Each row has a process of its own, so that its threads and its faults end with it."""

    def measure(row: str, rounds: int, _: Workers) -> Row:
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn, signal.alarm, (PATIENCE,)) as process:
            return process.submit(function, row, rounds).result()

    return Suite(rows, rounds, measure)


def _here(rows: Collection[str], rounds: int, function: Callable[[str, int], Row]) -> Suite:
    return Suite(rows, rounds, lambda row, rounds, _: function(row, rounds))


def _sweep(family: str, rounds: int) -> Row:
    from .sweep.measure import family_figures  # it needs ONNX

    return family_figures(family, thread_count(None), rounds)


# What matters most comes first, for a record that is cut short.
SUITES = {
    "zoo": _raced("zoo", 6, with_peaks=True),
    "first": _here(startup.FIRST_LIMITS, 3, startup.first),
    "models": _raced("models", 5),
    "science": _raced("science", 4),
    "kernels": _raced("kernels", 5),
    "bf16": _raced("bf16", 6),
    "training": _raced("training", 5),
    "pytorch": _raced("pytorch", 5),
    "related": _here(startup.RELATED, 3, startup.related),
    "command": _here(["tiny"], 9, startup.command),
    "growth": _apart(GRAPHS, 1, startup.growth),
    "architectures": _raced("architectures", 3),
    "backward": _raced("backward", 5),
    "calls": _apart(jit_calls.CALLS, 3, jit_calls.cached_call),
    "c": _apart(c_speed.MODELS, 5, c_speed.against_jit),
    "searches": _raced("searches", 3),
    "fourier": _raced("fourier", 3),
    "llm": _apart(llm.FORMATS, 5, llm.against_llama_cpp),
    "sweep": _apart(FAMILIES, SWEEP_ROUNDS, _sweep),
    "nearby": _raced("nearby", 3),
}


def _faults(row: Row) -> dict[str, str]:
    """By engine, or under "" the whole row's."""
    untimed = {name: x for name, x in row.get("engines", {}).items() if "status" in x}
    faults = {name: f"{x['status']}: {x['reason']}" for name, x in untimed.items()}
    return {"": row["failed"]} if "failed" in row else faults


def _is_whole(row: Row) -> bool:
    """A peer that refuses a model, or is wrong, is a finding. One that is not installed is not."""
    return all(
        name and ENGINES[name].is_peer and not fault.startswith("missing")
        for name, fault in _faults(row).items()
    )


def record(
    figures: Figures, name: str, rows: Sequence[str], rounds: int, commit: str
) -> Iterator[bool]:
    """Measures these rows of a suite into `figures`, and says after each whether it is whole."""
    suite, earlier = SUITES[name], figures.tried(name)
    figures.suites[name] = {row: earlier.get(row) for row in suite.rows}
    with Workers() as shared:
        for number, row in enumerate(rows, 1):
            click.echo(f"{name} [{number}/{len(rows)}] {row}: ", nl=False, err=True)
            start = time.monotonic()
            try:
                found = suite.measure(row, rounds, shared)
            except Exception as error:  # one row's fault must not cost the others their figures
                kind = error.status if isinstance(error, NoTime) else type(error).__name__
                found = {"failed": f"{kind}: {error}"}
                shared.close()  # they may be in the middle of a request
            figures.suites[name][row] = tidied({"commit": commit, "rounds": rounds, **found})
            click.echo(f"{time.monotonic() - start:.0f} s", err=True)
            for engine, fault in _faults(found).items():
                click.echo(f"    {engine} {fault}", err=True)
            yield _is_whole(found)


def _packages() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _commit() -> str:
    """The last one that changed the product, with a plus if that has been edited since."""

    def git(*arguments: str) -> str:
        line = ["git", *arguments, "--", "compiler", "dialect", "runtime"]
        return run(line, cwd=FILE.parents[1]).stdout.strip()

    run = partial(subprocess.run, capture_output=True, text=True)
    with suppress(FileNotFoundError):
        if last := git("log", "-1", "--format=%h"):
            return last + "+" * bool(git("status", "--porcelain"))
    raise click.UsageError("this is not a git checkout, so give --commit")


@click.command(epilog=f"Suites: {', '.join(SUITES)}.")
@click.argument("suites", nargs=-1)
@click.option("--only", multiple=True, metavar="ROW", help="Measure it again; `*` is a wildcard.")
@click.option("--rounds", type=click.IntRange(1), help="By default, each suite has its own.")
@click.option("--anew", is_flag=True, help="First discard all that the file has.")
@click.option("--commit", help="What is measured; by default, as git says.")
@click.option(
    "--file",
    type=click.Path(dir_okay=False, path_type=Path),
    default=FILE,
    help="Another one than benchmarks/figures.json, as for a trial.",
)
@folder_option
def main(
    suites: Sequence[str],
    only: Sequence[str],
    rounds: int | None,
    anew: bool,
    commit: str | None,
    file: Path,
) -> None:
    """Measures the SUITES, or all, and saves after each row. `python -m benchmarks.page` then
    writes the manual's figures.

    A row that the file has for this commit is kept, so the same command resumes. The exit status
    is 1 if a row failed or lacked a peer.
    """
    names, commit = chosen("suite", suites, SUITES), commit or _commit()
    wanted = chosen("row", only, [row for name in names for row in SUITES[name].rows])
    figures = Figures.read(file) if file.exists() and not anew else Figures()
    figures.join(machine(), _packages())
    try:
        figures.write(file)
    except OSError as error:
        raise click.ClickException(f"cannot write {file}: {error.strerror}") from None

    failures = 0
    for name in names:
        suite, start = SUITES[name], time.monotonic()
        done = {n for n, x in figures.tried(name).items() if x["commit"] == commit and _is_whole(x)}
        if rows := [row for row in suite.rows if row in wanted and (only or row not in done)]:
            for is_whole in record(figures, name, rows, rounds or suite.rounds, commit):
                figures.write(file)
                failures += not is_whole
            click.echo(f"\n{BLOCKS[name].text(figures)}\n")
            click.echo(f"{name} took {time.monotonic() - start:.0f} s\n", err=True)
    if failures:
        raise click.ClickException(f"{failures} of the rows failed or lacked a peer")


if __name__ == "__main__":
    main()
