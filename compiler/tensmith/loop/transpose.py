"""Transposes vectors in registers."""

from __future__ import annotations

from .builder import Var


def transpose(rows: list[Var]) -> list[Var]:
    """A square tile: round d swaps the off-diagonal d x d blocks of every 2d x 2d block."""
    b, size, rows = rows[0].b, len(rows), list(rows)
    for distance in (1 << shift for shift in range(size.bit_length() - 1)):
        low = [at + size - distance if at & distance else at for at in range(size)]
        high = [at + size if at & distance else at + distance for at in range(size)]
        for row in (row for row in range(size) if not row & distance):
            pair = rows[row], rows[row + distance]
            rows[row], rows[row + distance] = b.shuffle(*pair, low), b.shuffle(*pair, high)
    return rows
