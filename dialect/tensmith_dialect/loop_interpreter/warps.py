"""The ops that a subgroup's threads run together. Each value has a row for every thread."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith_dialect.fragments import (
    BYTE_FORMATS,
    FORMATS,
    FRAGMENTS,
    Fragments,
    Layout,
    words_in,
)
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.types import Array, DType

from .memory import Violation
from .registers import as_type

WARP = 32


def load_matrices(op: Op, rows: Array) -> list[Array]:
    """`rows` has the 16 bytes that each thread points at."""
    tiles = as_type(rows, np.uint16).reshape(-1, 4, 8, 8)
    tiles = tiles.swapaxes(2, 3) if op["transposed"] else tiles
    return [as_type(tiles[:, at], np.int32).reshape(-1, 1) for at in range(op["count"])]


def _places(layout: Layout, threads: int) -> tuple[Array, Array]:
    """The row and the column of each thread's elements."""
    thread, element = np.ogrid[:threads, : layout.elements]
    rows, columns = (axis.part("t", thread) + axis.part("e", element) for axis in layout)
    return rows, columns


def _matrix(layout: Layout, threads: int, words: Sequence[Array], element: DType) -> Array:
    """For each subgroup."""
    held = as_type(np.concatenate(words, 1), element.dtype).reshape(-1, threads, layout.elements)
    matrix = np.zeros((len(held), layout.rows.extent, layout.columns.extent), element.dtype)
    matrix[:, *(places := _places(layout, threads))] = held
    if (differs := as_type(matrix[:, *places], np.uint8) != as_type(held, np.uint8)).any():
        message = "threads that have to hold copies of an operand's elements differ"
        raise Violation(message, differs.any(2).ravel())
    return matrix


def _multiplied(x: Array, format: str) -> Array:
    if format in BYTE_FORMATS:
        return x.astype(np.int64)
    if format == "tf32":  # to 10 bits, with ties away from zero
        x = np.where(np.isnan(x), x, (x.view(np.int32) + 0x1000 & -0x2000).view(np.float32))
    return widen(x)


def fragments_of(op: Op) -> Fragments:
    return FRAGMENTS[op["unit"], op["format"], op["depth"]]


def mma(op: Op, operands: Sequence[Array]) -> list[Array]:
    """It rounds once. A GPU may round in other ways."""
    (threads, of_a, of_b, of_sums), format = fragments_of(op), op["format"]
    middle, end = words_in(of_a, format), len(operands) - of_sums.elements
    sides = zip(
        (of_a, of_b), (operands[:middle], operands[middle:end]), FORMATS[format], strict=True
    )
    a, b = (_multiplied(_matrix(x, threads, words, of), format) for x, words, of in sides)
    product = (a[:, :, None] * b[:, None]).sum(3)[:, *_places(of_sums, threads)]
    added = product.reshape(-1, of_sums.elements).T[..., None]
    return [(x + y).astype(x.dtype) for x, y in zip(operands[end:], added, strict=True)]
