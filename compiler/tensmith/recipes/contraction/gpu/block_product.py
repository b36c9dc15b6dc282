"""A block's tile of a matrix product: the pipeline that feeds its warps.

The operands pass through a ring of `stages` slabs in shared memory. In each round the block waits
for the oldest slab, starts to fetch one into the place that the round before has used up, and
multiplies. So one barrier a round is enough, and `stages - 1` slabs are always on their way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.kernel.gpu.threads import barrier, view
from tensmith.kernel.point import Point
from tensmith.loop.builder import Buffer, LoopBuilder, Var
from tensmith.targets.matrix_instructions import MatrixInstruction
from tensmith_dialect import sizes
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I8, I64

from .matrix_tile import MatrixTile
from .nvidia_tile import tile_for
from .tiles import Operand, Staging, Tile
from .warp_tile import Shared, WarpTile, smallest_warp_tile, warp_threads


def among_warps(
    instruction: MatrixInstruction, rows: int, columns: int, warps: int
) -> tuple[int, int]:
    """The squarest tile that gives each of up to so many warps a part of a block's."""
    least_rows, least_columns = smallest_warp_tile(instruction)
    for _ in range(warps.bit_length() - 1):
        if rows > least_rows and (rows * least_columns >= columns * least_rows):
            rows //= 2
        elif columns > least_columns:
            columns //= 2
    return rows, columns


def least_slab(instruction: MatrixInstruction) -> int:
    return VECTOR_BYTES // instruction.operand.bytes * (1 + instruction.on_tensor_cores)


def shared_memory(b: LoopBuilder, size: int) -> Buffer:
    return b.alloc(size, I8, "memory", "shared")


def wait_for_copies(b: LoopBuilder, asynchronous: bool, pending: int = 0) -> None:
    if asynchronous:
        b.effect("wait", (), pending=pending)


def commit_copies(b: LoopBuilder, asynchronous: bool) -> None:
    if asynchronous:
        b.effect("commit", ())


@dataclass(frozen=True)
class BlockTile:
    """A tile of a product's result, as one of the threads that compute it sees it."""

    origin: Point
    corner: tuple[Size, Size]
    threads: int
    warp: WarpTile
    memory: Buffer  # shared bytes, which a step may use as it likes and leaves free


