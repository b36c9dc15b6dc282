"""The tables of the suites that are not races, and their targets."""

from __future__ import annotations

import statistics

from benchmarks.figures import Figures
from benchmarks.llm import PROMPT
from benchmarks.report import milliseconds, table
from benchmarks.startup import FIRST_LIMITS, GRAPH_SIZES, RELATED
from benchmarks.suite import WORKLOADS

from .cells import judged, title

# The most that each of these ratios may be.
_WARM, _RELATED, _COMMAND, _GROWTH = 1, 0.5, 3, 12

_GRAPHS = {
    "pointwise": "A pointwise chain",
    "views": "A chain of transposes and pointwise ops",
    "layers": "A chain of matmuls and softmaxes",
    "tree": "A tree",
    "results": "A result for each op",
    "concat": "A concat of computed parts",
}


def first(figures: Figures) -> str:
    rows = (
        [
            title(name),
            "ONNX Runtime" if WORKLOADS[name].model_file else "JAX",
            milliseconds(x["peer"]),
            milliseconds(x["cold"]),
            judged(x["cold"] / x["peer"], most=FIRST_LIMITS[name]),
            f"{FIRST_LIMITS[name]:g}",
            milliseconds(x["warm"]),
            judged(x["warm"] / x["peer"], most=_WARM),
        ]
        for name, x in figures.measured("first").items()
    )
    cold = "Empty cache, ms", "Ratio", "At most"
    return table(["", "Peer", "Its ms", *cold, "Warm cache, ms", f"Ratio (at most {_WARM})"], rows)


def related(figures: Figures) -> str:
    rows = (
        [
            title(RELATED[name][0]),
            f"The zoo's {title(other)}" if (other := RELATED[name][1]) else "One layer edited",
            milliseconds(x["cold"]),
            milliseconds(x["after"]),
            judged(x["after"] / x["cold"], most=_RELATED),
            judged(x["compiling_after"] / x["compiling_cold"]),
        ]
        for name, x in figures.measured("related").items()
    )
    times = "Empty cache, ms", "After the first, ms"
    ratios = f"Ratio (at most {_RELATED})", "Ratio, compiling alone"
    return table(["First", "Then", *times, *ratios], rows)


def command(figures: Figures) -> str:
    rows = (
        [
            f"`tensmith opt {name}.mlir`",
            milliseconds(x["seconds"]),
            milliseconds(x["numpy"]),
            judged(x["seconds"] / x["numpy"], most=_COMMAND),
        ]
        for name, x in figures.measured("command").items()
    )
    return table(["", "ms", "`import numpy`, ms", f"Ratio (at most {_COMMAND})"], rows)


def growth(figures: Figures) -> str:
    rows = (
        [
            _GRAPHS.get(name, name),
            f"{x['small']:.2f}",
            f"{x['large']:.1f}",
            judged(x["large"] / x["small"], most=_GROWTH),
        ]
        for name, x in figures.measured("growth").items()
    )
    sizes = (f"{size:,} ops, s" for size in GRAPH_SIZES)
    return table(["", *sizes, f"Growth (at most {_GROWTH})"], rows)


def calls(figures: Figures) -> str:
    rows = (
        [name.replace("_", " ").capitalize(), f"{x['seconds'] * 1e6:.1f}"]
        for name, x in figures.measured("calls").items()
    )
    return table(["", "Microseconds"], rows)


def portable_c(figures: Figures) -> str:
    rows = (
        [
            title(name),
            compiler,
            milliseconds(built["seconds"]),
            milliseconds(x["jit"]),
            judged(x["jit"] / built["seconds"]),
            f"{built['build']:.1f}",
        ]
        for name, x in figures.measured("c").items()
        for compiler, built in x["compilers"].items()
    )
    return table(["", "Compiler", "C, ms", "JIT, ms", "Ratio", "Building, s"], rows)


def language_model(figures: Figures) -> str:
    rows, notes = [], []
    for weights, x in figures.measured("llm").items():
        for engine, own in x["engines"].items():
            speeds = f"{PROMPT / own['prompt']:.0f}", f"{1 / own['token']:.0f}"
            share = x["bytes"] / x["bandwidth"] / own["token"]
            error = f"{own['error']:.1%}" if own["error"] else ""
            rows.append([weights.upper(), engine, *speeds, f"{share:.0%}", error])
        notes.append(
            f"- In {weights.upper()}, decoding a token reads {x['bytes'] / 1e6:.0f} MB, and the "
            f"bandwidth was {x['bandwidth'] / 1e9:.0f} GB/s. {x['build']}."
        )
    speeds = "Prefill, tokens/s", "Decoding, tokens/s"
    header = ["Weights", "Engine", *speeds, "Share of the bandwidth", "Distance"]
    return "\n".join([table(header, rows), "", *notes])


def sweep(figures: Figures) -> str:
    def row(family: str, ratios: list[float], failed: int, slowest: str) -> list[str]:
        counts = len(ratios) + failed, failed, sum(ratio < 1 for ratio in ratios)
        spread = judged(statistics.median(ratios)), judged(min(ratios))
        return [family, *map(str, counts), *spread, slowest]

    families = figures.measured("sweep")
    rows = [
        row(name, x["ratios"], len(x["failed_cases"]), f"`{x['slowest']}`")
        for name, x in families.items()
    ]
    every = [ratio for x in families.values() for ratio in x["ratios"]]
    rows.append(row("All", every, sum(len(x["failed_cases"]) for x in families.values()), ""))
    return table(["Family", "Cases", "Failed", "Under 1", "Median", "Lowest", "Its case"], rows)
