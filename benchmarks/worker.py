"""The process that runs workloads on one engine.

Given a workload's name, it draws the data and imports what it needs. Asked to "build", it sends
the results to check, for the "time" the seconds per call, and for the "peak" its memory.
"""

from __future__ import annotations

import gc
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from itertools import repeat
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import tensmith
from tensmith_dialect.types import Array

from .catalog import RACES
from .engines import ENGINES, Engine
from .workload import Form, Workload

_ALL = {name: workload for race in RACES.values() for name, workload in race.workloads.items()}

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


def _answers(workload: Workload, engine: Engine) -> Iterator[Any]:
    """To the workload's name, then to "build", and then to each "time"."""
    data = workload.draw()
    arguments = tuple(data.inputs.values())
    try:
        prepared = engine.prepare(workload, getattr(workload, engine.form), data)
    except (ModuleNotFoundError, tensmith.ResourceError) as error:
        yield "missing", str(error)
        return
    yield "ready", prepared.version

    start = perf_counter()
    call = prepared.build()
    results = workload.first_results(call, arguments)
    startup = perf_counter() - start
    others = (*arguments, *workload.to_check(call(*arguments)))
    if any(np.may_share_memory(result, other) for result in results for other in others):
        yield "wrong", "its result is not a fresh array"
        return
    yield "ready", startup, results

    del results, others
    while True:
        yield seconds_per_call(call, arguments)


def _peak_bytes() -> int | None:
    """The greatest resident set so far, where Linux says it."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else None


def _serve(connection: Connection, engine: Engine) -> None:
    answers: Iterator[Any] = iter(())
    while request := connection.recv():
        if request in _ALL:
            answers = _answers(_ALL[request], engine)
            gc.collect()  # the last workload's sessions and their threads
        connection.send(_peak_bytes() if request == "peak" else next(answers))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), ENGINES[sys.argv[2]])
