"""Tests run in processes of their own, since a kernel can hang one or spoil its CUDA context."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any

from .report import Result

CHANNEL = "GPU_KIT_CHANNEL"
# For a worker to write its stack and end by itself.
_GRACE_SECONDS = 2
_LOG_BYTES = 6000


@dataclass(frozen=True)
class Test:
    name: str
    is_alone: bool


class Lost(Exception):
    """A worker has ended, or does not answer. The message is the last that it printed."""


class Worker:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._channel, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (`close` closes it)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "pytest", "-p", f"{__package__}.plugin", *arguments],
                env=os.environ | {CHANNEL: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                process_group=0,
            )

    def receive(self, deadline: float) -> Any:
        with contextlib.suppress(EOFError, OSError):
            if self._channel.poll(max(0, deadline - time.monotonic())):
                return self._channel.recv()
        self._log.seek(0)
        raise Lost(self._log.read()[-_LOG_BYTES:].decode(errors="replace"))

    def run(self, test: Test, limit: float, deadline: float) -> tuple[Result, bool]:
        """Its result, and whether this worker can run another."""
        start = time.monotonic()
        self._log.truncate(0)
        with contextlib.suppress(OSError):
            self._channel.send((test.name, limit))
        try:
            return self.receive(min(start + limit + _GRACE_SECONDS, deadline))
        except Lost as lost:
            seconds = (now := time.monotonic()) - start
            outcome = "hung" if seconds >= limit else "cut off" if now >= deadline else "crashed"
            return Result(test.name, outcome, seconds, str(lost)), False

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver may never let it go
            self._process.wait(_GRACE_SECONDS)
        self._channel.close()
        self._log.close()
