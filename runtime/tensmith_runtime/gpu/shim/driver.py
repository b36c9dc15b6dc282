"""The shim's device memory, which is the host's."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from tensmith_dialect.errors import InputError, ResourceError
from tensmith_dialect.types import Array
from tensmith_runtime.gpu.driver import Driver

from .library import Region

_ALIGNMENT = 256
# On each side of an allocation, so that an overrun reaches no other.
_GAP_BYTES = 4096


class HostMemory(Driver):
    """New memory has all bits set, which is a NaN in every float type."""

    def __init__(self) -> None:
        self._blocks: dict[int, Array] = {}

    def allocate(self, size: int) -> int:
        try:
            block = np.full(size + 2 * _GAP_BYTES, 0xFF, np.uint8)
        except (MemoryError, ValueError):
            raise ResourceError(f"the simulated GPU has no memory for {size} bytes") from None
        start = _GAP_BYTES - block.ctypes.data % _ALIGNMENT
        address: int = block.ctypes.data + start
        self._blocks[address] = block[start : start + size]
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def upload(self, address: int, source: Array) -> None:
        ctypes.memmove(self.checked(address, source.nbytes), source.ctypes.data, source.nbytes)

    def download(self, target: Array, address: int) -> None:
        ctypes.memmove(target.ctypes.data, self.checked(address, target.nbytes), target.nbytes)

    def synchronize(self) -> None:
        """A launch has ended by the time that it returns."""

    def checked(self, address: int, length: int) -> int:
        if length and length > self._room(address):
            raise InputError(f"no allocation has {length} bytes at {address:#x}")
        return address

    def regions(self, addresses: Sequence[int]) -> list[Region]:
        """From each address to the end of its allocation."""
        return [Region(f"buffer {at}", x, self._room(x)) for at, x in enumerate(addresses)]

    def _room(self, address: int) -> int:
        if address in self._blocks:
            return len(self._blocks[address])
        ends = (start + len(x) for start, x in self._blocks.copy().items() if start < address)
        return max(max(ends, default=0) - address, 0)


# Programs share it, as they do a real device.
MEMORY = HostMemory()
