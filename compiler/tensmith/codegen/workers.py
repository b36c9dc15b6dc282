"""Other processes that compile kernels, since lowering and printing hold the GIL.

A worker is a new interpreter that runs `serve`. A fork would be unsafe beside the user's threads,
and `multiprocessing` would import their `__main__` again. Workers only ever help: one that cannot
start, dies or fails leaves its kernel to the compilation's own thread.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

from tensmith.backends.llvm.codegen import generate
from tensmith.cache.kernels import CompiledKernel
from tensmith.cache.keys import compiler_digest
from tensmith.lower.request import Request
from tensmith.passes import manager
from tensmith.targets import Target
from tensmith_dialect.support.collector import rare_collections
from tensmith_runtime import Timing

from .job import printed

Queue: TypeAlias = deque[tuple[str, Request]]

# The compilation's thread keeps LLVM's threads about as busy as itself.
_OWN_CORES = 2
# Each takes 40 MB of its own, and beyond these the passes before them are most of the time.
MOST_WORKERS = 6
# A worker starts in the time that the compilation's thread takes for so many kernels.
_KERNELS_EACH = 12
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import serve; serve()"
)


def serve() -> None:
    """A worker's life. It ends with its input, and so with the compilation's process."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _send(replies, compiler_digest())
    with contextlib.suppress(EOFError), rare_collections():
        while True:
            request, target, manager.VERIFY_EVERY_STEP = pickle.load(requests)
            declaration, text = printed("kernel", request, target, Timing())
            code = generate(text, target, assembly=False)
            _send(replies, CompiledKernel(declaration, request.names, code))


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _can_start() -> bool:
    """A frozen program's executable is that program, and so may be an embedding one's."""
    name = os.path.basename(sys.executable or "").lower()
    return name.startswith("python") and not getattr(sys, "frozen", False)


class Workers:
    """Those of one compilation. Each has a thread here, which hands it one kernel at a time."""

    def __init__(self, threads: int) -> None:
        self._vacancies = min(threads - _OWN_CORES, MOST_WORKERS) if _can_start() else 0
        self._hired: list[threading.Thread] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._change = threading.Condition()  # of any of the following
        self._queue: Queue = deque()
        self._target: Target | None = None
        self._done: dict[str, CompiledKernel] = {}
        self._busy, self._is_closed = 0, False

    def hire_for(self, kernels: int) -> None:
        wanted = min(kernels // _KERNELS_EACH, self._vacancies)
        with contextlib.suppress(RuntimeError):  # no thread can start
            while len(self._hired) < wanted:
                thread = threading.Thread(target=self._run, name="tensmith-worker", daemon=True)
                self._hired.append(thread)
                thread.start()

    @contextlib.contextmanager
    def taking(self, queue: Queue, target: Target) -> Iterator[dict[str, CompiledKernel]]:
        """Meanwhile they take kernels from the queue's end. Afterwards the result has those that
        they compiled. Nobody waits for a worker that is still starting."""
        self.hire_for(len(queue))
        with self._change:
            self._queue, self._target, self._done = queue, target, {}
            self._change.notify_all()
        yield self._done
        with self._change:
            self._change.wait_for(lambda: not self._busy)

    def close(self) -> None:
        with self._change:
            self._is_closed = True
            self._change.notify_all()
            for process in self._processes:
                process.kill()
        for thread in self._hired:
            if thread.is_alive():
                thread.join()

    def _run(self) -> None:
        """A process starts and ends on this thread, where no interrupt can come between."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # a user may not ignore it
        with contextlib.suppress(Exception), self._started() as process:
            try:
                with self._change:
                    self._processes.append(process)
                    if self._is_closed:
                        return
                self._feed(process)
            finally:
                process.kill()
                process.wait()

    def _started(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            process_group=0,  # so Ctrl-C is only the compilation's
        )

    def _feed(self, process: subprocess.Popen[Any]) -> None:
        assert process.stdin and process.stdout
        _send(process.stdin, sys.path)
        theirs = pickle.load(process.stdout)
        if theirs is None or theirs != compiler_digest():  # it has found other source files
            return
        while taken := self._take():
            try:
                _send(process.stdin, (taken[1].detached(), self._target, manager.VERIFY_EVERY_STEP))
                self._done[taken[0]] = pickle.load(process.stdout)
            finally:
                with self._change:
                    self._busy -= 1
                    self._change.notify_all()

    def _take(self) -> tuple[str, Request] | None:
        with self._change:
            while not self._is_closed:
                with contextlib.suppress(IndexError):  # the compilation's thread takes no lock
                    taken = self._queue.pop()
                    self._busy += 1
                    return taken
                self._change.wait()
        return None
