"""How a kernel's arguments fit Metal's 31 slots for buffers.

The first 30 tensors have a slot each. The slot after the last of them has a struct of 8-byte words:
the addresses of any further tensors, and then the sizes. It is left out where it would be empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from tensmith_runtime.executable import Launch

_T = TypeVar("_T")

BOUND_TENSORS = 30


def split(tensors: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
    """Those that have a slot, and those that go by address."""
    return tensors[:BOUND_TENSORS], tensors[BOUND_TENSORS:]


def packed(addresses: Sequence[int], sizes: Sequence[int]) -> bytes:
    return np.array(addresses, "<u8").tobytes() + np.array(sizes, "<i8").tobytes()


def max_blocks(launch: Launch) -> int:
    """A thread's position in the grid has 32 bits."""
    return (2**32 - 1) // launch.threads
