"""The tables of the races, and their targets."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from benchmarks.catalog import RACES
from benchmarks.engines import ENGINES
from benchmarks.figures import Figures
from benchmarks.memory import allowance
from benchmarks.report import Result, milliseconds, table

from .cells import engine_title, judged, mebibytes, title

# With more peers than this, a table names only each row's fastest.
_PEER_COLUMNS = 3
# Inductor's first call over ours.
_FIRST_CALL_TARGET = 3
_NO_FIGURE = "not measured"


@dataclass(frozen=True)
class Series:
    """One of Tensmith's engines in a suite. `each` is a row's target, where "own" stands for its
    workload's, and `mean` is the geometric mean's."""

    suite: str
    engine: str
    label: str = ""
    each: float | Literal["own"] | None = None
    mean: float | None = None

    def target(self, result: Result) -> float | None:
        return result.workload.target if self.each == "own" else self.each

    def ratios(self, results: Sequence[Result]) -> dict[str, float]:
        return {x.workload.name: ratio for x in results if (ratio := x.ratio(self.engine))}

    def misses(self, result: Result) -> bool:
        """A row without a ratio has not met its target."""
        target = self.target(result)
        return target is not None and (result.ratio(self.engine) or 0) < target

    def rows(self, figures: Figures) -> int:
        """How many should have a ratio: all but those that the engine has no form of."""
        formless = sum(self.engine not in x.entries for x in figures.results(self.suite))
        return len(figures.suites[self.suite]) - formless

    def judged_mean(self, figures: Figures) -> str:
        """One that leaves out rows says so."""
        ratios, rows = self.ratios(figures.results(self.suite)), self.rows(figures)
        mean = judged(statistics.geometric_mean(ratios.values()), self.mean) if ratios else ""
        return mean + f" ({len(ratios)} of {rows})" * (0 < len(ratios) < rows)


SERIES = (
    Series("zoo", "tensmith-default", each="own", mean=1.25),
    Series("models", "tensmith-default", "`default`", mean=1.16),
    Series("models", "tensmith", "`approximate`", "own"),
    Series("bf16", "tensmith-bf16", each="own"),
    Series("pytorch", "tensmith-torch", each="own"),
    Series("training", "tensmith-step", "one call", "own"),
    Series("training", "tensmith-torch-step", "`torch.compile`", "own"),
    Series("architectures", "tensmith-default", each="own"),
    Series("science", "tensmith-default", "IR", "own", mean=3),
    Series("science", "tensmith-stablehlo", "StableHLO", 0.9, mean=2),
    Series("science", "tensmith-jit", "`jit`"),
    Series("kernels", "tensmith-default", "`default`"),
    Series("kernels", "tensmith", "`approximate`", "own", mean=2.3),
    Series("nearby", "tensmith-default", "`default`", "own"),
    Series("nearby", "tensmith", "`approximate`", "own"),
    Series("fourier", "tensmith-default", each="own"),
    Series("searches", "tensmith-default"),
    Series("backward", "tensmith-jit"),
)


def _series(suite: str) -> list[Series]:
    return [series for series in SERIES if series.suite == suite]


def _name(series: Series) -> str:
    return series.label[:1].upper() + series.label[1:] or "Tensmith"


def _time(result: Result, engine: str | None) -> str:
    if (entry := result.entries.get(engine or "")) is None:
        return ""
    return milliseconds(entry.seconds) if entry.status == "timed" else entry.status


def _ratio_columns(
    series: Series, results: Sequence[Result], mean: str
) -> Iterator[tuple[str, list[str]]]:
    """A target that all rows share stands in the heading."""
    ratios, targets = series.ratios(results), [*map(series.target, results)]
    cells = [
        judged(ratios[x.workload.name], target) if x.workload.name in ratios else ""
        for x, target in zip(results, targets, strict=True)
    ]
    head = f"Ratio, {series.label}" if series.label else "Ratio"
    if len(set(targets)) == 1 and targets[0] is not None:
        head += f" (target {targets[0]:g})"
    yield head, [*cells, mean] if mean else cells
    if len(set(targets)) > 1:
        yield "Target", [f"{target:g}" for target in targets]


def _race_table(suite: str, figures: Figures, results: Sequence[Result], with_mean: bool) -> str:
    peers = [name for name in RACES[suite].engines if ENGINES[name].is_peer]
    columns = [("", [title(x.workload.name) for x in results] + ["Geometric mean"] * with_mean)]
    for series in _series(suite):
        columns.append((f"{_name(series)}, ms", [_time(x, series.engine) for x in results]))
    if len(peers) <= _PEER_COLUMNS:
        columns += [(f"{engine_title(p)}, ms", [_time(x, p) for x in results]) for p in peers]
    else:
        columns.append(("Fastest peer", [engine_title(x.fastest_peer or "") for x in results]))
        columns.append(("Its ms", [_time(x, x.fastest_peer) for x in results]))
    for series in _series(suite):
        columns += _ratio_columns(series, results, series.judged_mean(figures) * with_mean)
    heads, cells = zip(*columns, strict=True)
    length = len(cells[0])
    return table(heads, zip(*(x + [""] * (length - len(x)) for x in cells), strict=True))


def _absences(suite: str, results: Sequence[Result]) -> Iterator[str]:
    """Of the peers that have no column to say so."""
    peers = [name for name in RACES[suite].engines if ENGINES[name].is_peer]
    words = {"wrong": "gave a wrong result", "failed": "failed", "missing": "was not available"}
    for peer in peers if len(peers) > _PEER_COLUMNS else ():
        for status, what in words.items():
            untimed = (x for x in results if peer in x.entries and x.entries[peer].status == status)
            if names := ", ".join(x.workload.name for x in untimed):
                yield f"{engine_title(peer)} {what} for {names}."


def every_row(suite: str, figures: Figures) -> str:
    results = figures.results(suite)
    rows = _race_table(suite, figures, results, with_mean=len(results) > 1)
    return "\n\n".join(filter(None, [rows, " ".join(_absences(suite, results))]))


def short_rows(suite: str, figures: Figures) -> str:
    """For a suite with too many to show."""
    results = figures.results(suite)
    short = [x for x in results if any(series.misses(x) for series in _series(suite))]
    parts = [f"{len(results) - len(short)} of {len(results)} meet their target."]
    if short:
        rows = _race_table(suite, figures, short, with_mean=False)
        parts = [f"{parts[0]} These are the others:", rows]
    return "\n\n".join(filter(None, [*parts, " ".join(_absences(suite, results))]))


def _peak(size: int | None, most: float | None) -> str:
    return mebibytes(size) + ", missed" * bool(most and size > most) if size else _NO_FIGURE


def peaks(figures: Figures) -> str:
    rows = []
    for result in figures.results("zoo"):
        ours, theirs = (result.entries[x].peak for x in ("tensmith-default", "onnxruntime"))
        most = allowance(theirs) if theirs else None
        cells = _peak(ours, most), _peak(theirs, None), mebibytes(most)
        rows.append([title(result.workload.name), *cells])
    return table(["", "Tensmith, MiB", "ONNX Runtime, MiB", "Target, MiB"], rows)


def _seconds(seconds: float | None) -> str:
    return f"{seconds:.1f}" if seconds else _NO_FIGURE


def compile_times(figures: Figures) -> str:
    entries = {x.workload.name: x.entries["tensmith-default"] for x in figures.results("zoo")}
    rows = ([title(name), _seconds(x.compiling)] for name, x in entries.items())
    return table(["", "Compiling, s"], rows)


def under_pytorch(figures: Figures) -> str:
    rows = []
    for result in figures.results("pytorch"):
        ours, theirs = (result.entries[x].startup for x in ("tensmith-torch", "inductor"))
        ratio = judged(theirs / ours, _FIRST_CALL_TARGET) if ours and theirs else ""
        rows.append([title(result.workload.name), _seconds(ours), _seconds(theirs), ratio])
    header = ["First call", "Tensmith, s", "Inductor, s", f"Ratio (target {_FIRST_CALL_TARGET})"]
    return f"{every_row('pytorch', figures)}\n\n{table(header, rows)}"


def training(figures: Figures) -> str:
    def row(result: Result) -> Iterator[str]:
        yield title(result.workload.name)
        for name in names:
            most = None if ENGINES[name].is_peer else result.entries["eager-step"].peak
            yield _peak(result.entries[name].peak, most)

    names = {name: engine_title(name) for name in RACES["training"].engines}
    names |= {series.engine: _name(series) for series in _series("training")}
    rows = ([*row(result)] for result in figures.results("training"))
    memory = table(["Peak memory, MiB (target: eager's)", *names.values()], rows)
    return f"{every_row('training', figures)}\n\n{memory}"
