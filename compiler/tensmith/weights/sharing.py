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


def _same(a: Array, b: Array) -> bool:
    """By their bits, so -0 is not 0 and NaN is NaN."""
    return all(map(np.array_equal, pieces_of(a), pieces_of(b)))


def shared(arrays: Sequence[Array], held: Iterable[Array]) -> list[Array]:
    """For each array the held one with its bits, or else a copy. The copies lie together."""
    alike: dict[object, list[Array]] = {}
    for array in {id(array): array for array in held}.values():
        alike.setdefault(_key(array), []).append(array)
    found = [next((y for y in alike.get(_key(x), ()) if _same(x, y)), None) for x in arrays]
    new = [array for array, equal in zip(arrays, found, strict=True) if equal is None]
    copies = empty_together([(array.shape, array.dtype) for array in new])
    for array, copy in zip(new, copies, strict=True):
        copy_evicting(array, copy)
    unused = iter(copies)
    return [next(unused) if equal is None else equal for equal in found]
