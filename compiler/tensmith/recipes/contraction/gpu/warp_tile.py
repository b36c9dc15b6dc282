"""A warp's tile of sums in its threads' registers, and the ways to add a product to it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensmith.kernel.gpu.threads import WARP
from tensmith.kernel.gpu.vector_access import unpacked
from tensmith.loop.builder import Buffer, LoopBuilder, Var, packed, run_from
from tensmith.targets.dot_instructions import WORD
from tensmith.targets.matrix_instructions import MatrixInstruction
from tensmith_dialect.sizes import Size

from .tiles import Tile
from .words import dot, words_across, words_along

# Without tensor cores a warp is 4 x 8 threads. The eight that share a pass of shared memory then
# read one vector of A, and eight neighbouring ones of B.
_DOWN, _ACROSS = 4, 8
_RUN = 4
Shared: TypeAlias = tuple[Buffer, Tile]


def warp_threads(instruction: MatrixInstruction) -> int:
    return instruction.fragments.threads if instruction.on_tensor_cores else WARP


def smallest_warp_tile(instruction: MatrixInstruction) -> tuple[int, int]:
    return (16, 16) if instruction.on_tensor_cores else (_DOWN, _ACROSS)


@dataclass(frozen=True)
class Places:
    """A thread's rows or columns: runs of `run` neighbours, which lie `stride` apart."""

    first: Size
    count: int
    run: int
    stride: int

    @staticmethod
    def among(threads: int, own: Size, start: Size, extent: int, tile: Tile) -> Places:
        count = extent // threads
        run = 1 if tile.along_depth else min(count & -count, tile.vector, _RUN)
        return Places(start + own * run, count, run, threads * run)

    def runs(self) -> Iterator[Size]:
        return (self.first + at * self.stride for at in range(self.count // self.run))

    def __iter__(self) -> Iterator[Size]:
        return (first + at for first in self.runs() for at in range(self.run))


@dataclass(frozen=True)
class WarpTile:
    """A thread's sums are a flat list, row by row."""

    b: LoopBuilder
    top: Size
    left: Size
    member: Size
    rows: Places
    columns: Places

    @staticmethod
    def for_scalars(
        b: LoopBuilder, top: Size, left: Size, height: int, width: int, member: Size, *tiles: Tile
    ) -> WarpTile:
        y = b.let("y", member // _ACROSS, 0, _DOWN - 1)
        x = b.let("x", member % _ACROSS, 0, _ACROSS - 1)
        rows = Places.among(_DOWN, y, top, height, tiles[0])
        return WarpTile(b, top, left, member, rows, Places.among(_ACROSS, x, left, width, tiles[1]))

    @property
    def count(self) -> int:
        return self.rows.count * self.columns.count

    def by_rows(self, sums: Sequence[Var]) -> list[Sequence[Var]]:
        return [
            sums[at : at + self.columns.count] for at in range(0, self.count, self.columns.count)
        ]

    def store(
        self, buffer: Buffer, place: Callable[[Size, Size], Size], sums: Sequence[Var]
    ) -> None:
        run = self.columns.run
        for row, values in zip(self.rows, self.by_rows(sums), strict=True):
            for at, column in enumerate(self.columns.runs()):
                vector = packed(values[at * run : (at + 1) * run])
                self.b.store(buffer, place(row, run_from(column, run)), vector)

    # Multiply-adds

    def _steps(self, shared: Shared, places: Places, k: Size, steps: int) -> list[Sequence[Var]]:
        """For each of so many steps of the sum, the thread's elements of an operand."""
        buffer, tile = shared

        def load(at: Size, lanes: int) -> list[Var]:
            return unpacked(self.b.load(buffer, run_from(at, lanes), lanes))

        if tile.along_depth:
            return list(zip(*(load(tile.at(at, k), steps) for at in places), strict=True))
        return [
            [x for at in places.runs() for x in load(tile.at(at, k + step), places.run)]
            for step in range(steps)
        ]

    def add_chains(
        self, a: Shared, b: Shared, count: Size, is_whole: bool, sums: list[Var], skips: bool
    ) -> None:
        """Extends each sum's chain by exactly `count` steps, which `is_whole` vectors may make.
        With `skips`, a negative element of A stands for no step at all."""
        builder, vector = self.b, min(a[1].vector, _RUN)
        builder.multiplies_in("register tile")

        def extend(k: Size, steps: int) -> None:
            columns = self._steps(b, self.columns, k, steps)
            for left, right in zip(self._steps(a, self.rows, k, steps), columns, strict=True):
                for at, (x, y) in enumerate(itertools.product(left, right)):
                    longer = builder.fma(x, y, sums[at])
                    sums[at] = builder.select(x < 0, sums[at], longer) if skips else longer

        for step in builder.range(count // vector, carry=sums, hint="k"):
            extend(step * vector, vector)
        if not is_whole:
            for k in builder.range(count, count // vector * vector, carry=sums, hint="k"):
                extend(k, 1)

    # Dot products of bytes

    def _words(self, shared: Shared, places: Places, k: Size) -> list[Sequence[Var]]:
        """For each word in a vector of steps, the thread's words of an operand."""
        buffer, tile = shared

        def load(position: Size, k: Size, lanes: int) -> Var:
            return self.b.load(buffer, run_from(tile.at(position, k), lanes), lanes)

        def across(position: Size, k: Size) -> list[Var]:
            return words_across([load(position, k + at, places.run) for at in range(WORD)])

        if tile.along_depth:
            return list(zip(*(words_along([load(x, k, tile.vector)]) for x in places), strict=True))
        return [
            [word for at in places.runs() for word in across(at, k + step)]
            for step in range(0, tile.vector, WORD)
        ]

    def add_dots(self, format: str, a: Shared, b: Shared, sums: list[Var]) -> None:
        """Adds the product over all the depth of the tiles."""
        vector = b[1].vector
        self.b.multiplies_in("register tile")
        for step in self.b.range(b[1].depth // vector, carry=sums, hint="k"):
            rows = self._words(a, self.rows, step * vector)
            for left, right in zip(rows, self._words(b, self.columns, step * vector), strict=True):
                for at, (x, y) in enumerate(itertools.product(left, right)):
                    sums[at] = dot(format, x, y, sums[at])
