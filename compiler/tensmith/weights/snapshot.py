"""Private copies of weights, for compilations that come after the caller has moved on.

Most programs never compile again, so the copies lie in a file without a name, which takes no memory
until it is read. Nobody else can change it, and it goes away with the last array or the process.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Mapping

import numpy as np

from tensmith_dialect.errors import ResourceError
from tensmith_dialect.types import Array
from tensmith_runtime.mapping import map_file

from .paging import pieces_of

_WORTH_A_FILE = 1 << 20  # bytes


def snapshot(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Arrays that will always have today's values."""
    is_plain = not any(array.dtype.hasobject for array in arrays.values())
    if is_plain and sum(array.nbytes for array in arrays.values()) >= _WORTH_A_FILE:
        # /tmp is often memory, and /var/tmp is a disk. None is Python's own choice.
        for folder in (os.environ.get("TMPDIR") or "/var/tmp", None):
            with contextlib.suppress(OSError):
                return _in_a_file(arrays, folder)
    try:
        return {n: np.broadcast_to(x.copy(), x.shape) for n, x in arrays.items()}  # read-only
    except MemoryError:
        raise ResourceError("a copy of the weights fits neither on disk nor in memory") from None


def _in_a_file(arrays: Mapping[str, Array], folder: str | None) -> dict[str, Array]:
    import tempfile  # late: it imports shutil and random, and most programs need no snapshot

    offsets = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for name, array in arrays.items():
            file.write(bytes(-file.tell() % mmap.PAGESIZE))
            offsets[name] = file.tell()
            file.writelines(piece.data for piece in pieces_of(array))
        file.flush()
        data = np.frombuffer(map_file(file), np.uint8)
    return {
        name: data[offsets[name] :][: array.nbytes].view(array.dtype).reshape(array.shape)
        for name, array in arrays.items()
    }
