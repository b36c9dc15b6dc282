"""Matrix products and convolutions. A block owns a tile of the result, and each warp a part of it.

Prologues run as the operands go to shared memory, and the epilogue as the sums leave it. A
convolution's left operand is its windows, which only its index tells from a matrix.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.threads import WARP, check_threads, gpu_of
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, is_power_of_two, power_of_two_for, require
from tensmith.loop.builder import Buffer
from tensmith.recipes.contraction.matrices import Matrices
from tensmith.recipes.general.gpu import unless_short
from tensmith.recipes.general.versions import either
from tensmith.targets import Gpu, Target
from tensmith.targets.gpus import SECTOR_BYTES
from tensmith.targets.matrix_instructions import MatrixInstruction, byte_instruction
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Size

from .block_product import BlockTile, Product, among_warps, least_slab, shared_memory
from .matrix_vector import MOST_LANES, MatrixVector
from .outlet import Outlet
from .resources import LONG_BLOCK, check_resources, instruction_of
from .tiles import Operand
from .warp_tile import smallest_warp_tile
from .words import byte_format

# Weights from this size on repay a second path in the kernel, for calls with one row.
_LARGE_MATRIX = 1 << 16
# So many sums keep a block's multiply-adds busy. Tensor cores take four times as many.
_BUSY_TILE = 2048
_SMALL_TILE = 512


@dataclass(frozen=True)
class ContractionSchedule:
    block_rows: int
    block_columns: int
    warp_rows: int
    warp_columns: int
    slab: int  # the steps of the sum that are staged at a time
    stages: int = 2
    asynchronous: bool = False  # whether plain operands go to shared memory by `cp.async`

    def __post_init__(self) -> None:
        block, warp = (self.block_rows, self.block_columns), (self.warp_rows, self.warp_columns)
        sides = (*block, *warp, self.slab)
        require(all(map(is_power_of_two, sides)), "tiles and the slab are powers of two")
        require(min(block) >= 16 and max(block) <= 256, "a block's sides are from 16 to 256")
        require(warp[0] <= block[0] and warp[1] <= block[1], "a warp's tile lies in the block's")
        require(8 <= self.slab <= 128 and 2 <= self.stages <= 8, "slab is 8 to 128, stages 2 to 8")
        check_threads(WARP * (block[0] // warp[0]) * (block[1] // warp[1]))


@dataclass(frozen=True)
class ByteSchedule(ContractionSchedule):
    """Sums of bytes are exact, so the schedule can choose their instruction."""

    tensor_cores: bool = True  # whether they may be used


def _holds_tiles(instruction: MatrixInstruction, schedule: ContractionSchedule) -> bool:
    rows, columns = smallest_warp_tile(instruction)
    return schedule.warp_rows >= rows and schedule.warp_columns >= columns


def _instruction(
    matrices: Matrices, schedule: ContractionSchedule, target: Target
) -> MatrixInstruction:
    """Bytes take the fastest one that the schedule's tiles hold."""
    stated = instruction_of(matrices.contraction)
    if not isinstance(schedule, ByteSchedule) or not (format := byte_format(matrices)):
        return stated
    offered = (byte_instruction(format, kind, target) for kind in (schedule.tensor_cores, False))
    fitting = (x for x in offered if _holds_tiles(x, schedule) and schedule.slab >= least_slab(x))
    return next(fitting, stated)


def _product(matrices: Matrices, schedule: ContractionSchedule, target: Target) -> Product:
    kernel, instruction = matrices.kernel, _instruction(matrices, schedule, target)
    return Product(
        instruction,
        Operand.of(kernel, matrices.a, instruction, m=schedule.block_rows, k=schedule.slab),
        Operand.of(kernel, matrices.b, instruction, n=schedule.block_columns, k=schedule.slab),
        (schedule.warp_rows, schedule.warp_columns),
        schedule.stages,
        schedule.asynchronous,
    )


def _rate(instruction: MatrixInstruction) -> int:
    return 4 if instruction.on_tensor_cores else 1


