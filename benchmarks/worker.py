"""The process that runs workloads on one engine.

Given a workload's name, it sends the results to check. Asked for the "time", it sends that
workload's seconds per call, and for the "peak" its memory.
"""

from __future__ import annotations

import re
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter

import numpy as np

import tensmith
from tensmith_dialect.types import Array

from .engines import ENGINES, Engine
from .modules import MODULES
from .nearby import NEARBY
from .science import SCIENCE
from .suite import IN_BF16, WORKLOADS
from .training import TRAINING
from .workload import Form, Workload
from .zoo import ARCHITECTURES, ZOO

_ALL = WORKLOADS | IN_BF16 | NEARBY | SCIENCE | ZOO | ARCHITECTURES | MODULES | TRAINING

# Enough to wake a thread pool and refill the caches after another engine's turn.
_WARM_SECONDS = 0.05
_ROUND_SECONDS = 0.2
# Shorter calls are timed in batches of this length, so that reading the clock does not count.
_SAMPLE_SECONDS = 200e-6


def _median_call(call: Form, arguments: Sequence[Array], batch: int, duration: float) -> float:
    samples: list[float] = []
    deadline = perf_counter() + duration
    while not samples or perf_counter() < deadline:
        start = perf_counter()
        for _ in repeat(None, batch):
            call(*arguments)
        samples.append((perf_counter() - start) / batch)
    return statistics.median(samples)


def seconds_per_call(call: Form, arguments: Sequence[Array]) -> float:
    estimate = _median_call(call, arguments, 1, _WARM_SECONDS)
    return _median_call(call, arguments, 1 + int(_SAMPLE_SECONDS / estimate), _ROUND_SECONDS)


def _start(
    connection: Connection, workload: Workload, engine: Engine
) -> Callable[[], float] | None:
    data = workload.draw()
    arguments = tuple(data.inputs.values())
    try:
        prepared = engine.prepare(workload, getattr(workload, engine.form), data)
    except (ModuleNotFoundError, tensmith.ResourceError) as error:
        connection.send(("missing", str(error)))
        return None

    start = perf_counter()
    call = prepared.build()
    results = workload.first_results(call, arguments)
    startup = perf_counter() - start
    others = (*arguments, *workload.to_check(call(*arguments)))
    if any(np.may_share_memory(result, other) for result in results for other in others):
        connection.send(("wrong", "its result is not a fresh array"))
        return None
    connection.send(("ready", prepared.version, startup, results))
    return partial(seconds_per_call, call, arguments)


def _peak_bytes() -> int | None:
    """The greatest resident set so far, where Linux says it."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else None


def _serve(connection: Connection, engine: Engine) -> None:
    timer = None
    while request := connection.recv():
        if request == "time" and timer:
            connection.send(timer())
        elif request == "peak":
            connection.send(_peak_bytes())
        else:
            timer = _start(connection, _ALL[request], engine)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), ENGINES[sys.argv[2]])
