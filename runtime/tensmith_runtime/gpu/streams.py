"""A caller's stream, on which a call queues its work and returns without waiting."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol


class Library(Protocol):
    """An array library that has a current stream, and reuses memory in that stream's order."""

    def stream(self, ordinal: int) -> Stream | None:
        """The calling thread's current one on that GPU, unless no other thread could name it."""

    def allocate(self, ordinal: int, size: int) -> tuple[object, int]:
        """The owner and the address of so many bytes, for use on the current stream."""


@dataclass(frozen=True)
class Stream:
    number: int  # its handle, as DLPack spells it
    library: Library
    owner: object = field(compare=False)  # which keeps the handle valid
