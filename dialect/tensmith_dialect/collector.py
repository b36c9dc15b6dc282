"""When Python collects what a compilation leaves: rarely while it runs, and wholly on request."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeVar, cast

# At the usual 700, a tenth of a model's compile time goes to collections that free next to nothing.
# At 200,000 they take no less, and the garbage between two of them adds 4 MB to the heap.
_ALLOCATIONS = 50_000
# Lowering asks the same few questions of the same few sizes over and over.
_REMEMBERED = 8192
_Function = TypeVar("_Function", bound=Callable[..., Any])
_FORGETTERS: list[Callable[[], None]] = []


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    usual = gc.get_threshold()
    if not 0 < usual[0] < _ALLOCATIONS:  # switched off, or raised by the user or another thread
        yield
        return
    gc.set_threshold(_ALLOCATIONS, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def remembered(function: _Function) -> _Function:
    """Keeps a pure function's latest answers, until `collect`."""
    cached = lru_cache(_REMEMBERED, typed=True)(function)
    _FORGETTERS.append(cached.cache_clear)
    return cast(_Function, cached)


def collect() -> None:
    """Frees dead IR, and the remembered answers: those lie scattered, and so pin all its pages."""
    for forget in _FORGETTERS:
        forget()
    gc.collect()
