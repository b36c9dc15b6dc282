"""The ops that a warp's threads run together. Each value has a row for every thread."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith_dialect.ir import Op
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.ops.block import BYTE_FORMATS, MMA_FRAGMENTS
from tensmith_dialect.types import ELEMENTS, Array

from .registers import as_type

WARP = 32


def load_matrices(op: Op, rows: Array) -> list[Array]:
    """`rows` has the 16 bytes that each thread points at."""
    tiles = as_type(rows, np.uint16).reshape(-1, 4, 8, 8)
    tiles = tiles.swapaxes(2, 3) if op["transposed"] else tiles
    return [as_type(tiles[:, at], np.int32).reshape(-1, 1) for at in range(op["count"])]


def _tile(words: Array, format: str, side: int) -> Array:
    """For each warp, 8 rows of numbers. `side` is 0 for A and 1 for B."""
    if format in BYTE_FORMATS:
        numbers = as_type(words, BYTE_FORMATS[format][side].dtype).astype(np.int64)
    elif format == "tf32":  # to 10 bits, with ties away from zero
        exact = words.view(np.float32)
        rounded = (words + 0x1000 & -0x2000).view(np.float32)
        numbers = widen(np.where(np.isnan(exact), exact, rounded))
    else:
        numbers = widen(as_type(words, ELEMENTS[format].dtype))
    return numbers.reshape(len(words) // WARP, 8, -1)


def mma(op: Op, fragments: Sequence[Array]) -> list[Array]:
    """It rounds once. A GPU may round in other ways."""
    down, deep, accumulator = MMA_FRAGMENTS[op["format"], op["depth"]]
    lefts, rights = fragments[: down * deep], fragments[down * deep : -2 * down]
    b, results = np.concatenate([_tile(x, op["format"], 1) for x in rights], 2), []
    for half in range(down):
        a = np.concatenate([_tile(x, op["format"], 0) for x in lefts[half::down]], 2)
        pairs = (a[:, :, None] * b[:, None]).sum(3).reshape(-1, 2)
        for at in 0, 1:
            total = fragments[2 * (half - down) + at] + pairs[:, at : at + 1]
            results.append(total.astype(accumulator.dtype))
    return results
