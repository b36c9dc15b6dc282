"""The shape of a CPU's tile of accumulators. Recipes fill it, and weights are packed for it."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType

from .description import Target

# Two FMA units with a latency of four need eight chains, and a set of L1 has room for eight rows.
_NARROW_ROWS = 8


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def is_one_vector(self) -> bool:
        """Whether the loop dialect has a vector as long as a row, which LLVM then splits."""
        return self.columns in (2, 4, 8, 16, 32, 64)


def register_tile(target: Target, element: DType, columns: Size | None = None) -> RegisterTile:
    """The tile with the most FMAs for each load, unless a few `columns` fill another better.

    A step holds rows * vectors accumulators, a row of B and one element of A, and loads
    rows + vectors values. That gives 6 x 2 vectors for 16 registers and 6 x 4 for 32. A power of
    two of vectors divides the usual layer widths.
    """
    shapes = [((target.vectors.registers - 1) // vectors - 1, vectors) for vectors in (1, 2, 4)]
    rows, vectors = max(shapes, key=lambda shape: shape[0] * shape[1] / sum(shape))
    lanes = target.vectors.lanes(element)
    if isinstance(columns, int) and 2 * lanes < columns <= 3 * lanes:
        return RegisterTile(min((target.vectors.registers - 1) // 3 - 1, _NARROW_ROWS), 3, lanes)
    while isinstance(columns, int) and 0 < columns <= vectors // 2 * lanes:
        rows, vectors = _NARROW_ROWS, vectors // 2
    return RegisterTile(rows, vectors, lanes)
