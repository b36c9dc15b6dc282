"""Matrix products and convolutions, blocked as in BLIS.

A task owns a block of the result. It sums the block into scratch, and the epilogue runs once over
each sum, on the way to memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import MAX_TILE, Span, transposed_reads
from tensmith.kernel.cpu.tasks import Side, threads_for_each
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe, check_lanes, require
from tensmith.loop.builder import Var
from tensmith.recipes.contraction.matrices import Matrices
from tensmith.recipes.general.short import unless_short
from tensmith.targets import Cpu, Target
from tensmith.targets.dot_instructions import DotInstruction, multiply_add
from tensmith.targets.register_tiles import RegisterTile, register_tile
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Shape, Size

from .block_product import SHALLOW, BlockProduct
from .epilogue import Epilogue, suits_tiles
from .few_rows import has_many_rows, streamed_rows
from .left_rows import PANELS_PER_COPY, is_worth_packing
from .offsets import tabulated_read
from .operands import factor, instruction_of, named
from .panels import comes_from_panels, lies_pages_apart
from .windows import Windows

_MAX_BLOCK = 65536
# A block's columns, where B is packed weights, and where it is streamed past a few rows.
_WEIGHT_COLUMNS, _STREAMED_COLUMNS = 192, 2048
# With so few steps a tile is done before a prefetch is, and the time goes into writing the result.
# Blocks of a few long rows leave that to the hardware's prefetcher.
_SHORT_DEPTH, _WRITTEN_ROWS, _WRITTEN_COLUMNS = 32, 24, 1024
# Where cutting the columns repeats no packing, each thread gets so many tasks, so that one which is
# slowed can leave some to the others.
_TASKS_PER_THREAD = 4
# A thread with rows of its own finds the last layer's in its own cache, but reads all the weights.
# So many tiles of rows are enough to fetch those behind the arithmetic.
_OWN_TILES = 10
# A matrix with no longer side leaves most of a register tile empty. So many rows of such products
# repay the code that takes them side by side.
_SMALL_SIDE, _MANY_ROWS = 8, 64


@dataclass(frozen=True)
class TileSchedule:
    tile_rows: int
    tile_vectors: int
    lanes: int
    block_rows: int

    def __post_init__(self) -> None:
        check_lanes(self.lanes)
        require(0 < self.tile_rows <= 32 and 0 < self.tile_vectors <= 8, "a tile is at most 32 x 8")
        require(0 < self.block_rows <= _MAX_BLOCK, f"block_rows is from 1 to {_MAX_BLOCK}")

    def tile(self, instruction: DotInstruction) -> RegisterTile:
        least = instruction.depth if instruction.rounding else instruction.rows**2
        require(self.lanes >= least, f"{instruction.name} needs more lanes")
        return RegisterTile(self.tile_rows, self.tile_vectors, self.lanes, instruction)


@dataclass(frozen=True)
class ContractionSchedule(TileSchedule):
    block_columns: int
    part_rows: int
    pack_a: bool
    write_tiles: bool
    small_side: int  # matrices with no longer side are points of the batch, and not tiles

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.block_columns <= _MAX_BLOCK, f"block_columns is from 1 to {_MAX_BLOCK}")
        require(0 < self.part_rows <= _MAX_BLOCK, f"part_rows is from 1 to {_MAX_BLOCK}")
        require(0 <= self.small_side <= 64, "small_side is from 0 to 64")


def typed_matrices(kernel: Kernel, target: Target) -> tuple[Matrices, DotInstruction]:
    """The instruction, and the operands as it takes them."""
    matrices = Matrices.of(kernel)
    depth = matrices.kernel.extents["$k"]
    instruction = instruction_of(matrices.contraction, matrices.a, matrices.b, depth, target)
    if kernel.multiplies_pairs:
        return matrices, multiply_add(instruction.accumulator)
    a, b = (factor(x, instruction) for x in (matrices.a, matrices.b))
    return replace(matrices, a=a, b=b), instruction


def _has_panels(matrices: Matrices, tile: RegisterTile) -> bool:
    return comes_from_panels(matrices.kernel, matrices.b, tile, "k", "n")


def _tile_for(matrices: Matrices, instruction: DotInstruction, target: Cpu) -> RegisterTile:
    """The one that weights were packed for, else the one that suits the columns."""
    tiles = [register_tile(target, instruction, n) for n in (matrices.kernel.extents["$n"], None)]
    return next((tile for tile in tiles if _has_panels(matrices, tile)), tiles[0])


def _suits_table(matrices: Matrices, tile: RegisterTile) -> bool:
    """Whether A is better read in place through one. A convolution has its strips."""
    kernel = matrices.kernel
    read = tabulated_read(kernel, matrices.a, tile, "m", "k")
    if not read or len(matrices.groups["k"]) > 1:
        return False
    is_narrow = sizes.at_most(kernel.extents["$n"], PANELS_PER_COPY * tile.columns)
    return is_narrow or not kernel.is_dense(read, "$m", min(tile.lanes, MAX_TILE))


def _is_short(kernel: Kernel) -> bool:
    return sizes.at_most(kernel.extents["$k"], _SHORT_DEPTH)


def _sides_and_rows(kernel: Kernel) -> tuple[Shape, Size]:
    """The longer side of a single product counts as a batch."""
    batches, m, n, k = kernel.extents.values()
    n, m = sorted((n, m), key=sizes.limit)
    return (n, k) if batches == 1 else (m, n, k), batches * m


def _small_side(kernel: Kernel) -> int:
    sides, rows = _sides_and_rows(kernel)
    is_large = any(isinstance(side, int) and side > _SMALL_SIDE for side in sides)
    return 0 if is_large or sizes.at_most(rows, _MANY_ROWS - 1) else _SMALL_SIDE


def _default_schedule(kernel: Kernel, target: Cpu) -> ContractionSchedule:
    matrices, instruction = typed_matrices(kernel, target)
    kernel = matrices.kernel
    element, depth = instruction.accumulator, matrices.contraction["block"]
    _, m, n, _ = kernel.extents.values()
    tile = _tile_for(matrices, instruction, target)
    pack_a = is_worth_packing(kernel, matrices.a, tile, "m", "k", "n")
    pack_a = pack_a and not _suits_table(matrices, tile)
    # So many rows of A, or columns of B, fill L2 with one block of k.
    room = target.l2_bytes // (max(depth, 256) * max(element.bytes, 4))
    part = max(room // 4, tile.rows)
    if m == (few := streamed_rows(m, tile)):
        rows, columns = few, _STREAMED_COLUMNS
    elif _is_short(kernel):
        columns = _WRITTEN_COLUMNS
        rows = part = _WRITTEN_ROWS * max(columns // max(sizes.limit(n), 32), 1)
    elif _has_panels(matrices, tile):
        rows = part = part + part // 4
        # Each block of columns packs A again, which weighs more beside a faster instruction.
        columns = _WEIGHT_COLUMNS * (2 if pack_a and instruction.rounding else 1)
    elif sizes.at_most(m, part) and not pack_a:
        # A stays in L2 for all the tasks, so B is packed in blocks that are still near when read.
        is_flipped = transposed_reads(kernel, matrices.b, "k", "n", tile.lanes)
        rows, columns = part, max(room // (16 if is_flipped else 4), tile.columns)
    else:  # B's block takes half of L2, and four parts of A repay its packing
        rows, columns = 4 * part, max(room // 2, tile.columns)
        is_reused = sizes.limit(n) >= columns // 2
        pack_a = pack_a or (
            is_reused and lies_pages_apart(kernel, matrices.a, "m", target.page_bytes)
        )
    return ContractionSchedule(
        tile.rows,
        tile.vectors,
        tile.lanes,
        rows,
        columns,
        part,
        pack_a,
        suits_tiles(kernel),
        _small_side(kernel),
    )


def _blocks(
    matrices: Matrices, schedule: ContractionSchedule, tile: RegisterTile, down: Side, across: Side
) -> tuple[Size, Size]:
    """Where the batch and the rows alone would leave threads idle, the columns are cut to suit
    them, and where those are too few as well, the rows."""
    batches = matrices.kernel.extents["$g"]
    share: Size = 1
    owners: Size = 1
    if _has_panels(matrices, tile):
        owners = sizes.minimum(
            threads_for_each(batches), sizes.maximum(down.tiles // _OWN_TILES, 1)
        )
        if not schedule.pack_a:
            share = sizes.minimum(down.tiles, _TASKS_PER_THREAD)  # a few rows stream in long runs
    elif isinstance(down.extent, int) and isinstance(across.extent, int):
        # Tasks with the same rows each fetch those of A, so a tall result is better cut across.
        owners = sizes.minimum(
            threads_for_each(batches), max(down.extent // max(across.extent, 1), 1)
        )
    column_blocks = across.blocks_for(threads_for_each(batches * down.blocks_for(owners), share))
    row_blocks = down.blocks_for(sizes.maximum(threads_for_each(batches * column_blocks), owners))
    # Where there are enough of them, each thread gets as many, and the same rows in every layer.
    return down.blocks_for(sizes.minimum(row_blocks, threads_for_each(batches))), column_blocks


def _lower(frame: Frame, schedule: ContractionSchedule) -> Grid:
    matrices, instruction = typed_matrices(frame.kernel, frame.b.target)
    if instruction.rounding:  # only a register tile has its bits
        return in_tiles(frame, schedule)
    sides, rows = _sides_and_rows(matrices.kernel)
    tiled = partial(in_tiles, frame, schedule)
    return unless_short(frame, sides, schedule.small_side, tiled, rows - _MANY_ROWS)


def in_tiles(
    frame: Frame,
    schedule: ContractionSchedule,
    run: int = 1,
    then: Callable[[Point, Span, Span], None] = lambda origin, rows, columns: None,
) -> Grid:
    """A task's columns are whole `run`s. It calls `then` on the block that it has written."""
    matrices, instruction = typed_matrices(frame.kernel, frame.b.target)
    b, tile, contraction = frame.b, schedule.tile(instruction), matrices.contraction
    windows = Windows.of(frame.kernel, matrices, tile, b.target) if schedule.pack_a else None
    frame = replace(frame, kernel=matrices.kernel)
    batches, m, n, k = frame.kernel.extents.values()
    down = Side("m", m, tile.rows, sizes.ceildiv(schedule.block_rows, tile.rows))
    unit = math.lcm(tile.columns, run)
    across = Side("n", n, unit, sizes.ceildiv(schedule.block_columns, unit))

    row_blocks, column_blocks = _blocks(matrices, schedule, tile, down, across)
    g, row_block, column_block = b.split(
        TASK, g=batches, row_block=row_blocks, column_block=column_blocks
    )
    rows = down.share(b, row_block, row_blocks)
    columns = across.share(b, column_block, column_blocks)
    origin, depth, element = frame.at(g=g), Span("k", 0, k), instruction.accumulator
    sums = Matrix.allocate(b, rows.most + tile.rows, columns.most, element, "sums")
    left: Value | Callable[[Size, Size], Var] = matrices.a
    if windows and windows.saves_copying(schedule.block_rows):
        left = windows.stage(origin, rows)
    block = instruction.chain(contraction["block"])
    product = BlockProduct(origin, left, matrices.b, tile, rows, columns, depth, block, sums)
    epilogue = Epilogue(origin, contraction, tile, rows, columns)
    finish = epilogue.write_tile if schedule.write_tiles else None
    # A short convolution's rows are narrow too, which the hardware's prefetcher does not help.
    fetch = None if _is_short(frame.kernel) and not windows else epilogue.fetch
    product = replace(product, part_rows=schedule.part_rows, fetch=fetch, finish=finish)
    product.run(m, schedule.pack_a)
    if not schedule.write_tiles:
        epilogue.write_block(sums)
    then(origin, rows, columns)
    return Grid(batches * row_blocks * column_blocks, instructions=named(instruction))


def _essentials(kernel: Kernel, target: Cpu, schedule: ContractionSchedule) -> Hashable:
    """Packed weights have the same pitch in every product. So the number of rows, of whole panels
    and of steps in a deep sum are only counts of loops, and the distances between rows."""
    matrices, instruction = typed_matrices(kernel, target)
    tile, (_, m, n, k) = schedule.tile(instruction), matrices.kernel.extents.values()
    if schedule.small_side or not _has_panels(matrices, tile):
        return None
    if instruction.depth > 1 or tile.vectors == 1:  # too little arithmetic to hide the indices'
        return None
    *taps, channels = (kernel.extents[axis] for axis in kernel.summed)
    windows = Windows.of(kernel, matrices, tile, target) if schedule.pack_a else None
    return (
        (streamed_rows(m, tile), has_many_rows(m, tile)),
        n % tile.columns,
        (*taps, channels % tile.lanes, k if sizes.at_most(k, SHALLOW) else None),
        windows and (windows.saves_copying(schedule.block_rows), windows.pitch - windows.channels),
    )


RECIPE = Recipe(_default_schedule, _lower, essentials=_essentials)
