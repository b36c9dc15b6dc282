"""Winograd convolution: a block takes some tiles and filters through all of a patch's products.

Stacked along the rows and the columns, those products are the diagonal blocks of a larger one, and
a few threads own each block. So the matrix product's pipeline runs them all at once: the input
transform fills its left slabs, and the output transform takes its sums from shared memory.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.threads import barrier, clamped, gpu_of, shared_out, view
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe, power_of_two_for, require
from tensmith.loop.builder import Buffer, Var
from tensmith.recipes.contraction.gpu.block_product import BlockTile, Product, shared_memory
from tensmith.recipes.contraction.gpu.tiles import Operand, Tile
from tensmith.recipes.contraction.gpu.warp_tile import Places, WarpTile
from tensmith.targets import Gpu
from tensmith.targets.matrix_instructions import scalar_instruction
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size

from .transforms import Convolution, input_line, output_line, transformed

_FILTERS = (16, 8, 4)  # of a block: the most for which shared memory has room
_SLAB, _STAGES = 8, 2
_DOWN, _ACROSS = 2, 4  # the threads of one product, which share a pass of shared memory


@dataclass(frozen=True)
class WinogradSchedule:
    tiles: int  # of a block. In f64 it takes half of these and of the filters: as many bytes.

    def __post_init__(self) -> None:
        require(self.tiles in (2, 4, 8, 16), "tiles is 2, 4, 8 or 16")


def _threads_down(convolution: Convolution, target: Gpu) -> int:
    return min(target.most_threads // (convolution.side**2 * _ACROSS), _DOWN)


def _filters(kernel: Kernel, target: Gpu) -> int:
    products = ((x, _product(kernel, target, x // 2, x)[1]) for x in _FILTERS)
    return next(
        (x for x, product in products if product.bytes <= target.shared_bytes), _FILTERS[-1]
    )


def _product(kernel: Kernel, target: Gpu, tiles: int, filters: int) -> tuple[Kernel, Product]:
    """In its kernel, `$column` counts the filters of the block `$run` for each product in turn."""
    convolution = Convolution(kernel)
    element, products = convolution.image.tensor.element, convolution.side**2
    words, instruction = -(-element.bytes // 4), scalar_instruction(element)
    rows, columns = max(tiles // words, _threads_down(convolution, target)), filters // words
    kernel = kernel.regroup(**convolution.groups).in_runs("$m", columns, "$run")
    inside = convolution.extents["m"] - 1 - sizes.symbol("$run") * columns - sizes.symbol("$m")
    guarded = {
        op: replace(kernel.accesses[op], where=(*kernel.accesses[op].where, inside))
        for op in kernel.reads(convolution.filters)
    }
    kernel = replace(kernel, accesses={**kernel.accesses, **guarded})
    kernel = kernel.regroup(run=["$run"], column=["$t", "$m"], c=["$c"])
    patches = Tile(element, products * rows, _SLAB, along_depth=False)
    left = Operand(convolution.image, "row", "c", patches, 1, None)
    extents = {"column": products * columns, "c": _SLAB}
    right = Operand.of(kernel, convolution.filters, instruction, False, **extents)
    return kernel, Product(instruction, left, right, (rows, columns), _STAGES, False)


def _default_schedule(kernel: Kernel, target: Gpu) -> WinogradSchedule:
    tiles = sizes.limit(sizes.product(Convolution(kernel).tile_counts))
    filters = _filters(kernel, target)
    _, largest = _product(kernel, target, filters, filters)
    most = filters if largest.bytes <= target.portable_shared_bytes else filters // 2
    return WinogradSchedule(power_of_two_for(tiles, 2, most))


def _check(kernel: Kernel, target: Gpu, schedule: WinogradSchedule) -> None:
    _, product = _product(kernel, target, schedule.tiles, _filters(kernel, target))
    fits = product.bytes <= target.shared_bytes
    require(fits, f"{target.name} has too little shared memory for {schedule.tiles} tiles")


def _pixel(origin: Point, convolution: Convolution, y: Size, x: Size, i: int, j: int) -> Var:
    """The last tiles may reach past the image, into zeros."""
    b, extents = origin.frame.b, convolution.extents
    value = [b.constant(0, convolution.image.tensor.element)]
    for _ in b.when(extents["i"] - 1 - y - i, extents["j"] - 1 - x - j, carry=value):
        value[0] = origin.at(i=y + i, j=x + j)[convolution.image]
    return value[0]


def _write_tile(origin: Point, convolution: Convolution, y: Size, x: Size, sums: list[Var]) -> None:
    """The epilogue is a loop over the tile, so that its code stands once."""
    b, tile, side, extents = origin.frame.b, convolution.tile, convolution.side, convolution.extents
    results = b.alloc(tile**2, sums[0].element, "results")
    for row, column, value in transformed(output_line, side, lambda i, j: sums[i * side + j]):
        b.store(results, row * tile + column, value)
    for i in b.range(sizes.minimum(tile, extents["y"] - y), hint="i"):
        for j in b.range(sizes.minimum(tile, extents["x"] - x), hint="j"):
            point = origin.at(y=y + i, x=x + j)
            point.values[convolution.op.result] = b.load(results, i * tile + j)
            point.write()


def _lower(frame: Frame, schedule: WinogradSchedule) -> Grid:
    convolution, target = Convolution(frame.kernel), gpu_of(frame.b)
    stacked, product = _product(
        frame.kernel, target, schedule.tiles, _filters(frame.kernel, target)
    )
    height = _threads_down(convolution, target)
    frame, extents = frame.regroup(**convolution.groups), convolution.extents
    b, tile, side, thread = frame.b, convolution.tile, convolution.side, sizes.symbol(THREAD)
    (rows, columns), threads = product.warp_shape, side**2 * height * _ACROSS
    tiles = sizes.product(convolution.tile_counts)
    blocks = {"tile_block": sizes.ceildiv(tiles, rows), "run": stacked.extents["$run"]}
    tile_block, run = b.split(TASK, **blocks)
    top = tile_block * rows

    def corner(row: Size) -> tuple[Point, Size, Size]:
        n, y, x = b.digits(clamped(b, "tile", top + row, tiles), convolution.tile_counts)
        return frame.at(n=n), y * tile, x * tile

    def fill(ring: Buffer, slab: Tile, first: Size, end: Size) -> None:
        for at in shared_out(b, rows * _SLAB, thread, threads):
            row, k = b.digits(at, (rows, _SLAB))
            for _ in b.when(end - 1 - first - k):
                image, y, x = corner(row)
                pixel = partial(_pixel, image.at(c=first + k), convolution, y, x)
                for i, j, value in transformed(input_line, side, pixel):
                    b.store(ring, slab.at((i * side + j) * rows + row, k), value)

    t, down, across = b.split(THREAD, product=side**2, down=height, across=_ACROSS)
    (left, right), memory = product.tiles, shared_memory(b, product.bytes)
    own_rows = Places.among(height, down, t * rows, rows, left)
    own_columns = Places.among(_ACROSS, across, t * columns, columns, right)
    own = WarpTile(b, t * rows, t * columns, down * _ACROSS + across, own_rows, own_columns)
    place = BlockTile(replace(frame, kernel=stacked).at(run=run), (0, 0), threads, own, memory)
    product = replace(product, left=replace(product.staged[0], fill=fill))
    sums = product.run(place, (0, extents["c"]), convolution.op["block"])

    totals = view(b, memory, side**2 * rows * columns, left.element)
    own.store(totals, lambda row, column: row * columns + column - own.left, sums)
    barrier(b)
    for at in shared_out(b, rows * columns, thread, threads):
        row, column = b.digits(at, (rows, columns))
        for _ in b.when(tiles - 1 - top - row, extents["m"] - 1 - run * columns - column):
            image, y, x = corner(row)
            sums = [b.load(totals, each * rows * columns + at) for each in range(side**2)]
            _write_tile(image.at(m=run * columns + column), convolution, y, x, sums)
    return Grid(sizes.product(blocks.values()), threads)


RECIPE = Recipe(_default_schedule, _lower, _check)
