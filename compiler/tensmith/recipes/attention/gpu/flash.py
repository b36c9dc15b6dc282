"""Online softmax on tensor cores, with the scores in registers from first to last.

Each warp owns some queries. For a block of keys its scores come out of `mma` with two or four
threads to a row, so a row's maximum takes as few exchanges. The sums are laid out just as a
fragment of A is, so the weights go into the second product where they stand. The values load
while the scores are computed, and the next keys while the values are weighed.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, cycle

from tensmith.kernel.gpu.threads import barrier, clamped, exchange, view
from tensmith.kernel.gpu.vector_access import unpacked
from tensmith.kernel.point import Point
from tensmith.kernel.recipe import require
from tensmith.loop.builder import Buffer, Var, lane, packed
from tensmith.recipes.attention.online import Attention, normalized
from tensmith.recipes.contraction.gpu.block_product import (
    BlockTile,
    Product,
    commit_copies,
    shared_memory,
    wait_for_copies,
)
from tensmith.recipes.contraction.gpu.nvidia_tile import tile_for
from tensmith.recipes.contraction.gpu.outlet import Outlet
from tensmith.recipes.contraction.gpu.resources import check_resources, instruction_of
from tensmith.recipes.contraction.gpu.tiles import GuardedPoint, Operand, Staging, Tile
from tensmith.recipes.contraction.gpu.warp_tile import warp_threads
from tensmith.targets import Gpu
from tensmith.targets.matrix_instructions import KEY_BLOCK
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.fragments import NVIDIA
from tensmith_dialect.ops.loop import THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I32

from .excluded_values import ExcludedValues
from .reach import Reach
from .statistics import first_in_row

_LOG2_E = 1 / math.log(2)
_MOST_COLUMNS, _DEEPEST_RESIDENT = 128, 256
# Without `ldmatrix` each element of a fragment takes a register as it is loaded. Beside those,
# Clang spills with more sums than this on RDNA 3 and 4.
_MOST_SUMS_BESIDE_ELEMENTS = 80


@dataclass(frozen=True)
class FlashSchedule:
    warps: int
    warp_rows: int
    block_columns: int  # of the values; further ones go to other blocks
    resident: bool  # whether the queries stay in shared memory, and keys come in their whole depth
    asynchronous: bool = False

    def __post_init__(self) -> None:
        require(self.warps in (1, 2, 4, 8), "warps is 1, 2, 4 or 8")
        require(self.warp_rows in (16, 32), "warp_rows is 16 or 32")
        fits = 0 < self.block_columns <= _MOST_COLUMNS and self.block_columns % 16 == 0
        require(fits, f"block_columns is a multiple of 16 up to {_MOST_COLUMNS}")

    @property
    def block_rows(self) -> int:
        return self.warps * self.warp_rows


@dataclass(frozen=True)
class _Plan:
    scoring: Product | None
    values: Operand
    outlet: Outlet

    @staticmethod
    def of(attention: Attention, schedule: FlashSchedule) -> _Plan:
        rows, columns = schedule.block_rows, schedule.block_columns
        kernel, scoring = attention.kernel, None
        if attention.inner and attention.queries and attention.keys:
            inner, depth = instruction_of(attention.inner), kernel.extents["$d"]
            unit = 32 // inner.operand.bytes
            slab = sizes.limit(sizes.round_up(depth, unit)) if schedule.resident else 2 * unit
            scoring = Product(
                inner,
                Operand.of(kernel, attention.queries, inner, m=rows, d=max(slab, 8)),
                Operand.of(kernel, attention.keys, inner, k=KEY_BLOCK, d=max(slab, 8)),
                (schedule.warp_rows, KEY_BLOCK),
                1 if schedule.resident else 2,
                schedule.asynchronous,
            )
        outer = instruction_of(attention.outer)
        lies = False if outer.format == "tf32" else None  # `NvidiaTile._of_sums` says why
        values = Operand.of(kernel, attention.values, outer, lies, n=columns, k=KEY_BLOCK)
        values = replace(values, tile=replace(values.tile, by_words=False))
        room = scoring.bytes if scoring else 0
        return _Plan(scoring, values, Outlet.within(room, F32, rows, columns, schedule.warp_rows))

    @property
    def memory_bytes(self) -> int:
        return max(self.scoring.bytes if self.scoring else 0, self.outlet.bytes)

    @property
    def shared_bytes(self) -> int:
        return self.memory_bytes + self.values.tile.bytes + 16


def _may_be_resident(attention: Attention) -> bool:
    depth, inner = attention.kernel.extents["$d"], attention.inner
    is_known = isinstance(depth, int) and 0 < depth <= _DEEPEST_RESIDENT
    return is_known and inner is not None and instruction_of(inner).on_tensor_cores


def default_schedule(attention: Attention, target: Gpu) -> FlashSchedule:
    """32 rows to a warp would halve the reads of shared memory, but may spill under a mask. Where
    a strip of the values is too much for a block, there are narrower ones."""
    n = sizes.limit(attention.kernel.extents["$n"])
    for most in (_MOST_COLUMNS, 64, 32, 16):
        strips = max(-(-n // most), 1)
        columns, resident = max(-(-n // (16 * strips)), 1) * 16, _may_be_resident(attention)
        schedule = FlashSchedule(4, 16, columns, resident, target.copies_asynchronously)
        needed = _Plan.of(attention, schedule).shared_bytes
        schedule = replace(schedule, resident=resident and needed <= target.portable_shared_bytes)
        if target.matrix_unit == NVIDIA or _sums(attention, schedule) <= _MOST_SUMS_BESIDE_ELEMENTS:
            with contextlib.suppress(CompileError):
                check(attention, target, schedule)
                break
    return schedule


def _threads(attention: Attention, schedule: FlashSchedule) -> int:
    return schedule.warps * warp_threads(instruction_of(attention.outer))


def _sums(attention: Attention, schedule: FlashSchedule) -> int:
    """Of each thread."""
    count = schedule.block_rows * (KEY_BLOCK + schedule.block_columns)
    return count // _threads(attention, schedule)


def check(attention: Attention, target: Gpu, schedule: FlashSchedule) -> None:
    if attention.outer["block"] != KEY_BLOCK:
        raise CompileError(f"on tensor cores, kernel.attend has blocks of {KEY_BLOCK} keys")
    require(
        not schedule.resident or _may_be_resident(attention),
        f"resident needs scores on tensor cores, of a fixed depth up to {_DEEPEST_RESIDENT}",
    )
    shared, threads = _Plan.of(attention, schedule).shared_bytes, _threads(attention, schedule)
    sums = _sums(attention, schedule)
    check_resources(target, attention.kernel, schedule.asynchronous, threads, sums, shared)


class Block:
    def __init__(
        self,
        origin: Point,
        attention: Attention,
        schedule: FlashSchedule,
        corner: tuple[Size, Size],
    ) -> None:
        self.b, self.is_resident = origin.frame.b, schedule.resident
        self.attention, self.plan = attention, _Plan.of(attention, schedule)
        self.instruction, self.copies = instruction_of(attention.outer), schedule.asynchronous
        _, m, _, self.length, self.depth = attention.kernel.extents.values()
        b, height, instruction = self.b, schedule.warp_rows, self.instruction
        warp, member = b.split(THREAD, warp=schedule.warps, member=warp_threads(instruction))
        self.scores, self.sums = (
            tile_for(instruction).of(b, instruction, (warp * height, 0), (height, width), member)
            for width in (KEY_BLOCK, schedule.block_columns)
        )
        self.rows = [origin.at(m=clamped(b, "row", corner[0] + r, m)) for r in self.sums.rows]
        self.reach = Reach.of(origin, attention, corner[0], schedule.block_rows, member)
        memory = shared_memory(b, self.plan.memory_bytes)
        self.place = BlockTile(origin, corner, _threads(attention, schedule), self.sums, memory)
        self.keys: tuple[Staging, Tile] | None = None  # where the queries are resident

    def run(self) -> None:
        b, reach, tile, count = self.b, self.reach, self.plan.values.tile, len(self.rows)
        values = self.staging(
            self.plan.values, b.alloc(tile.count, tile.element, "values", "shared")
        )
        excluded = ExcludedValues(self.attention, values, (reach.start, reach.end))
        start, zero = reach.start // KEY_BLOCK, b.constant(0, F32)
        self.fetch_queries()
        self.fetch_keys(start * KEY_BLOCK)()
        state = [*[zero.like(-math.inf)] * count, *[zero] * (count + self.sums.count)]
        for number in b.range(sizes.ceildiv(reach.end, KEY_BLOCK), start, carry=state, hint="keys"):
            first = number * KEY_BLOCK
            wait_for_copies(b, self.copies)
            barrier(b)
            finish_values = values.start(tile, self.place.corner[1], first, reach.end)
            commit_copies(b, self.copies)
            products = self.products(first)
            finish_values()
            wait_for_copies(b, self.copies)
            excluded.clear()
            barrier(b)
            finish_keys = self.fetch_keys(first + KEY_BLOCK)
            weights = self.scores.by_rows(self.softmax(self.scored(first, products), state))
            sums = state[2 * count :]
            self.sums.add_matrices(self.instruction, weights, (values.buffer, tile), sums)
            state[2 * count :] = sums
            finish_keys()
        wait_for_copies(b, self.copies)
        barrier(b)
        results, op = [], self.attention.outer
        for at, (r, row) in enumerate(
            zip(self.sums.rows, self.sums.by_rows(state[2 * count :]), strict=True)
        ):
            total = state[count + at]
            for mask in self.sums.row_masks:
                total += exchange(total, mask)
            for point in first_in_row(self.place, r, self.sums.columns.first):
                self.attention.write_statistics(point, state[at], total)
            results += [normalized(x, total, self.length, op, excluded.zero) for x in row]
        self.plan.outlet.write(self.place, op, results, excluded.restore)

    def staging(self, operand: Operand, buffer: Buffer) -> Staging:
        return Staging(self.place.origin, operand, buffer, self.place.threads, self.copies)

    def fetch_queries(self) -> None:
        if (product := self.plan.scoring) and self.is_resident:
            (queries, keys), (first, second) = product.staged, product.tiles
            both = view(self.b, self.place.memory, first.count + second.count, first.element)
            self.staging(queries, both).start(first, self.place.corner[0], 0, self.depth)()
            self.keys = self.staging(keys, both), second.moved(first.count)

    def fetch_keys(self, first: Size) -> Callable[[], None]:
        if self.keys is None:
            return lambda: None
        staging, tile = self.keys
        finish = staging.start(tile, first, 0, self.depth, self.reach.end)
        commit_copies(self.b, self.copies)
        return finish

    def products(self, first: Size) -> list[Var]:
        """Of the queries and a block of keys, or nothing where the scores come from elsewhere."""
        product, inner = self.plan.scoring, self.attention.inner
        if product is None or inner is None:
            return []
        if self.keys is None:
            place = replace(self.place, corner=(self.place.corner[0], first), warp=self.scores)
            return product.run(place, (0, self.depth), inner["block"])
        (staging, keys), sums = self.keys, [self.b.constant(0, F32)] * self.scores.count
        operands = (staging.buffer, product.tiles[0]), (staging.buffer, keys)
        self.scores.add_matrices(product.instruction, *operands, sums)
        return sums

    def scored(self, first: Size, products: Sequence[Var]) -> list[Var]:
        """The scores of a block of keys, with -inf for each that is excluded or past the end.

        A thread's two neighbouring keys go as one vector, so that a bias comes in whole sectors.
        """
        b, attention, reach = self.b, self.attention, self.reach
        has_tail = self.length % KEY_BLOCK != 0
        columns = [k + lane for k in [*self.scores.columns][::2]]
        points = [
            GuardedPoint.of(
                row.at(k=first + k).vector(2), *[self.length - 1 - first - k] * has_tail
            )
            for row in self.rows
            for k in columns
        ]
        for at, point in enumerate(points):
            if attention.inner:
                point.values[attention.inner.result] = packed(products[2 * at : 2 * at + 2])
        scores = [x for point in points for x in unpacked(point[attention.weights].widened(2))]
        if not has_tail and attention.mask is None:
            return scores

        def admitted(point: Point, k: Size) -> list[Var]:
            left = b.index(sizes.minimum(self.length - first, KEY_BLOCK), I32)
            tests = [b.index(k, I32, 2) < left] * has_tail
            tests += [point.at()[attention.mask]] if attention.mask else []
            return unpacked(reduce(lambda x, y: x & y, tests).widened(2))

        is_sure = b.holds(first - reach.sure_start, reach.sure_end - first - KEY_BLOCK)
        for sure in b.branch(is_sure, scores):
            if not sure:
                tests = chain.from_iterable(map(admitted, points, cycle(columns)))
                scores[:] = [
                    b.select(test, x, -math.inf) for test, x in zip(tests, scores, strict=True)
                ]
        return scores

    def softmax(self, scores: Sequence[Var], state: list[Var]) -> list[Var]:
        """The weights. `state` has the maxima, this thread's parts of the totals, and the sums."""
        b, count, weights, sums = self.b, len(self.rows), list[Var](), list[Var]()

        def exp(x: Var) -> Var:
            return b.pure("exp2", [x * _LOG2_E], F32)

        def greater(x: Var, y: Var) -> Var:  # a NaN reaches the result through its weight anyway
            is_one_instruction = self.instruction.capability >= 80
            return b.apply("max", x, y) if is_one_instruction else b.select(y > x, y, x)

        rows = zip(self.scores.by_rows(scores), self.sums.by_rows(state[2 * count :]), strict=True)
        for at, (row, weighted) in enumerate(rows):
            peak = reduce(greater, row, state[at])
            for mask in self.sums.row_masks:
                peak = greater(peak, exchange(peak, mask))
            shift = b.select(peak.eq(-math.inf), 0, peak)  # -inf less -inf would be NaN
            factor, own = exp(state[at] - shift), [exp(score - shift) for score in row]
            state[at], state[count + at] = peak, sum(own, state[count + at] * factor)
            weights += own
            sums += [x * factor for x in weighted]
        state[2 * count :] = sums
        return weights
