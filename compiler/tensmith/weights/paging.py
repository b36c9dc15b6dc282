"""Takes weights that are mapped from a file out of the resident set once they have been read.

Otherwise a model would be in memory twice while it is packed. Reading a page brings it back.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.mapping import Mapping

_STRIDE = 2 << 20  # bytes


def _mapping_of(array: Array) -> Mapping | mmap.mmap | None:
    """Only a read-only one, since evicting any other would lose what was written to it."""
    if not array.nbytes or not array.flags.c_contiguous:
        return None
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, Mapping | mmap.mmap) and memoryview(owner).readonly else None


def evict(array: Array) -> None:
    if (mapping := _mapping_of(array)) is not None:
        offset = array.ctypes.data - np.frombuffer(memoryview(mapping), np.uint8).ctypes.data
        start = offset - offset % mmap.PAGESIZE
        with contextlib.suppress(OSError):  # the pages are locked
            mapping.madvise(mmap.MADV_DONTNEED, start, offset + array.nbytes - start)


def pieces_of(array: Array) -> Iterator[Array]:
    """Its bytes in row-major order. Each piece is evicted when the next is asked for."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    for at in range(0, data.size, _STRIDE):
        yield (piece := data[at : at + _STRIDE])
        evict(piece)


def copy_evicting(array: Array, copy: Array) -> None:
    if _mapping_of(array) is None:
        copy[...] = array
        return
    step = _STRIDE // array.itemsize
    for at in range(0, array.size, step):
        copy.reshape(-1)[at : at + step] = part = array.reshape(-1)[at : at + step]
        evict(part)
