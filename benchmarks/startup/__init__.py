"""From a process's start to its first result, and how compile time grows with a graph.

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
from dataclasses import replace
from pathlib import Path

import tensmith
from benchmarks.graphs import GRAPHS
from benchmarks.processes import JAX_SOFTMAX, ONNXRUNTIME, TENSMITH, Outcome, run_process
from benchmarks.suite import WORKLOADS
from benchmarks.workload import Workload
from benchmarks.zoo import ZOO
from tensmith.backends.llvm.code_cache import KERNELS

# The most that our time may be with an empty cache, over the peer's.
FIRST_LIMITS = {"softmax": 0.5, "minilm_1x128": 2.5, "resnet50": 3.5, "vit": 2.0}
# A model, and the one that follows it: one of the zoo that another tool has written, or else the
# same with a layer edited.
RELATED = {
    "minilm_1x128_edited": ("minilm_1x128", None),
    "minilm_1x128_relative": ("minilm_1x128", "minilm_optimized"),
    "resnet50_edited": ("resnet50", None),
    "resnet50_relative": ("resnet50", "resnet"),
    "vit_edited": ("vit", None),
}
GRAPH_SIZES = 1_000, 10_000


def _medians(
    names: Sequence[str], rounds: int, measure: Callable[[], Iterable[float]]
) -> dict[str, float]:
    each = zip(*([*measure()] for _ in range(rounds)), strict=True)
    return dict(zip(names, map(statistics.median, each), strict=True))


def in_turn(*turns: tuple[str, Workload], python: str = sys.executable) -> list[Outcome]:
    """A process for each engine and workload, on one cache, which starts empty."""
    with tempfile.TemporaryDirectory() as cache:
        return [
            run_process(engine, str(w.path()), w.draw().inputs, cache, python=python)
            for engine, w in turns
        ]


def first(name: str, rounds: int) -> dict[str, float]:
    w = WORKLOADS[name]
    turns = (ONNXRUNTIME if w.model_file else JAX_SOFTMAX, w), (TENSMITH, w), (TENSMITH, w)
    in_turn(*turns)  # it leaves the files in memory, and the bytecode on disk
    names = "peer", "cold", "warm"
    return _medians(names, rounds, lambda: (x.first_result for x in in_turn(*turns)))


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


def related(name: str, rounds: int) -> dict[str, float]:
    def times() -> Iterator[float]:
        (alone,), (_, after) = in_turn((TENSMITH, new)), in_turn((TENSMITH, known), (TENSMITH, new))
        yield from (alone.first_result, after.first_result, alone.compiling, after.compiling)

    model, relative = RELATED[name]
    with tempfile.TemporaryDirectory() as folder:
        known = WORKLOADS[model]
        new = ZOO[relative] if relative else _edited(known, folder)
        new.path().read_bytes()  # or the first process would wait for the disk
        return _medians(("cold", "after", "compiling_cold", "compiling_after"), rounds, times)


def command(name: str, rounds: int) -> dict[str, float]:
    """`tensmith opt` on a workload, beside importing NumPy."""

    def both() -> Iterator[float]:
        for line in (["-m", "tensmith", "opt", WORKLOADS[name].path()], ["-c", "import numpy"]):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, *line], check=True, capture_output=True, env=environment
            )
            yield time.perf_counter() - start

    # An installed package has its bytecode. An editable one has it after its first run.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    [*both()]
    return _medians(("seconds", "numpy"), rounds, both)


def growth(name: str, rounds: int) -> dict[str, float]:
    """In this process's time on the processors. It turns the process's disk cache off."""

    def compile_times() -> Iterator[float]:
        for text in map(GRAPHS[name], GRAPH_SIZES):
            KERNELS.clear()
            gc.collect()
            start = time.process_time()
            tensmith.compile(tensmith.parse(text))
            yield time.process_time() - start

    os.environ["TENSMITH_CACHE_SIZE"] = "0"
    tensmith.compile(tensmith.parse(GRAPHS["layers"](8)))  # the imports
    return _medians(("small", "large"), rounds, compile_times)
