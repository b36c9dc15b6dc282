"""`python -m benchmarks.startup`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import click

from benchmarks.figures import Figures
from benchmarks.graphs import GRAPHS
from benchmarks.options import folder_option
from benchmarks.page import BLOCKS
from benchmarks.processes import TENSMITH
from benchmarks.race import NoTime
from benchmarks.record import SUITES, record
from benchmarks.report import machine, milliseconds, table
from benchmarks.zoo import ZOO

from . import FIRST_LIMITS, in_turn


def _compile_times(names: Sequence[str], against: str | None) -> str:
    def compiling(name: str, python: str) -> float:
        return in_turn((TENSMITH, ZOO[name]), python=python)[0].compiling

    rows = []
    for name in (name for name in names or ZOO if name in ZOO):
        rows.append([name, milliseconds(ours := compiling(name, sys.executable))])
        if against:
            try:
                theirs = compiling(name, against)
                rows[-1] += [milliseconds(theirs), f"{ours / theirs:.2f}"]
            except NoTime:
                rows[-1] += ["refused", ""]
    return table(["Compiling alone", "ms", *["The other, ms", "Ratio"] * bool(against)], rows)


@click.command()
@click.argument(
    "parts", nargs=-1, type=click.Choice(["first", "related", "command", "growth", "zoo"])
)
@click.option(
    "--only",
    multiple=True,
    type=click.Choice([*FIRST_LIMITS, *ZOO, *GRAPHS]),
    metavar="NAME",
    help="A workload, a model of the zoo or a graph. By default, all.",
)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--against", metavar="PYTHON", help="Another Tensmith's, to compile the zoo with.")
@folder_option
def main(parts: Sequence[str], only: Sequence[str], rounds: int, against: str | None) -> None:
    """Prints start-up and compile times, and records nothing. The PARTS are `first` and `related`,
    unless others are named."""
    click.echo((figures := Figures(machine())).machine)
    for part in parts or ("first", "related"):
        if part == "zoo":
            try:
                click.echo(f"\n{_compile_times(only, against)}")
            except NoTime as refusal:
                raise click.ClickException(f"{part}: {refusal}") from None
            continue
        rows = [row for row in SUITES[part].rows if row.startswith((*only,) or "")]
        has_failed = not all([*record(figures, part, rows, rounds, commit="")])
        if figures.measured(part):
            click.echo(f"\n{BLOCKS[part].body(figures)}")
        if has_failed:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
