"""The threads that run together, and which of them the current instruction applies to.

A value is an array over (blocks, threads) that is never changed in place. An axis along which the
value is known not to vary has length 1, so that a loop counter costs one element and an address
in shared memory, with all its checks, is worked out once for all blocks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensmith_dialect.types import Array

from .counters import Counters

Mask = Array | None  # None stands for every thread, where that saves work
EVERYONE: Array = np.ones((1, 1), bool)

# What memory and registers hold before they are written: a NaN in every floating-point type.
POISON = 0xFF


def both(mask: Mask, condition: Array) -> Array:
    return condition if mask is None else mask & condition


def some(mask: Array) -> bool:
    return bool(np.count_nonzero(mask))  # a third of the time of `any` on small arrays


def simplified(mask: Array) -> Mask:
    return None if np.count_nonzero(mask) == mask.size else mask


@dataclass(slots=True)
class Lanes:
    blocks: int
    threads: int  # in a block, rounded up to whole warps
    counters: defaultdict[int, Counters]
    line: int = 0

    def spread(self, value: Array) -> Array:
        """`value` with an element for each thread, though perhaps still one row for all blocks."""
        return value if value.shape[1] == self.threads else value.repeat(self.threads, axis=1)

    def full(self, value: Array) -> Array:
        shape = (self.blocks, self.threads, *value.shape[2:])
        return value if value.shape == shape else np.broadcast_to(value, shape)


@dataclass(slots=True)
class Access:
    """Each thread in `mask`, which is not empty, reaches `count` elements at its address."""

    address: Array
    mask: Mask
    dtype: np.dtype[np.generic]
    count: int = 1
    # The elements that matter, if not all do. LLVM widens accesses to global memory over gaps.
    used: Sequence[int] | None = None

    @property
    def reach(self) -> int:
        return self.width if self.used is None else self.dtype.itemsize * (self.used[-1] + 1)

    @property
    def width(self) -> int:
        return self.dtype.itemsize * self.count
