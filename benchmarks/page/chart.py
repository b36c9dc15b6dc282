"""The README's chart: every model of the zoo under `default`, as an SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from html import escape

from benchmarks.figures import Figures
from benchmarks.report import Result, milliseconds

from .cells import engine_title, judged, title

_ENGINE = "tensmith-default"
# The page shows through, so each colour has a contrast of over 3.5 with both white and black.
_INK, _AHEAD, _BEHIND = "#737c87", "#2f81f7", "#c96a12"
_LEFT, _RIGHT, _WIDTH = 150, 520, 832
# Where the two times end, and where the peer's name starts.
_OURS, _THEIRS, _PEER = 640, 710, 730
_TOP, _ROW, _BAR = 50, 20, 12
_BOLD = ' font-weight="bold"'


def _ticks(ratios: list[float]) -> list[float]:
    """Of 1, 1.5, 2, 3, 4, 6 and so on, in both directions, the fewest that cover the ratios."""
    every = [step * 2.0**power for power in range(-16, 16) for step in (1, 1.5)]
    low = max(tick for tick in every if tick <= min(1, *ratios))
    high = min(tick for tick in every if tick >= max(1.5, *ratios))
    return [tick for tick in every if low <= tick <= high]


def _text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:g}" text-anchor="{anchor}"{style}>{escape(words)}</text>'


def _row(top: float, result: Result, x: Callable[[float], float]) -> Iterator[str]:
    ratio, peer, line = result.ratio(_ENGINE), result.fastest_peer, top + 14
    assert ratio and peer
    left, right = sorted((x(1), x(ratio)))
    colour = f' fill="{_AHEAD if ratio >= 1 else _BEHIND}"'
    place = f'x="{left:.1f}" y="{top + (_ROW - _BAR) / 2:g}"'
    yield f'<rect {place} width="{right - left:.1f}" height="{_BAR}"{colour}/>'
    yield _text(right + 5, line, judged(ratio), style=_BOLD + colour)
    yield _text(_OURS, line, milliseconds(result.seconds[_ENGINE]), "end")
    yield _text(_THEIRS, line, milliseconds(result.seconds[peer]), "end")
    yield _text(_PEER, line, engine_title(peer))


def _bars(figures: Figures) -> Iterator[str]:
    """The axis is logarithmic, so that a loss is as long as the same gain."""
    results = {x.workload.name: x for x in figures.results("zoo")}
    ratios = {name: ratio for name, x in results.items() if (ratio := x.ratio(_ENGINE))}
    ticks, names = _ticks([1, *ratios.values()]), figures.suites["zoo"]

    def x(ratio: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * math.log(ratio / ticks[0], ticks[-1] / ticks[0])

    for tick in ticks:
        rule = f'd="M{x(tick):.1f} {_TOP - 2}v{_ROW * len(names) + 4}" stroke="{_INK}"'
        yield f'<path {rule} opacity="{1 if tick == 1 else 0.2}"/>'
        yield _text(x(tick), _TOP - 8, f"{tick:.3g}", "middle")
    yield _text(_OURS, _TOP - 8, "Tensmith, ms", "end", _BOLD)
    yield _text(_THEIRS, _TOP - 8, "Peer, ms", "end", _BOLD)
    yield _text(_PEER, _TOP - 8, "Fastest peer", style=_BOLD)
    for number, name in enumerate(sorted(names, key=lambda name: -ratios.get(name, 0))):
        top = _TOP + _ROW * number
        yield _text(_LEFT - 10, top + 14, title(name), "end")
        if name in ratios:
            yield from _row(top, results[name], x)
        else:
            yield _text(x(1) + 5, top + 14, "failed" if names[name] else "not recorded")
    yield _text(_LEFT, _TOP + _ROW * len(names) + 22, figures.machine, style=' font-size="11"')


def chart(figures: Figures) -> str:
    """A row for each model, from the best ratio to the worst, and then those without one."""
    heading = "Times the speed of the faster of ONNX Runtime and OpenVINO, default profile"
    parts = [f"<title>{heading}</title>", _text(_LEFT, 16, heading, style=_BOLD)]
    parts += _bars(figures) if figures.tried("zoo") else [_text(_LEFT, _TOP, "Not recorded")]
    height = _TOP + _ROW * len(figures.suites.get("zoo", ())) + 30
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img" fill="{_INK}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="12">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
