"""Keeps Python's cycle collector from scanning the IR over and over while it is built."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

# At the usual 700, a tenth of a model's compile time goes to collections that free next to nothing.
# A model of a few hundred ops makes 200,000 objects, and so is scanned once, after it is compiled.
# About a fifth of them are garbage, which adds some 10 MB to the heap between two collections.
_ALLOCATIONS = 400_000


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
