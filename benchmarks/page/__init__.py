"""Writes the figures into the manual: docs/performance.md, the README's headlines and its chart.

A page is written by hand, apart from what lies between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from benchmarks.catalog import RACES
from benchmarks.figures import Figures

from . import races, summary, times
from .cells import listed
from .chart import chart

ROOT = Path(__file__).parents[2]
MARKED = re.compile(r"^<!-- figures: (\S+) -->\n.*?^<!-- end -->$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    """One that shows a `suite` ends with its command, and with the rows that it lacks."""

    body: Callable[[Figures], str]
    suite: str | None = None

    def text(self, figures: Figures) -> str:
        if self.suite is None:
            return self.body(figures)
        parts = [self.body(figures)] if figures.measured(self.suite) else []
        return "\n\n".join([*parts, " ".join(_origin(figures, self.suite))])


def _origin(figures: Figures, suite: str) -> Iterator[str]:
    command = f"`python -m benchmarks.record {suite}`"
    tried, measured = figures.tried(suite), figures.measured(suite)
    if not tried:
        yield f"Not recorded. {command} measures it."
        return
    rounds = sorted({row["rounds"] for row in tried.values()})
    span = f"{rounds[0]} to {rounds[-1]}" if rounds[1:] else rounds[0]
    yield f"From {command}, in {span} round{'s' * (rounds != [1])}."
    if failed := [name for name in tried if name not in measured]:
        yield f"It failed on {listed(failed)}."
    if len(tried) < (rows := len(figures.suites[suite])):
        yield f"The record has only {len(tried)} of its {rows} rows."


_SUITES = {
    **{name: partial(races.every_row, name) for name in RACES},
    "pytorch": races.under_pytorch,
    "training": races.training,
    "nearby": partial(races.short_rows, "nearby"),
    "first": times.first,
    "related": times.related,
    "command": times.command,
    "growth": times.growth,
    "calls": times.calls,
    "c": times.portable_c,
    "llm": times.language_model,
    "sweep": times.sweep,
}
BLOCKS = {
    **{name: Block(body, name) for name, body in _SUITES.items()},
    "memory": Block(races.peaks, "zoo"),
    "compiling": Block(races.compile_times, "zoo"),
    "setting": Block(summary.setting),
    "summary": Block(summary.summary),
    "behind": Block(summary.behind),
    "headlines": Block(summary.headlines),
}


def pages(figures: Figures) -> dict[Path, str]:
    """What each file should hold."""

    def filled(found: re.Match[str]) -> str:
        if (name := found[1]) not in BLOCKS:
            raise click.ClickException(f"no figures are called '{name}'")
        parts = f"<!-- figures: {name} -->", BLOCKS[name].text(figures), "<!-- end -->"
        return "\n\n".join(filter(None, parts))

    marked = ROOT / "README.md", ROOT / "docs/performance.md"
    texts = {path: MARKED.sub(filled, path.read_text("utf-8")) for path in marked}
    return {**texts, ROOT / "docs/performance.svg": chart(figures)}
