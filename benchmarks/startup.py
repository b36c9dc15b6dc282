"""`python -m benchmarks.startup`: from a source file to the first result, beside the peers.

Each figure is the median over new processes, in which the engines take turns and the imports are
done before the clock starts. Results are checked by the race, not here.
"""

from __future__ import annotations

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import click
import numpy as np

import tensmith
from tensmith.backends.llvm.code_cache import KERNELS

from .engines import ENGINES
from .graphs import GRAPHS
from .memory import peaks
from .race import NoTime, Worker
from .report import machine, table
from .suite import WORKLOADS
from .workload import Workload

_HERE = Path(__file__).parent


def _workloads(names: Sequence[str]) -> list[Workload]:
    return [WORKLOADS[name] for name in names if name in WORKLOADS]


def _is_model(workload: Workload) -> bool:
    return workload.onnx is not None and not isinstance(workload.onnx, str)


def _first_results(workload: Workload, engines: Sequence[str]) -> Iterator[float]:
    """In turn and on one cache, which starts empty."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in engines:
            with closing(Worker(ENGINES[name], Path(scratch))) as worker:
                status, *details = worker.answer(workload.name)
            if status != "ready":
                raise NoTime(status, *details)
            yield details[1]


def _medians(rounds: int, measure: Callable[[], Iterable[float]]) -> list[float]:
    return [*map(statistics.median, zip(*([*measure()] for _ in range(rounds)), strict=True))]


def _ms(*seconds: float) -> list[str]:
    return [f"{1e3 * each:.0f}" for each in seconds]


def _ratio(ratio: float, limit: float) -> str:
    return f"{ratio:.2f} ({'within' if ratio <= limit else 'OVER'} {limit:g})"


def kernels(names: Sequence[str], rounds: int) -> str:
    times = {
        w.name: _medians(rounds, partial(_first_results, w, ["tensmith", "xla"]))
        for w in _workloads(names)
        if w.jax and not _is_model(w)
    }
    if not times:
        return ""
    rows = [[name, *_ms(ours, xla), f"{ours / xla:.2f}"] for name, (ours, xla) in times.items()]
    ours, xla = map(statistics.geometric_mean, zip(*times.values(), strict=True))
    rows.append(["geometric mean", *_ms(ours, xla), _ratio(ours / xla, 1)])
    return table(["Kernel, empty cache", "Tensmith, ms", "XLA, ms", "Ratio"], rows)


def models(names: Sequence[str], rounds: int) -> str:
    rows, turns = [], ["tensmith", "onnxruntime", "tensmith"]
    for w in filter(_is_model, _workloads(names)):
        cold, peer, warm = _medians(rounds, partial(_first_results, w, turns))
        limit = 10 if "resnet" in w.name else 5
        rows.append(
            [w.name, *_ms(peer, cold, warm), _ratio(cold / peer, limit), _ratio(warm / peer, 1)]
        )
    times = ["ONNX Runtime, ms", "Empty cache, ms", "Warm cache, ms"]
    return table(["Model", *times, "Ratio, empty", "Ratio, warm"], rows) if rows else ""


def memory(names: Sequence[str], rounds: int) -> str:
    if sys.platform != "linux":
        return ""
    rows = []
    for w in filter(_is_model, _workloads(names)):
        peer, cold, warm = _medians(rounds, partial(peaks, w))
        mib = (f"{each / 2**20:.0f}" for each in (peer, cold, warm))
        rows.append([w.name, *mib, f"{cold / peer:.2f}", f"{warm / peer:.2f}"])
    engines = ["ONNX Runtime", "Empty cache", "Warm cache"]
    return (
        table(["Peak memory, MiB", *engines, "Ratio, empty", "Ratio, warm"], rows) if rows else ""
    )


def new_size(names: Sequence[str], rounds: int) -> str:
    program, rows = tensmith.compile(tensmith.parse(GRAPHS["layers"](8))), []
    for length in (64, 64, 65, 1):
        x, w = np.ones((length, 32), "f"), np.ones((32, 32), "f")
        compiled, start = program.timing.kernels_compiled, time.perf_counter()
        program(x, x, w)
        seconds = time.perf_counter() - start
        rows.append(
            [str(length), f"{1e6 * seconds:.0f}", str(program.timing.kernels_compiled - compiled)]
        )
    return table(["Rows in each call", "Call, µs", "Kernels compiled"], rows)


def command(names: Sequence[str], rounds: int) -> str:
    def both() -> Iterator[float]:
        for line in (
            ["-m", "tensmith", "opt", _HERE / "workloads/tiny.mlir"],
            ["-c", "import numpy"],
        ):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, *line], check=True, capture_output=True, env=environment
            )
            yield time.perf_counter() - start

    # An installed package has its bytecode. An editable one has it after its first run.
    with tempfile.TemporaryDirectory() as bytecode:
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        [*both()]
        ours, numpy = _medians(5 * rounds, both)
    row = ["tensmith opt tiny.mlir", *_ms(ours, numpy), _ratio(ours / numpy, 3)]
    return table(["Whole process", "ms", "import numpy, ms", "Ratio"], [row])


def growth(names: Sequence[str], rounds: int) -> str:
    def compile_times(graph: Callable[[int], str]) -> Iterator[float]:
        for text in map(graph, (1_000, 10_000)):
            KERNELS.clear()
            gc.collect()
            start = time.perf_counter()
            tensmith.compile(tensmith.parse(text))
            yield time.perf_counter() - start

    tensmith.compile(tensmith.parse(GRAPHS["layers"](8)))  # the imports
    rows = []
    for name in filter(GRAPHS.__contains__, names):
        small, large = _medians(rounds, partial(compile_times, GRAPHS[name]))
        rows.append([name, *_ms(small, large), _ratio(large / small, 12)])
    return table(["Graph", "1,000 ops, ms", "10,000 ops, ms", "Ratio"], rows)


PARTS = {part.__name__: part for part in (kernels, models, memory, new_size, command, growth)}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--only",
    multiple=True,
    type=click.Choice([*WORKLOADS, *GRAPHS]),
    metavar="NAME",
    help="A workload or a graph. By default, all.",
)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def main(parts: Sequence[str], only: Sequence[str], rounds: int) -> None:
    """Measures start-up, compile time and memory, for the parts that are named or for all."""
    click.echo(machine())
    with tempfile.TemporaryDirectory() as scratch:
        for name in parts or PARTS:
            # Workers get an empty folder of their own. In this process the cache is off.
            size = "" if name in ("kernels", "models", "memory") else "0"
            os.environ.update(TENSMITH_CACHE_DIR=scratch, TENSMITH_CACHE_SIZE=size)
            try:
                click.echo(f"\n{PARTS[name](only or [*WORKLOADS, *GRAPHS], rounds)}")
            except NoTime as refusal:
                raise click.ClickException(f"{name}: {refusal}") from None


if __name__ == "__main__":
    main()
