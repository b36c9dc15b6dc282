"""`python -m benchmarks.startup`: from a process's start to its first result, beside the peers.

Each figure is the median over new processes, in which the engines take turns. Results are checked
by the race, not here.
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
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click
import numpy as np

import tensmith
from tensmith.backends.llvm.code_cache import KERNELS

from .graphs import GRAPHS
from .memory import peaks
from .processes import JAX_SOFTMAX, ONNXRUNTIME, TENSMITH, Outcome, run_process
from .race import NoTime
from .report import machine, table
from .suite import WORKLOADS
from .workload import Workload
from .zoo import ZOO
from .zoo.model import FOLDER_VARIABLE

_HERE = Path(__file__).parent
_MODELS = [workload for workload in WORKLOADS.values() if workload.model_file]
# The most that our time may be, over the peer's.
_LIMITS = {"softmax": 0.5, "minilm_1x128": 2.5, "resnet50": 3.5, "vit": 2.0}
# Of each family, the zoo has a model that another tool has written.
_RELATIVES = {"minilm_1x128": "minilm_optimized", "resnet50": "resnet"}


@dataclass(frozen=True)
class Run:
    names: Sequence[str]
    rounds: int
    against: str | None  # the Python of another installation

    def wants(self, name: str) -> bool:
        return not self.names or name in self.names

    def chosen(self, workloads: Iterable[Workload]) -> list[Workload]:
        return [workload for workload in workloads if self.wants(workload.name)]


def _medians(rounds: int, measure: Callable[[], Iterable[float]]) -> list[float]:
    return [*map(statistics.median, zip(*([*measure()] for _ in range(rounds)), strict=True))]


def _ms(*seconds: float) -> list[str]:
    return [f"{1e3 * each:.0f}" for each in seconds]


def _ratio(ratio: float, limit: float) -> str:
    return f"{ratio:.2f} ({'within' if ratio <= limit else 'OVER'} {limit:.2g})"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return table(header, rows) if rows else ""


def _in_turn(*turns: tuple[str, Workload], python: str = sys.executable) -> Iterator[Outcome]:
    """A process for each engine and workload, on one cache, which starts empty."""
    with tempfile.TemporaryDirectory() as cache:
        for engine, w in turns:
            yield run_process(engine, str(w.path()), w.draw().inputs, cache, python=python)


def _first_results(*turns: tuple[str, Workload]) -> Iterator[float]:
    return (outcome.first_result for outcome in _in_turn(*turns))


def first(run: Run) -> str:
    rows = []
    for w in run.chosen(WORKLOADS[name] for name in _LIMITS):
        name, engine = ("ONNX Runtime", ONNXRUNTIME) if w.model_file else ("JAX", JAX_SOFTMAX)
        measure = partial(_first_results, (engine, w), (TENSMITH, w), (TENSMITH, w))
        [*measure()]  # it leaves the files in memory, and the bytecode on disk
        peer, cold, warm = _medians(run.rounds, measure)
        ratios = _ratio(cold / peer, _LIMITS[w.name]), _ratio(warm / peer, 1)
        rows.append([w.name, name, *_ms(peer, cold, warm), *ratios])
    times = ["Peer, ms", "Empty cache, ms", "Warm cache, ms"]
    return _table(["Whole process", "Peer", *times, "Ratio, empty", "Ratio, warm"], rows)


def _edited(w: Workload, folder: str) -> Workload:
    """The model with a tanh after the product in its middle."""
    import onnx

    model = onnx.load(w.path())
    nodes = model.graph.node
    products = [at for at, node in enumerate(nodes) if node.op_type in ("Conv", "Gemm", "MatMul")]
    at = products[len(products) // 2]
    result, nodes[at].output[0] = nodes[at].output[0], "edited"
    nodes.insert(at + 1, onnx.helper.make_node("Tanh", ["edited"], [result]))
    onnx.save(model, path := Path(folder, "edited.onnx"))
    return replace(w, source=path)


def related(run: Run) -> str:
    def times(known: Workload, new: Workload) -> Iterator[float]:
        (alone,), (_, after) = (
            _in_turn((TENSMITH, new)),
            _in_turn((TENSMITH, known), (TENSMITH, new)),
        )
        yield from (alone.first_result, after.first_result, alone.compiling, after.compiling)

    rows = []
    for w in run.chosen(w for w in _MODELS if w.name in _LIMITS):
        with tempfile.TemporaryDirectory() as folder:
            others = {"one layer edited": _edited(w, folder)}
            if relative := _RELATIVES.get(w.name):
                others[f"the zoo's {relative}"] = ZOO[relative]
            for name, other in others.items():
                cold, after, *compiling = _medians(run.rounds, partial(times, w, other))
                ratios = _ratio(after / cold, 0.5), f"{compiling[1] / compiling[0]:.2f}"
                rows.append([w.name, name, *_ms(cold, after), *ratios])
    whole = ["Empty cache, ms", "After the first, ms", "Ratio"]
    return _table(["First", "Then", *whole, "Ratio, compiling alone"], rows)


def zoo(run: Run) -> str:
    """One round, since it has many rows."""

    def compiling(w: Workload, python: str) -> float:
        return next(_in_turn((TENSMITH, w), python=python)).compiling

    rows = []
    for w in run.chosen(ZOO.values()):
        rows.append([w.name, *_ms(ours := compiling(w, sys.executable))])
        if run.against:
            try:
                theirs = compiling(w, run.against)
                rows[-1] += [*_ms(theirs), _ratio(ours / theirs, 1 / 3)]
            except NoTime:
                rows[-1] += ["refused", ""]
    return _table(["Compiling alone", "ms", *["The other, ms", "Ratio"] * bool(run.against)], rows)


def memory(run: Run) -> str:
    if sys.platform != "linux":
        return ""
    rows = []
    for w in run.chosen(_MODELS):
        peer, cold, warm = _medians(run.rounds, partial(peaks, w))
        mib = (f"{each / 2**20:.0f}" for each in (peer, cold, warm))
        rows.append([w.name, *mib, f"{cold / peer:.2f}", f"{warm / peer:.2f}"])
    engines = ["ONNX Runtime", "Empty cache", "Warm cache"]
    return _table(["Peak memory, MiB", *engines, "Ratio, empty", "Ratio, warm"], rows)


def new_size(run: Run) -> str:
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


def command(run: Run) -> str:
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
        ours, numpy = _medians(5 * run.rounds, both)
    row = ["tensmith opt tiny.mlir", *_ms(ours, numpy), _ratio(ours / numpy, 3)]
    return table(["Whole process", "ms", "import numpy, ms", "Ratio"], [row])


def growth(run: Run) -> str:
    """In this process's time on the processors."""

    def compile_times(graph: Callable[[int], str]) -> Iterator[float]:
        for text in map(graph, (1_000, 10_000)):
            KERNELS.clear()
            gc.collect()
            start = time.process_time()
            tensmith.compile(tensmith.parse(text))
            yield time.process_time() - start

    tensmith.compile(tensmith.parse(GRAPHS["layers"](8)))  # the imports
    rows = []
    for name in filter(run.wants, GRAPHS):
        small, large = _medians(run.rounds, partial(compile_times, GRAPHS[name]))
        rows.append([name, *_ms(small, large), _ratio(large / small, 12)])
    return _table(["Graph", "1,000 ops, ms", "10,000 ops, ms", "Ratio"], rows)


PARTS = {x.__name__: x for x in (first, related, zoo, memory, new_size, command, growth)}
_USUAL = ("first", "related")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(list(dict.fromkeys([*WORKLOADS, *ZOO, *GRAPHS]))),
    metavar="NAME",
    help="A workload, a model of the zoo or a graph. By default, all.",
)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--folder", type=click.Path(file_okay=False), help="Where the zoo's models are kept.")
@click.option("--against", metavar="PYTHON", help="Another Tensmith's, to compile the zoo with.")
def main(
    parts: Sequence[str], only: Sequence[str], rounds: int, folder: str | None, against: str | None
) -> None:
    """Measures start-up, compile time and memory. The parts are `first` and `related`, unless
    others are named."""
    click.echo(machine())
    os.environ["TENSMITH_CACHE_SIZE"] = "0"  # each new process gets a cache of its own
    if folder:
        os.environ[FOLDER_VARIABLE] = folder
    for name in parts or _USUAL:
        try:
            click.echo(f"\n{PARTS[name](Run(only, rounds, against))}")
        except NoTime as refusal:
            raise click.ClickException(f"{name}: {refusal}") from None


if __name__ == "__main__":
    main()
