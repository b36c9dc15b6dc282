"""Memory for a program's constants, whose pages an idle core fetches while the passes run.

Most of the time that packing takes is the first touch of each page, and more so in a virtual
machine. The weights tell roughly how much will be needed, long before the layouts are chosen.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Sequence
from typing import Self

from tensmith_dialect.types import Array
from tensmith_runtime import _native

_WORTH_A_THREAD = 8 << 20  # bytes
# Padding makes some weights larger. Room that is not touched takes no memory.
_HEADROOM = 1.25
# A weight's file is resident too while it is packed. So much may that add to the peak, and for the
# rest of a larger one, as many pages stay untouched.
_MOST_TWICE = 48 << 20  # bytes
# After each stride the thread waits for the GIL, and may be told to stop.
_STRIDE = 16 << 20  # bytes


class Reserve:
    """It serves one allocation. What that leaves of it goes back to the system."""

    def __init__(self, sizes: Sequence[int]) -> None:
        """From the bytes of each weight."""
        self._expected, self._is_stopped = sum(sizes), False
        self._ahead = self._expected - max(0, max(sizes, default=0) - _MOST_TWICE)
        self._block: Array | None = None
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        if self._expected >= _WORTH_A_THREAD:
            with contextlib.suppress(MemoryError, RuntimeError):  # or no thread can start
                self._block = _native.allocate(int(self._expected * _HEADROOM))
                thread = threading.Thread(target=self._touch, name="tensmith-reserve", daemon=True)
                thread.start()
                self._thread = thread
        return self

    def __exit__(self, *error: object) -> None:
        self._taken(0)

    def allocate(self, size: int) -> Array:
        """Bytes that are not cleared."""
        return _native.allocate(size) if (block := self._taken(size)) is None else block

    def _touch(self) -> None:
        for start in range(0, self._ahead, _STRIDE):
            if self._is_stopped or (block := self._block) is None:
                return
            block[start : min(start + _STRIDE, self._ahead) : mmap.PAGESIZE] = 0

    def _taken(self, size: int) -> Array | None:
        self._is_stopped = True
        if self._thread:
            self._thread.join()
        block, self._block, self._thread = self._block, None, None
        if block is None:
            return None
        kept = size if size <= block.size else 0
        _release(block[kept:])
        return block[:kept] if kept else None


def _release(memory: Array) -> None:
    """Its whole pages. The runtime would keep them for a later allocation."""
    pages = memory[-memory.ctypes.data % mmap.PAGESIZE :]
    length = ctypes.c_size_t(pages.size - pages.size % mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(pages.ctypes.data), length, mmap.MADV_DONTNEED)
