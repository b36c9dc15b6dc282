"""Online softmax for a block of queries. `recipes/attention/online.py` has its mathematics."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import replace

from tensmith.analysis.masks import Support, admitted_range, support_of
from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span, vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.fixed_order import Reduction
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var, lane
from tensmith.loop.math.exponential import coarse_exp_of_nonpositive, exp_of_nonpositive
from tensmith.recipes.attention.online import advance, normalized
from tensmith.recipes.contraction.cpu.operands import as_run, runs_in
from tensmith.recipes.contraction.cpu.register_tile import add_products
from tensmith.targets.dot_instructions import in_one_row
from tensmith_dialect import sizes
from tensmith_dialect.numerics import LANES
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import BF16, I1, I32, I64, with_lanes

from .query_block import QueryBlock

# Online softmax takes a task's rows this many tiles at a time. Their scores then stay in the cache,
# and a causal mask wastes only a small triangle.
PART_TILES = 8


def _in_bf16(weight: Var) -> Var:
    """Ties go up, which is as near and takes one addition. The row's total keeps any NaN."""
    b, count = weight.b, 2 * weight.lanes
    halves = b.pure("bitcast", [weight.bitcast(I32) + 0x8000], with_lanes(BF16, count))
    return b.shuffle(halves, halves, range(1, count, 2))


