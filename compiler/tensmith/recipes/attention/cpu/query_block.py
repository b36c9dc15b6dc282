"""One task of attention: a block of queries, and its two matrix products."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span
from tensmith.loop.builder import Var
from tensmith.recipes.attention.online import Attention
from tensmith.recipes.contraction.cpu.block_product import BlockProduct
from tensmith.recipes.contraction.cpu.epilogue import Epilogue
from tensmith.recipes.contraction.cpu.few_rows import streamed_rows
from tensmith.recipes.contraction.cpu.operands import factor
from tensmith.recipes.contraction.cpu.panels import Panels, panels_of
from tensmith.recipes.points import AtPoint
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect.ir import Value
from tensmith_dialect.numerics import LANES
from tensmith_dialect.sizes import Size


@dataclass(frozen=True)
class QueryBlock(AtPoint):
    attention: Attention
    tile: RegisterTile
    score_tile: RegisterTile  # the same, with the first product's instruction
    rows: Span
    columns: Span
    scores: Matrix
    weights: Matrix  # in the place of the scores, unless they are narrower
    sums: Matrix
    packed_keys: Panels | None = None
    packed_values: Panels | None = None

    def extent(self, axis: str) -> Size:
        return self.kernel.extents[f"${axis}"]

    @property
    def values(self) -> Value:
        return factor(self.attention.values, self.tile.instruction)

    def store_weights(self, row: Size, k: Size, weights: Var) -> None:
        self.weights.store(row, k, weights.convert(self.weights.buffer.element), LANES)

    def pack(self, keys: Span) -> QueryBlock:
        """This task with a block of keys and values packed, for all its parts to share."""
        tile, rows, task = self.tile, self.extent("m"), self
        inner, matrix = self.attention.inner, self.attention.keys
        for _ in self.b.when(rows - streamed_rows(rows, tile) - 1):  # a few stream them instead
            values = panels_of(self.origin, self.values, keys, self.columns, tile)
            task, depth = replace(self, packed_values=values), self.extent("d")
            if inner and matrix and isinstance(depth, int) and 0 < depth <= inner["block"]:
                matrix, span = (
                    factor(matrix, self.score_tile.instruction),
                    Span("d", 0, depth, depth),
                )
                packed = panels_of(self.origin, matrix, span, keys, self.score_tile)
                task = replace(task, packed_keys=packed)
        return task

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.origin, self.attention.outer, self.tile, self.rows, self.columns)

    def score(self, keys: Span, into: Matrix) -> None:
        inner, queries, matrix = self.attention.inner, self.attention.queries, self.attention.keys
        if inner and queries and matrix:
            tile, depth = self.score_tile, Span("d", 0, self.extent("d"))
            left, right = (factor(x, tile.instruction) for x in (queries, matrix))
            block = tile.instruction.chain(inner["block"])
            product = BlockProduct(
                self.origin, left, right, tile, self.rows, keys, depth, block, into
            )
            replace(product, packed=self.packed_keys).run(self.extent("m"))

    def weigh(self, keys: Span, adds: bool) -> None:
        tile, block = self.tile, self.tile.instruction.chain(self.attention.outer["block"])
        if self.attention.outer.name == "kernel.attend":
            block = self.attention.outer["block"]
        operands = self.origin, self.weights, self.values
        product = BlockProduct(*operands, tile, self.rows, self.columns, keys, block, self.sums)
        product = replace(product, adds=adds, packed=self.packed_values, fetch=self.epilogue.fetch)
        product.run(self.extent("m"))
