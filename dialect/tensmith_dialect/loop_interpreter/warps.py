"""The ops that a warp's threads run together. Each value has a row for every thread."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith_dialect.ir import Op
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.ops.block import MMA_WORDS
from tensmith_dialect.types import ELEMENTS, Array

from .registers import as_type

WARP = 32


def load_matrices(op: Op, rows: Array) -> list[Array]:
    """`rows` has the 16 bytes that each thread points at."""
    tiles = as_type(rows, np.uint16).reshape(-1, 4, 8, 8)
    tiles = tiles.swapaxes(2, 3) if op["transposed"] else tiles
    return [as_type(tiles[:, at], np.int32).reshape(-1, 1) for at in range(op["count"])]


def _tile(words: Array, format: str) -> Array:
    """For each warp, 8 rows of numbers."""
    if format == "tf32":  # to 10 bits, with ties away from zero
        exact = words.view(np.float32)
        numbers = np.where(np.isnan(exact), exact, (words + 0x1000 & -0x2000).view(np.float32))
    else:
        numbers = as_type(words, ELEMENTS[format].dtype)
    return widen(numbers).reshape(len(words) // WARP, 8, -1)


def mma(op: Op, fragments: Sequence[Array]) -> list[Array]:
    """It rounds once. A GPU may round in other ways."""
    words = MMA_WORDS[op["format"], op["depth"]]
    tiles = [_tile(x, op["format"]) for x in fragments[: 3 * words]]
    b, results = np.concatenate(tiles[2 * words :], 2), []
    for half in 0, 1:
        a = np.concatenate(tiles[half : 2 * words : 2], 2)
        pairs = (a[:, :, None] * b[:, None]).sum(3).reshape(-1, 2)
        for at in 0, 1:
            total = fragments[3 * words + 2 * half + at] + pairs[:, at : at + 1]
            results.append(total.astype(np.float32))
    return results
