"""What has happened so far, on the disk after every test."""

from __future__ import annotations

import json
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1


@dataclass(frozen=True)
class Result:
    test: str
    outcome: str
    seconds: float = 0
    detail: str = ""
    # What the test gave to pytest's `record_property`.
    figures: Mapping[str, Any] = field(default_factory=dict)


class Report:
    """results.jsonl only grows. report.md is written aside and moved, so it is always whole."""

    def __init__(self, folder: Path, machine: Mapping[str, str]) -> None:
        self.folder, self.machine, self._lock = folder, machine, threading.Lock()
        self._results: dict[str, Result] = {}
        folder.mkdir(parents=True, exist_ok=True)
        header = json.dumps({"version": VERSION, "machine": machine})
        (folder / "results.jsonl").write_text(header + "\n")
        self.expect([])

    def expect(self, tests: Sequence[str], outcome: str = "not run") -> None:
        with self._lock:
            self._results |= {test: Result(test, outcome) for test in tests}
            self._write()

    def add(self, result: Result) -> None:
        with self._lock:
            self._results[result.test] = result
            with open(self.folder / "results.jsonl", "a") as file:
                print(json.dumps(asdict(result), default=str), file=file)
            self._write()
            if result.outcome != "passed":
                print(f"{result.outcome}: {result.test}", flush=True)

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.outcome for result in self._results.values())

    @property
    def summary(self) -> str:
        return ", ".join(f"{n} {outcome}" for outcome, n in self.counts.items()) or "No tests"

    def _write(self) -> None:
        partial = self.folder / "report.partial"
        partial.write_text("\n".join(self._lines()) + "\n", "utf-8")
        partial.replace(self.folder / "report.md")

    def _lines(self) -> Iterator[str]:
        results = self._results.values()
        yield f"# GPU tests\n\n{self.summary}.\n"
        yield from (f"- {name}: {value}" for name, value in self.machine.items())
        tables: dict[tuple[str, ...], list[Result]] = {}
        for result in results:
            if result.figures:
                tables.setdefault(tuple(result.figures), []).append(result)
        for columns, rows in tables.items():
            yield f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
            yield from (f"| {' | '.join(map(str, row.figures.values()))} |" for row in rows)
        for result in results:
            if result.outcome not in ("passed", "not run"):
                yield f"\n## {result.test}: {result.outcome}\n"
                yield from (f"    {line}" for line in result.detail.splitlines())
