"""The results of races, as Markdown and as JSON."""

from __future__ import annotations

import platform
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from llvmlite import binding

from tensmith_runtime.threads import thread_count

from .engines import ENGINES
from .memory import allowance
from .race import Entry
from .workload import Workload

JSON_VERSION = 1


@dataclass(frozen=True)
class Result:
    workload: Workload
    entries: Mapping[str, Entry]

    @property
    def seconds(self) -> dict[str, float]:
        return {name: e.seconds for name, e in self.entries.items() if e.status == "timed"}

    def _times_over(self, slower: str, faster: str) -> float:
        """Round by round, since a shared machine's speed changes from one to the next. A peer that
        had lost has only the first rounds."""
        rounds = zip(self.entries[slower].rounds, self.entries[faster].rounds, strict=False)
        return statistics.median(a / b for a, b in rounds)

    def _closest_to(self, engine: str) -> str | None:
        only = self.workload.peer
        peers = [name for name in self.seconds if ENGINES[name].is_peer and only in (None, name)]
        return min(peers, key=lambda peer: self._times_over(peer, engine), default=None)

    @property
    def fastest_peer(self) -> str | None:
        """The one that comes closest to the first engine, which is Tensmith if that ran."""
        return self._closest_to(next(iter(self.seconds))) if self.seconds else None

    def ratio(self, engine: str) -> float | None:
        """The fastest peer's time over the engine's: above 1, the engine wins."""
        peer = self._closest_to(engine) if engine in self.seconds else None
        return self._times_over(peer, engine) if peer else None


def machine() -> str:
    information = Path("/proc/cpuinfo")
    lines = information.read_text().splitlines() if information.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{next(models, platform.machine())} ({binding.get_host_cpu_name()}), "
        f"{thread_count(None)} threads, {platform.system()}, Python {platform.python_version()}"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A column is set to the right if some cell of it starts with a digit."""
    columns = []
    for head, *cells in zip(header, *rows, strict=True):
        width = max(3, *map(len, (head, *cells)))
        is_numeric = any(cell[:1].isdigit() for cell in cells)
        align, end = (str.rjust, ":") if is_numeric else (str.ljust, "-")
        columns.append([align(cell, width) for cell in (head, "-" * (width - 1) + end, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.0f}" if seconds >= 0.0995 else f"{seconds * 1e3:#.3g}"


def _time_cells(result: Result, engines: Sequence[str], measure: str) -> list[str]:
    def cell(entry: Entry | None) -> str:
        if entry is None:
            return ""
        return milliseconds(getattr(entry, measure)) if entry.status == "timed" else entry.status

    return [result.workload.name, *(cell(result.entries.get(engine)) for engine in engines)]


def _mean_ratios(results: Sequence[Result], engine: str) -> list[str]:
    """A line with their geometric mean and the least of them, where there are several."""
    ratios = {r.workload.name: ratio for r in results if (ratio := r.ratio(engine)) is not None}
    if len(ratios) < 2:
        return []
    least, mean = min(ratios, key=ratios.__getitem__), statistics.geometric_mean(ratios.values())
    return [
        f"{engine}: a geometric mean of {mean:.2f} over {len(ratios)} of {len(results)} workloads, "
        f"and at least {ratios[least]:.2f} ({least})."
    ]


def _memory(results: Sequence[Result]) -> list[str]:
    rows = []
    for result in results:
        peaks = {name: e.peak for name, e in result.entries.items() if e.peak}
        if peaks and not result.workload.trained:
            ours, theirs = peaks["tensmith-default"], peaks["onnxruntime"]
            figures = ours, theirs, allowance(theirs)
            rows.append([result.workload.name, *(f"{x / 2**20:.0f}" for x in figures)])
    title = "Peak memory, in MiB, with an empty cache. The goal is 1.25 times the peer's plus 100."
    header = ["Workload", "tensmith-default", "onnxruntime", "Goal"]
    return [title, table(header, rows)] if rows else []


def _training_memory(results: Sequence[Result], engines: Sequence[str]) -> list[str]:
    def cell(entry: Entry | None) -> str:
        return f"{entry.peak / 2**20:.0f}" if entry and entry.peak else ""

    trained = (result for result in results if result.workload.trained)
    rows = [[x.workload.name, *(cell(x.entries.get(name)) for name in engines)] for x in trained]
    title = "Each process's peak memory, in MiB, with an empty cache. The goal is eager mode's."
    return [title, table(["Workload", *engines], rows)] if rows else []


def markdown(results: Sequence[Result], with_startup: bool = True) -> str:
    engines = [name for name in ENGINES if any(name in result.entries for result in results)]
    ours = [engine for engine in engines if not ENGINES[engine].is_peer]
    ratios = [engine.replace("tensmith", "Ratio").replace("-", ", ") for engine in ours]
    peer = "Peer" if all(result.workload.peer for result in results) else "Fastest peer"
    running = table(
        ["Workload", *engines, peer, *ratios, "Target"],
        (
            [
                *_time_cells(result, engines, "seconds"),
                result.fastest_peer or "",
                *("" if ratio is None else f"{ratio:.2f}" for ratio in map(result.ratio, ours)),
                f"{result.workload.target:.2f}",
            ]
            for result in results
        ),
    )
    startup = table(["Workload", *engines], (_time_cells(r, engines, "startup") for r in results))

    versions: dict[str, str] = {}
    absences: dict[str, list[str]] = {}
    for result in results:
        for name, entry in result.entries.items():
            if entry.status == "timed":
                versions[name] = entry.version
            else:
                absence = f"{name} {entry.status}: {entry.reason}"
                absences.setdefault(absence, []).append(result.workload.name)
    notes = [
        f"- Machine: {machine()}",
        *(f"- {name}: {version}" for name, version in versions.items()),
        *(f"- {absence} ({', '.join(names)})" for absence, names in absences.items()),
    ]
    parts = [
        f"Median time of a call, in ms. A ratio is the {peer.lower()}'s time over Tensmith's.",
        running,
        *(line for engine in ours for line in _mean_ratios(results, engine)),
    ]
    if with_startup:
        parts += [
            "From the source to the first result, in ms, with empty caches and the imports done.",
            startup,
        ]
    parts += [*_memory(results), *_training_memory(results, engines)]
    return "\n\n".join([*parts, "\n".join(notes)])


def as_json(results: Sequence[Result]) -> dict[str, Any]:
    return {
        "version": JSON_VERSION,
        "machine": machine(),
        "workloads": {
            result.workload.name: {
                "target": result.workload.target,
                "fastest_peer": result.fastest_peer,
                "engines": {
                    name: asdict(entry)
                    | {"seconds": result.seconds.get(name), "ratio": result.ratio(name)}
                    for name, entry in result.entries.items()
                },
            }
            for result in results
        },
    }
