"""What a compilation learned from the constants, which its code therefore depends on.

Most weights lend it only their shape, and are packed afresh for each program. So new values for
them need no new code, and a cache entry holds none of them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensmith_dialect.types import Array, label_of

from .named import Weights


def _layout(array: Array) -> object:
    return array.shape, str(array.dtype), label_of(array.dtype)


@dataclass(frozen=True)
class Reads:
    """Names of constants."""

    outlines: tuple[str, ...]
    values: tuple[str, ...]

    def without(self, names: Collection[str]) -> Reads:
        outlines = tuple(name for name in self.outlines if name not in names)
        return Reads(outlines, tuple(name for name in self.values if name not in names))

    def answers(self, constants: Mapping[str, Array]) -> Iterator[object]:
        """What these reads would give now."""
        for name in self.outlines:
            yield name, _layout(outline_of(constants, name))
        for name in self.values:
            array = constants[name]
            yield name, _layout(array), hashlib.sha256(array.tobytes()).digest()


class Watched(Weights):
    """Constants that note each read. Indexing counts as reading the values."""

    def __init__(self, constants: Mapping[str, Array]) -> None:
        super().__init__({name: partial(constants.__getitem__, name) for name in constants})
        self.watched = constants
        self.outlines: dict[str, Array] = {}
        self.values_read: dict[str, None] = {}

    @property
    def reads(self) -> Reads:
        return Reads(tuple(self.outlines), tuple(self.values_read))

    def __getitem__(self, name: str) -> Array:
        array = super().__getitem__(name)
        self.values_read[name] = None
        return array


def outline_of(constants: Mapping[str, Array], name: str) -> Array:
    """Zeros with a constant's shape and type, for a pass that does not need its values."""
    if isinstance(constants, Watched):
        if name not in constants.outlines:
            constants.outlines[name] = outline_of(constants.watched, name)
        return constants.outlines[name]
    array = constants[name]
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)
