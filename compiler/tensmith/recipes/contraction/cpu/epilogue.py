"""What follows a product's sums, on their way to memory. Its code stands outside the register tile.

It runs either over a task's whole block, or over each tile as soon as that is complete. The second
keeps the sums in L1, and the next tile's arithmetic covers the wait for the result's memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span, sweep
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var
from tensmith.recipes.points import AtPoint, prefetch
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.sizes import Size

# A tile's epilogue stands once for each kind of tile. Integers are summed so fast that a longer one
# repays its code: this many ops requantize twice, around a residual sum.
_MOST_OPS, _MOST_AFTER_INTEGERS = 12, 32


def _is_heavy(kernel: Kernel) -> bool:
    return any(op_cycles(op) > 1 for op in kernel.cone(kernel.root))


def suits_tiles(kernel: Kernel) -> bool:
    """Whether the epilogue is short, and steps evenly through memory along `$m` and `$n`."""
    accesses = {*kernel.reads(kernel.root), kernel.write}.difference(kernel.lookups)
    most = _MOST_AFTER_INTEGERS if kernel.sums[0].result.tensor.element.is_integer else _MOST_OPS
    return (
        not _is_heavy(kernel)
        and len(kernel.cone(kernel.root)) <= most
        and all(kernel.stride(op, "$n") in (0, 1) for op in accesses)
        and all(kernel.stride(op, "$m") is not None for op in accesses)
    )


@dataclass(frozen=True)
class Epilogue(AtPoint):
    """Of the block of `rows` and `columns`. A `column` counts from the block's first."""

    contraction: Op
    tile: RegisterTile
    rows: Span
    columns: Span
    finish: Callable[[Size, Var], Var] = lambda row, sums: sums  # comes before the kernel's own

    def write_block(self, sums: Matrix) -> None:
        # A polynomial is one long chain. Two registers' worth at a time give the core two of them.
        is_paired = _is_heavy(self.kernel) and self.tile.vectors % 2 == 0
        lanes = self.tile.lanes * (1 + is_paired)
        if self.kernel.lookups and self.tile.is_one_vector:
            lanes = self.tile.columns
        self._write(self.rows, self.columns, lanes, sums)

    def write_tile(self, rows: Span, column: Size, tile: Sequence[Sequence[Var]]) -> None:
        """The tile's vectors, row by row. It may reach beyond the block."""
        b, lanes = self.b, tile[0][0].lanes
        height, width = len(tile), len(tile[0]) * lanes
        sums = Matrix(b, b.alloc(height * width, tile[0][0].element, "tile"), width)
        for at, vectors in enumerate(tile):
            for number, vector in enumerate(vectors):
                sums.store(at, number * lanes, vector)
        across = b.let("width", sizes.minimum(width, self.columns.count - column), 1, width)
        columns = Span(self.columns.axis, self.columns.start + column, across)
        is_whole = across == width == self.tile.columns and self.tile.is_one_vector
        self._write(rows, columns, width if is_whole else min(lanes, self.tile.lanes), sums)

    def _write(self, rows: Span, columns: Span, lanes: int, sums: Matrix) -> None:
        def write(row: Size, column: Size, points: Sequence[Point]) -> None:
            for at, point in enumerate(points):
                total = sums.load(row + at, column, point.lanes)
                point.values[self.contraction.result] = self.finish(row + at, total)
                point.write()

        sweep(self.origin, self.kernel.root, rows, columns, lanes, write)

    def fetch(self, row: Size, column: Size, count: int) -> None:
        """Memory can bring the lines of a tile's row while the core multiplies."""
        kernel, point = self.kernel, self.origin.at(m=row, n=self.columns.start + column)
        for op in (*kernel.reads(kernel.root), kernel.write):
            if kernel.stride(op, "$m") not in (0, None):
                prefetch(point, [op], "n", count, level=2, write=op is kernel.write)
