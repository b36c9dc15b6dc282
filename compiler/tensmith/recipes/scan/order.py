"""The one order in which every target scans.

A row is cut into blocks, and a block into tiles of 32, both counted from where the scan starts:

    result = earlier blocks + (earlier tiles of the block + the scan inside the tile)

The earlier blocks are reduced in the order of `fixed_order`. The earlier tiles are a chain of their
last elements. Inside a tile, for d = 1, 2, 4, 8 and 16, the upper half of each aligned run of 2d
elements takes in the last element of the lower half (Sklansky's network). Nothing that comes after
an element enters its result, so a prefix has the same bits in a row of any length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.fixed_order import Reduction
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var
from tensmith.recipes.points import AtPoint
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.numerics import HALVES, LANES
from tensmith_dialect.sizes import Size

DISTANCES = HALVES[::-1]


def pieces_of(kernel: Kernel) -> tuple[Size, Size]:
    """How many independent pieces a row along `$k` has, and how long one is at the most."""
    (op,), length = kernel.sums, kernel.extents["$k"]
    return (sizes.ceildiv(length, op["block"]), op["block"]) if op["restart"] else (1, length)


def prefixes(reduction: Reduction, tile: Iterable[Var]) -> Iterator[Var]:
    """Sklansky's network, an element at a time. It holds one lower half for each bit of k."""
    halves: list[Var] = []
    for k, x in enumerate(tile):
        while len(halves) >= (k + 1).bit_count():
            x = reduction.join(halves.pop(), x)
        halves.append(x)
        for lower in reversed(halves[:-1]):
            x = reduction.join(lower, x)
        yield x


@dataclass(frozen=True)
class Scan(AtPoint):
    """The scan of one piece of a row along `$k`."""

    op: Op
    first: Size  # where the piece starts
    reduction: Reduction

    @staticmethod
    def of(row: Point, piece: Size) -> Scan:
        b, kernel = row.frame.b, row.frame.kernel
        (op,), length = kernel.sums, kernel.extents["$k"]
        _, longest = pieces_of(kernel)
        if op["restart"]:
            is_whole = sizes.divide(length, longest)[1] == 0
            rest = sizes.minimum(longest, length - piece * longest)
            length = longest if is_whole else b.let("piece", rest, 1, longest)
        return Scan(row, op, piece * longest, Reduction.of(b, op, length))

    @property
    def direction(self) -> int:
        return -1 if self.op["reverse"] else 1

    def at(self, step: Size) -> Point:
        """The element that the scan of this piece reaches after so many steps."""
        k, length = self.first + step, self.kernel.extents["$k"]
        return self.origin.at(k=length - 1 - k if self.op["reverse"] else k)

    def write(self, point: Point, blocks: Var, tiles: Var, inside: Var) -> None:
        join = self.reduction.join
        point.values[self.op.result] = join(blocks, join(tiles, inside))
        point.write()

    def over_blocks(self, scan_block: Callable[[Size, Size, Var], Var]) -> None:
        """`scan_block(start, count, earlier blocks)` writes a block and gives its reduction."""
        nothing = self.reduction.identity(1)
        self.reduction.with_prefixes(lambda start, n, after: scan_block(start, n, after(nothing)))

    def tiles(self, count: Size, carry: list[Var]) -> Iterator[tuple[Size, Size]]:
        """(first element, number of elements) for each tile of a block."""
        for tile in self.b.range(sizes.ceildiv(count, LANES), carry=carry, hint="tile"):
            filled = sizes.minimum(LANES, count - LANES * tile)
            is_whole = sizes.divide(count, LANES)[1] == 0
            yield LANES * tile, LANES if is_whole else self.b.let("filled", filled, 1, LANES)
