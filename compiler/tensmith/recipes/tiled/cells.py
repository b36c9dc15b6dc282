"""A tile of the left operands in a CPU's scratch, which is made a cell at a time.

A cell's inner products stay in L1 until its pointwise ops have run. One that the masks exclude is
not computed at all. The outer products then leave out the cells that hold only zeros, whether a
mask said so or an added -inf made them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from operator import or_

from tensmith.analysis.tiles import Inner, TiledProducts
from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span, vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var, lane
from tensmith.recipes.contraction.cpu.block_product import BlockProduct
from tensmith.recipes.contraction.cpu.operands import factor, float_instruction
from tensmith.recipes.contraction.cpu.panels import Panels, in_scratch
from tensmith.targets.register_tiles import register_tile
from tensmith_dialect import sizes
from tensmith_dialect.numerics import LANES
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, I64

# No register tile has more rows, so none reaches further past a block, or over more than two cells.
OVERHANG = 8


class Cells:
    def __init__(self, origin: Point, products: TiledProducts, rows: int) -> None:
        self.origin, self.products, self.b = origin, products, origin.frame.b
        b, side, element = self.b, products.block, products.outers[0].op.result.tensor.element
        self.tile = register_tile(b.target, element)
        self.lanes, self.shape = (
            self.tile.lanes,
            {"m": rows, "k": math.lcm(self.tile.columns, LANES)},
        )
        self.instructions = [
            float_instruction(x.op, self._depth(x).count, b.target) for x in products.inners
        ]
        self.scores = {
            x.op.result: Matrix.allocate(b, rows + OVERHANG, self.shape["k"], element, "scores")
            for x in products.inners
        }
        self.lefts = {
            x: Matrix.allocate(b, side + OVERHANG, side, element, "tile") for x in products.lefts
        }
        # For each row of cells and each column: the first cell that counts, and one past the last.
        self.hulls = {
            axis: Matrix(b, b.alloc(2 * -(-side // size), I64, "hulls"), 2)
            for axis, size in self.shape.items()
        }

    def _depth(self, inner: Inner) -> Span:
        depth = self.origin.frame.kernel.extents[f"${inner.depth}"]
        return Span(inner.depth, 0, depth, depth)

    def pack(self, columns: Span) -> dict[Inner, Panels]:
        """The factors that a column of tiles shares, unless they are deeper than one chain."""
        packed = {}
        for inner, instruction in zip(self.products.inners, self.instructions, strict=True):
            depth, tile = self._depth(inner), replace(self.tile, instruction=instruction)
            if isinstance(depth.count, int) and 0 < depth.count <= inner.op["block"]:
                matrix = factor(inner.by_column, instruction)
                packed[inner] = in_scratch(self.origin, matrix, depth, columns, tile)
        return packed

    def _along(self, span: Span) -> Iterator[tuple[Size, Span]]:
        """A loop over the rows of cells, or the columns: the number and the part of each."""
        size = self.shape[span.axis]
        for number in self.b.range(sizes.ceildiv(span.count, size), hint="cell"):
            count = block_of(self.b, "cell", span.count, size, number, LANES)
            yield number, Span(span.axis, span.start + number * size, count, size)

    def fill(self, rows: Span, columns: Span, packed: Mapping[Inner, Panels], careful: Var) -> None:
        """If it has to be `careful`, every cell counts."""
        b = self.b
        for span in (rows, columns):
            for number, _ in self._along(span):
                self.hulls[span.axis].store(number, 0, b.index(self.products.block))
                self.hulls[span.axis].store(number, 1, b.index(0))
        for j, across in self._along(columns):
            for i, down in self._along(rows):
                corner, counts = (i * down.most, j * across.most), [careful]
                for is_admitted in b.branch(self._admits(down, across), counts):
                    if is_admitted:
                        self._score(down, across, packed, corner[1] // self.tile.columns)
                        counts[0] |= self._finish(down, across, corner)
                    else:
                        for left in self.lefts.values():
                            left.moved(*corner).clear(down.count, across.most, LANES)
                for matters in b.branch(counts[0]):
                    for axis, own, other in (("m", i, j), ("k", j, i)) if matters else ():
                        hull = self.hulls[axis]
                        hull.store(own, 0, b.apply("min", hull.load(own, 0), b.index(other)))
                        hull.store(own, 1, b.index(other + 1))

    def reach(self, kept: Span, first: Size, count: int, depth: Span) -> tuple[Size, Size]:
        """The first step and the number of steps outside which so many lines hold only zeros."""
        b, hull, size = self.b, self.hulls[kept.axis], self.shape[depth.axis]
        last = sizes.minimum(first + count, kept.count) - 1
        cells = [b.let("cell", line // self.shape[kept.axis]) for line in (first, last)]
        low, high = (
            b.apply(join, *(hull.load(cell, at) for cell in cells)) * size
            for at, join in enumerate(("min", "max"))
        )
        high = b.apply("min", high, b.index(depth.count))
        start = b.let("start", b.apply("min", low, high), 0, depth.count)
        return start, b.let("steps", high - b.index(start), 0, depth.count - start)

    def _any(self, down: Span, across: Span, test: Callable[[Size, Size, Point], Var]) -> Var:
        """Whether test(row, column, point) holds for any lane in a cell. It runs for all."""
        b, found = self.b, [self.b.constant(0, I1, LANES)]
        for row in b.range(down.count, carry=found, hint="row"):
            line = self.origin.at(m=down.start + row)
            for column, tail in vectors(b, across.count, LANES, carry=found):
                point = line.at(k=across.start + column + lane).vector(LANES, tail)
                found[0] |= test(row, column, point) & b.holds(*tail, lanes=LANES)
        return b.any(found[0])

    def _admits(self, down: Span, across: Span) -> Var:
        if not (masks := self.products.masks):
            return self.b.constant(1, I1)
        return self._any(down, across, lambda _, __, point: reduce(or_, (point[x] for x in masks)))

    def _score(self, down: Span, across: Span, packed: Mapping[Inner, Panels], panel: Size) -> None:
        for inner, instruction in zip(self.products.inners, self.instructions, strict=True):
            left, right = (factor(x, instruction) for x in (inner.by_row, inner.by_column))
            tile, block = replace(self.tile, instruction=instruction), inner.op["block"]
            spans = down, across, self._depth(inner)
            into = self.scores[inner.op.result]
            product = BlockProduct(
                self.origin, left, right, tile, *spans, instruction.chain(block), into
            )
            panels = _from_panel(packed[inner], panel) if inner in packed else None
            replace(product, packed=panels).run(self.products.block)

    def _finish(self, down: Span, across: Span, corner: tuple[Size, Size]) -> Var:
        """Stores the cell's left operands. Whether any is not 0."""

        def store(row: Size, column: Size, point: Point) -> Var:
            point.values.update({x: y.load(row, column, LANES) for x, y in self.scores.items()})
            for value, left in self.lefts.items():
                left.moved(*corner).store(row, column, point[value], LANES)
            return reduce(or_, (point[value].ne(0) for value in self.lefts))

        return self._any(down, across, store)


def _from_panel(panels: Panels, first: Size) -> Panels:
    return replace(panels, start=lambda panel: panels.start(first + panel))
