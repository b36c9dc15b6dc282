"""`python -m benchmarks.chart`: the figures of races, drawn as an SVG."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import click

from .report import JSON_VERSION

Figures: TypeAlias = Mapping[str, Any]  # as `report.as_json` gives them

# The page shows through, so each colour has a contrast of over 3.5 with both white and black.
_INK = "#737c87"
_SERIES = {"tensmith-default": ("default", "#2f81f7"), "tensmith": ("approximate", "#c96a12")}
_PEERS = {
    "numpy": "NumPy",
    "scipy": "SciPy",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-fused": "ONNX Runtime, optimized",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
    "torch-compile": "torch.compile",
    "xla": "XLA",
}
# The axis is logarithmic, so that a loss is as long as the same gain. A bar beyond it is pointed.
_TICKS = (0.5, 1, 2, 4, 8)
_LEFT, _RIGHT, _WIDTH = 124, 484, 832
_COLUMNS, _PEER_COLUMN = (552, 646), 664
_TOP, _ROW, _BAR = 50, 18, 6


def _x(ratio: float) -> float:
    share = math.log(ratio / _TICKS[0]) / math.log(_TICKS[-1] / _TICKS[0])
    return _LEFT + (_RIGHT - _LEFT) * min(max(share, 0), 1)


def _text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}"{style}>{escape(words)}</text>'


def _bar(y: float, ratio: float, colour: str) -> str:
    point = 6 * ((ratio > _TICKS[-1]) - (ratio < _TICKS[0]))
    outline = f"M{_x(1):g} {y:g}H{_x(ratio):.1f}l{point} {_BAR / 2:g}l{-point} {_BAR / 2:g}"
    return f'<path d="{outline}H{_x(1):g}z" fill="{colour}"/>'


def _row(top: float, name: str, workload: Figures) -> Iterator[str]:
    line, peer = top + 13, workload["fastest_peer"] or "none"
    yield _text(_LEFT - 14, line, name, "end")
    for number, (engine, (_, colour)) in enumerate(_SERIES.items()):
        if (entry := workload["engines"].get(engine)) is None:
            continue
        label = "" if entry["status"] == "timed" else entry["status"]
        if ratio := entry["ratio"]:
            label = f"{ratio:.{1 if ratio >= 10 else 2}f}"
            yield _bar(top + 2.5 + number * (_BAR + 1), ratio, colour)
        yield _text(_COLUMNS[number], line, label, "end", f' fill="{colour}"')
    yield _text(_PEER_COLUMN, line, _PEERS.get(peer, peer))


def chart(figures: Figures) -> str:
    """A row for each workload, with a bar for each of Tensmith's profiles."""
    workloads = figures["workloads"]
    bottom, bold = _TOP + _ROW * len(workloads), ' font-weight="bold"'
    title = "Times the speed of the fastest peer"
    parts = [f"<title>{title}</title>", _text(_LEFT, 16, title, style=bold)]
    for tick in _TICKS:
        rule = f'd="M{_x(tick):g} {_TOP - 2}V{bottom + 2}" stroke="{_INK}"'
        parts.append(f'<path {rule} opacity="{1 if tick == 1 else 0.3}"/>')
        parts.append(_text(_x(tick), _TOP - 8, f"{tick:g}", "middle"))
    for x, (profile, colour) in zip(_COLUMNS, _SERIES.values(), strict=True):
        parts.append(_text(x, _TOP - 8, profile, "end", f'{bold} fill="{colour}"'))
    parts.append(_text(_PEER_COLUMN, _TOP - 8, "fastest peer", style=bold))
    for number, (name, workload) in enumerate(workloads.items()):
        parts += _row(_TOP + _ROW * number, name, workload)
    parts.append(_text(_LEFT, bottom + 20, figures["machine"], style=' font-size="11"'))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" '
        f'viewBox="0 0 {_WIDTH} {bottom + 28}" role="img" fill="{_INK}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="12">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def merged(paths: Sequence[Path]) -> Figures:
    """A later file replaces a workload whole, so that each ratio comes from one race."""
    machines: set[str] = set()
    workloads: dict[str, Figures] = {}
    for path in paths:
        try:
            figures = json.loads(path.read_text("utf-8"))
            if figures["version"] != JSON_VERSION:
                raise click.ClickException(f"{path} is not in version {JSON_VERSION} of the format")
            machines.add(figures["machine"])
            workloads |= figures["workloads"]
        except (ValueError, KeyError, TypeError):
            raise click.ClickException(f"{path} is not from `benchmarks --json`") from None
    if len(machines) > 1:
        raise click.ClickException(f"the races ran on several machines: {sorted(machines)}")
    return {"machine": machines.pop(), "workloads": workloads}


@click.command()
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("-o", "--output", type=click.File("w", "utf-8"), default="-", metavar="FILE.svg")
def main(files: Sequence[Path], output: TextIO) -> None:
    """Draws the FILES that `python -m benchmarks --json` wrote. For a workload, the last wins."""
    svg = chart(merged(files))
    output.write(svg)


if __name__ == "__main__":
    main()
