"""How many threads a compilation and its program may use."""

from __future__ import annotations

import os

import numpy as np

from tensmith_dialect.errors import CompileError

from . import _native


def thread_count(threads: int | None) -> int:
    """The threads to use: the caller's number, else TENSMITH_THREADS, else what the process has."""
    origin, chosen = "threads", threads
    if threads is None:
        origin, text = "TENSMITH_THREADS", os.environ.get("TENSMITH_THREADS", "").strip()
        if not text:
            return _native.available_threads()
        chosen = int(text) if text.isdecimal() else None
    if isinstance(chosen, bool):
        chosen = None
    if not isinstance(chosen, int | np.integer) or not 1 <= chosen <= _native.MAX_THREADS:
        raise CompileError(f"{origin} must be a whole number from 1 to {_native.MAX_THREADS}")
    return int(chosen)
