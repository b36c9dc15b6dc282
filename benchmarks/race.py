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
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tensmith
from tensmith_dialect.types import Array
from tensmith_runtime.threads import thread_count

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
CHILD_VARIABLES = {
    "PYTHONDONTWRITEBYTECODE": "",  # an installed package has its bytecode
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "JAX_PLATFORMS": "cpu",
}
# A peer that takes so many times as long as another one, in each of so many rounds, has lost.
HOPELESS, TRIAL_ROUNDS = 3, 2
# A process that has not answered after so many seconds hangs.
PATIENCE = 300


class NoTime(Exception):
    """Why an engine was not timed."""

    def __init__(self, status: Literal["missing", "wrong", "failed"], reason: str) -> None:
        super().__init__(status, reason)  # pickling needs both
        self.status, self.reason = status, reason

    def __str__(self) -> str:
        return self.reason


@dataclass
class Entry:
    """One engine's part in a race. Times are in seconds; `rounds` has each round's median.

    `peak` is the memory, in bytes, of a process that runs the model and nothing else, and
    `compiling` what that process spent in Tensmith's stages.
    """

    status: Literal["timed", "missing", "wrong", "failed"] = "timed"
    reason: str = ""
    version: str = ""
    error: float | None = None
    startup: float | None = None
    peak: int | None = None
    compiling: float | None = None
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
    def __init__(self, engine: Engine, scratch: Path, is_cold: bool) -> None:
        # Inductor keeps its precompiled headers under TMPDIR.
        caches = ["TENSMITH_CACHE_DIR", *["TORCHINDUCTOR_CACHE_DIR", "TMPDIR"] * is_cold]
        environment = {
            **os.environ,
            **dict.fromkeys(_THREAD_VARIABLES, str(thread_count(None))),
            **dict.fromkeys(caches, str(scratch)),
            **CHILD_VARIABLES,
        }
        # These hold NumPy's OpenBLAS to an older kernel than it would choose.
        for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
            environment.pop(variable, None)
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

    def ask(self, request: str) -> None:
        """Lets the process run until its reply has been read."""
        self._signal(signal.SIGCONT)
        with suppress(ConnectionError):  # `reply` reports its death
            self.connection.send(request)

    def reply(self) -> Any:
        if not self.connection.poll(PATIENCE):
            self.close()
            raise NoTime("failed", f"no answer in {PATIENCE} s")
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            last_words = self.log.read_text(errors="replace").strip().splitlines()[-3:]
            raise NoTime("failed", " ".join([f"exit status {status}.", *last_words])) from None
        self._signal(signal.SIGSTOP)
        return message

    def answer(self, request: str) -> Any:
        self.ask(request)
        return self.reply()

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()


class Workers(ExitStack):
    """A process for each engine, started when it is first needed, and again if it has died.

    Cold ones have empty caches and build one at a time, so that their start-up can be timed.
    """

    def __init__(self, are_cold: bool = False) -> None:
        super().__init__()
        self.are_cold = are_cold
        self._started: dict[str, Worker] = {}

    def __getitem__(self, engine: Engine) -> Worker:
        worker = self._started.get(engine.name)
        if worker is None or worker.process.poll() is not None:
            scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
            worker = self.enter_context(closing(Worker(engine, scratch, self.are_cold)))
            self._started[engine.name] = worker
        return worker


def _ready(reply: Sequence[Any]) -> list[Any]:
    status, *details = reply
    if status != "ready":
        raise NoTime(status, *details)
    return details


def has_lost(name: str, peers: Mapping[str, Entry]) -> bool:
    """Whether the first rounds put a peer so far behind another that it needs no more turns."""
    trials = {peer: entry.rounds[:TRIAL_ROUNDS] for peer, entry in peers.items()}
    trials = {peer: times for peer, times in trials.items() if len(times) == TRIAL_ROUNDS}
    return name in trials and any(
        all(own > HOPELESS * other for own, other in zip(trials[name], times, strict=True))
        for times in trials.values()
    )


def race(
    workload: Workload, engines: Sequence[Engine], rounds: int, workers: Workers | None = None
) -> dict[str, Entry]:
    """An entry for each of the engines that has a form of the workload.

    Without `workers`, it starts cold ones.
    """
    if workers is None:
        with Workers(are_cold=True) as fresh:
            return race(workload, engines, rounds, fresh)
    engines = [engine for engine in engines if getattr(workload, engine.form) is not None]
    try:
        limit = workload.limit(reference := workload.reference())
    except (ModuleNotFoundError, tensmith.ResourceError) as error:
        return {engine.name: Entry("missing", f"no reference: {error}") for engine in engines}

    entries = {engine.name: Entry() for engine in engines}
    processes = {engine: workers[engine] for engine in engines}

    def running() -> list[Engine]:
        return [engine for engine in engines if entries[engine.name].status == "timed"]

    @contextmanager
    def entry_of(engine: Engine) -> Iterator[Entry]:
        try:
            yield entries[engine.name]
        except NoTime as refusal:
            entries[engine.name] = Entry(refusal.status, str(refusal))

    def at_once(group: Sequence[Engine], request: str) -> Sequence[Engine]:
        for engine in group:
            processes[engine].ask(request)
        return group

    for engine in at_once(engines, workload.name):
        with entry_of(engine) as entry:
            (entry.version,) = _ready(processes[engine].reply())

    for group in [[engine] for engine in running()] if workers.are_cold else [running()]:
        for engine in at_once(group, "build"):
            with entry_of(engine) as entry:
                startup, results = _ready(processes[engine].reply())
                tolerance = (engine.is_peer and workload.peer_tolerance) or limit
                pairs = zip(results, reference, strict=True)
                entry.error = max(checked_error(*pair, tolerance, workload.check) for pair in pairs)
                entry.startup = startup if workers.are_cold else None

    for number in range(rounds):
        rivals = {e.name: entries[e.name] for e in running() if e.is_peer and not workload.peer}
        turns = [engine for engine in running() if not has_lost(engine.name, rivals)]
        first = number % max(len(turns), 1)
        for engine in turns[first:] + turns[:first]:
            with entry_of(engine) as entry:
                entry.rounds.append(processes[engine].answer("time"))

    for engine in running() if workload.trained else ():
        with entry_of(engine) as entry:
            entry.peak = processes[engine].answer("peak")
    return entries
