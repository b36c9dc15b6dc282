"""Shares a compilation's kernels with other processes, since lowering and printing hold the GIL.

Workers only ever help: one that cannot start, dies or fails leaves its kernel to the compilation's
own thread.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from tensmith.cache.kernels import CompiledKernel
from tensmith.lower.request import Request
from tensmith.targets import Target

if TYPE_CHECKING:
    from .process import Process

Job: TypeAlias = tuple[str, Request, Target]  # with its key first

# The compilation's thread keeps LLVM's threads about as busy as itself.
_OWN_CORES = 2
# Each takes 40 MB of its own, and beyond these the passes before them are most of the time.
MOST_WORKERS = 6
# A worker starts in the time that the compilation's thread takes for so many kernels.
_KERNELS_EACH = 12


def _can_start() -> bool:
    """A frozen program's executable is that program, and so may be an embedding one's."""
    name = os.path.basename(sys.executable or "").lower()
    return name.startswith("python") and not getattr(sys, "frozen", False)


class Workers:
    """Those of one compilation. Each has a thread here, which hands it one kernel at a time."""

    def __init__(self, threads: int) -> None:
        self._most = min(threads - _OWN_CORES, MOST_WORKERS) if _can_start() else 0
        self._threads: list[threading.Thread] = []
        # It is taken directly: Ctrl-C in a condition's `__enter__` could leave it held.
        self._lock = threading.RLock()
        self._change = threading.Condition(self._lock)  # of any of the following
        self._processes: list[Process] = []
        self._queue: deque[Job] = deque()
        self._done: dict[str, CompiledKernel] = {}
        self._busy, self._is_closed = 0, False

    def start_for(self, kernels: int) -> None:
        with contextlib.suppress(RuntimeError):  # no thread can start
            while len(self._threads) < min(kernels // _KERNELS_EACH, self._most):
                from .process import Process  # late: a small program needs no `subprocess`

                thread = threading.Thread(
                    None, self._run, "tensmith-worker", [Process], daemon=True
                )
                self._threads.append(thread)
                thread.start()

    @contextlib.contextmanager
    def taking(self, queue: deque[Job]) -> Iterator[dict[str, CompiledKernel]]:
        """Meanwhile they take kernels from the queue's end. Afterwards the result has those that
        they compiled. Nobody waits for a worker that is still starting."""
        self.start_for(len(queue))
        with self._lock:
            self._queue, self._done = queue, {}
            self._change.notify_all()
        yield self._done
        with self._lock:
            self._change.wait_for(lambda: not self._busy)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._change.notify_all()
            for process in self._processes:
                process.kill()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _run(self, start: type[Process]) -> None:
        with contextlib.suppress(Exception), start() as process:
            with self._lock:
                self._processes.append(process)
            is_wanted = not self._is_closed and process.is_same_compiler()
            while is_wanted and (job := self._take()):
                try:
                    self._done[job[0]] = process.compiled(*job[1:])
                finally:
                    with self._lock:
                        self._busy -= 1
                        self._change.notify_all()

    def _take(self) -> Job | None:
        with self._lock:
            while not self._is_closed:
                with contextlib.suppress(IndexError):  # the compilation's thread takes no lock
                    job = self._queue.pop()
                    self._busy += 1
                    return job
                self._change.wait()
        return None
