"""Runs a training step's launches on PyTorch's own OpenMP threads.

Those spin for milliseconds after each of its ops, such as the optimizer's. Tensmith's threads would
have to share the cores with them for the start of every forward pass.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from tensmith_runtime import _native

_PROCESS = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags


def _was_forked() -> bool:
    """Whether this module came into a process that is a copy of another, where the system says."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


@functools.cache
def _openmp() -> tuple[int, int] | None:
    """The addresses of what starts a team and what numbers its members, if PyTorch has both."""
    if not torch.backends.openmp.is_available() or _was_forked():
        return None
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = library.GOMP_parallel, library.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    start, number = (ctypes.cast(x, ctypes.c_void_p).value or 0 for x in functions)
    return start, number


@contextlib.contextmanager
def on_pytorch_threads() -> Iterator[None]:
    """A forked child has none of its parent's team, and would wait for it forever."""
    if os.getpid() != _PROCESS or not (functions := _openmp()):
        yield
        return
    _native.borrow_team(*functions, torch.get_num_threads())
    try:
        yield
    finally:
        _native.borrow_team(0, 0, 0)
