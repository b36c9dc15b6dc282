"""Winograd convolution: a task takes a block of tiles through all three stages, in its scratch.

    patches[t] = B^T d B                    for each tile and channel
    sums[t]    = patches[t] x filters[t]    a matrix product for each of a patch's elements t
    result     = A^T sums A                 for each tile and filter

Both transforms have the channels in their lanes, so they need no shuffles. On either side of them
lies a strip of pixels with the channels last. The prologue runs on the way into one, and the
epilogue on the way out of the other, in whichever direction their memory runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span, sweep
from tensmith.kernel.cpu.tasks import Side, threads_for_each
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe, require
from tensmith.loop.builder import LoopBuilder, Var, lane
from tensmith.loop.transpose import transpose
from tensmith.recipes.contraction.cpu.block_product import BlockProduct
from tensmith.recipes.contraction.cpu.operands import factor, float_instruction, named
from tensmith.recipes.contraction.cpu.recipe import TileSchedule
from tensmith.targets import Cpu
from tensmith.targets.register_tiles import register_tile
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType

from .transforms import Convolution, input_line, output_line, transformed

_MAX_BLOCK_COLUMNS = 4096  # bounds a task's scratch
# The transformed filters outgrow L2, so each panel is streamed. Five register tiles use it for as
# long as the next takes to arrive. More are taken only while their patches fit into half of L2.
_FEWEST_TILES_PER_PANEL, _MOST_TILES_PER_PANEL = 5, 10
# Each block of filters transforms the input again, which costs as much as about 10 filters.
_BLOCK_FILTERS = 256
# The side of a square that is transposed in registers.
_SQUARE = 8


@dataclass(frozen=True)
class WinogradSchedule(TileSchedule):
    """The products' rows are tiles, and their columns are filters."""

    block_columns: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 < self.block_columns <= _MAX_BLOCK_COLUMNS,
            f"block_columns is from 1 to {_MAX_BLOCK_COLUMNS}",
        )


def _default_schedule(kernel: Kernel, target: Cpu) -> WinogradSchedule:
    convolution = Convolution(kernel)
    element = convolution.image.tensor.element
    tile = register_tile(target, element, convolution.extents["m"])
    channels, filters = (sizes.limit(convolution.extents[axis]) for axis in "cm")
    patch_bytes = convolution.side**2 * max(channels, filters, tile.lanes) * element.bytes
    fitting = target.l2_bytes // 2 // patch_bytes // tile.rows
    rows = tile.rows * min(max(fitting, _FEWEST_TILES_PER_PANEL), _MOST_TILES_PER_PANEL)
    return WinogradSchedule(tile.rows, tile.vectors, tile.lanes, rows, _BLOCK_FILTERS)


@dataclass(frozen=True)
class _Stack:
    """Matrices of one shape, `rows` apart."""

    first: Matrix
    rows: Size

    def __getitem__(self, number: Size) -> Matrix:
        return self.first.moved(number * self.rows, 0)

    def moved(self, row: Size, column: Size) -> _Stack:
        return _Stack(self.first.moved(row, column), self.rows)


@dataclass(frozen=True)
class _Run:
    """Tiles of a block that lie side by side in one image."""

    origin: Point
    first: Size  # its first tile's row in the products
    count: Size
    y: Size  # of its top left output
    x: Size


