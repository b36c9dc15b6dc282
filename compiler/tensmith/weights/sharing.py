"""Finds a constant among those that programs hold already, so that it is in memory only once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.arrays import empty_together

from .paging import copy_evicting, pieces_of

_SAMPLES = 16  # elements, which tell nearly all unequal weights of one shape apart


def _key(array: Array) -> object:
    """From the first elements alone, so that few pages of a mapped file come in."""
    return array.shape, array.dtype, array.flat[:_SAMPLES].tobytes()


class Held:
    """Arrays that never change. They are matched by their bits, so -0 is not 0 and NaN is NaN."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._alike: dict[object, list[Array]] = {}
        for array in {id(array): array for array in arrays}.values():
            self._alike.setdefault(_key(array), []).append(array)

    def equal_to(self, array: Array) -> Array | None:
        for held in self._alike.get(_key(array), ()):
            if all(map(np.array_equal, pieces_of(array), pieces_of(held))):
                return held
        return None

    def shared(self, arrays: Sequence[Array]) -> list[Array]:
        """For each array the held one that equals it, or else a copy. The copies lie together."""
        found = [self.equal_to(array) for array in arrays]
        new = [array for array, held in zip(arrays, found, strict=True) if held is None]
        copies = empty_together([(array.shape, array.dtype) for array in new])
        for array, copy in zip(new, copies, strict=True):
            copy_evicting(array, copy)
        unused = iter(copies)
        return [next(unused) if held is None else held for held in found]
