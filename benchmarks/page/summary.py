"""What stands for a whole suite, or for all: at the top of the page, and in the README."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from benchmarks.figures import Figures
from benchmarks.report import table

from .cells import engine_title, judged, listed, title
from .races import SERIES, Series

_RUNTIMES, _LIBRARIES = "ONNX Runtime, OpenVINO", "The best library"
# A suite's heading on the page, and its peers.
_SECTIONS = {
    "zoo": ("Models as users bring them", _RUNTIMES),
    "models": ("Benchmark models", _RUNTIMES),
    "bf16": ("Products in bf16", "OpenVINO"),
    "pytorch": ("Through PyTorch", "Eager, Inductor"),
    "training": ("Training", "Eager, Inductor, XLA"),
    "architectures": ("Architectures", _RUNTIMES),
    "science": ("Numerical programs", "XLA"),
    "kernels": ("Single kernels", _LIBRARIES),
    "nearby": ("Other sizes", _LIBRARIES),
    "fourier": ("Fourier transforms", _LIBRARIES),
    "searches": ("Sorts and neighbours", _LIBRARIES),
    "backward": ("Attention's backward pass", "PyTorch"),
}
_HEADLINES = {
    ("zoo", "tensmith-default"): "ONNX models as users bring them",
    ("pytorch", "tensmith-torch"): "models under `torch.compile`",
    ("training", "tensmith-step"): "training steps, each as one call",
    ("science", "tensmith-default"): "numerical programs, written as IR",
}
_NOTHING = "No figures have been recorded. `make bench` records them."


def _link(words: str, suite: str, page: str = "") -> str:
    anchor = _SECTIONS[suite][0].lower().replace("'", "").replace(" ", "-")
    return f"[{words}]({page}#{anchor})"


def _recorded(figures: Figures) -> Iterator[tuple[Series, dict[str, float]]]:
    for series in SERIES:
        if ratios := series.ratios(figures.results(series.suite)):
            yield series, ratios


def _count(figures: Figures, series: Series, ratios: dict[str, float]) -> str:
    rows = series.rows(figures)
    return str(rows) if len(ratios) == rows else f"{len(ratios)} of {rows}"


def _lowest(ratios: dict[str, float]) -> tuple[str, str]:
    name = min(ratios, key=ratios.__getitem__)
    return judged(ratios[name]), title(name)


def setting(figures: Figures) -> str:
    rows = [row for suite in figures.suites for row in figures.tried(suite).values()]
    if not rows:
        return _NOTHING
    commits = dict.fromkeys(f"`{row['commit']}`" for row in rows)
    packages = (f"{engine_title(name)} {version}" for name, version in figures.packages.items())
    return (
        f"- Machine: {figures.machine}\n"
        f"- Tensmith: commit{'s' * (len(commits) > 1)} {listed(commits)}\n"
        f"- Packages: {', '.join(packages)}"
    )


def summary(figures: Figures) -> str:
    rows = []
    for series, ratios in _recorded(figures):
        heading, peers = _SECTIONS[series.suite]
        failed = len(figures.tried(series.suite)) - len(figures.measured(series.suite))
        missed = failed + sum(map(series.misses, figures.results(series.suite)))
        rows.append(
            [
                ", ".join(filter(None, (_link(heading, series.suite), series.label))),
                peers,
                _count(figures, series, ratios),
                judged(statistics.geometric_mean(ratios.values()), series.mean),
                f"{series.mean:g}" if series.mean else "",
                *_lowest(ratios),
                str(missed) if series.each else "",
            ]
        )
    heads = "Geometric mean", "Its target", "Lowest", "Its row"
    return table(["", "Peers", "Rows", *heads, "Rows that miss"], rows) if rows else ""


def behind(figures: Figures) -> str:
    """The long suites list their own."""
    lines = []
    for series, ratios in _recorded(figures):
        names = sorted((name for name in ratios if ratios[name] < 1), key=ratios.__getitem__)
        if names and series.suite != "nearby":
            where = _link(_SECTIONS[series.suite][0], series.suite), series.label
            lines.append(f"- {', '.join(filter(None, where))}: {'; '.join(map(title, names))}")
    return "\n".join(["These rows are behind their fastest peer:", "", *lines]) if lines else ""


def headlines(figures: Figures) -> str:
    page = "docs/performance.md"
    rows = [
        [
            _link(f"{_count(figures, series, ratios)} {words}", series.suite, page),
            _SECTIONS[series.suite][1],
            judged(statistics.geometric_mean(ratios.values())),
            *_lowest(ratios),
        ]
        for series, ratios in _recorded(figures)
        if (words := _HEADLINES.get((series.suite, series.engine)))
    ]
    parts = []
    if rows:
        opening = f"The fastest peer's time over Tensmith's, under `default`, on {figures.machine}:"
        parts += [opening, table(["", "Peers", "Geometric mean", "Lowest", "Its row"], rows)]
    if x := figures.measured("first").get("resnet50"):
        parts.append(
            f"A new process has ResNet-50's [first result]({page}#start-up) after "
            f"{x['cold']:.1f} s, or {x['warm']:.2f} s with a warm cache.\n"
            f"ONNX Runtime takes {x['peer']:.2f} s."
        )
    return "\n\n".join(parts) or _NOTHING