def _is_fixed(kernel: Kernel) -> bool:
    return not sizes.names_of(kernel.extents.values())


def _halved(rows: int, columns: int) -> tuple[int, int]:
    return (rows // 2, columns) if rows >= columns else (rows, columns // 2)


def _side(extent: Size, instruction: MatrixInstruction, target: Gpu) -> int:
    """What a side counts as. Tiles for an endless one would leave the device idle in a short call,
    so an open one stops where a square result gives every multiprocessor a busy tile."""
    if isinstance(extent, int):
        return extent
    busy = _BUSY_TILE * _rate(instruction)
    filling = 1 << math.isqrt(target.multiprocessors * busy).bit_length()
    return min(sizes.limit(extent), filling)


def _default_schedule(kernel: Kernel, target: Gpu, *, modest: bool = False) -> ContractionSchedule:
    """Where shared memory or registers are short, the slab gets thinner, and then the tile smaller.
    If nothing fits, the check says why."""
    for longest in (128, 64, 32, 16):
        schedule = _preferred(kernel, target, longest, modest)
        for slab in (schedule.slab, max(schedule.slab // 2, 8)):
            with contextlib.suppress(CompileError):
                _check(kernel, target, thinner := replace(schedule, slab=slab))
                return thinner
    return schedule


def _preferred(kernel: Kernel, target: Gpu, longest: int, modest: bool) -> ContractionSchedule:
    """The largest tile that still gives every multiprocessor a block. A `modest` one for bytes is
    that of wider integers, with small warp tiles and a short slab."""
    matrices = Matrices.of(kernel)
    kind = ByteSchedule if byte_format(matrices) else ContractionSchedule
    probed = ContractionSchedule if modest else kind
    probe = _product(matrices, probed(16, 16, 16, 16, 64), target)
    kernel, instruction = matrices.kernel, probe.instruction
    m, n = (_side(kernel.extents[axis], instruction, target) for axis in ("$m", "$n"))
    batches, size = sizes.smallest(kernel.extents["$g"]), instruction.operand.bytes
    slab = max(64 // size, 16 * (size < 8))
    # Elements that are read one by one each take a register and a line of code.
    is_plain = size < 8 and all(x.lanes * size >= VECTOR_BYTES // 2 for x in probe.staged)
    most = min(128 if is_plain else 64, longest)
    rows, columns = (power_of_two_for(x, 16, most) for x in (m, n))
    least = _SMALL_TILE if m <= 16 else _BUSY_TILE  # few rows only stream the other operand
    if _is_fixed(kernel):
        brief = LONG_BLOCK * _rate(instruction) // max(sizes.limit(kernel.extents["$k"]), 1)
        least = max(min(least, brief), 16 * 16)
    while (
        batches * -(-m // rows) * -(-n // columns) < target.multiprocessors
        and rows * columns > least
    ):
        rows, columns = _halved(rows, columns)
    warps = 4 if instruction.on_tensor_cores or rows * columns < 4096 else 8
    is_copied = target.copies_asynchronously and all(x.is_copied for x in probe.staged)
    if rows * columns == 128 * 128 and not is_copied:
        warps = 8  # a slab on its way takes the registers of half the sums
    if instruction.on_tensor_cores and is_plain and rows * columns <= 4096:
        slab *= 2
    if rows * columns < 128 * 128 and _has_ragged_rows(probe, slab):
        slab = max(slab, target.line_bytes // size)
    if instruction.takes_bytes:  # a slab is multiplied to its end, however short the sum is
        depth = sizes.limit(kernel.extents["$k"]) if is_plain else 0
        slab = power_of_two_for(depth, 2 * VECTOR_BYTES, slab)
    warp = among_warps(instruction, rows, columns, warps)
    schedule = kind(rows, columns, *warp, slab, 2, target.copies_asynchronously)
    if not schedule.asynchronous or not any(operand.is_copied for operand in probe.staged):
        return schedule
    # As deep a pipeline as leaves room for a second block, which hides this one's barriers.
    fitting = target.shared_bytes // _product(matrices, schedule, target).bytes
    return replace(schedule, stages=max(min(fitting, 4 if instruction.on_tensor_cores else 3), 2))


def _has_ragged_rows(product: Product, slab: int) -> bool:
    """Whether slabs start in the middle of sectors. Each row then takes one more than it needs,
    which counts for less in a thicker slab."""
    rows = (x for x in product.staged if x.tile.along_depth and x.spacing % SECTOR_BYTES)
    return any(x.spacing > max(slab * x.tile.element.bytes, 2 * SECTOR_BYTES) for x in rows)


def _check(kernel: Kernel, target: Gpu, schedule: ContractionSchedule) -> None:
    matrices = Matrices.of(kernel)
    kernel, product = matrices.kernel, _product(matrices, schedule, target)
    instruction, (rows, columns) = product.instruction, smallest_warp_tile(product.instruction)
    is_whole = _holds_tiles(instruction, schedule)
    require(is_whole, f"with {instruction.name}, a warp's tile is at least {rows} x {columns}")
    least = least_slab(instruction)
    require(schedule.slab >= least, f"with {instruction.name}, slab is at least {least}")
    is_one_chain = not instruction.sums_in_blocks or kernel.ranges.nonnegative(
        matrices.contraction["block"] - kernel.extents["$k"]
    )
    sums, shared = product.registers * (1 if is_one_chain else 2), _shared_bytes(matrices, product)
    check_resources(target, kernel, schedule.asynchronous, product.threads, sums, shared)


def _shared_bytes(matrices: Matrices, product: Product) -> int:
    chains = MOST_LANES * product.threads * product.instruction.accumulator.bytes
    return max(product.bytes, Outlet.after(product).bytes) + chains * _has_one_row_path(matrices)


def _has_one_row_path(matrices: Matrices) -> bool:
    _, m, n, depth = matrices.kernel.extents.values()
    longest = sizes.limit(n * depth)  # a split may take some of a fixed depth
    is_large = _LARGE_MATRIX <= longest < sizes.limit(sizes.symbol(TASK))
    is_scalar = not instruction_of(matrices.contraction).on_tensor_cores
    return is_scalar and (m == 1 or (is_large and not isinstance(m, int)))


def _lower(frame: Frame, schedule: ContractionSchedule) -> Grid:
    matrices = Matrices.of(frame.kernel)
    product = _product(matrices, schedule, frame.b.target)
    batches, *sides = matrices.kernel.extents.values()
    in_blocks = partial(_in_blocks, frame, matrices, product, schedule)
    if instruction_of(matrices.contraction).on_tensor_cores:  # its capsule decides the bits
        return in_blocks()
    taken = _shared_bytes(matrices, product)
    return unless_short(frame, sides, batches, product.threads, in_blocks, taken)


def _smaller(
    frame: Frame, matrices: Matrices, schedule: ContractionSchedule
) -> Iterator[tuple[Product, Size]]:
    """Tiles for the calls in which the default's would leave the device idle, or be mostly past the
    last row: a quarter of it and a small one, for the same threads. Each comes with a size that is
    not negative in those calls."""
    target, (_, m, _, depth) = gpu_of(frame.b), matrices.kernel.extents.values()
    if _is_fixed(matrices.kernel):
        return
    if schedule != _default_schedule(frame.kernel, target):
        return
    whole = _product(matrices, schedule, target)
    instruction, warps = whole.instruction, math.prod(whole.warps)
    least = max(_SMALL_TILE, warps * math.prod(smallest_warp_tile(instruction)))
    tile = schedule.block_rows, schedule.block_columns
    while (area := math.prod(tile)) > least:
        blocks = sizes.product(_counts(matrices, *tile).values())
        surplus = depth - 2 * LONG_BLOCK * _rate(instruction) // area
        is_first = tile == (schedule.block_rows, schedule.block_columns)
        while math.prod(tile) > (area // 4 if is_first and area >= 8 * least else least):
            tile = _halved(*tile)
        rows, columns = among_warps(instruction, *tile, warps)
        smaller = replace(
            schedule,
            block_rows=tile[0],
            block_columns=tile[1],
            warp_rows=rows,
            warp_columns=columns,
        )
        product, spare = _product(matrices, smaller, target), target.multiprocessors - 1 - blocks
        if not isinstance(m, int):
            spare = sizes.maximum(spare, tile[0] - m)
        if (
            product.threads != whole.threads
            or sizes.limit(surplus) < 0
            or sizes.smallest(spare) < 0
        ):
            return
        yield product, sizes.minimum(surplus, spare)


def _counts(matrices: Matrices, rows: int, columns: int) -> dict[str, Size]:
    batches, m, n, _ = matrices.kernel.extents.values()
    return {
        "g": batches,
        "row_block": sizes.ceildiv(m, rows),
        "column_block": sizes.ceildiv(n, columns),
    }


def _in_blocks(
    frame: Frame, matrices: Matrices, product: Product, schedule: ContractionSchedule
) -> Grid:
    smaller, frame = [*_smaller(frame, matrices, schedule)], replace(frame, kernel=matrices.kernel)
    b, m, names = frame.b, frame.kernel.extents["$m"], dict[str, None]()
    format = product.instruction.format if product.instruction.takes_bytes else None
    products = [product, *(each for each, _ in smaller)]
    room = max(max(each.bytes, Outlet.after(each).bytes) for each in products)
    memory = cache(partial(shared_memory, b, room))

    def one_row() -> Grid:
        instruction = byte_instruction(format, False, b.target) if format else product.instruction
        names[instruction.name] = None
        return _in_one_row(frame, matrices, product.threads, format)

    def in_tiles(at: int) -> Grid:
        names[products[at].instruction.name] = None
        own = partial(_in_tiles, frame, matrices, products[at], memory())
        if at == len(smaller):
            return own()
        return either(b, [smaller[at][1]], partial(in_tiles, at + 1), own)

    grid = either(b, [1 - m if _has_one_row_path(matrices) else -1], one_row, partial(in_tiles, 0))
    return replace(grid, instructions=tuple(reversed(names)))


def _in_one_row(frame: Frame, matrices: Matrices, threads: int, format: str | None) -> Grid:
    """Where only the call knows the columns, there are narrower blocks for one with few."""
    b, (batches, m, n, _) = frame.b, frame.kernel.extents.values()
    ends = b.alloc(MOST_LANES * threads, matrices.a.tensor.element, "chains", "shared")
    narrow, wide = (
        MatrixVector.of(matrices, threads, gpu_of(b), format, guess(batches * n))
        for guess in (sizes.smallest, sizes.limit)
    )

    def lower(vector: MatrixVector) -> Grid:
        vector.lower(frame, ends)
        return Grid(sizes.product(vector.blocks.values()) * sizes.minimum(m, 1), threads)

    spare = b.target.multiprocessors - 1 - sizes.product(wide.blocks.values())
    where = [-1 if narrow == wide else spare]
    return either(b, where, partial(lower, narrow), partial(lower, wide))


def _in_tiles(frame: Frame, matrices: Matrices, product: Product, memory: Buffer) -> Grid:
    b, op, outlet = frame.b, matrices.contraction, Outlet.after(product)
    counts = _counts(matrices, outlet.rows, outlet.columns)
    g, row_block, column_block = b.split(TASK, **counts)
    corner = row_block * outlet.rows, column_block * outlet.columns
    place = BlockTile(frame.at(g=g), corner, product.threads, product.warp_tile(b), memory)
    outlet.write(place, op, product.run(place, (0, frame.kernel.extents["$k"]), op["block"]))
    return Grid(sizes.product(counts.values()), product.threads)


RECIPE = Recipe(_default_schedule, _lower, _check, partial(_default_schedule, modest=True))
