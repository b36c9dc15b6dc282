"""figures.json: what `benchmarks.record` has measured, and all that `benchmarks.page` shows.

    {"version": 1, "machine": ..., "packages": {NAME: VERSION}, "suites": {SUITE: {ROW: ...}}}

A row is null until it is measured. Then it has its "commit", its "rounds", and either its suite's
figures, in seconds and bytes, or why it "failed".
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import click

from .catalog import RACES
from .race import Entry
from .report import Result

FILE = Path(__file__).with_name("figures.json")
_VERSION = 1

Row: TypeAlias = dict[str, Any]


@dataclass
class Figures:
    machine: str = ""
    packages: dict[str, str] = field(default_factory=dict)
    suites: dict[str, dict[str, Row | None]] = field(default_factory=dict)

    @staticmethod
    def read(path: Path) -> Figures:
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("version") != _VERSION:
                raise click.ClickException(f"{path} is not in version {_VERSION} of the format")
            return Figures(**fields)
        except OSError as error:
            raise click.ClickException(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise click.ClickException(f"{path} is not from `benchmarks.record`") from None

    def write(self, path: Path) -> None:
        """With a line for each row. An interruption leaves the old file or the new one."""
        fields = {"version": _VERSION, **asdict(self)}
        (new := path.with_name(f"{path.name}.new")).write_text(_lines(fields, 3) + "\n", "utf-8")
        new.replace(path)

    def join(self, machine: str, packages: Mapping[str, str]) -> None:
        """Figures stand together only if one machine measured them, with the same packages."""
        ours, theirs = {"machine": machine, **packages}, {"machine": self.machine, **self.packages}
        for name, value in ours.items():
            if (recorded := theirs.get(name)) and recorded != value:
                raise click.ClickException(
                    f"the figures are for {name} {recorded}, not {value}; --anew discards them"
                )
        self.machine = machine
        self.packages |= packages

    def tried(self, suite: str) -> dict[str, Row]:
        return {name: row for name, row in self.suites.get(suite, {}).items() if row}

    def measured(self, suite: str) -> dict[str, Row]:
        return {name: row for name, row in self.tried(suite).items() if "failed" not in row}

    def results(self, suite: str) -> list[Result]:
        """Of a race. A workload that has left the suite since is left out."""
        rows = self.measured(suite)
        return [
            Result(workload, {engine: Entry(**x) for engine, x in rows[name]["engines"].items()})
            for name, workload in RACES[suite].workloads.items()
            if name in rows
        ]


def race_row(entries: Mapping[str, Entry]) -> Row:
    """Without the fields that are at their defaults, and the versions, which the file has once."""
    plain = asdict(Entry())
    return {
        "engines": {
            name: {k: x for k, x in asdict(entry).items() if x != plain[k] and k != "version"}
            for name, entry in entries.items()
        }
    }


def tidied(value: Any, key: str = "") -> Any:
    """Floats have four digits, and messages lack the folders of the machine that gave them."""
    match value:
        case float():
            return float(f"{value:.4g}")
        case str() if key in ("failed", "reason"):
            return " ".join(re.sub(r"(?<!\w)/\S*/", "", value).split())[:200]
        case list():
            return [*map(tidied, value)]
        case dict():
            return {name: tidied(x, name) for name, x in value.items()}
    return value


def _lines(value: Any, depth: int, indent: str = "\n") -> str:
    if not (depth and value and isinstance(value, dict)):
        return json.dumps(value)
    inner = indent + "  "
    members = (f"{inner}{json.dumps(k)}: {_lines(x, depth - 1, inner)}" for k, x in value.items())
    return "{" + ",".join(members) + indent + "}"
