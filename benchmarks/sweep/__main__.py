"""`python -m benchmarks.sweep`."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TextIO

import click

from tensmith.cli.output import print_table
from tensmith_runtime.threads import thread_count

from . import FAMILIES
from .cases import cases_of, expanded
from .measure import Measured, measure


def _print_cases(title: str, cases: Iterable[Measured]) -> None:
    columns = (">ratio", ">µs", ">peer µs", ">% of roofline", ">launches", "slowest", "case")
    rows = (
        (
            f"{x.ratio:.2f}",
            f"{1e6 * x.seconds:.0f}",
            f"{1e6 * x.peer_seconds:.0f}",
            f"{100 * x.of_roofline:.0f}",
            sum(launch.runs for launch in x.launches),
            x.slowest.kernel if x.slowest else "",
            x.case,
        )
        for x in cases
    )
    print_table(title, columns, rows)


def _report(families: Mapping[str, Sequence[Measured]], worst: int) -> None:
    every = [case for cases in families.values() for case in cases]
    by_ratio = sorted(every, key=lambda case: case.ratio)
    _print_cases("Furthest behind ONNX Runtime", by_ratio[:worst])
    if rest := sorted(by_ratio[worst:], key=lambda case: case.of_roofline)[:worst]:
        _print_cases("Of the others, furthest from the roofline", rest)
    ratios = {name: [x.ratio for x in cases] for name, cases in {**families, "all": every}.items()}
    rows = (
        (
            name,
            len(x),
            sum(r < 1 for r in x),
            f"{min(x):.2f}",
            f"{statistics.geometric_mean(x):.2f}",
        )
        for name, x in ratios.items()
        if x
    )
    print_table("Ratios", ("family", ">cases", ">under 1", ">least", ">geometric mean"), rows)


@click.command(epilog=f"Families: {', '.join(FAMILIES)}.")
@click.argument("families", nargs=-1, type=click.Choice(list(FAMILIES)), metavar="[FAMILY]...")
@click.option("--only", default="", metavar="TEXT", help="Take the cases that contain this.")
@click.option("--case", "own", multiple=True, metavar="LINE", help="A line as in the tables.")
@click.option("--threads", type=click.IntRange(1), help="For both sides; all by default.")
@click.option("--worst", type=click.IntRange(1), default=25, show_default=True, help="To list.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write every figure here.")
def main(
    families: Sequence[str],
    only: str,
    own: Sequence[str],
    threads: int | None,
    worst: int,
    json_file: TextIO | None,
) -> None:
    """Races Tensmith against ONNX Runtime on each FAMILY of ops, or on all, and lists the worst.

    The exit status is 1 if a case failed or gave another result than ONNX Runtime.
    """
    tables = {name: cases_of(name) for name in families or (() if own else FAMILIES)}
    tables["given"] = [case for line in own for case in expanded(line)]
    chosen = [(name, case) for name, cases in tables.items() for case in cases if only in case]
    if not chosen:
        raise click.UsageError(f"no case contains '{only}'")
    measured, failures = dict[str, list[Measured]](), 0
    for number, (family, case) in enumerate(chosen, 1):
        try:
            measured.setdefault(family, []).append(result := measure(case, thread_count(threads)))
            outcome = f"{result.ratio:.2f}"
        except Exception as error:  # one case's fault must not hide the others' figures
            outcome, failures = f"{type(error).__name__}: {error}", failures + 1
        click.echo(f"[{number}/{len(chosen)}] {case}: {outcome}", err=True)
    _report(measured, worst)
    if json_file:
        json.dump({name: [*map(asdict, x)] for name, x in measured.items()}, json_file, indent=2)
    if failures:
        raise click.ClickException(f"{failures} of {len(chosen)} cases failed")


if __name__ == "__main__":
    main()
