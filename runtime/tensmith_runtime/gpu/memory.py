"""Who owns device memory, and where a call's temporary buffers lie."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensmith_dialect.errors import ResourceError
from tensmith_runtime.allocations import count_while_alive
from tensmith_runtime.executable import ALIGNMENT, Buffer
from tensmith_runtime.finalizers import on_collection

from .call import Call
from .driver import Driver


def release_with(owner: object, release: Callable[[Any], None], handle: Any) -> Callable[[], None]:
    """Releases `handle` once: when `owner` is collected, or when the result is called."""

    def release_if_possible() -> None:
        # The driver refuses every call after a kernel's fault, and in a forked child. Whoever
        # called into it has had that error, and here nobody could catch it.
        with contextlib.suppress(ResourceError):
            release(handle)

    return on_collection(owner, release_if_possible)


class Allocation:
    def __init__(self, driver: Driver, size: int) -> None:
        self.size = size
        self.address = driver.allocate(size)
        self._uncount = count_while_alive(self, "device", size)
        self._release = release_with(self, driver.free, self.address)

    def free(self) -> None:
        self._release()
        self._uncount()


class Arena:
    """Lends a call one allocation, and keeps it for the next: allocating stalls a real GPU."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._spare: deque[Allocation] = deque(maxlen=1)  # its pop and append are atomic

    @contextlib.contextmanager
    def lend(self, call: Call, staged: Mapping[Buffer, int]) -> Iterator[dict[Buffer, int]]:
        """Addresses for the workspace's tensors, and for `staged` buffers of the given lengths."""
        offsets = {buffer: offset for buffer, (offset, _) in call.workspace.items()}
        end = call.workspace_bytes
        for buffer, length in staged.items():
            offsets[buffer] = end
            end += length + -length % ALIGNMENT
        allocation = self._take(end)
        try:
            yield {buffer: allocation.address + offset for buffer, offset in offsets.items()}
        finally:
            self._spare.append(allocation)

    def _take(self, size: int) -> Allocation:
        with contextlib.suppress(IndexError):
            spare = self._spare.pop()
            if spare.size >= size:
                return spare
            spare.free()
        return Allocation(self._driver, size)


class Apart:
    """As `Arena`, with an allocation for each slot of the workspace and each staged buffer. Those
    of the last call are kept, by length."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._spare: deque[dict[int, list[Allocation]]] = deque(maxlen=1)

    @contextlib.contextmanager
    def lend(self, call: Call, staged: Mapping[Buffer, int]) -> Iterator[dict[Buffer, int]]:
        # An empty tensor may have the offset of the next slot.
        places: dict[Buffer, Buffer | int] = {buffer: buffer for buffer in staged}
        lengths = dict[Buffer | int, int](staged.items())
        for buffer, (offset, length) in call.workspace.items():
            place = places[buffer] = offset if length else buffer
            lengths[place] = max(length, lengths.get(place, 0))
        spare, kept = {}, dict[int, list[Allocation]]()
        with contextlib.suppress(IndexError):
            spare = self._spare.pop()
        found = {place: spare[n].pop() for place, n in lengths.items() if spare.get(n)}
        spare.clear()
        lent = {at: found.get(at) or Allocation(self._driver, n) for at, n in lengths.items()}
        for allocation in lent.values():
            kept.setdefault(allocation.size, []).append(allocation)
        try:
            yield {buffer: lent[place].address for buffer, place in places.items()}
        finally:
            self._spare.append(kept)


class Fenced:
    """Lends each buffer an allocation of its exact length, so the simulator sees any overrun."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @contextlib.contextmanager
    def lend(self, call: Call, staged: Mapping[Buffer, int]) -> Iterator[dict[Buffer, int]]:
        lengths = {buffer: length for buffer, (_, length) in call.workspace.items()}
        with contextlib.ExitStack() as held:
            lent = {}
            for buffer, length in {**lengths, **staged}.items():
                lent[buffer] = Allocation(self._driver, length)
                held.callback(lent[buffer].free)
            yield {buffer: allocation.address for buffer, allocation in lent.items()}


class Heap:
    """What one call allocates as it goes. Unless it is `exact`, a block is kept while it is long
    enough, and grows by half at least."""

    def __init__(self, driver: Driver, exact: bool) -> None:
        self._driver, self._exact = driver, exact
        self.blocks: dict[int, Allocation] = {}  # by address

    def allocate(self, address: int, length: int) -> int:
        if old := self.blocks.get(address):
            if old.size >= length and not self._exact:
                return address
            self._driver.synchronize()
            self.blocks.pop(address).free()
            length = length if self._exact else max(length, old.size * 3 // 2)
        block = Allocation(self._driver, max(length, 1))
        self.blocks[block.address] = block
        return block.address

    def close(self) -> None:
        while self.blocks:
            self.blocks.popitem()[1].free()
