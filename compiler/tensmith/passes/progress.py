"""A line on the terminal that says what a long compilation is doing, and goes when it ends."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from tensmith_dialect.errors import counted
from tensmith_runtime import Timing

PATIENCE = 2.0  # seconds before it appears
_INTERVAL = 0.2  # seconds between two updates
_CLEAR = "\r\x1b[K"
# The line is the outermost compilation's, and of several threads the first one's.
_line = threading.Lock()


@contextlib.contextmanager
def progress(timing: Timing) -> Iterator[None]:
    if (terminal := _terminal()) is None or not _line.acquire(blocking=False):
        yield
        return
    done = threading.Event()
    shower = threading.Thread(target=_show, args=(terminal, timing, done), daemon=True)
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start
            shower.start()
        yield
    finally:
        done.set()
        _line.release()
        if shower.is_alive():
            shower.join()


def _terminal() -> int | None:
    """The descriptor of stderr, if that is a terminal that can erase a line. The stream itself is
    asked, since a notebook's gives the descriptor of the terminal that its server runs in."""
    try:
        is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        return sys.stderr.fileno() if is_terminal else None
    except (AttributeError, OSError, ValueError):  # it is None, closed, or no file
        return None


def _is_in_background(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) != os.getpgrp()
    except OSError:  # the terminal does not control this process
        return False


def _show(terminal: int, timing: Timing, done: threading.Event) -> None:
    """It writes past `sys.stderr`, whose lock a fork could copy while this thread holds it."""
    start, before, is_shown = time.monotonic(), timing.kernels_compiled, False
    with contextlib.suppress(OSError):  # the terminal has gone
        while not done.wait(_INTERVAL):
            if (seconds := time.monotonic() - start) < PATIENCE or _is_in_background(terminal):
                continue
            kernels = timing.kernels_compiled - before
            facts = timing._stage, f"{counted(kernels, 'kernel')} so far" if kernels else ""
            text = ", ".join(filter(None, (f"tensmith: compiling for {seconds:.0f} s", *facts)))
            columns = os.get_terminal_size(terminal).columns or len(text) + 1
            os.write(terminal, f"{_CLEAR}{text[: columns - 1]}".encode())  # it must not wrap
            is_shown = True
        if is_shown:
            os.write(terminal, _CLEAR.encode())
