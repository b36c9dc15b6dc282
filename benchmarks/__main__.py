"""`python -m benchmarks`."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TextIO

import click

from .catalog import EVERY_PEER, RACES, Race
from .engines import ENGINES
from .memory import add_peaks
from .options import chosen, folder_option
from .race import Workers, race
from .report import Result, as_json, markdown
from .suite import WORKLOADS


def _suite_flags(command: Callable[..., None]) -> Callable[..., None]:
    for name, suite in reversed(RACES.items()):
        command = click.option(f"--{name}", is_flag=True, help=f"Take {suite.summary}.")(command)
    return command


@click.command(epilog=f"Workloads: {', '.join(WORKLOADS)}.\n\nEngines: {', '.join(ENGINES)}.")
@click.argument("names", nargs=-1)
@_suite_flags
@folder_option
@click.option("--memory", is_flag=True, help="Also measure each model's peak memory.")
@click.option("--rounds", type=click.IntRange(1), default=10, show_default=True, help="Turns each.")
@click.option("--engines", help="Separated by commas; by default, all that the suite counts.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write every figure here.")
def main(
    names: Sequence[str],
    memory: bool,
    rounds: int,
    engines: str | None,
    json_file: TextIO | None,
    **flags: bool,
) -> None:
    """Races Tensmith against its peers on the workloads NAMES (`*` is a wildcard), or on all.

    The exit status is 1 if an engine failed or gave a wrong result.
    """
    usual = Race("the kernels and the benchmark models", WORKLOADS, EVERY_PEER)
    suite, *others = [RACES[name] for name, is_given in flags.items() if is_given] or [usual]
    if others:
        raise click.UsageError("the options choose different suites: give one")
    workloads = [suite.workloads[name] for name in chosen("workload", names, suite.workloads)]
    patterns = engines.split(",") if engines else suite.engines
    entrants = [ENGINES[name] for name in chosen("engine", patterns, ENGINES)]
    shares = suite.processes == "shared"

    results = []
    with Workers() as shared:
        for number, workload in enumerate(workloads, 1):
            click.echo(f"[{number}/{len(workloads)}] {workload.name}", err=True)
            entries = race(workload, entrants, rounds, shared if shares else None)
            if memory:
                add_peaks(workload, entries)
            results.append(Result(workload, entries))

    click.echo(markdown(results, with_startup=not shares))
    if json_file:
        click.echo(json.dumps(as_json(results), indent=2), json_file)
    if any(e.status in ("wrong", "failed") for result in results for e in result.entries.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
