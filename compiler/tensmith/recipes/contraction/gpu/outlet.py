"""How a block's tile of sums reaches the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensmith.kernel.gpu.banks import banks_for
from tensmith.kernel.gpu.threads import barrier, shared_out, view
from tensmith.kernel.gpu.vector_access import access_lanes, tail_of
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var, run_from
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.loop import THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType

from .block_product import BlockTile, Product


@dataclass(frozen=True)
class Outlet:
    """Sums leave through shared memory, a band of warps at a time. The epilogue's code then stands
    once, and stores whole vectors."""

    element: DType
    rows: int
    columns: int
    band: int
    # After each line of the banks, or each longer row. Four rows of pairs of sums then fill them.
    padding: int = 8

    @staticmethod
    def within(size: int, element: DType, rows: int, columns: int, warp_rows: int) -> Outlet:
        return Outlet(element, rows, columns, rows)._fitted(size, warp_rows)

    @staticmethod
    def after(product: Product) -> Outlet:
        """With B in halves a thread has four sums in a row, and with A its rows are two apart."""
        (a, b), element = product.tiles, product.instruction.accumulator
        is_wide = b.positions >= banks_for(element)
        padding = Outlet.padding * (1 + b.in_halves) // (1 + (a.in_halves and is_wide))
        whole = Outlet(element, a.positions, b.positions, a.positions, padding)
        return whole._fitted(product.bytes, product.warp_shape[0])

    def _fitted(self, size: int, warp_rows: int) -> Outlet:
        if self.bytes <= size or self.band <= warp_rows:
            return self
        return replace(self, band=self.band // 2)._fitted(size, warp_rows)

    @property
    def count(self) -> int:
        return sizes.limit(self._slot(0, self.band, 0))

    @property
    def bytes(self) -> int:
        return self.count * self.element.bytes

    def _slot(self, first: Size, row: Size, column: Size) -> Size:
        in_line = max(banks_for(self.element) // self.columns, 1)
        return (row - first) * self.columns + (row - first) // in_line * self.padding + column

    def write(
        self,
        place: BlockTile,
        op: Op,
        sums: Sequence[Var],
        amend: Callable[[Point, Var], Var] = lambda point, total: total,
    ) -> None:
        """`sums` are the results of `op` along the axes `$m` and `$n`."""
        origin, warp, threads, (top, left) = place.origin, place.warp, place.threads, place.corner
        b, kernel = warp.b, origin.frame.kernel
        m, n, thread = kernel.extents["$m"], kernel.extents["$n"], sizes.symbol(THREAD)
        buffer = view(b, place.memory, self.count, self.element)
        lanes = min(access_lanes(kernel, "$n", [*kernel.cone(kernel.root), kernel.write]), 4)
        vectors = self.columns // lanes
        for number in b.range(self.rows // self.band, hint="band"):
            first = number * self.band
            for _ in b.when(warp.top - first, first + self.band - 1 - warp.top):
                warp.store(buffer, partial(self._slot, first), sums)
            barrier(b)
            count = sizes.minimum(self.band, m - top - first) * vectors
            for at in shared_out(b, count, thread, threads):
                row = b.let("row", at // vectors, 0, self.band - 1)
                column = b.let("vector", at % vectors, 0, vectors - 1) * lanes
                for _ in b.when(n - 1 - left - column):
                    point = origin.at(m=top + first + row, n=run_from(left + column, lanes))
                    point = point.vector(lanes, tail_of(left + column, lanes, n))
                    total = b.load(buffer, self._slot(0, row, run_from(column, lanes)), lanes)
                    point.values[op.result] = amend(point, total)
                    point.write()
            if self.band < self.rows:
                barrier(b)
