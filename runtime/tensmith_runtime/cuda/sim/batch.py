"""The state of the blocks that run together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensmith_dialect.types import Array

from .lanes import Lanes, Mask
from .memory.copies import Copies
from .memory.heap import Heap
from .memory.local import LocalMemory
from .memory.shared import SharedMemory


@dataclass(slots=True)
class Batch:
    lanes: Lanes
    registers: list[Array]  # literals, parameters and special registers have their slots too
    present: Mask  # false for the threads that only fill up a block's last warp
    mask: Mask  # the threads that execute the current instruction; never empty
    heap: Heap
    shared: SharedMemory
    local: LocalMemory
    copies: Copies

    def write(self, slot: int, value: Array) -> None:
        if self.mask is not None:
            value = np.where(self.mask, value, self.registers[slot].view(value.dtype))
        self.registers[slot] = value


Step = Callable[[Batch], None]
