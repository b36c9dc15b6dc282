"""`python -m benchmarks.c_speed`: emitted C against the JIT."""

from __future__ import annotations

import shlex
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import click

from tensmith_runtime import Program, load
from tensmith_runtime.cpu import thread_count

from .emitted_c import CProgram, build, emit
from .suite import WORKLOADS
from .worker import seconds_per_call
from .workload import Workload


def _row(workload: Workload, commands: Sequence[str], threads: int, rounds: int) -> list[str]:
    data, builds = workload.draw(), []
    with tempfile.TemporaryDirectory() as name:
        executable = emit(workload.program(), folder := Path(name), constants=data.constants)
        programs: list[Program] = [load(executable, threads=threads)]
        for command in commands:
            start = perf_counter()
            library = build(folder, shlex.split(command))
            builds.append(perf_counter() - start)
            programs.append(CProgram(executable, library, threads))
    arguments = tuple(data.inputs.values())
    expected, *results = (workload.to_check(program(*arguments)) for program in programs)
    for command, result in zip(commands, results, strict=True):
        if [x.tobytes() for x in result] != [x.tobytes() for x in expected]:
            raise click.ClickException(f"{workload.name} from {command} lacks the JIT's bits")
    turns = [[seconds_per_call(program, arguments) for program in programs] for _ in range(rounds)]
    jit, *others = map(statistics.median, zip(*turns, strict=True))
    cells = (
        f"{x / jit:.2f}, built in {took:.1f} s" for x, took in zip(others, builds, strict=True)
    )
    return [workload.name, f"{jit * 1e3:.3g} ms", *cells]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--cc", "compilers", multiple=True, default=("gcc", "clang"), show_default=True)
@click.option("--flags", default="-O2 -march=native -pthread", show_default=True)
@click.option("--threads", type=click.IntRange(1), help="By default, all that the process has.")
@click.option("--rounds", type=click.IntRange(1), default=10, show_default=True, help="Turns each.")
def main(
    names: Sequence[str], compilers: Sequence[str], flags: str, threads: int | None, rounds: int
) -> None:
    """Prints each compiler's time over the JIT's for the workloads NAMES, by default MiniLM."""
    click.echo(f"| Workload | JIT | {' | '.join(compilers)} |\n{'|---' * (2 + len(compilers))}|")
    commands = [f"{compiler} {flags}" for compiler in compilers]
    for name in names or ("minilm_1x128", "minilm_8x512"):
        click.echo(
            f"| {' | '.join(_row(WORKLOADS[name], commands, thread_count(threads), rounds))} |"
        )


if __name__ == "__main__":
    main()
