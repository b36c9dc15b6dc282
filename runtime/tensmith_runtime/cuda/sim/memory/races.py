"""Who has touched each cell of shared memory since the last barrier.

Two accesses race if different threads make them with no barrier between, and one is a write.
Whether they do is decided from these records, never from the order in which the simulator happened
to run the threads. As long as all blocks do the same, one row of records stands for them all.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.lanes import some
from tensmith_runtime.cuda.sim.types import WARP

_NOBODY = 1 << 14  # above every thread's number
_UNTOUCHED = np.array([_NOBODY, -1, 0, 0, False], np.int32)[:, None, None]
_MAX_LOGGED_CELLS = 1 << 22


@dataclass(frozen=True, slots=True)
class Footprint:
    """The cells that an access touches: `cells[i]` are those of thread `threads[i]`."""

    blocks: Array | None  # None if each block does the same
    threads: Array
    cells: Array

    def flat(self, shape: tuple[int, ...]) -> Array:
        """Indices into records of `shape`, over (rows, accesses, cells of one access)."""
        if self.blocks is not None:
            index: Array = (self.cells + self.blocks[:, None] * shape[1])[None]
            return index
        if shape[0] == 1:
            return self.cells[None]
        return self.cells + np.arange(shape[0])[:, None, None] * shape[1]


class History:
    """The accesses of one kind. They are only logged until somebody asks, which in a kernel that
    reads between one pair of barriers and writes between the next, nobody does for the reads."""

    def __init__(self, rows: int, cells: int) -> None:
        self._shape = (rows, cells)
        self._log: list[tuple[Footprint, int]] = []
        self._logged_cells = 0
        # For each cell: the least and the greatest thread that touched it, the PTX lines where
        # they did, and whether they are of one warp which has synchronized since.
        self._records: Array | None = None

    def add(self, footprint: Footprint, line: int) -> None:
        self._log.append((footprint, line))
        self._logged_cells += footprint.cells.size
        if self._logged_cells > _MAX_LOGGED_CELLS:
            self._current()

    def _current(self) -> Array:
        if self._records is None:
            self._records = np.tile(_UNTOUCHED, (1, *self._shape))
        least, greatest, least_line, greatest_line, ordered = self._records.reshape(5, -1)
        for footprint, line in self._log:
            index = footprint.flat(self._shape)
            cells = index.ravel()
            threads = (
                np.broadcast_to(footprint.threads[:, None], index.shape).astype(np.int32).ravel()
            )
            if some(was_ordered := ordered[cells]):
                settled = cells[(was_ordered != 0) & (least[cells] // WARP == threads // WARP)]
                least[settled], greatest[settled], ordered[cells] = _NOBODY, -1, False
            np.minimum.at(least, cells, threads)
            np.maximum.at(greatest, cells, threads)
            least_line[cells[least[cells] == threads]] = line
            greatest_line[cells[greatest[cells] == threads]] = line
        self._log, self._logged_cells = [], 0
        return self._records

    def rivals(self, footprint: Footprint) -> Array:
        """Over (rows, accesses, cells): whether another thread's access is unordered with it."""
        least, greatest, _, _, ordered = self._current().reshape(5, -1)
        index, threads = footprint.flat(self._shape), footprint.threads[:, None]
        first = least[index]
        rivals: Array = (first < threads) | (greatest[index] > threads)
        if some(rivals):
            rivals &= (ordered[index] == 0) | (first // WARP != threads // WARP)
        return rivals

    def rival(self, block: int, cell: int, thread: int) -> tuple[int, int]:
        """The thread and PTX line of an access that `rivals` found."""
        least, greatest, *lines, _ = self._current()[:, block % self._shape[0], cell].tolist()
        return (least, lines[0]) if least != thread else (greatest, lines[1])

    def separate(self, blocks: int) -> None:
        """Gives each block a row of its own."""
        self._shape = (blocks, self._shape[1])
        if self._records is not None:
            self._records = self._records.repeat(blocks, axis=1)

    def forget(self, blocks: Array) -> None:
        self._current()[:, blocks] = _UNTOUCHED

    def order_warps(self, warps: Array) -> None:
        """`warps`, over (rows, warps of a block), says which have synchronized."""
        least, greatest, _, _, ordered = self._current()
        warp = np.maximum(greatest, 0) // WARP
        ordered |= (least // WARP == warp) & np.take_along_axis(warps, warp, axis=1)
