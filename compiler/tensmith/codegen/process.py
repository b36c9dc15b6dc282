"""Both ends of a worker process: a new interpreter that compiles the kernels it is sent.

A fork would be unsafe beside the user's threads, and `multiprocessing` would import their
`__main__` again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from typing import IO, Any, Self

from tensmith.backends.llvm.codegen import generate
from tensmith.cache.kernels import CompiledKernel
from tensmith.cache.keys import compiler_digest
from tensmith.lower.request import Request
from tensmith.passes import manager
from tensmith.targets import Target
from tensmith_dialect.support.collector import rare_collections
from tensmith_runtime import Timing

from .job import printed

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import serve; serve()"
)


def serve() -> None:
    """It ends with its input, and so with the compilation's process. An error ends it too."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing else writes among the replies
    _send(replies, compiler_digest())
    with contextlib.suppress(EOFError), rare_collections():
        while True:
            request, target, manager.VERIFY_EVERY_STEP = pickle.load(requests)
            declaration, text = printed("kernel", request, target, Timing())
            code = generate(text, target, assembly=False)
            _send(replies, CompiledKernel(declaration, request.names, code))


def _flags() -> list[str]:
    """A worker loads and writes nothing that this interpreter was told not to."""
    told = {
        "-E": sys.flags.ignore_environment,
        "-s": sys.flags.no_user_site,
        "-S": sys.flags.no_site,
        "-B": sys.dont_write_bytecode,
    }
    return ["-P", *(flag for flag, is_set in told.items() if is_set)]


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


class Process:
    """For a thread of its own, where no interrupt can come between its start and its end."""

    def __init__(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # a program may let it be fatal
        self._child = subprocess.Popen(
            [sys.executable, *_flags(), "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            process_group=0,  # so Ctrl-C is only the compilation's
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._child:  # it closes the pipes
            self.kill()
            self._child.wait()

    def kill(self) -> None:
        """From any thread."""
        self._child.kill()

    def is_same_compiler(self) -> bool:
        """Waits for its imports. They may have found other source files than this process did."""
        # To unpickle a path of another class, it would import the user's code.
        theirs = self._ask([str(path) for path in sys.path if isinstance(path, str)])
        return theirs is not None and theirs == compiler_digest()

    def compiled(self, request: Request, target: Target) -> CompiledKernel:
        kernel: CompiledKernel = self._ask((request.detached(), target, manager.VERIFY_EVERY_STEP))
        return kernel

    def _ask(self, message: object) -> Any:
        assert self._child.stdin and self._child.stdout
        _send(self._child.stdin, message)
        return pickle.load(self._child.stdout)