@dataclass(frozen=True)
class _Block:
    """One task's tiles and filters."""

    frame: Frame
    convolution: Convolution
    lanes: int
    tiles: Span
    filters: Span

    @property
    def b(self) -> LoopBuilder:
        return self.frame.b

    @property
    def longest_run(self) -> Size:
        across, most = self.convolution.tile_counts[2], self.tiles.most
        return sizes.minimum(across, most) if isinstance(across, int) else most

    def runs(self) -> Iterator[_Run]:
        b, tile = self.b, self.convolution.tile
        images, down, across = self.convolution.tile_counts
        start, end = self.tiles.start, self.tiles.start + self.tiles.count
        for row in b.range((end - 1) // across + 1, start // across, hint="tile_row"):
            n = b.let("image", row // down, 0, images - 1)
            y = b.let("down", row - n * down, 0, down - 1)
            x = b.let("across", sizes.maximum(start - row * across, 0), 0, across - 1)
            count = sizes.minimum(end - row * across, across) - x
            count = b.let("run", count, 1, self.longest_run)
            yield _Run(self.frame.at(n=n), row * across + x - start, count, y * tile, x * tile)

    def matrices(
        self, count: int, rows: Size, columns: Size, name: str, element: DType | None = None
    ) -> _Stack:
        """With room for whole vectors and whole squares."""
        rows, columns = sizes.round_up(rows, _SQUARE), sizes.round_up(columns, self.lanes)
        element = element or self.convolution.image.tensor.element
        # An odd number of rows keeps the matrices out of each other's cache sets.
        return _Stack(Matrix.allocate(self.b, count * (rows + 1), columns, element, name), rows + 1)

    def runs_along(self, accesses: Sequence[Op], pixels: str, channels: str) -> bool:
        """Whether vectors have to lie along the pixels to be plain loads or stores."""
        kernel, lanes = self.frame.kernel, min(self.lanes, _SQUARE)
        return any(
            kernel.is_dense(op, f"${pixels}", lanes)
            and not kernel.is_dense(op, f"${channels}", lanes)
            for op in accesses
        )

    # The input

    def transform_patches(self, patches: _Stack) -> None:
        b, lanes, convolution = self.b, self.lanes, self.convolution
        tile, side, channels = convolution.tile, convolution.side, convolution.extents["c"]
        strip = self.matrices(side, self.longest_run * tile + 2, channels, "input_strip")
        for run in self.runs():
            for row in b.range(side, hint="line"):
                self.read_line(run, run.y + row, strip[row])
            for at in b.range(run.count, hint="patch"):
                for vector in b.range(sizes.ceildiv(channels, lanes), hint="v"):
                    pixels = strip.moved(at * tile, vector * lanes)
                    self.to_patch(pixels, patches.moved(run.first + at, vector * lanes))

    def to_patch(self, pixels: _Stack, patch: _Stack) -> None:
        side, lanes = self.convolution.side, self.lanes
        for i, j, x in transformed(input_line, side, lambda i, j: pixels[i].load(j, 0, lanes)):
            patch[i * side + j].store(0, 0, x.convert(patch.first.buffer.element))

    def read_line(self, run: _Run, i: Size, line: Matrix) -> None:
        """One row of the run's patches. The last tiles may reach past the image, into zeros."""
        b, image, extents = self.b, self.convolution.image, self.convolution.extents
        tile, channels = self.convolution.tile, Span("c", 0, extents["c"])
        wanted = run.count * tile + 2
        width = self.inside(wanted, extents["j"] - run.x, extents["x"])
        origin, pixels = run.origin.at(i=i), Span("j", run.x, width)

        def put(pixel: Size, channel: Size, points: Sequence[Point]) -> None:
            for at, point in enumerate(points):
                line.store(pixel + at, channel, point[image], point.lanes)

        def put_across(channel: Size, pixel: Size, points: Sequence[Point]) -> None:
            vectors = [point[image].widened(point.lanes) for point in points]
            if len(points) == 1:
                b.store(line.buffer, line.offset(pixel + lane, channel), vectors[0])
                return
            for at, vector in enumerate(transpose(vectors)):
                line.store(pixel + at, channel, vector)

        for exists in b.branch(b.holds(extents["i"] - 1 - i)):
            if not exists:
                line.clear(wanted, channels.count, self.lanes)
                continue
            if self.runs_along(self.frame.kernel.reads(image), "j", "c"):
                square = min(self.lanes, _SQUARE)
                sweep(origin, image, channels, pixels, square, put_across, square)
            else:
                sweep(origin, image, pixels, channels, self.lanes, put)
            line.moved(width, 0).clear(wanted - width, channels.count, self.lanes)

    def inside(self, wanted: Size, left: Size, outputs: Size) -> Size:
        """The lesser of the two, which is the first if whole tiles make up the `outputs`."""
        if sizes.divide(outputs, self.convolution.tile)[1] == 0:
            return wanted
        return self.b.let("inside", sizes.minimum(wanted, left), 1, wanted)

    # The result

    def write_tiles(self, sums: _Stack) -> None:
        b, lanes, extents = self.b, self.lanes, self.convolution.extents
        tile = self.convolution.tile
        strip = self.matrices(tile, self.longest_run * tile, self.filters.most, "output_strip")
        for run in self.runs():
            for at in b.range(run.count, hint="patch"):
                for vector in b.range(sizes.ceildiv(self.filters.count, lanes), hint="v"):
                    patch = sums.moved(run.first + at, vector * lanes)
                    self.to_pixels(patch, strip.moved(at * tile, vector * lanes))
            width = self.inside(run.count * tile, extents["x"] - run.x, extents["x"])
            for row in b.range(self.inside(tile, extents["y"] - run.y, extents["y"]), hint="line"):
                self.write_line(run.origin.at(y=run.y + row), Span("x", run.x, width), strip[row])

    def to_pixels(self, patch: _Stack, pixels: _Stack) -> None:
        side, lanes = self.convolution.side, self.lanes
        outputs = transformed(output_line, side, lambda i, j: patch[i * side + j].load(0, 0, lanes))
        for i, j, x in outputs:
            pixels[i].store(j, 0, x)

    def write_line(self, origin: Point, pixels: Span, line: Matrix) -> None:
        kernel = self.frame.kernel

        def finish(points: Sequence[Point], values: Sequence[Var]) -> None:
            for point, value in zip(points, values, strict=True):
                point.values[self.convolution.op.result] = value
                point.write()

        def take(pixel: Size, m: Size, points: Sequence[Point]) -> None:
            finish(points, [line.load(pixel + at, m, p.lanes) for at, p in enumerate(points)])

        def take_across(m: Size, pixel: Size, points: Sequence[Point]) -> None:
            lanes = points[0].lanes
            if len(points) == 1:
                finish(points, [self.b.load(line.buffer, line.offset(pixel + lane, m), lanes)])
            else:
                finish(points, transpose([line.load(pixel + at, m, lanes) for at in range(lanes)]))

        if self.runs_along([kernel.write], "x", "m"):
            square = min(self.lanes, _SQUARE)
            sweep(origin, kernel.root, self.filters, pixels, square, take_across, square)
        else:
            sweep(origin, kernel.root, pixels, self.filters, self.lanes, take)


def _lower(frame: Frame, schedule: WinogradSchedule) -> Grid:
    convolution = Convolution(frame.kernel)
    frame = frame.regroup(**convolution.groups)
    b, extents = frame.b, convolution.extents
    tile = schedule.tile(float_instruction(convolution.op, extents["c"], b.target))
    count = sizes.product(convolution.tile_counts)
    down = Side("tiles", count, tile.rows, sizes.ceildiv(schedule.block_rows, tile.rows))
    across = Side(
        "m", extents["m"], tile.columns, sizes.ceildiv(schedule.block_columns, tile.columns)
    )

    # Every block of tiles reads its filters whole. So where there are too few blocks for the
    # threads, the filters are shared out, at the price of transforming the input again.
    filter_blocks = across.blocks_for(threads_for_each(down.blocks_for()))
    tile_blocks = down.blocks_for(threads_for_each(filter_blocks))
    filter_block, tile_block = b.split(TASK, filter_block=filter_blocks, tile_block=tile_blocks)
    tiles = down.share(b, tile_block, tile_blocks)
    filters = across.share(b, filter_block, filter_blocks)
    block, products = _Block(frame, convolution, tile.lanes, tiles, filters), convolution.side**2
    height, instruction = tiles.most + tile.rows, tile.instruction
    if instruction.left is instruction.accumulator:
        # A product's sums replace the patches before its own, which are still in the cache.
        widest = sizes.maximum(extents["c"], filters.most)
        sums = block.matrices(products + 1, height, widest, "products")
        patches = sums.moved(sums.rows, 0)
    else:
        sums = block.matrices(products, height, filters.most, "products")
        patches = block.matrices(products, tiles.most, extents["c"], "patches", instruction.left)
    block.transform_patches(patches)
    weights, depth = factor(convolution.filters, instruction), Span("c", 0, extents["c"])
    chain = instruction.chain(convolution.op["block"])
    # An even share may be a register tile short of the limit.
    fetching = max(min(sizes.smallest(count), schedule.block_rows) // tile.rows - 1, 2)
    for t in b.range(products, hint="product"):
        product = BlockProduct(
            frame.at(t=t), patches[t], weights, tile, tiles, filters, depth, chain, sums[t]
        )
        replace(product, fetching_tiles=fetching, successor=frame.at(t=t + 1)).run(count)
    block.write_tiles(sums)
    return Grid(filter_blocks * tile_blocks, instructions=named(instruction))


RECIPE = Recipe(_default_schedule, _lower)
