"""Between a weight and a program's constant, where packing only permutes and pads it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensmith_dialect.types import Array


@dataclass(frozen=True)
class Move:
    method: str  # an array's "transpose" or "reshape", or "pad", for zeros after each axis
    forth: tuple[int, ...]  # the permutation, or the new shape
    back: tuple[int, ...]  # the inverse, or the old shape


@dataclass(frozen=True)
class Layout:
    name: str  # of the weight
    moves: tuple[Move, ...]  # from the weight to the constant

    def apply(self, x: Array) -> Array:
        for move in self.moves:
            if move.method != "pad":
                x = getattr(x, move.method)(move.forth)
            elif move.forth != move.back:
                inside, x = x, np.zeros(move.forth, x.dtype)
                x[*map(slice, move.back)] = inside
        return x

    def undo(self, x: Array) -> Array:
        for move in reversed(self.moves):
            is_pad = move.method == "pad"
            x = x[*map(slice, move.back)] if is_pad else getattr(x, move.method)(move.back)
        return x
