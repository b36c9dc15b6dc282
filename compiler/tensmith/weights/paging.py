"""Takes weights that are mapped from a file out of the resident set once they have been read.

Otherwise a model would be in memory twice while it is packed. Reading a page brings it back.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.executable import Buffer, Executable, External, Launch

_WORTH_EVICTING = 256 << 10  # bytes
_STRIDE = 2 << 20


def evict_pages(mapping: mmap.mmap, offset: int, length: int) -> None:
    start = offset - offset % mmap.PAGESIZE
    with contextlib.suppress(OSError):  # the pages are locked
        mapping.madvise(mmap.MADV_DONTNEED, start, offset + length - start)


def _mapping_of(array: Array) -> mmap.mmap | None:
    """Only a read-only one, since evicting any other would lose what was written to it."""
    if not array.nbytes or not array.flags.c_contiguous:
        return None
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) and memoryview(owner).readonly else None


def _evict(array: Array, *ignored: object) -> None:
    if (mapping := _mapping_of(array)) is not None:
        offset = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        evict_pages(mapping, offset, array.nbytes)


def pieces_of(array: Array) -> Iterator[Array]:
    """Its bytes in row-major order. Each piece is evicted when the next is asked for."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    for at in range(0, data.size, _STRIDE):
        yield (piece := data[at : at + _STRIDE])
        _evict(piece)


def copy_evicting(array: Array, copy: Array) -> None:
    if _mapping_of(array) is None:
        copy[...] = array
        return
    step = _STRIDE // array.itemsize
    for at in range(0, array.size, step):
        copy.reshape(-1)[at : at + step] = part = array.reshape(-1)[at : at + step]
        _evict(part)


def with_evictions(executable: Executable) -> Executable:
    """It evicts each mapped constant after the last launch that reads it."""
    if executable.loops or any(launch.fault for launch in executable.launches):
        return executable  # these go by the launches' positions
    launches, read_later = list[Launch](), set[int]()
    for launch in reversed(executable.launches):
        for index in {b.index for b in launch.buffers if b.kind == "constant"} - read_later:
            read_later.add(index)
            array = executable.constants[index]
            if array.nbytes >= _WORTH_EVICTING and _mapping_of(array) is not None:
                evict = External(partial(_evict, array), {}, (), ())
                launches.append(Launch("evict", (Buffer("status"),), (), 1, external=evict))
        launches.append(launch)
    return replace(executable, launches=tuple(reversed(launches)))
