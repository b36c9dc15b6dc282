"""Attention with the CPU's bits: a block of queries, whose scores pass through shared memory.

Two matrix products stand around a softmax in which a cluster takes a row, and its threads are the
fixed order's lanes. Online softmax needs one pass over the keys. The plain one computes the scores
again for each of its reductions, which is the price of keeping no buffer of them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.fixed_order import Reduction
from tensmith.kernel.gpu.threads import (
    across_cluster,
    barrier,
    clamped,
    gpu_of,
    shared_out,
    shared_room,
)
from tensmith.kernel.point import Point
from tensmith.kernel.recipe import power_of_two_for, require
from tensmith.loop.builder import Buffer, Var
from tensmith.loop.math.exponential import exp_of_nonpositive
from tensmith.recipes.attention.online import Attention, advance, normalized
from tensmith.recipes.contraction.gpu.block_product import (
    BlockTile,
    Product,
    among_warps,
    least_slab,
    shared_memory,
)
from tensmith.recipes.contraction.gpu.outlet import Outlet
from tensmith.recipes.contraction.gpu.resources import (
    LONG_BLOCK,
    check_resources,
    instruction_of,
    instructions_in,
)
from tensmith.recipes.contraction.gpu.tiles import Operand, Tile
from tensmith.recipes.contraction.gpu.warp_tile import warp_threads
from tensmith.targets import Gpu
from tensmith.targets.description import KIB
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.loop import THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1

from .reach import Reach
from .statistics import first_in_row

_THREADS = 128
_CLUSTERS = _THREADS // LANES
# What stands for the weight of an excluded key, whose values must not even be multiplied by 0.
_EXCLUDED = -1
# With less shared memory than this, slabs are thinner in proportion.
_ROOM_FOR_DEEP_SLABS = 64 * KIB


@dataclass(frozen=True)
class ScoreRowsSchedule:
    block_rows: int
    block_keys: int  # that are scored at a time
    block_columns: int  # of the values; further ones go to other blocks
    asynchronous: bool = False

    def __post_init__(self) -> None:
        require(self.block_rows in (8, 16, 32, 64), "block_rows is 8, 16, 32 or 64")
        require(self.block_keys in (32, 64, 128, 256), "block_keys is 32, 64, 128 or 256")
        require(self.block_columns in (16, 32, 64, 128), "block_columns is 16, 32, 64 or 128")


@dataclass(frozen=True)
class _Plan:
    scoring: Product | None
    weighing: Product
    outlet: Outlet
    scores: Tile | None

    @staticmethod
    def of(attention: Attention, schedule: ScoreRowsSchedule, target: Gpu) -> _Plan:
        rows, keys, columns = schedule.block_rows, schedule.block_keys, schedule.block_columns
        kernel, thinning = attention.kernel, -(-_ROOM_FOR_DEEP_SLABS // target.shared_bytes)
        outer, scoring, scores = instruction_of(attention.outer), None, None
        # FMAs sum a whole block of keys at a time. Matrix units make one chain, of any spans.
        span = (
            -(-attention.outer["block"] // (thinning if outer.on_tensor_cores else 1) // keys)
            * keys
        )
        if attention.inner and attention.queries and attention.keys:
            inner = instruction_of(attention.inner)
            slab = max(64 // inner.operand.bytes // thinning, least_slab(inner), 8)
            scoring = Product(
                inner,
                Operand.of(kernel, attention.queries, inner, m=rows, d=slab),
                Operand.of(kernel, attention.keys, inner, k=keys, d=slab),
                among_warps(inner, rows, keys, _THREADS // warp_threads(inner)),
                2,
                schedule.asynchronous,
            )
            scores = Tile(inner.accumulator, rows, span, along_depth=True, by_words=True)
        slab = max((32 if columns < 128 else 16) // thinning, least_slab(outer), 8)
        weighing = Product(
            outer,
            Tile(outer.operand, rows, span, along_depth=True, by_words=not outer.on_tensor_cores),
            Operand.of(kernel, attention.values, outer, n=columns, k=slab),
            among_warps(outer, rows, columns, _THREADS // warp_threads(outer)),
            2,
            schedule.asynchronous,
        )
        return _Plan(scoring, weighing, Outlet(outer.accumulator, rows, columns, rows), scores)

    @property
    def products(self) -> list[Product]:
        return list(filter(None, (self.scoring, self.weighing)))

    @property
    def weights(self) -> Tile:
        return self.weighing.tiles[0]

    @property
    def memory_bytes(self) -> int:
        return max(self.outlet.bytes, *(product.bytes for product in self.products))

    def shared_bytes(self, kernel: Kernel) -> int:
        """Equal tiles are one. Each reduction has its lanes and two numbers for each row."""
        tiles = {self.weights, self.scores or self.weights}
        rows = (op.result.tensor.element.bytes for op in kernel.sums if op.name == "kernel.reduce")
        numbers = sum(rows) * (LANES + 2) + 3 * self.outlet.element.bytes
        return self.memory_bytes + sum(tile.bytes for tile in tiles) + numbers * self.outlet.rows


def default_schedule(attention: Attention, target: Gpu) -> ScoreRowsSchedule:
    batches, m, n, keys, depth = map(sizes.limit, attention.kernel.extents.values())
    products = instructions_in(attention.kernel)
    least = 16 if any(instruction.on_tensor_cores for instruction in products) else 8
    narrowest = 64 if products[-1].on_tensor_cores else 16
    columns = power_of_two_for(n, narrowest, 128)
    rows, brief = power_of_two_for(m, least, 32), LONG_BLOCK // max(keys * (depth + columns), 1)
    while rows > max(least, brief) and 0 < batches * -(-m // rows) < target.multiprocessors:
        rows //= 2
    keys = power_of_two_for(keys, 64, 128)
    room = min(target.shared_bytes // 2, target.portable_shared_bytes)  # for two blocks at once
    while True:
        schedule = ScoreRowsSchedule(rows, keys, columns, target.copies_asynchronously)
        needed = _Plan.of(attention, schedule, target).shared_bytes(attention.kernel)
        if needed > room and keys > 64:
            keys //= 2
        elif needed > room and rows > least:
            rows //= 2
        elif needed > shared_room(target) and keys > 32 and least == 8:
            keys //= 2
        elif needed > shared_room(target) and columns > max(narrowest, 32):
            columns //= 2
        else:
            return schedule


def check(attention: Attention, target: Gpu, schedule: ScoreRowsSchedule) -> None:
    plan = _Plan.of(attention, schedule, target)
    for product in plan.products:
        is_whole = not product.instruction.on_tensor_cores or schedule.block_rows >= 16
        require(is_whole and product.threads == _THREADS, "its tiles are too small for 4 warps")
    sums = sum(product.registers for product in plan.products) + plan.weighing.registers
    shared = plan.shared_bytes(attention.kernel) + target.shared_bytes - shared_room(target)
    check_resources(target, attention.kernel, schedule.asynchronous, _THREADS, sums, shared)


class Block:
    """Thread r keeps the state of row r, and passes it on through buffers of one number a row."""

    def __init__(
        self,
        origin: Point,
        attention: Attention,
        schedule: ScoreRowsSchedule,
        corner: tuple[Size, Size],
    ) -> None:
        self.origin, self.attention, self.top = origin, attention, corner[0]
        self.b = b = origin.frame.b
        self.kernel, self.rows = origin.frame.kernel, schedule.block_rows
        self.plan = plan = _Plan.of(attention, schedule, gpu_of(b))
        self.length, self.element = self.kernel.extents["$k"], plan.outlet.element
        memory = shared_memory(b, plan.memory_bytes)
        self.tiles = {
            tile: b.alloc(tile.count, tile.element, "scores", "shared")
            for tile in dict.fromkeys(filter(None, (plan.scores, plan.weights)))
        }
        self.weights = self.tiles[plan.weights]
        self.cluster, self.member = b.split(THREAD, cluster=_CLUSTERS, member=LANES)
        self.own = b.let("own", sizes.symbol(THREAD) % self.rows, 0, self.rows - 1)
        self.outer = plan.weighing.warp_tile(b)
        self.place = BlockTile(origin, corner, _THREADS, self.outer, memory)
        self.inner = plan.scoring and plan.scoring.warp_tile(b)
        self.reduced: dict[Op, Buffer] = {}

    def run(self) -> None:
        op = self.attention.outer
        sums = self.online() if op.name == "kernel.attend" else self.in_passes()
        self.plan.outlet.write(self.place, op, sums)

    def per_row(self, name: str, op: Op | None = None) -> Buffer:
        element = op.result.tensor.element if op else self.element
        return self.b.alloc(self.rows, element, name, "shared")

    def publish(self, buffer: Buffer, x: Var) -> None:
        self.b.store(buffer, self.own, x, where=(self.rows - 1 - sizes.symbol(THREAD),))

    def finish_row(self, buffer: Buffer, r: Size, reduction: Reduction, own: Var) -> None:
        self.b.store(buffer, r, across_cluster(reduction, own, self.member), where=(-self.member,))

    def each_row(self) -> Iterator[tuple[Size, Point]]:
        """This cluster's rows, each with its reductions so far."""
        b = self.b
        for step in b.range(self.rows // _CLUSTERS, hint="row"):
            r = step * _CLUSTERS + self.cluster
            row = self.origin.at(m=clamped(b, "row", self.top + r, self.kernel.extents["$m"]))
            row.values.update({op.result: b.load(x, r) for op, x in self.reduced.items()})
            yield r, row

    def each_key(self, count: Size, carry: list[Var]) -> Iterator[Size]:
        return shared_out(self.b, count, self.member, LANES, carry)

    def spans(
        self, start: Size, end: Size, span: int, carry: list[Var]
    ) -> Iterator[tuple[Size, Size]]:
        """(first key, number of keys) of each, with their scores in shared memory."""
        b, product, tile, op = self.b, self.plan.scoring, self.plan.scores, self.attention.inner
        for number in b.range(sizes.ceildiv(end - start, span), carry=carry, hint="keys"):
            first = start + number * span
            count = b.let("count", b.index(sizes.minimum(span, end - first)), 1, span)
            if product and tile and op and self.inner:
                keys, depth = product.right.tile.positions, (0, self.kernel.extents["$d"])
                for part in b.range(sizes.ceildiv(count, keys), hint="part"):
                    corner = self.top, first + part * keys
                    place = replace(self.place, corner=corner, warp=self.inner)
                    sums = product.run(place, depth, op["block"])
                    self.inner.store(self.tiles[tile], tile.moved(part * keys).at, sums)
                barrier(b)
            yield first, count

    def key(self, row: Point, r: Size, first: Size, k: Size) -> Point:
        point, tile = row.at(k=first + k), self.plan.scores
        if tile and self.attention.inner:
            point.values[self.attention.inner.result] = self.b.load(self.tiles[tile], tile.at(r, k))
        return point

    def weigh(self, first: Size, count: Size, skips: bool, onto: list[Var]) -> list[Var]:
        block = self.attention.outer["block"]
        return self.plan.weighing.run(self.place, (first, count), block, self.weights, skips, onto)

    def online(self) -> list[Var]:
        b, attention, at = self.b, self.attention, self.plan.weights.at
        block, mask = attention.outer["block"], attention.mask
        maximum, summing = Reduction(b, "fmax", self.element), Reduction(b, "sum", self.element)
        parts, shifts, factors = map(self.per_row, ("parts", "shifts", "factors"))
        reach = Reach.of(self.origin, attention, self.top, self.rows, self.member)

        def admitted(point: Point) -> Var:
            return b.constant(1, I1) if mask is None else point[mask]

        state = [maximum.identity(1), *[summing.identity(1)] * (1 + self.outer.count)]
        for first, count in self.spans(reach.start // block * block, reach.end, block, state):
            peak, total, *sums = state
            for r, row in self.each_row():
                own = [maximum.identity(1)]
                for k in self.each_key(count, own):
                    point = self.key(row, r, first, k)
                    score = b.select(admitted(point), point[attention.weights], -math.inf)
                    b.store(self.weights, at(r, k), score)
                    own[0] = maximum.join(own[0], score)
                self.finish_row(parts, r, maximum, own[0])
            barrier(b)
            peak, shift, factor = advance(peak, b.load(parts, self.own))
            self.publish(shifts, shift)
            self.publish(factors, factor)
            barrier(b)
            for r, row in self.each_row():
                own, shift = [summing.identity(1)], b.load(shifts, r)
                for k in self.each_key(count, own):
                    weight = exp_of_nonpositive(b.load(self.weights, at(r, k)) - shift)
                    marked = b.select(admitted(row.at(k=first + k)), weight, _EXCLUDED)
                    b.store(self.weights, at(r, k), marked)
                    own[0] += weight
                self.finish_row(parts, r, summing, own[0])
            chains = self.weigh(first, count, mask is not None, [])
            total = total * factor + b.load(parts, self.own)
            scales = self.for_each_sum(factors)
            sums = [s * f + c for s, f, c in zip(sums, scales, chains, strict=True)]
            state[:] = [peak, total, *sums]
            barrier(b)
        for point in first_in_row(self.place, self.own, sizes.symbol(THREAD) // self.rows):
            attention.write_statistics(point, *state[:2])
        self.publish(parts, state[1])
        barrier(b)
        pairs = zip(state[2:], self.for_each_sum(parts), strict=True)
        return [normalized(x, total, self.length, attention.outer) for x, total in pairs]

    def for_each_sum(self, buffer: Buffer) -> list[Var]:
        """The number of the row that each of this thread's sums is in."""
        rows = [self.b.load(buffer, row) for row in self.outer.rows]
        return [x for x in rows for _ in range(self.outer.columns.count)]

    def in_passes(self) -> list[Var]:
        b, weights, product = self.b, self.plan.weights, self.plan.weighing
        for op in (op for op in self.kernel.sums if op.name == "kernel.reduce"):
            reduction, results = Reduction.of(b, op, self.length), self.per_row("reduced", op)
            self.publish(results, reduction.over_blocks(partial(self.reduce, op, reduction)))
            self.reduced[op] = results
            barrier(b)
        is_one_chain, slab = product.instruction.on_tensor_cores, product.right.tile.depth
        block = weights.depth if is_one_chain else self.attention.outer["block"]
        # -0 is the one number that adding leaves everything as it is. No chain at all gives +0.
        nothing = b.select(b.holds(-self.length), b.constant(0, self.element), -0.0)
        sums = [b.constant(0, self.element) if is_one_chain else nothing] * self.outer.count
        for first, count in self.spans(0, self.length, block, sums):
            for r, row in self.each_row():
                for k in self.each_key(sizes.round_up(count, slab) if is_one_chain else count, []):
                    weight = [b.constant(0, self.element)]
                    for _ in b.when(count - 1 - k, carry=weight):
                        weight[0] = self.key(row, r, first, k)[self.attention.weights]
                    b.store(self.weights, weights.at(r, k), weight[0].convert(weights.element))
            chains = self.weigh(first, count, False, sums if is_one_chain else [])
            sums[:] = chains if is_one_chain else [s + c for s, c in zip(sums, chains, strict=True)]
        return sums

    def reduce(self, op: Op, reduction: Reduction, start: Size, count: Size) -> Var:
        """One block of a reduction, for the row whose state this thread keeps."""
        b, parts = self.b, self.per_row("parts", op)
        lanes = b.alloc(self.rows * LANES, reduction.element, "lanes", "shared")
        for r, _ in self.each_row():
            b.store(lanes, r * LANES + self.member, reduction.identity(1))
        for first, filled in self.spans(start, start + count, self.plan.weights.depth, []):
            for r, row in self.each_row():
                own = [b.load(lanes, r * LANES + self.member)]
                for k in self.each_key(filled, own):
                    own[0] = reduction.join(own[0], self.key(row, r, first, k)[op.operands[0]])
                b.store(lanes, r * LANES + self.member, own[0])
        barrier(b)
        for r, _ in self.each_row():
            self.finish_row(parts, r, reduction, b.load(lanes, r * LANES + self.member))
        barrier(b)
        return b.load(parts, self.own)
