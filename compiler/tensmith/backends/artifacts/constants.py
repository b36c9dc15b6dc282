"""A program's constants one after another, as a host that has no Python is given them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tensmith_dialect.types import Array
from tensmith_runtime.executable import ALIGNMENT


def _padding_after(array: Array) -> bytes:
    return bytes(-array.nbytes % ALIGNMENT)


def laid_out(constants: Sequence[Array]) -> tuple[list[int], int]:
    """The offset of each, and the bytes of all."""
    lengths = (array.nbytes + len(_padding_after(array)) for array in constants)
    *offsets, end = itertools.accumulate(lengths, initial=0)
    return offsets, end


def pieces_of_constants(constants: Sequence[Array]) -> Iterator[bytes | memoryview]:
    """The bytes that `laid_out` describes. A contiguous array is not copied."""
    for array in constants:
        yield from (array.ravel().view("u1").data, _padding_after(array))
