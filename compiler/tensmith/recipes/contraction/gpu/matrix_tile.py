"""A warp's tile on matrix units whose threads each load their own elements of a fragment.

All that tells one such unit from another is its entry in the dialect's table of layouts.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from tensmith.kernel.gpu.threads import exchange
from tensmith.loop.builder import LoopBuilder, Var, packed, run_from
from tensmith.targets.matrix_instructions import MatrixInstruction
from tensmith_dialect import sizes
from tensmith_dialect.fragments import Axis, Fragments, Layout
from tensmith_dialect.sizes import Size

from .tiles import Tile
from .warp_tile import Places, Shared, WarpTile
from .words import words_along

# A left operand that is in registers, as the rows of a tile of sums are.
Held: TypeAlias = list[Sequence[Var]]
_RUN_BITS = 2  # four sums make a vector


def _is_turned(instruction: MatrixInstruction) -> bool:
    """Whether a thread has part of a column of the sums. The product of the transposes then gives
    it part of a row, which the epilogue and a softmax want."""
    return not instruction.fragments.sums.columns.masks("e")


@cache
def _arranged(instruction: MatrixInstruction) -> Fragments:
    """The layouts as the tile uses them. B's columns may go to the instruction in any order, so
    they go in one that gives each thread runs of neighbouring sums."""
    threads, a, b, sums = instruction.fragments
    if _is_turned(instruction):
        a, b, sums = b, a, Layout(sums.columns, sums.rows)
    kinds = [bit[0] for bit in sums.columns.bits]
    own, others = ([at for at, x in enumerate(kinds) if x == kind] for kind in "et")
    order = [*own[:_RUN_BITS], *others, *own[_RUN_BITS:]]
    of_b, of_sums = (Axis(tuple(x.bits[at] for at in order)) for x in (b.rows, sums.columns))
    return Fragments(threads, a, b._replace(rows=of_b), sums._replace(columns=of_sums))


def _run_along(axis: Axis) -> int:
    """So many of a thread's elements are neighbours."""
    return 1 << next((at for at, x in enumerate((*axis.bits, "")) if x != f"e{at}"), 0)


@dataclass(frozen=True)
class MatrixTile(WarpTile):
    layout: Layout  # of one instruction's sums

    @classmethod
    def of(
        cls,
        b: LoopBuilder,
        instruction: MatrixInstruction,
        corner: tuple[Size, Size],
        shape: tuple[int, int],
        member: Size,
        tiles: Sequence[Tile] = (),
    ) -> MatrixTile:
        def places(axis: Axis, start: Size, extent: int) -> Places:
            run, threads = _run_along(axis), 1 << len(axis.masks("t"))
            own = b.let("own", axis.part("t", member) // run, 0, threads - 1)
            return Places(start + own * run, extent // threads, run, threads * run)

        layout = _arranged(instruction).sums
        rows, columns = map(places, layout, corner, shape)
        return cls(b, *corner, member, rows, columns, layout)

    @property
    def row_masks(self) -> list[int]:
        """The exchanges that reach all the threads of a row."""
        return self.layout.columns.masks("t")

    def add_matrices(
        self, instruction: MatrixInstruction, a: Shared | Held, b: Shared, sums: list[Var]
    ) -> None:
        """Adds the product over all the depth of B's tile. That is a loop where it can be: LLVM
        would move unrolled products past a barrier to their first use, and keep every fragment."""
        _, of_a, of_b, of_sums = _arranged(instruction)
        height, width, own = of_sums.rows.extent, of_sums.columns.extent, of_sums.elements
        steps = b[1].depth // instruction.depth
        for step in (
            range(steps) if isinstance(a, list) else self.b.range(steps, carry=sums, hint="k")
        ):
            k = step * instruction.depth
            lefts = [
                self._held(instruction, a[i], sizes.evaluate(step, {}))
                if isinstance(a, list)
                else self._loaded(a, of_a, self.top + height * i, k)
                for i in range(self.rows.count)
            ]
            for j in range(self.columns.count // own):
                right = self._loaded(b, of_b, self.left + width * j, k)
                for i, left in enumerate(lefts):
                    words = [*right, *left] if _is_turned(instruction) else [*left, *right]
                    first = i * self.columns.count + j * own
                    self._multiply(instruction, words, range(first, first + own), sums)

    def _multiply(
        self,
        instruction: MatrixInstruction,
        words: list[Var],
        cells: Sequence[int],
        sums: list[Var],
    ) -> None:
        self.b.multiplies_in("matrix unit")
        operands, types = [*words, *(sums[at] for at in cells)], [instruction.accumulator]
        results = self.b.effect("mma", operands, *types * len(cells), **instruction.attributes)
        for at, result in zip(cells, results, strict=True):
            sums[at] = result

    def _loaded(self, shared: Shared, layout: Layout, first: Size, k: Size) -> list[Var]:
        """The words of a fragment, in vectors as far as its elements are neighbours in the tile."""
        (buffer, tile), b = shared, self.b
        run = min(_run_along(layout.columns if tile.along_depth else layout.rows), tile.vector)

        def index(axis: Axis, element: int) -> Size:
            own: Size = axis.part("t", self.member) + axis.part("e", element)
            return own

        places = (
            tile.at(first + index(layout.rows, at), k + index(layout.columns, at))
            for at in range(0, layout.elements, run)
        )
        return words_along([b.load(buffer, run_from(at, run), run) for at in places])

    def _held(self, instruction: MatrixInstruction, row: Sequence[Var], step: int) -> list[Var]:
        """The words of A. A thread has just the sums that it needs, unless the instruction wants
        a whole row in each of two threads."""
        b, own, columns = self.b, self.layout.elements, self.layout.columns
        run, first = _run_along(columns), step * own
        vectors = (packed(row[at : at + run]) for at in range(first, first + own, run))
        runs = [words_along([x.convert(instruction.operand)]) for x in vectors]
        if _arranged(instruction).a.columns == columns:
            return [*itertools.chain(*runs)]
        (mask,), words = self.row_masks, list[Var]()
        is_second = (b.index(self.member) & mask).ne(0)
        for mine in runs:
            pairs = [(word, exchange(word, mask)) for word in mine]
            words += [b.select(is_second, other, word) for word, other in pairs]
            words += [b.select(is_second, word, other) for word, other in pairs]
        return words
