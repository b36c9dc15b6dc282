"""Generates code on other threads while the compiler goes on, and remembers it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Self

from tensmith.targets import Target
from tensmith_runtime import Timing

from .code_cache import KERNELS, kernel_key
from .codegen import Job, Machine

# Most kernels take LLVM about as long as they take Python, so more threads would only wait.
_MAX_THREADS = 6
_MAX_WAITING = 64  # each job holds a parsed module


class Backlog:
    """One compilation's kernels. Its threads end with it, so a later fork finds none in LLVM."""

    def __init__(self, threads: int, timing: Timing) -> None:
        self._timing = timing
        # The compilation's own thread sets the pace, so it keeps a core to itself.
        self._pool = ThreadPoolExecutor(min(max(threads - 1, 1), _MAX_THREADS), "tensmith-llvm")
        self._idle: dict[Target, list[Machine]] = defaultdict(list)
        self._layouts: dict[Target, str] = {}
        self._waiting: dict[bytes, tuple[Job, Future[None] | None]] = {}
        self._untried: list[Callable[[], None]] = []  # by the compilation's thread
        self._done: dict[bytes, bytes] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._untried.clear()
        for job, _ in self._waiting.values():
            job.close()
        del self._pool  # its threads have finalizers, and an error's traceback may keep this value

    def printed(self, render: Callable[[], str]) -> str:
        with self._timing.stage("emit"):
            return render()

    def add(
        self, render: Callable[[], str], target: Target, kernels: int = 1, assembly: bool = False
    ) -> Callable[[], bytes]:
        """Starts on the IR that `render` gives. The result waits for its code."""
        key = kernel_key(ir := self.printed(render), target)
        if (code := KERNELS.get(key)) is not None:
            self._done[key] = code
        if key in self._done or key in self._waiting:
            self._timing.kernels_reused += kernels
            return lambda: self._code(key)
        self._timing.kernels_compiled += kernels
        for finished in [k for k, (_, run) in self._waiting.items() if run is None or run.done()]:
            self._code(finished)
        if len(self._waiting) == _MAX_WAITING:
            self._code(next(iter(self._waiting)))
        with self._timing.stage("llvm"):
            if target not in self._layouts:
                self._idle[target].append(Machine(target))
                self._layouts[target] = self._idle[target][0].layout
            job = Job(ir, self._layouts[target], assembly)
            try:
                self._waiting[key] = job, self._pool.submit(self._run, job, target)
                self._untried.append(partial(self._run, job, target))
            except RuntimeError:  # no thread can start: a limit is reached, or Python is exiting
                self._pool.shutdown()
                self._waiting[key] = job, None
                self._run(job, target)
        return lambda: self._code(key)

    def _run(self, job: Job, target: Target) -> None:
        try:
            machine = self._idle[target].pop()
        except IndexError:
            machine = Machine(target)
        job.run(machine)
        self._idle[target].append(machine)

    def _code(self, key: bytes) -> bytes:
        if key not in self._done:
            with self._timing.stage("llvm"):
                job, running = self._waiting[key]
                if running is not None:
                    while self._untried and not running.done():  # the pool takes the oldest
                        self._untried.pop()()
                    running.result()
                self._done[key] = job.code()
                self._waiting.pop(key)[0].close()
            KERNELS.put(key, self._done[key])
        return self._done[key]
