"""Maps a file without keeping it open.

Python's own mapping holds a descriptor, and a model with a file for each tensor has more tensors
than a process may have descriptors.
"""

from __future__ import annotations

import os
from typing import BinaryIO

from ._native import Mapping

__all__ = ["Mapping", "map_file"]


def map_file(file: BinaryIO) -> memoryview:
    """All of it, read-only. Raises an OSError, or a ValueError if it is empty."""
    if not (size := os.fstat(file.fileno()).st_size):
        raise ValueError("the file has 0 bytes")
    return memoryview(Mapping(file.fileno(), size))