class OnlineSoftmax:
    def __init__(self, task: QueryBlock) -> None:
        self.task, self.b, self.mask = task, task.b, task.attention.mask
        self.element, self.lanes = task.sums.buffer.element, task.tile.lanes
        height = task.rows.most + self.lanes
        # One number for each query.
        self.peaks, self.totals, self.shifts, self.factors = (
            Matrix.allocate(self.b, 1, height, self.element, name)
            for name in ("peaks", "totals", "shifts", "factors")
        )

    def run(self) -> None:
        task, b, length = self.task, self.b, self.task.extent("k")
        if self.mask is None:
            self.all_blocks(b.constant(0, I1))
        else:
            # An excluded key weighs 0, but 0 times a value that is not finite is NaN. That shows in
            # the sums, and the task then runs again, leaving such keys out one by one.
            careful = [b.constant(0, I1)]
            for again in b.repeat(careful):
                self.all_blocks(careful[0])
                is_nan = self.any_of(
                    task.rows.count,
                    task.columns.count,
                    lambda r, c, _: (x := task.sums.load(r, c, self.lanes)).ne(x),
                )
                careful[0] = is_nan & ~careful[0]
                again(careful[0])

        def finish(row: Size, sums: Var) -> Var:
            return normalized(sums, self.totals.load(0, row), length, task.attention.outer)

        replace(task.epilogue, finish=finish).write_block(task.sums)
        for row in b.range(task.rows.count, hint="row") if task.kernel.statistics else ():
            point = task.origin.at(m=task.rows.start + row)
            task.attention.write_statistics(
                point, self.peaks.load(0, row), self.totals.load(0, row)
            )

    def any_of(self, rows: Size, columns: Size, test: Callable[[Size, Size, Shape], Var]) -> Var:
        """Whether `test(row, first column, tail)` holds anywhere in a rectangle."""
        b, found = self.b, [self.b.constant(0, I1, self.lanes)]
        for row in b.range(rows, carry=found, hint="row"):
            for column, tail in vectors(b, columns, self.lanes, carry=found):
                found[0] |= test(row, column, tail) & b.holds(*tail, lanes=self.lanes)
        return b.any(found[0])

    def all_blocks(self, careful: Var) -> None:
        task, b, lanes = self.task, self.b, self.lanes
        for at in b.range(sizes.ceildiv(task.rows.count, lanes), hint="v"):
            self.peaks.store(0, at * lanes, b.constant(-math.inf, self.element), lanes)
            self.totals.store(0, at * lanes, b.constant(0, self.element), lanes)
        task.sums.clear(task.rows.count, task.columns.most, lanes)
        length, block = task.extent("k"), task.attention.outer["block"]
        for number in b.range(sizes.ceildiv(length, block), hint="keys"):
            count = block_of(b, "keys", length, block, number, LANES)
            keys = self.live(Span("k", number * block, count, block))
            for _ in b.when(keys.count - 1):
                packed, tall = task.pack(keys), PART_TILES * task.tile.rows
                for at in b.range(sizes.ceildiv(task.rows.count, tall), hint="part"):
                    part = self.part(packed, at, tall)
                    own = part.live(keys)
                    for _ in b.when(own.count - 1):
                        part.absorb(own, careful)

    def part(self, task: QueryBlock, number: Size, most: int) -> OnlineSoftmax:
        """The same state, seen from some of the task's rows."""
        first, count = number * most, block_of(self.b, "part", task.rows.count, most, number)
        part, rows = copy.copy(self), Span("m", task.rows.start + first, count, most)
        part.task = replace(task, rows=rows, sums=task.sums.moved(first, 0))
        part.peaks, part.totals = self.peaks.moved(0, first), self.totals.moved(0, first)
        return part

    def absorb(self, keys: Span, careful: Var) -> None:
        self.task.score(keys, self.task.scores)
        self.find_peaks(keys)
        b, needed = self.b, [self.exponentiate(keys)]
        # An additive mask leaves zeros too. They can be skipped only over finite values.
        for weighs_something in b.branch(needed[0], needed):
            needed[0] = needed[0] if weighs_something else self.has_odd_value(keys)
        for wanted in b.branch(needed[0]):
            for slowly in b.branch(careful) if wanted else ():
                if slowly:
                    self.weigh_included(keys)
                else:
                    self.task.weigh(keys, adds=True)

    def point(self, row: Size, keys: Span, k: Size, tail: Shape) -> Point:
        point = self.task.origin.at(m=self.task.rows.start + row, k=keys.start + k + lane)
        return point.vector(LANES, tail)

    def live(self, keys: Span) -> Span:
        """The block, cut after the last run of 32 keys in which the mask admits any."""
        if (mask := self.mask) is None:
            return keys
        support = support_of(self.task.kernel, mask, "$k")
        if not support.says_nothing:
            keys = self.cut(keys, self.reach(support, keys))
            if support.exact:
                return keys
        b, runs = self.b, [self.b.constant(0, I64)]
        for k, tail in vectors(b, keys.count, LANES, carry=runs):
            seen = [b.constant(0, I1, LANES)]
            for row in b.range(self.task.rows.count, carry=seen, hint="row"):
                seen[0] |= self.point(row, keys, k, tail)[mask]
            runs[0] = b.select(
                b.any(seen[0] & b.holds(*tail, lanes=LANES)), b.index(k // LANES + 1), runs[0]
            )
        return self.cut(keys, runs[0])

    def reach(self, support: Support, keys: Span) -> Var:
        """The runs of keys after which the mask admits nothing, from its conditions alone."""
        b, rows, furthest = self.b, self.task.rows, [self.b.constant(0, I64)]
        for row in b.range(rows.count, carry=furthest, hint="row"):
            here = self.task.origin.at(m=rows.start + row)
            first, second, last = (here.at(k=keys.start + k).names for k in (0, 1, keys.count - 1))
            end = b.constant(0, I64)
            for conditions in support.alternatives:
                start, stop, steady = admitted_range(conditions, first, second, keys.count)
                further = b.apply("max", end, b.index(stop))
                end = b.select(b.holds(*steady, stop - 1 - start), further, end)
            provided = (sizes.substitute(x, at) for x in support.provided for at in (first, last))
            end = b.select(b.holds(*provided), end, b.index(keys.count))
            furthest[0] = b.apply("max", furthest[0], end)
        return (furthest[0] + (LANES - 1)) / LANES

    def cut(self, keys: Span, runs: Var) -> Span:
        b = self.b
        count = LANES * b.let("runs", runs, 0, sizes.ceildiv(keys.most, LANES))
        if sizes.divide(keys.count, LANES)[1] != 0:
            count = b.let("live", sizes.minimum(count, keys.count), 0, keys.most)
        return Span("k", keys.start, count, keys.most)

    def find_peaks(self, keys: Span) -> None:
        """Finishes the scores in place, padded with -inf, and advances each row's maximum."""
        task, b, attention, lanes = self.task, self.b, self.task.attention, self.lanes
        maximum = Reduction(b, "fmax", self.element)
        for row in b.range(task.rows.count, hint="row"):
            peak = [maximum.identity(LANES)]
            for k, tail in vectors(b, keys.count, LANES, carry=peak):
                point = self.point(row, keys, k, tail)
                if attention.inner is not None:
                    point.values[attention.inner.result] = task.scores.load(row, k, LANES)
                score = point[attention.weights]
                tests = [point[self.mask]] if self.mask else []
                for admitted in [*tests, b.holds(*tail, lanes=LANES)] if tail else tests:
                    score = b.select(admitted, score, -math.inf)
                task.scores.store(row, k, score, LANES)
                peak[0] = maximum.join(peak[0], score)
            self.shifts.store(0, row, maximum.across_lanes(peak[0]))
        for at in b.range(sizes.ceildiv(task.rows.count, lanes), hint="v"):
            old = self.peaks.load(0, at * lanes, lanes)
            peaks, shifts, factors = advance(old, self.shifts.load(0, at * lanes, lanes))
            # The lanes past this part's rows are the next part's.
            own = b.holds(task.rows.count - 1 - at * lanes - lane, lanes=lanes)
            self.peaks.store(0, at * lanes, b.select(own, peaks, old))
            self.shifts.store(0, at * lanes, shifts)
            self.factors.store(0, at * lanes, factors)

    def exponentiate(self, keys: Span) -> Var:
        """Turns the scores into weights, and rescales the earlier sums. Whether any is not 0."""
        task, b, lanes = self.task, self.b, self.lanes
        summing, found = Reduction(b, "sum", self.element), [b.constant(0, I1)]
        is_narrow = task.weights.buffer.element is BF16
        exp = coarse_exp_of_nonpositive if is_narrow else exp_of_nonpositive
        for row in b.range(task.rows.count, carry=found, hint="row"):
            shift, factor = self.shifts.load(0, row), self.factors.load(0, row)
            total = [summing.identity(LANES)]
            for at in b.range(sizes.ceildiv(keys.count, LANES), carry=total, hint="v"):
                weight = exp(task.scores.load(row, at * LANES, LANES) - shift)
                task.store_weights(row, at * LANES, _in_bf16(weight) if is_narrow else weight)
                total[0] += weight
            added = summing.across_lanes(total[0])
            self.totals.store(0, row, self.totals.load(0, row) * factor + added)
            found[0] |= added.ne(0)
            for at in b.range(sizes.ceildiv(task.columns.count, lanes), hint="v"):
                earlier = task.sums.load(row, at * lanes, lanes)
                task.sums.store(row, at * lanes, earlier * factor)
        return found[0]

    def value_at(self, keys: Span, k: Size, column: Size, tail: Shape) -> Var:
        point = self.task.origin.at(k=keys.start + k, n=column + lane).vector(self.lanes, tail)
        return point[self.task.attention.values]

    def has_odd_value(self, keys: Span) -> Var:
        return self.any_of(
            keys.count,
            self.task.columns.count,
            lambda k, c, tail: (self.value_at(keys, k, c, tail) * 0).ne(0),
        )

    def weigh_included(self, keys: Span) -> None:
        """The same chains as the register tile's, one vector at a time, without excluded keys."""
        task, b, lanes = self.task, self.b, self.lanes
        instruction, mask = in_one_row(task.tile.instruction), self.mask
        assert mask is not None

        def included(row: Size, k: Size, column: Size, tail: Shape) -> Var:
            admitted = task.origin.at(m=task.rows.start + row, k=keys.start + k)[mask]
            return b.select(admitted, self.value_at(keys, k, column, tail), 0).widened(lanes)

        for row in b.range(task.rows.count, hint="row"):
            for column, tail in vectors(b, task.columns.count, lanes):
                chain = [b.constant(0, self.element, lanes)]
                for k, count in runs_in(b, 0, keys.count, instruction.depth, chain):
                    values = [included(row, k + step, column, tail) for step in range(count)]
                    x, y = task.weights.load(row, k, instruction.depth), as_run(values, instruction)
                    chain[0] = add_products(task.origin.frame, instruction, x, y, chain[0])
                task.sums.store(row, column, task.sums.load(row, column, lanes) + chain[0], lanes)
