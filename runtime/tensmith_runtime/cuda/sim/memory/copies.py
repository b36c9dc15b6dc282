"""The queue of `cp.async`. Data lands as late as it may: at the wait that covers its group."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.lanes import Access, Lanes, Mask, both, simplified, some

from .shared import SharedMemory


@dataclass(frozen=True, slots=True)
class _Copy:
    target: Access
    values: Array
    group: Array  # each thread numbers its own groups


class Copies:
    def __init__(self, shared: SharedMemory) -> None:
        self._shared = shared
        self._pending: list[_Copy] = []
        self._committed: Array = np.zeros((1, 1), np.int64)

    def begin(self, lanes: Lanes, target: Access, values: Array) -> None:
        self._shared.begin_copy(lanes, target)
        self._pending.append(_Copy(target, values, self._committed))

    def commit(self, mask: Mask) -> None:
        self._committed = self._committed + (1 if mask is None else mask)

    def wait(self, lanes: Lanes, mask: Mask, newest: int) -> None:
        """Finishes the committed groups of the threads in `mask`, all but the `newest`."""
        copies, self._pending = self._pending, []
        for copy in copies:
            due, target = both(mask, copy.group < self._committed - newest), copy.target
            if some(landing := both(target.mask, due)):
                landed = replace(target, mask=simplified(landing))
                self._shared.finish_copy(lanes, landed, copy.values)
            if some(waiting := both(target.mask, ~due)):
                self._pending.append(replace(copy, target=replace(target, mask=waiting)))
