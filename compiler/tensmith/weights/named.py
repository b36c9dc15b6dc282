"""Arrays by name that are read when they are asked for, wherever they lie."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tensmith_dialect.errors import CompileError, InputError
from tensmith_dialect.signature import as_array
from tensmith_dialect.types import BF16, Array

from .snapshot import snapshot
from .unpacking import Layout


class Weights(Mapping[str, Array]):
    """Nobody else can change the `private` ones. The others lie in a user's array or file."""

    def __init__(self, readers: Mapping[str, Callable[[], Array]] = {}) -> None:
        self.readers = dict(readers)
        self.private: set[str] = set()
        self.mapped_sizes: list[int] = []  # in bytes, of those that are known to lie in a file
        self._arrays: dict[str, Array] = {}

    def keep(self, needed: Collection[str], held: Iterable[tuple[Layout, Array]] = ()) -> None:
        """Lets go of the user's arrays and files, after a snapshot of what is still `needed`.
        What a program has `held` in some layout needs none until it is read."""
        lent = {name: self[name] for name in self if name in needed and name not in self.private}
        readers = {name: read for name, read in self.readers.items() if name in self.private}
        for layout, constant in held:
            if (array := lent.pop(layout.name, None)) is not None:
                readers[layout.name] = partial(_unpacked, layout, constant, array.dtype)
        self.readers = readers | {name: array.view for name, array in snapshot(lent).items()}
        self.private = set(self.readers)

    def __getitem__(self, name: str) -> Array:
        if name not in self.private:
            return self.readers[name]()
        if name not in self._arrays:
            self._arrays[name] = self.readers[name]()
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def _unpacked(layout: Layout, constant: Array, dtype: np.dtype[Any]) -> Array:
    array = layout.undo(constant).astype(dtype, copy=False)  # a narrower float was widened
    return snapshot({"": array})[""] if layout.steps else array


def merged(mappings: Iterable[Mapping[str, Any]], without: Collection[str] = ()) -> Weights:
    """A later mapping overrides an earlier one."""
    weights = Weights()
    for name, mapping in {n: x for x in mappings for n in x if n not in without}.items():
        if not isinstance(name, str):
            raise CompileError(f"a constant's name must be a string, not {name!r}")
        weights.readers[name] = partial(_array_in, mapping, name)
        if isinstance(mapping, Weights) and name in mapping.private:
            weights.private.add(name)
    return weights


def _array_in(mapping: Mapping[str, Any], name: str) -> Array:
    if isinstance(value := mapping[name], int | float):
        return np.asarray(value)
    try:
        array = as_array(value, f"the constant '{name}'")
    except InputError as error:
        raise CompileError(error.message) from None
    # A .npz file cannot name bfloat16, and gives it back as bare bytes.
    return array.view(BF16.dtype) if array.dtype == "V2" else array
