"""Races engines on one workload.

Spinning thread pools disturb each other, so each engine has a process of its own, which is stopped
except in its turn. A machine's speed drifts, so the engines take turns over several rounds,
and another one goes first in each.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tensmith
from tensmith_dialect.types import Array
from tensmith_runtime.cpu import thread_count

from .engines import Engine
from .workload import TOLERANCE, Check, Workload

# Tensmith; PyTorch and ONNX Runtime; the two BLAS libraries; XLA.
_THREAD_VARIABLES = (
    "TENSMITH_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "PJRT_NPROC",
)


class NoTime(Exception):
    """Why an engine was not timed."""

    def __init__(self, status: Literal["missing", "wrong", "failed"], reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass
class Entry:
    """One engine's part in a race. Times are in seconds; `rounds` has each round's median.

    `peak` is the memory, in bytes, of a process that runs the model and nothing else.
    """

    status: Literal["timed", "missing", "wrong", "failed"] = "timed"
    reason: str = ""
    version: str = ""
    error: float | None = None
    startup: float | None = None
    peak: int | None = None
    rounds: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


def checked_error(
    result: Array, reference: Array, tolerance: float = TOLERANCE, check: Check | None = None
) -> float:
    """The result's error, if it may be timed."""
    check = check or Check()
    if result.shape != reference.shape:
        raise NoTime("wrong", f"its result has shape {result.shape}, not {reference.shape}")
    error = check.error(result, reference)
    if not error <= tolerance:
        raise NoTime(
            "wrong", f"its error against {check.against} is {error:.1e}, over {tolerance:.1e}"
        )
    return error


class Worker:
    def __init__(self, engine: Engine, scratch: Path) -> None:
        environment = {
            **os.environ,
            **dict.fromkeys(_THREAD_VARIABLES, str(thread_count(None))),
            # Start-up is measured from an empty cache. Inductor keeps headers under TMPDIR.
            **dict.fromkeys(("TENSMITH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(scratch)),
            "TMPDIR": str(scratch),
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "JAX_PLATFORMS": "cpu",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        self.log = scratch / "log"
        self.connection, theirs = multiprocessing.Pipe()
        arguments = (str(theirs.fileno()), engine.name)
        with theirs, self.log.open("w") as log:
            # In a group of its own, its children stop with it, and it is hung up on if we die.
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", *arguments],
                cwd=Path(__file__).parent.parent,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def _signal(self, number: signal.Signals) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def answer(self, request: str) -> Any:
        """Lets the process run until it answers."""
        self._signal(signal.SIGCONT)
        try:
            self.connection.send(request)
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            last_words = self.log.read_text(errors="replace").strip().splitlines()[-3:]
            raise NoTime("failed", " ".join([f"exit status {status}.", *last_words])) from None
        self._signal(signal.SIGSTOP)
        return message

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()


class Workers(ExitStack):
    """A process for each engine, started when it is first needed, and again if it has died."""

    def __init__(self) -> None:
        super().__init__()
        self._started: dict[str, Worker] = {}

    def __getitem__(self, engine: Engine) -> Worker:
        worker = self._started.get(engine.name)
        if worker is None or worker.process.poll() is not None:
            scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
            worker = self.enter_context(closing(Worker(engine, scratch)))
            self._started[engine.name] = worker
        return worker


def _admit(worker: Worker, workload: Workload, reference: list[Array], tolerance: float) -> Entry:
    status, *details = worker.answer(workload.name)
    if status != "ready":
        raise NoTime(status, *details)
    version, startup, results = details
    pairs = zip(results, reference, strict=True)
    errors = (checked_error(*pair, tolerance, workload.check) for pair in pairs)
    return Entry(version=version, error=max(errors), startup=startup)


def race(
    workload: Workload, engines: Sequence[Engine], rounds: int, workers: Workers | None = None
) -> dict[str, Entry]:
    """An entry for each of the engines that has a form of the workload.

    Races that share their `workers` save the imports, but have no start-up worth reporting.
    """
    if workers is None:
        with Workers() as fresh:
            return race(workload, engines, rounds, fresh)
    engines = [engine for engine in engines if getattr(workload, engine.form) is not None]
    try:
        limit = workload.limit(reference := workload.reference())
    except (ModuleNotFoundError, tensmith.ResourceError) as error:
        return {engine.name: Entry("missing", f"no reference: {error}") for engine in engines}

    entries: dict[str, Entry] = {}
    for engine in engines:
        tolerance = (engine.is_peer and workload.peer_tolerance) or limit
        try:
            entries[engine.name] = _admit(workers[engine], workload, reference, tolerance)
        except NoTime as refusal:
            entries[engine.name] = Entry(refusal.status, str(refusal))
    for number in range(rounds):
        turns = [engine for engine in engines if entries[engine.name].status == "timed"]
        first = number % max(len(turns), 1)
        for engine in turns[first:] + turns[:first]:
            try:
                entries[engine.name].rounds.append(workers[engine].answer("time"))
            except NoTime as refusal:
                entries[engine.name] = Entry(refusal.status, str(refusal))
    for engine in engines:
        if workload.trained and entries[engine.name].status == "timed":
            entries[engine.name].peak = workers[engine].answer("peak")
    return entries
