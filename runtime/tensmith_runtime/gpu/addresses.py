"""Integer addresses for an API whose memory is buffer objects, which are bound with an offset."""

from __future__ import annotations

import itertools
from typing import Generic, TypeVar

Handle = TypeVar("Handle")

_OFFSET_BITS = 40  # a terabyte


class AddressSpace(Generic[Handle]):
    """An address is a buffer's serial number above an offset, so it may point to the buffer's end.
    No lock is needed, and a finalizer may remove a buffer in the middle of any other call."""

    def __init__(self) -> None:
        self._buffers: dict[int, Handle] = {}
        self._serials = itertools.count(1)

    def add(self, buffer: Handle) -> int:
        self._buffers[serial := next(self._serials)] = buffer
        return serial << _OFFSET_BITS

    def remove(self, address: int) -> Handle:
        return self._buffers.pop(address >> _OFFSET_BITS)

    def __getitem__(self, address: int) -> tuple[Handle, int]:
        """The buffer, and the offset in it."""
        serial, offset = divmod(address, 1 << _OFFSET_BITS)
        return self._buffers[serial], offset
