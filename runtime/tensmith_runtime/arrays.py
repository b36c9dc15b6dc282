"""Constants in the runtime's own memory."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tensmith_dialect.types import Array

from . import _native
from .executable import ALIGNMENT


def empty_together(
    outlines: Sequence[tuple[tuple[int, ...], np.dtype[Any]]],
    allocate: Callable[[int], Array] | None = None,
) -> list[Array]:
    """Aligned arrays in one block. It gets huge pages, where each alone may be too small to."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in outlines]
    *starts, end = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    if end > sys.maxsize // 2:
        raise MemoryError
    # A small block is NumPy's, and less aligned.
    memory = (allocate or _native.allocate)(end + ALIGNMENT)
    memory = memory[-memory.ctypes.data % ALIGNMENT :]
    return [
        memory[start : start + size].view(dtype).reshape(shape)
        for start, size, (shape, dtype) in zip(starts, sizes, outlines, strict=True)
    ]


def aligned_copy(array: Array, dtype: np.dtype[Any]) -> Array:
    """A row-major copy in the runtime's own memory."""
    (copy,) = empty_together([(array.shape, dtype)])
    copy[...] = array
    return copy


def on_cache_lines(array: Array) -> Array:
    """A vector that straddles two lines takes twice as long to load."""
    if array.ctypes.data % ALIGNMENT:
        array = aligned_copy(array, array.dtype)
    array.flags.writeable = False
    return array
