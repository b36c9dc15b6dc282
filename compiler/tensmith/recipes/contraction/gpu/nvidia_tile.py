"""A warp's tile on NVIDIA's tensor cores, whose threads load fragments together by `ldmatrix`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from tensmith.loop.builder import LoopBuilder, Var, packed
from tensmith.targets.matrix_instructions import MatrixInstruction
from tensmith_dialect.fragments import NVIDIA
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I32, DType

from .matrix_tile import Held, MatrixTile
from .tiles import Tile
from .warp_tile import Places, Shared
from .words import unzipped

# A thread's words of 16 positions and two vectors of depth, by (which 8 positions, which vector).
Fragment: TypeAlias = dict[tuple[int, int], Var]


def tile_for(instruction: MatrixInstruction) -> type[MatrixTile]:
    return NvidiaTile if instruction.unit == NVIDIA else MatrixTile


class NvidiaTile(MatrixTile):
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
        """A tile in halves gives `mma` the even ones of 16 positions, and then the odd ones."""
        (top, left), (height, width) = corner, shape
        row, pair = b.let("quad", member // 4, 0, 7), b.let("in_quad", member % 4, 0, 3)
        down, across = [1 + tile.in_halves for tile in tiles] or (1, 1)
        rows = Places(top + down * row, height // 8, down, 8 * down)
        columns = Places(left + 2 * across * pair, width // 4, 2 * across, 8 * across)
        return cls(b, top, left, member, rows, columns, instruction.fragments.sums)

    def _fragment(self, shared: Shared, first: Size, k: int, is_left: bool) -> Fragment:
        """The words come in the order in which `mma` wants them in neighbouring registers."""
        (buffer, tile), b, member = shared, self.b, self.member
        order = [(0, 0), (1, 0), (0, 1), (1, 1)] if is_left else [(0, 0), (0, 1), (1, 0), (1, 1)]
        if tile.element is F32 and not tile.along_depth:  # only 16-bit tiles can be transposed
            # Without `by_words`, a thread's two steps are neighbours, as its columns of sums are.
            own, other = (member % 4, 4) if tile.by_words else (member % 4 * 2, 1)
            places = (tile.at(first + 8 * h + member // 4, k + own + other * c) for h, c in order)
            return dict(zip(order, (b.load(buffer, at).bitcast(I32) for at in places), strict=True))
        if tile.in_halves:  # a thread gets two steps of two neighbours from each 8 rows
            rows = {"at": tile.at(first, k + member), "count": 4, "transposed": True}
            halves = b.effect("load_matrices", [buffer], *[I32] * 4, **rows)
            vectors = [unzipped(*halves[at : at + 2]) for at in (0, 2)]
            return {(h, c): vectors[c][h] for h, c in order}
        half, vector = (member // 8 % 2, member // 16)[:: 1 if is_left else -1]
        position, step = first + 8 * half, k + tile.vector * vector
        at = tile.at(position, step) + tile.row_start(member % 8)
        how = {"at": at, "count": 4, "transposed": not tile.along_depth}
        return dict(zip(order, b.effect("load_matrices", [buffer], *[I32] * 4, **how), strict=True))

    def _of_sums(self, rows: Held, element: DType, k: int) -> Fragment:
        """A thread has two neighbouring columns of every eight. In tf32 they count as its steps t
        and t + 4, which is why B is then read word by word, in that same order."""

        def word(row: Sequence[Var], c: int) -> Var:
            if element is F32:
                return row[k // 4 + c].bitcast(I32)
            pair = packed(row[k // 4 + 2 * c :][:2]).convert(element)
            return self.b.pure("bitcast", [pair], I32)

        return {(h, c): word(rows[h], c) for h in (0, 1) for c in (0, 1)}

    def add_matrices(
        self, instruction: MatrixInstruction, a: Shared | Held, b: Shared, sums: list[Var]
    ) -> None:
        vector, width = b[1].vector, self.columns.count
        down, deep = instruction.rows // 8, instruction.depth // vector
        # Of a fragment's two tiles each way, those that one instruction takes.
        rows, vectors = ([(0, 1)] if count == 2 else [(0,), (1,)] for count in (down, deep))
        pairs = ((0, 2), (1, 3)) if b[1].in_halves else ((0, 1), (2, 3))
        for k in range(0, b[1].depth, 2 * vector):
            lefts = [
                self._of_sums(a[2 * i :], instruction.operand, k)
                if isinstance(a, list)
                else self._fragment(a, self.top + 16 * i, k, is_left=True)
                for i in range(self.rows.count // 2)
            ]
            for j in range(width // 4):
                right = self._fragment(b, self.left + 16 * j, k, is_left=False)
                tiles = itertools.product(vectors, (0, 1), enumerate(lefts), rows)
                for used, half, (i, left), own in tiles:
                    cells = [(2 * i + h) * width + 4 * j + at for h in own for at in pairs[half]]
                    words = [left[h, c] for c in used for h in own]
                    words += [right[half, c] for c in used]
                    self._multiply(instruction, words, cells, sums)
