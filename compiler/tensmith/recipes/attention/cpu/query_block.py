"""One task of attention: a block of queries, and its two matrix products."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span
from tensmith.recipes.attention.online import Attention
from tensmith.recipes.contraction.cpu.block_product import BlockProduct
from tensmith.recipes.contraction.cpu.epilogue import Epilogue
from tensmith.recipes.contraction.cpu.few_rows import streamed_rows
from tensmith.recipes.contraction.cpu.panels import Panels, panels_of
from tensmith.recipes.points import AtPoint
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.sizes import Size


@dataclass(frozen=True)
class QueryBlock(AtPoint):
    attention: Attention
    tile: RegisterTile
    rows: Span
    columns: Span
    scores: Matrix  # which become the weights, in place
    sums: Matrix
    packed_keys: Panels | None = None
    packed_values: Panels | None = None

    def extent(self, axis: str) -> Size:
        return self.kernel.extents[f"${axis}"]

    def pack(self, keys: Span) -> QueryBlock:
        """This task with a block of keys and values packed, for all its parts to share."""
        tile, rows, task = self.tile, self.extent("m"), self
        inner, matrix = self.attention.inner, self.attention.keys
        for _ in self.b.when(rows - streamed_rows(rows, tile) - 1):  # a few stream them instead
            values = panels_of(self.origin, self.attention.values, keys, self.columns, tile)
            task, depth = replace(self, packed_values=values), self.extent("d")
            if inner and matrix and isinstance(depth, int) and 0 < depth <= inner["block"]:
                packed = panels_of(self.origin, matrix, Span("d", 0, depth, depth), keys, tile)
                task = replace(task, packed_keys=packed)
        return task

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.origin, self.attention.outer, self.tile, self.rows, self.columns)

    def _product(
        self, left: Value | Matrix, right: Value, columns: Span, depth: Span, op: Op, into: Matrix
    ) -> BlockProduct:
        return BlockProduct(
            self.origin, left, right, self.tile, self.rows, columns, depth, op["block"], into
        )

    def score(self, keys: Span, into: Matrix) -> None:
        inner, queries, matrix = self.attention.inner, self.attention.queries, self.attention.keys
        if inner and queries and matrix:
            depth = Span("d", 0, self.extent("d"))
            product = self._product(queries, matrix, keys, depth, inner, into)
            replace(product, packed=self.packed_keys).run(self.extent("m"))

    def weigh(self, keys: Span, adds: bool) -> None:
        values, outer = self.attention.values, self.attention.outer
        product = self._product(self.scores, values, self.columns, keys, outer, self.sums)
        product = replace(product, adds=adds, packed=self.packed_values, fetch=self.epilogue.fetch)
        product.run(self.extent("m"))