@dataclass(frozen=True)
class Product:
    """`left` is a `Tile` where it already lies in shared memory, with all its depth."""

    instruction: MatrixInstruction
    left: Operand | Tile
    right: Operand
    warp_shape: tuple[int, int]
    stages: int
    asynchronous: bool

    @property
    def tiles(self) -> tuple[Tile, Tile]:
        return self.left.tile if isinstance(self.left, Operand) else self.left, self.right.tile

    @property
    def warps(self) -> tuple[int, int]:
        (a, b), (height, width) = self.tiles, self.warp_shape
        return a.positions // height, b.positions // width

    @property
    def threads(self) -> int:
        return warp_threads(self.instruction) * math.prod(self.warps)

    @property
    def staged(self) -> list[Operand]:
        return [x for x in (self.left, self.right) if isinstance(x, Operand)]

    @property
    def bytes(self) -> int:
        return self.stages * sum(operand.tile.bytes for operand in self.staged)

    @property
    def registers(self) -> int:
        """For one set of a thread's sums."""
        sums = math.prod(self.warp_shape) // warp_threads(self.instruction)
        return sums * -(-self.instruction.accumulator.bytes // 4)

    def warp_tile(self, b: LoopBuilder) -> WarpTile:
        (down, across), (height, width) = self.warps, self.warp_shape
        instruction, members = self.instruction, warp_threads(self.instruction)
        y, x, member = b.split(THREAD, warp_y=down, warp_x=across, member=members)
        corner = y * height, x * width
        if instruction.on_tensor_cores:
            tile = tile_for(instruction)
            return tile.of(b, instruction, corner, self.warp_shape, member, self.tiles)
        return WarpTile.for_scalars(b, *corner, height, width, member, *self.tiles)

    def run(
        self,
        place: BlockTile,
        depth: tuple[Size, Size],
        block: int,
        resident: Buffer | None = None,
        skips: bool = False,
        onto: Sequence[Var] = (),
    ) -> list[Var]:
        """This thread's sums over `depth`, which is the first step and the number of steps.

        FMAs run in chains of `block` steps, which are added in order. Integers and tensor cores
        make one chain, which may go on from `onto`.
        """
        origin, warp, instruction = place.origin, place.warp, self.instruction
        b, (k_first, count), size = warp.b, depth, sum(x.tile.count for x in self.staged)
        elements = dict.fromkeys(x.tile.element for x in self.staged)  # bytes may differ in sign
        rings = {x: view(b, place.memory, self.stages * size, x) for x in elements}
        firsts = place.corner[-len(self.staged) :]
        stagings = [
            Staging(origin, x, rings[x.tile.element], place.threads, self.asynchronous)
            for x in self.staged
        ]
        copies, ahead = any(each.asynchronous for each in stagings), self.stages - 1
        slab = self.right.tile.depth
        is_one_chain = not instruction.sums_in_blocks or b.ranges.nonnegative(block - count)
        step = slab if is_one_chain else math.gcd(slab, block)
        slabs = sizes.ceildiv(count, step)

        def tiles_in(stage: Size) -> list[Tile]:
            starts = (stage * size, stage * size + self.staged[0].tile.count)
            return [x.tile.moved(start) for x, start in zip(self.staged, starts, strict=False)]

        def end_of(number: Size) -> Size:
            return k_first + (count if step == slab else sizes.minimum(count, (number + 1) * step))

        def multiply(number: Size, stage: Size, sums: list[Var]) -> None:
            operands: list[Shared] = [(rings[tile.element], tile) for tile in tiles_in(stage)]
            if resident is not None:
                operands.insert(0, (resident, self.tiles[0].moved(number * step)))
            if instruction.on_tensor_cores:
                assert isinstance(warp, MatrixTile)
                warp.add_matrices(instruction, operands[0], operands[1], sums)
                return
            if instruction.takes_bytes:
                warp.add_dots(instruction.format, operands[0], operands[1], sums)
                return
            steps = step if count % step == 0 else sizes.minimum(step, count - number * step)
            is_whole = count % 4 == 0 and step % 4 == 0
            warp.add_chains(operands[0], operands[1], steps, is_whole, sums, skips)

        zero = b.constant(0, instruction.accumulator)
        # -0 is the one number that adding leaves everything as it is.
        totals = [] if is_one_chain else [zero.like(-0.0)] * warp.count
        state = [b.constant(0, I64), *(onto or [zero] * warp.count), *totals]
        for number in b.range(slabs + ahead, carry=state, hint="slab"):
            free, *kept = state
            oldest = b.select(free.eq(ahead), 0, free + 1)
            wait_for_copies(b, copies, ahead - 1)
            barrier(b)
            targets = tiles_in(b.let("stage", free, 0, ahead))
            finishes = [
                staging.start(tile, first, k_first + number * step, end_of(number))
                for staging, tile, first in zip(stagings, targets, firsts, strict=True)
            ]
            commit_copies(b, copies)
            ready = number - ahead
            for _ in b.when(ready - 1, -(ready % (block // step)), carry=kept) if totals else ():
                kept[:] = [zero] * warp.count + _added(kept)
            sums = kept[: warp.count]
            for _ in b.when(ready, carry=sums):
                multiply(ready, b.let("stage", oldest, 0, ahead), sums)
            for finish in finishes:
                finish()
            state[:] = [oldest, *sums, *kept[warp.count :]]
        wait_for_copies(b, copies)
        barrier(b)
        return _added(state[1:]) if totals else state[1:]


def _added(both: Sequence[Var]) -> list[Var]:
    half = len(both) // 2
    return [total + chain for chain, total in zip(both[:half], both[half:], strict=True)]
