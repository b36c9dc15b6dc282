"""Each block's shared memory, which knows what has been written and by whom."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.counters import bank_conflicts
from tensmith_runtime.cuda.sim.faults import Kind, Violation
from tensmith_runtime.cuda.sim.lanes import POISON, Access, Lanes, Mask, some

from .layout import Layout
from .races import Footprint, History

_WRITTEN, _UNWRITTEN, _IN_FLIGHT = range(3)
_RIVALS = {"load": ("store", "atomic"), "store": ("load", "atomic"), "atomic": ("load", "store")}
_MAX_PATTERNS = 1024
_IDLE = np.int64(-(2**63))


@dataclass(frozen=True, slots=True)
class _Pattern:
    """All that follows from an access's addresses alone. Loops repeat a few patterns."""

    address: Array
    index: Array  # of each thread's elements; 0 for an idle thread
    footprint: Footprint
    requests: int
    conflicts: int


class SharedMemory:
    def __init__(self, lanes: Lanes, layout: Layout, cell_bytes: int) -> None:
        """No access is narrower than `cell_bytes`, so records are kept for cells of that size."""
        self._layout, self._cell_bytes = layout, cell_bytes
        self._data = np.full((lanes.blocks, layout.size), POISON, np.uint8)
        self._states = np.full((1, layout.size // cell_bytes), _UNWRITTEN, np.uint8)
        self._histories: dict[str, History] = {}
        self._patterns: dict[tuple[bytes, int], _Pattern] = {}

    def load(self, lanes: Lanes, access: Access) -> Array:
        pattern = self._begin(lanes, access, "load")
        self._check_written(pattern, "load")
        self._history("load").add(pattern.footprint, lanes.line)
        elements = self._elements(access)
        values: Array = (
            elements.take(pattern.index[0], axis=1)
            if len(pattern.index) == 1
            else elements[np.arange(lanes.blocks)[:, None], pattern.index]
        )
        return values

    def store(self, lanes: Lanes, access: Access, values: Array) -> None:
        pattern = self._begin(lanes, access, "store")
        if some(states := self._states.take(self._flat(pattern)) == _IN_FLIGHT):
            raise self._fault("race", "shared store under an unfinished cp.async", pattern, states)
        self._write(lanes, access, pattern, values)

    def begin_copy(self, lanes: Lanes, access: Access) -> None:
        """From here until `finish_copy`, the destination may change at any time."""
        pattern = self._begin(lanes, access, "store")
        self._check_rivals(pattern, "store", "store")
        self._states.put(self._flat(pattern), _IN_FLIGHT)

    def finish_copy(self, lanes: Lanes, access: Access, values: Array) -> None:
        self._write(lanes, access, self._pattern(lanes, access, "store"), values)

    def atomic_cells(self, lanes: Lanes, access: Access) -> Iterator[tuple[Array, Array, Mask]]:
        pattern = self._begin(lanes, access, "atomic")
        self._check_written(pattern, "atomic")
        self._history("atomic").add(pattern.footprint, lanes.line)
        elements = self._elements(access)
        firsts = np.arange(lanes.blocks)[:, None] * elements.shape[1]
        yield elements.reshape(-1, 1), firsts + pattern.index, access.mask

    def barrier(self, blocks: Array) -> None:
        if blocks.all():
            self._histories.clear()
            return
        self._separate()
        for history in self._histories.values():
            history.forget(blocks)

    def warp_barrier(self, warps: Array) -> None:
        if len(warps) > 1:
            self._separate()
        for history in self._histories.values():
            history.order_warps(warps)

    def _elements(self, access: Access) -> Array:
        return self._data.view(access.dtype).reshape(len(self._data), -1, access.count)

    def _flat(self, pattern: _Pattern) -> Array:
        return pattern.footprint.flat(self._states.shape)

    def _history(self, what: str) -> History:
        if what not in self._histories:
            self._histories[what] = History(*self._states.shape)
        return self._histories[what]

    def _separate(self) -> None:
        if len(self._states) < len(self._data):
            self._states = self._states.repeat(len(self._data), axis=0)
            for history in self._histories.values():
                history.separate(len(self._data))

    def _pattern(self, lanes: Lanes, access: Access, what: str) -> _Pattern:
        address, width = access.address, access.width
        if access.mask is not None:
            address = np.where(access.mask, address, _IDLE)
        address = lanes.spread(address)
        if len(address) > 1 and not some(address != address[0]):
            address = address[:1]
        key = (address.tobytes() if len(address) == 1 else b"", width)
        if (pattern := self._patterns.get(key)) is not None:
            return pattern
        offset = self._layout.offsets(access, what)
        offset = offset if access.mask is None else np.where(access.mask, offset, -1)
        offset = lanes.spread(offset[: len(address)])
        blocks, threads = np.nonzero(offset >= 0)
        cells = offset[blocks, threads, None] // self._cell_bytes
        cells = cells + np.arange(width // self._cell_bytes)
        footprint = Footprint(blocks if len(offset) > 1 else None, threads, cells)
        counts = (count * (lanes.blocks // len(offset)) for count in bank_conflicts(offset, width))
        pattern = _Pattern(address, np.maximum(offset, 0) // width, footprint, *counts)
        if len(address) > 1:
            self._separate()
        elif len(self._patterns) < _MAX_PATTERNS:
            self._patterns[key] = pattern
        return pattern

    def _begin(self, lanes: Lanes, access: Access, what: str) -> _Pattern:
        pattern, counters = self._pattern(lanes, access, what), lanes.counters[lanes.line]
        counters.shared_requests += pattern.requests
        counters.bank_conflicts += pattern.conflicts
        for earlier in _RIVALS[what]:
            if earlier in self._histories:
                self._check_rivals(pattern, what, earlier)
        return pattern

    def _write(self, lanes: Lanes, access: Access, pattern: _Pattern, values: Array) -> None:
        """Threads may store the same value to one place, since any order gives the same result."""
        footprint, elements = pattern.footprint, self._elements(access)
        blocks = slice(None) if footprint.blocks is None else footprint.blocks
        place = blocks, footprint.cells[:, 0] * self._cell_bytes // access.width
        values = lanes.full(values)[blocks, footprint.threads]
        before, elements[place] = elements[place], values
        history = self._history("store")
        earlier = history.rivals(footprint)
        history.add(footprint, lanes.line)
        self._states.put(self._flat(pattern), _WRITTEN)
        if some(earlier) and some(changed := earlier & (before != values).any(-1, keepdims=True)):
            raise self._race(pattern, "store", "store", changed)
        if some(lost := elements[place] != values):
            raise self._race(
                pattern, "store", "store", history.rivals(footprint) & lost.any(-1, keepdims=True)
            )

    def _check_written(self, pattern: _Pattern, what: str) -> None:
        if some(states := self._states.take(self._flat(pattern))):
            if some(early := states == _IN_FLIGHT):
                message = f"shared {what} before the wait for the cp.async that fills it"
                raise self._fault("race", message, pattern, early)
            raise self._fault("unwritten", f"shared {what} of unwritten memory", pattern, states)

    def _check_rivals(self, pattern: _Pattern, what: str, earlier: str) -> None:
        if some(rivals := self._history(earlier).rivals(pattern.footprint)):
            raise self._race(pattern, what, earlier, rivals)

    def _race(self, pattern: _Pattern, what: str, earlier: str, culprits: Array) -> Violation:
        fault = self._fault("race", f"shared-memory race: a {what}", pattern, culprits)
        cell = int(pattern.footprint.cells[tuple(np.argwhere(culprits)[0, 1:])])
        thread, line = self._histories[earlier].rival(fault.block, cell, fault.thread)
        fault.message += (
            f", with no barrier between it and the {earlier} at PTX line {line} "
            f"by thread {thread} of the block"
        )
        return fault

    def _fault(self, kind: Kind, message: str, pattern: _Pattern, culprits: Array) -> Violation:
        """`culprits` is over (rows, accesses, cells)."""
        row, at, _ = np.argwhere(culprits)[0]
        footprint = pattern.footprint
        block = int(row if footprint.blocks is None else footprint.blocks[at])
        thread = int(footprint.threads[at])
        address = int(pattern.address[block % len(pattern.address), thread])
        return Violation(
            kind, f"{message} {self._layout.describe(address)}", block, thread, address
        )
