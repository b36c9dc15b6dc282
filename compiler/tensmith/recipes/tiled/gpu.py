"""Products in tiles on a GPU. `analysis/tiles.py` says what they are.

A block owns some rows of one outer product, and walks along its depth. For each tile the inner
products go to shared memory, the pointwise ops turn them into the left operand there, and that
extends the threads' chains. So no two blocks add to one sum, and FMAs give the CPU's bits.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Kernel
from tensmith.analysis.tiles import Inner, TiledProducts
from tensmith.kernel.gpu.threads import barrier, clamped, shared_out, view
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe, power_of_two_for, require
from tensmith.loop.builder import Var
from tensmith.recipes.contraction.gpu.block_product import (
    BlockTile,
    Product,
    among_warps,
    least_slab,
    shared_memory,
)
from tensmith.recipes.contraction.gpu.outlet import Outlet
from tensmith.recipes.contraction.gpu.resources import (
    check_resources,
    instruction_of,
    instructions_in,
)
from tensmith.recipes.contraction.gpu.tiles import Operand, Tile
from tensmith.recipes.contraction.gpu.warp_tile import warp_threads
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size

from .reach import may_admit

_THREADS = 128


@dataclass(frozen=True)
class TilesSchedule:
    block_rows: int
    block_depth: int  # the other side of a tile
    block_columns: int  # further ones go to other blocks
    slab: int  # the steps of a product that are fetched at a time, if its instruction allows so few
    asynchronous: bool = False

    def __post_init__(self) -> None:
        require(self.block_rows in (8, 16, 32, 64), "block_rows is 8, 16, 32 or 64")
        require(self.block_depth in (32, 64), "block_depth is 32 or 64")
        require(self.block_columns in (16, 32, 64, 128), "block_columns is 16, 32, 64 or 128")
        require(self.slab in (8, 16, 32), "slab is 8, 16 or 32")


@dataclass(frozen=True)
class _Plan:
    scorings: Sequence[Product]
    scores: Tile  # one for each of those
    weighing: Product
    outlet: Outlet

    @staticmethod
    def of(products: TiledProducts, schedule: TilesSchedule) -> _Plan:
        rows, depth, columns = schedule.block_rows, schedule.block_depth, schedule.block_columns
        kernel, (outer,) = products.kernel, products.outers

        def scoring(inner: Inner) -> Product:
            how = instruction_of(inner.op)
            slab = {inner.depth: max(schedule.slab, least_slab(how))}
            left = Operand.of(kernel, inner.by_row, how, None, m=rows, **slab)
            right = Operand.of(kernel, inner.by_column, how, None, k=depth, **slab)
            shape = among_warps(how, rows, depth, _THREADS // warp_threads(how))
            return Product(how, left, right, shape, 2, schedule.asynchronous)

        how = instruction_of(outer.op)
        left = Tile(how.operand, rows, depth, along_depth=True, by_words=not how.on_tensor_cores)
        slab = max(schedule.slab, least_slab(how))
        right = Operand.of(kernel, outer.right, how, n=columns, k=slab)
        shape = among_warps(how, rows, columns, _THREADS // warp_threads(how))
        return _Plan(
            [*map(scoring, products.inners)],
            Tile(how.accumulator, rows, depth, along_depth=True, by_words=True),
            Product(how, left, right, shape, 2, schedule.asynchronous),
            Outlet(how.accumulator, rows, columns, rows),
        )

    @property
    def products(self) -> list[Product]:
        return [*self.scorings, self.weighing]

    @property
    def tiles(self) -> list[Tile]:
        """The left operand takes the place of the last scores, if it is laid out as they are."""
        return [*[self.scores] * (len(self.scorings) - 1), *dict.fromkeys((self.scores, self.left))]

    @property
    def left(self) -> Tile:
        return self.weighing.tiles[0]

    @property
    def memory_bytes(self) -> int:
        least = _THREADS * self.outlet.element.bytes
        return max(least, self.outlet.bytes, *(product.bytes for product in self.products))

    @property
    def shared_bytes(self) -> int:
        return self.memory_bytes + sum(tile.bytes for tile in self.tiles)


def _products(kernel: Kernel) -> TiledProducts:
    if len((products := TiledProducts.of(kernel)).outers) > 1:
        raise CompileError("only a CPU takes several products in tiles at once", kernel.op.location)
    return products


def _default_schedule(kernel: Kernel, target: Gpu) -> TilesSchedule:
    """The largest tiles that leave room for two blocks at once, or else for one."""
    products = _products(kernel)
    m, n = (sizes.limit(products.kernel.extents[axis]) for axis in ("$m", "$n"))
    on_cores = any(instruction.on_tensor_cores for instruction in instructions_in(kernel))
    rows = power_of_two_for(m, 16 if on_cores else 8, 64 if on_cores else 32)
    columns = power_of_two_for(n, 64 if on_cores else 16, 128)
    first = TilesSchedule(rows, 64, columns, 32 if on_cores else 16, target.copies_asynchronously)
    smaller = itertools.product(
        (min(columns, x) for x in (128, 64, 32, 16)),
        (64, 32),
        (min(rows, x) for x in (64, 32, 16, 8)),
        (first.slab, 8),
    )
    choices = [
        replace(first, block_rows=y, block_depth=depth, block_columns=x, slab=slab)
        for x, depth, y, slab in dict.fromkeys(smaller)
    ]
    for schedule in choices:
        with contextlib.suppress(CompileError):
            _check(kernel, target, schedule)
            if _Plan.of(products, schedule).shared_bytes <= target.portable_shared_bytes:
                return schedule
    return first


def _check(kernel: Kernel, target: Gpu, schedule: TilesSchedule) -> None:
    plan = _Plan.of(_products(kernel), schedule)
    for product in plan.products:
        is_whole = not product.instruction.on_tensor_cores or schedule.block_rows >= 16
        require(is_whole and product.threads == _THREADS, "its tiles are too small for 4 warps")
    sums = max(product.registers for product in plan.scorings) + 2 * plan.weighing.registers
    check_resources(target, kernel, schedule.asynchronous, _THREADS, sums, plan.shared_bytes)


def _lower(frame: Frame, schedule: TilesSchedule) -> Grid:
    products = _products(frame.kernel)
    extents = products.kernel.extents
    counts = {
        "g": extents["$g"],
        "row_block": sizes.ceildiv(extents["$m"], schedule.block_rows),
        "strip": sizes.ceildiv(extents["$n"], schedule.block_columns),
    }
    g, row_block, strip = frame.b.split(TASK, **counts)
    corner = row_block * schedule.block_rows, strip * schedule.block_columns
    origin = replace(frame, kernel=products.kernel).at(g=g)
    _Block(origin, products, _Plan.of(products, schedule), corner).run()
    names = tuple(instruction.name for instruction in instructions_in(frame.kernel))
    return Grid(sizes.product(counts.values()), _THREADS, names)


class _Block:
    def __init__(
        self, origin: Point, products: TiledProducts, plan: _Plan, corner: tuple[Size, Size]
    ) -> None:
        self.origin, self.products, self.plan, self.b = origin, products, plan, origin.frame.b
        self.extents, (self.outer,), b = products.kernel.extents, products.outers, self.b
        memory = shared_memory(b, plan.memory_bytes)
        self.buffers = [b.alloc(x.count, x.element, "tile", "shared") for x in plan.tiles]
        self.place = BlockTile(origin, corner, _THREADS, plan.weighing.warp_tile(b), memory)
        self.inner_tiles = [product.warp_tile(b) for product in plan.scorings]

    def run(self) -> None:
        b, plan, length, count = self.b, self.plan, self.extents["$k"], self.place.warp.count
        block, side, top = self.products.block, plan.left.depth, self.place.corner[0]
        rows = top, sizes.minimum(top + plan.left.positions, self.extents["$m"]) - 1
        zero, in_blocks = (
            b.constant(0, plan.outlet.element),
            plan.weighing.instruction.sums_in_blocks,
        )
        # What the skipped tiles add to one column, the chains, and their totals.
        state = [zero] * (1 + count * (1 + in_blocks))
        for number in b.range(sizes.ceildiv(length, side), carry=state, hint="tile"):
            first = number * side
            steps = b.let("steps", b.index(sizes.minimum(side, length - first)), 1, side)
            for _ in b.when(-(first % block), carry=state) if in_blocks else ():
                state[1:] = [*[zero] * count, *_totals(state[1:], count)]
            own = state[: 1 + count]
            last = sizes.minimum(first + side, length) - 1
            for matters in b.branch(
                may_admit(self.origin, self.products, rows, (first, last)), own
            ):
                if matters:
                    self.make_tile(first, steps)
                    depth, left = (first, steps), self.buffers[-1]
                    own[1:] = plan.weighing.run(self.place, depth, block, left, onto=own[1:])
                else:
                    own[0] = self.skipped(first, steps, own[0])
            state[: 1 + count] = own
        sums = _totals(state[1:], count) if in_blocks else state[1:]
        plan.outlet.write(self.place, self.outer.op, self.with_skipped(sums, state[0]))

    def make_tile(self, first: Size, steps: Size) -> None:
        """The product that follows passes a barrier before it reads the tile."""
        b, plan, inners, top = self.b, self.plan, self.products.inners, self.place.corner[0]
        for inner, product, warp, buffer in zip(
            inners, plan.scorings, self.inner_tiles, self.buffers, strict=False
        ):
            place = replace(self.place, corner=(top, first), warp=warp)
            sums = product.run(place, (0, self.extents[f"${inner.depth}"]), inner.op["block"])
            warp.store(buffer, plan.scores.at, sums)
        barrier(b)
        height, width = plan.left.positions, plan.left.depth
        is_turned = self.products.lies_along("m") > self.products.lies_along("k")
        for at in shared_out(b, height * width, sizes.symbol(THREAD), _THREADS):
            r, k = (
                b.digits(at, (width, height))[::-1] if is_turned else b.digits(at, (height, width))
            )
            row, step = clamped(b, "row", top + r, self.extents["$m"]), clamped(b, "k", k, steps)
            point = self.origin.at(m=row, k=first + step)
            for inner, buffer in zip(inners, self.buffers, strict=False):
                point.values[inner.op.result] = b.load(buffer, plan.scores.at(r, k))
            x = b.select(b.holds(steps - 1 - k), point[self.outer.left], 0)
            b.store(self.buffers[-1], plan.left.at(r, k), x.convert(plan.left.element))

    def skipped(self, first: Size, steps: Size, earlier: Var) -> Var:
        """0 times a number that is not finite is NaN, so those are still looked for."""
        b, width, total = self.b, self.plan.outlet.columns, [earlier]
        part, column = b.digits(sizes.symbol(THREAD), (_THREADS // width, width))
        line = self.origin.at(
            n=clamped(b, "column", self.place.corner[1] + column, self.extents["$n"])
        )
        for k in shared_out(b, steps, part, _THREADS // width, total):
            total[0] = b.fma(line.at(k=first + k)[self.outer.right], 0, total[0])
        return total[0]

    def with_skipped(self, sums: Sequence[Var], own: Var) -> list[Var]:
        """Adding +0 also hides a zero's sign, which skipping changes."""
        b, warp, width = self.b, self.place.warp, self.plan.outlet.columns
        if not self.products.masks:
            return [x + 0 for x in sums]
        buffer = view(b, self.place.memory, _THREADS, own.element)
        b.store(buffer, sizes.symbol(THREAD), own)
        barrier(b)
        parts = range(0, _THREADS, width)
        added = [sum((b.load(buffer, at + n) for at in parts), own.like(0)) for n in warp.columns]
        barrier(b)
        return [x + y for row in warp.by_rows(sums) for x, y in zip(row, added, strict=True)]


def _totals(both: Sequence[Var], count: int) -> list[Var]:
    return [total + chain for chain, total in zip(both[:count], both[count:], strict=True)]


RECIPE = Recipe(_default_schedule, _lower, _check)
