"""The innermost loop of every matrix product: a tile of accumulators that stays in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensmith.kernel.point import Frame
from tensmith.loop.builder import Var
from tensmith.targets.dot_instructions import DotInstruction
from tensmith.targets.register_tiles import RegisterTile
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I16, I32, with_lanes

# Counting, branching and prefetching are four instructions for each turn of the loop. A core that
# shares its front end with another thread has no room for them beside every dozen FMAs.
_FMAS_PER_TURN = 48
_BOTH_HALVES = 0x00010001
Fetch = Callable[[Size, int], None]


def steps_per_turn(tile: RegisterTile) -> int:
    """Of the instruction. A power of two, so that it divides the blocks of k."""
    return 1 << max(_FMAS_PER_TURN // (tile.rows * tile.vectors), 1).bit_length() - 1


def multiply(
    frame: Frame,
    tile: RegisterTile,
    depth: Size,
    left: Callable[[int, Size], Var],
    right: Callable[[Size, int], Var],
    steps: int,
    fetches: Sequence[Fetch] = (),
    starts: Sequence[Var] = (),
) -> list[Var]:
    """Row by row, each vector's sum over k of left(row, k) * right(k, vector).

    Both give the instruction's runs from k on: `left` one, and `right` one for each lane. A turn of
    the loop takes so many `steps`, after it has called each fetch(its first k, its length).
    Integer sums may have `starts` other than 0.
    """
    b, instruction, run = frame.b, tile.instruction, tile.instruction.depth
    b.multiplies_in("register tile")
    height = tile.rows + tile.rows % instruction.rows
    sums = [b.constant(0, instruction.accumulator, tile.lanes)] * (height * tile.vectors)
    if starts and instruction.rows == 1 and not instruction.span:
        sums, starts = list(starts), ()

    def step(k: Size) -> None:
        columns = [right(k, at).convert(instruction.right) for at in range(tile.vectors)]
        rows = (left(min(at, tile.rows - 1), k).convert(instruction.left) for at in range(height))
        if instruction.rows > 1:
            sums[:] = _in_squares(instruction, [*rows], columns, sums)
            return
        for row, x in enumerate(rows):
            for at, y in enumerate(columns, row * tile.vectors):
                sums[at] = add_products(frame, instruction, x, y, sums[at])

    for turn in b.range(depth // (steps * run), carry=sums, hint="k"):
        for fetch in fetches:
            fetch(turn * steps * run, steps * run)
        for at in range(steps):
            step((turn * steps + at) * run)
    for k in b.range(depth // run, depth // (steps * run) * steps, carry=sums, hint="k"):
        step(k * run)
    if instruction.rows > 1:
        sums = _from_squares(sums, tile)
    elif instruction.span:
        sums = [b.apply("dot_pairs", halves, _BOTH_HALVES) for halves in sums]
    return [x + y for x, y in zip(starts, sums, strict=True)] if starts else sums


def add_products(frame: Frame, instruction: DotInstruction, x: Var, y: Var, sums: Var) -> Var:
    """Of the run `x` with each lane's run in `y`."""
    if instruction.depth == 1:
        return frame.multiply_add(x, y, sums)
    return _dot(
        instruction, _words(x, instruction.depth), _words(y, sums.lanes * instruction.depth), sums
    )


def _words(x: Var, lanes: int) -> Var:
    """So many elements, packed as the loop dialect's dot products take them."""
    return x.b.pure("bitcast", [x.widened(lanes)], with_lanes(I32, lanes * x.element.bytes // 4))


def _dot(instruction: DotInstruction, x: Var, y: Var, sums: Var) -> Var:
    b, x = sums.b, x.widened(sums.lanes)
    if instruction.rounding:
        how = {"rounding": instruction.rounding, "tiles": instruction.rows > 1}
        return b.pure("dot_bf16", [x, y, sums], sums.value.type, 0, **how)
    if instruction.left is I16:
        return sums + b.apply("dot_pairs", x, y)
    if instruction.span:
        return b.apply("dot_halves", y, x, sums)
    if instruction.is_symmetric:
        return b.pure("dot", [y, x, sums], sums.value.type, 0, a=instruction.right.kind)
    signs = instruction.left.kind, instruction.right.kind
    if signs == ("signed", "unsigned"):
        x, y, signs = y, x, signs[::-1]
    how = {"a": signs[0], "b": signs[1], "tiles": instruction.rows > 1}
    return b.pure("dot", [x, y, sums], sums.value.type, 0, **how)


def _in_squares(
    instruction: DotInstruction, rows: Sequence[Var], columns: Sequence[Var], sums: Sequence[Var]
) -> list[Var]:
    """For two rows, the first one's vectors hold 2 x 2 sums for the first half of their columns,
    and the second one's for the other half."""
    b, lanes, new = sums[0].b, sums[0].lanes, list(sums)
    runs = [_words(x, instruction.depth) for x in rows]
    order = [0, 1, 2, 3] * (lanes // 4)
    pairs = [b.shuffle(x, y, order) for x, y in zip(runs[::2], runs[1::2], strict=True)]
    for column, y in enumerate(_words(y, lanes * instruction.depth) for y in columns):
        for half in range(2):
            own = b.shuffle(y, y, range(half * lanes, (half + 1) * lanes))
            for pair, x in enumerate(pairs):
                at = (2 * pair + half) * len(columns) + column
                new[at] = _dot(instruction, x, own, sums[at])
    return new


def _from_squares(sums: Sequence[Var], tile: RegisterTile) -> list[Var]:
    def vector(row: int, at: int) -> Var:
        first, second = (sums[(row // 2 * 2 + half) * tile.vectors + at] for half in range(2))
        lanes = (n // 2 * 4 + row % 2 * 2 + n % 2 for n in range(tile.lanes))
        return first.b.shuffle(first, second, lanes)

    return [vector(row, at) for row in range(tile.rows) for at in range(tile.vectors)]
