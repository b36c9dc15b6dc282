"""Keeps a fork from copying the process while another thread is inside LLVM.

The child would inherit the locks that this thread holds, and nobody to release them.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from functools import partial

from llvmlite.binding import ffi

from ._native import call_as_finalizer

# These are reentrant, since a signal handler can fork on a thread that holds them.
_entrance = threading.RLock()
_inside: set[threading.RLock] = set()


@contextlib.contextmanager
def outside_llvmlites_lock() -> Iterator[None]:
    """For a call into LLVM that does not take that lock. A fork waits for its end."""
    with (lock := threading.RLock()):
        try:
            with _entrance:
                _inside.add(lock)
            yield
        finally:
            _inside.discard(lock)


def _hold() -> None:
    _entrance.acquire()
    for lock in list(_inside):
        with lock:
            pass
    ffi.lib._lock.__enter__()


def _release() -> None:
    ffi.lib._lock.__exit__()
    _entrance.release()


# Python discards what these hooks raise, as it does a finalizer's.
_before, _after = (partial(call_as_finalizer, hook) for hook in (_hold, _release))
os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
