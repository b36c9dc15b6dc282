"""Global memory. Allocations lie far apart, so an address that leaves one reaches no other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensmith_dialect.errors import InputError, ResourceError
from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.counters import sectors
from tensmith_runtime.cuda.sim.faults import violation
from tensmith_runtime.cuda.sim.lanes import POISON, Access, Lanes, Mask, both, some

# An allocation starts in the middle of its own slot. The first slots are no allocation's: they
# hold the null pointer, and the windows of generic addresses onto shared and local memory.
SLOT_BITS = 40
WINDOWS = {"shared": 1 << SLOT_BITS, "local": 2 << SLOT_BITS}
# The next slot is blank: all of it reads as zeros, and forgets what is written.
_BLANK_SLOT = 3
BLANK = (2 * _BLANK_SLOT + 1) << SLOT_BITS - 1
_SLOTS = range(4, 1 << 63 - SLOT_BITS)
_GRAIN = 256


@dataclass(frozen=True, slots=True)
class _Allocation:
    start: int
    size: int
    data: Array  # padded, so that it can be viewed at every width

    def elements(self, access: Access) -> Array:
        return self.data.view(access.dtype).reshape(-1, access.count)

    def offsets(self, access: Access, mask: Mask, what: str, length: Array | int) -> Array:
        offset: Array = access.address - self.start
        if some(outside := both(mask, (offset < 0) | (offset > self.size - length))):
            fault = violation("out-of-bounds", "", outside, access.address)
            fault.message = (
                f"out-of-bounds global {what} of {access.width} bytes, at offset "
                f"{(fault.address or 0) - self.start} in an allocation of {self.size} bytes"
            )
            raise fault
        return offset


def check_alignment(access: Access, what: str) -> None:
    if access.width > 1 and some(odd := both(access.mask, access.address & access.width - 1 != 0)):
        message = f"misaligned {what} of {access.width} bytes"
        raise violation("misaligned", message, odd, access.address)


class Heap:
    def __init__(self) -> None:
        self._allocations: dict[int, _Allocation] = {}
        self._issued = 0

    def allocate(self, size: int) -> int:
        if size < 0:
            raise InputError(f"cannot allocate {size} bytes")
        try:
            if size >> SLOT_BITS - 1:
                raise MemoryError
            data = np.full(size // _GRAIN * _GRAIN + _GRAIN, POISON, np.uint8)
        except MemoryError:
            raise ResourceError(f"the simulator is out of memory for {size} bytes") from None
        # Slots are used in turn, so that a pointer to freed memory stays invalid.
        while (slot := _SLOTS[self._issued % len(_SLOTS)]) in self._allocations:
            self._issued += 1
        self._issued += 1
        start = (2 * slot + 1) << SLOT_BITS - 1
        self._allocations[slot] = _Allocation(start, size, data)
        return start

    def free(self, address: int) -> None:
        allocation = self._allocations.get(address >> SLOT_BITS)
        if allocation is None or allocation.start != address:
            raise InputError(f"no allocation starts at {address:#x}")
        del self._allocations[address >> SLOT_BITS]

    def bytes_at(self, address: int, size: int) -> Array:
        allocation = self._allocations.get(address >> SLOT_BITS)
        if allocation is None or not 0 <= address - allocation.start <= allocation.size - size:
            raise InputError(f"the {size} bytes at {address:#x} are not within one allocation")
        return allocation.data[address - allocation.start :][:size]

    def _locate(
        self, access: Access, what: str, length: Array | int
    ) -> Iterator[tuple[Array, Array, Mask]]:
        """For each allocation reached: its elements, an index into them, and who reaches it."""
        check_alignment(access, f"global {what}")
        address, mask = access.address, access.mask
        slots = address >> SLOT_BITS
        while True:
            block, thread = (0, 0) if mask is None else divmod(int(mask.argmax()), mask.shape[1])
            slot = int(slots[block % slots.shape[0], thread % slots.shape[1]])
            others = both(mask, slots != slot)
            here = both(mask, ~others) if (is_split := some(others)) else mask
            if slot == _BLANK_SLOT:
                zeros = np.zeros((_GRAIN, access.count), access.dtype)
                yield zeros, address // access.width % _GRAIN, here
            elif (allocation := self._allocations.get(slot)) is None:
                message = f"out-of-bounds global {what}: the address is in no live allocation"
                raise violation("out-of-bounds", message, both(mask, ~others), address)
            else:
                offset = allocation.offsets(access, here, what, length)
                yield allocation.elements(access), offset // access.width, here
            if not is_split:
                return
            mask = others

    def _traffic(self, lanes: Lanes, access: Access) -> tuple[int, int]:
        address = access.address
        address = address if access.mask is None else np.where(access.mask, address, -1)
        requests, count, excess = sectors(lanes.spread(address), access.width)
        repeats = lanes.blocks // len(address)
        lanes.counters[lanes.line].excess_sectors += excess * repeats
        return requests * repeats, count * repeats

    def _gather(self, access: Access, length: Array | int) -> Array:
        values = None
        for elements, index, here in self._locate(access, "load", length):
            part: Array = elements.take(index, axis=0, mode="clip")
            values = (
                part if values is None or here is None else np.where(here[..., None], part, values)
            )
        assert values is not None
        return values

    def load(self, lanes: Lanes, access: Access, length: Array | None = None) -> Array:
        """Only the first `length` bytes of each access have to be in bounds."""
        values = self._gather(access, access.reach if length is None else length)
        counters, (requests, count) = lanes.counters[lanes.line], self._traffic(lanes, access)
        counters.load_requests += requests
        counters.load_sectors += count
        return values

    def store(self, lanes: Lanes, access: Access, values: Array) -> None:
        for elements, index, here in self._locate(access, "store", access.reach):
            chosen = ... if here is None else lanes.full(here)
            rows, written = lanes.full(index)[chosen], lanes.full(values)[chosen]
            if access.used is None:
                elements[rows] = written
            else:
                elements[rows[..., None], access.used] = written
        self._count_store(lanes, access)

    def atomic_cells(self, lanes: Lanes, access: Access) -> Iterator[tuple[Array, Array, Mask]]:
        self._count_store(lanes, access)
        return self._locate(access, "atomic", access.width)

    def _count_store(self, lanes: Lanes, access: Access) -> None:
        counters, (requests, count) = lanes.counters[lanes.line], self._traffic(lanes, access)
        counters.store_requests += requests
        counters.store_sectors += count
