"""The innermost loop of every matrix product: a tile of accumulators that stays in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensmith.kernel.point import Frame
from tensmith.loop.builder import Var
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType

# Counting, branching and prefetching are four instructions for each turn of the loop. A core that
# shares its front end with another thread has no room for them beside every dozen FMAs.
_FMAS_PER_TURN = 48
Fetch = Callable[[Size, int], None]


def steps_per_turn(tile: RegisterTile) -> int:
    """A power of two, so that it divides the blocks of k."""
    return 1 << max(_FMAS_PER_TURN // (tile.rows * tile.vectors), 1).bit_length() - 1


def multiply(
    frame: Frame,
    tile: RegisterTile,
    element: DType,
    depth: Size,
    left: Callable[[int, Size], Var],
    right: Callable[[Size, int], Var],
    steps: int,
    fetches: Sequence[Fetch],
) -> list[Var]:
    """Row by row, each vector's chain of FMAs over k of left(row, k) * right(k, vector).

    A turn of the loop takes so many `steps`, after it has called each fetch(its first k, steps).
    """
    b = frame.b
    sums = [b.constant(0, element, tile.lanes)] * (tile.rows * tile.vectors)

    def step(k: Size) -> None:
        columns = [right(k, vector) for vector in range(tile.vectors)]
        for row in range(tile.rows):
            x = left(row, k)
            for at, y in enumerate(columns, row * tile.vectors):
                sums[at] = frame.multiply_add(x, y, sums[at])

    for turn in b.range(depth // steps, carry=sums, hint="k"):
        for fetch in fetches:
            fetch(turn * steps, steps)
        for at in range(steps):
            step(turn * steps + at)
    for k in b.range(depth, depth // steps * steps, carry=sums, hint="k"):
        step(k)
    return sums
