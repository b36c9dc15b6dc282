"""Machine code for the life of the process: by the exact text that LLVM was given, and in
`cache/kernels.py` by what a recipe was given.

A program links a copy of its own, so dropping an entry never touches code that is in use.
"""

from __future__ import annotations

import hashlib
import os
import threading
from collections import OrderedDict

from tensmith.targets import Target

_ENTRY_BYTES = 200  # its key, and its place in the table


def kernel_key(ir: str, target: Target) -> bytes:
    return hashlib.sha256(f"{target.name} {target.features}\n{ir}".encode()).digest()


class KernelCache:
    """Drops the entries that were used longest ago, to stay within `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.clear()

    def clear(self) -> None:
        """Also with a new lock, since a forked child may inherit one that is held."""
        self._lock = threading.Lock()
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self.bytes = 0

    def get(self, key: bytes) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, code: bytes) -> None:
        with self._lock:
            if key in self._entries or len(code) + _ENTRY_BYTES > self.limit:
                return
            self._entries[key] = code
            self.bytes += len(code) + _ENTRY_BYTES
            while self.bytes > self.limit:
                self.bytes -= len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES


# Some thousands of kernels. A large model has about fifty.
KERNELS = KernelCache(16 << 20)
os.register_at_fork(after_in_child=KERNELS.clear)
