"""Kernels with reductions. A team takes each row, and a cluster's threads are its lanes.

A row of up to one chunk stays in shared memory between its passes, so it is read only once. Where
neighbouring rows are contiguous instead, they are columns, and a block takes a strip of them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.kernel import Kernel, Values
from tensmith.kernel.fixed_order import (
    UNROLLED_LENGTH,
    Reduction,
    compute_serially,
    write_totals,
)
from tensmith.kernel.gpu.threads import across_cluster, barrier, gpu_of, view
from tensmith.kernel.gpu.vector_access import access_lanes, cycles_of
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import Grid, Recipe, require
from tensmith.loop.builder import Buffer, Var
from tensmith.recipes.general.gpu import unless_short
from tensmith.recipes.general.nest import Nest, lengths_of_row
from tensmith.recipes.general.staged import where_rows_fit
from tensmith.recipes.general.versions import either
from tensmith.recipes.map.gpu import for_each_element
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import LANES
from tensmith_dialect.sizes import Shape, Size

from .columns import down_columns, tree_bytes
from .teams import LONGEST_CHUNK, SIDE, RowSchedule, Team, check_teams, chunk_for, row_schedule

_READ_CYCLES = 8
_LOADS_IN_FLIGHT = 4


def _is_short(kernel: Kernel) -> bool:
    """Whether a row is one thread's, in registers."""
    length = kernel.count(kernel.summed)
    return isinstance(length, int) and length <= UNROLLED_LENGTH


def _chunk(kernel: Kernel, target: Gpu) -> int:
    if chunk_for(target, 2 * kernel.widest.bytes) == LONGEST_CHUNK:
        return LONGEST_CHUNK
    return chunk_for(target, sum(_kept_bytes(kernel)))


def _kept_bytes(kernel: Kernel) -> list[int]:
    """Each of a row's buffers is as wide as the widest value that a pass may keep in it."""
    kernel, widths = kernel.regroup(r=kernel.row_axes(), k=kernel.summed), [1, 0]
    for each in (*_passes(kernel, True), *_passes(kernel, False)):
        for value, buffer in each.after.items():
            widths[buffer] = max(widths[buffer], value.tensor.element.bytes)
    return widths


def _default_schedule(kernel: Kernel, target: Gpu) -> RowSchedule:
    length, kept = kernel.count(kernel.summed), max(_kept_bytes(kernel))
    schedule = row_schedule(kernel, target, _chunk(kernel, target), kept, length)
    if not schedule.across_rows or _is_short(kernel):
        return schedule
    kernel, side = kernel.regroup(r=kernel.row_axes(), k=kernel.summed), schedule.threads // LANES
    lanes = access_lanes(kernel, "$r") if side == SIDE else 1
    while lanes > 1 and sizes.limit(_spare_rows(kernel, target, side * lanes)) < 0:
        lanes //= 2
    return replace(schedule, lanes=lanes)


def _spare_rows(kernel: Kernel, target: Gpu, each: int) -> Size:
    """Not negative if every multiprocessor gets a block, with so many rows in each."""
    return kernel.extents["$r"] - target.multiprocessors * each


def _check(kernel: Kernel, target: Gpu, schedule: RowSchedule) -> None:
    check_teams(schedule, target, _chunk(kernel, target), kernel.count(kernel.summed))
    is_small = not schedule.across_rows or schedule.threads * schedule.lanes <= LONGEST_CHUNK // 2
    require(is_small, f"across rows, threads times lanes is at most {LONGEST_CHUNK // 2}")


def _lower(frame: Frame, schedule: RowSchedule) -> Grid:
    kernel, in_rows = frame.kernel, partial(_in_rows, frame, schedule)
    length, rows = kernel.count(kernel.summed), kernel.count(kernel.row_axes())
    if isinstance(length, int) or schedule.across_rows or kernel.writes_summed_axes:
        return in_rows()
    taken = _chunk(kernel, gpu_of(frame.b)) * sum(_kept_bytes(kernel))
    return unless_short(frame, lengths_of_row(kernel), rows, schedule.threads, in_rows, taken)


def _in_rows(frame: Frame, schedule: RowSchedule) -> Grid:
    kernel, rows, summed = frame.kernel, frame.kernel.row_axes(), frame.kernel.summed
    if not schedule.across_rows:
        chunk, frame = _chunk(kernel, gpu_of(frame.b)), frame.regroup(r=rows, k=summed)
        team, grid = Team.of(frame.b, schedule, chunk, *frame.kernel.extents.values())
        _Row(team, frame.at(r=team.row)).run()
        return grid
    if _is_short(kernel):
        grouped, taken = frame.regroup(i=rows, k=summed), 0
        in_place = partial(for_each_element, grouped, schedule, compute_serially)
    else:
        in_place = partial(_in_strips, frame.regroup(r=rows, k=summed), schedule)
        taken = tree_bytes(kernel, schedule, gpu_of(frame.b)) * min(schedule.lanes, 2)
    if not sizes.at_most(kernel.count(summed), LANES):
        return in_place()
    return where_rows_fit(frame, Nest(kernel, keeps=False), schedule.threads, in_place, taken=taken)


def _in_strips(frame: Frame, schedule: RowSchedule) -> Grid:
    spare = _spare_rows(frame.kernel, gpu_of(frame.b), schedule.threads // LANES * schedule.lanes)
    in_vectors = partial(down_columns, frame, schedule)
    if isinstance(spare, int) or schedule.lanes == 1:
        return in_vectors()
    one_by_one = partial(down_columns, frame, replace(schedule, lanes=1))
    return either(frame.b, [spare], in_vectors, one_by_one)


@dataclass(frozen=True)
class _Pass:
    """A reduction, and the value in shared memory from which its terms cheaply follow."""

    op: Op
    staged: Value
    before: Mapping[Value, int]  # what earlier passes have kept, and in which of two buffers
    after: Mapping[Value, int]


def _passes(kernel: Kernel, keeps: bool) -> list[_Pass]:
    def moving(value: Value, known: Collection[Value]) -> list[Op]:
        return [op for op in kernel.cone(value, known) if "$k" in kernel.depends[op]]

    def follows(term: Value, source: Value) -> bool:
        return all(op.name != "kernel.read" and op_cycles(op) == 1 for op in moving(term, [source]))

    def cost(values: Iterable[Value], *known: Value) -> int:
        ops = (op for value in values for op in moving(value, known))
        return sum(_READ_CYCLES if op.name == "kernel.read" else op_cycles(op) for op in ops)

    passes, kept = [], dict[Value, int]()
    for at, op in enumerate(kernel.sums):
        term, later = (
            op.operands[0],
            [*(x.operands[0] for x in kernel.sums[at + 1 :]), *kernel.written],
        )
        if not keeps:
            passes.append(_Pass(op, term, {}, {term: 0}))
            continue
        if staged := next((value for value in kept if follows(term, value)), None):
            passes.append(_Pass(op, staged, kept, kept))
            continue
        sources = [x.result for x in moving(term, kept) if x.results and follows(term, x.result)]
        staged = min([term, *sources[::-1]], key=partial(cost, later))
        useful = [x for x in kept if cost(later, staged, x) < cost(later, staged)][-1:]
        after = {value: kept[value] for value in useful}
        after[staged] = 1 - kept[useful[0]] if useful else min(kept.values(), default=0)
        # In place, a thread overwrites only its own elements if they are as wide as the old ones.
        width = staged.tensor.element.bytes
        before = {
            value: buffer
            for value, buffer in kept.items()
            if buffer != after[staged] or value.tensor.element.bytes == width
        }
        passes.append(_Pass(op, staged, before, kept := after))
    return passes


class _Row:
    def __init__(self, team: Team, row: Point) -> None:
        self.team, self.row, self.b = team, row, team.b
        self.kernel = kernel = row.frame.kernel
        self.length = kernel.extents["$k"]
        blocks = [op["block"] for op in kernel.sums]
        self.spare = min(team.chunk, *blocks) - self.length  # not negative if the row can be kept
        self.keeps = 1 not in blocks and not self.b.ranges.nonnegative(-1 - self.spare)
        self.passes = _passes(kernel, self.keeps)
        self.buffers: dict[tuple[Value, int], Buffer] = {}
        places = list(dict.fromkeys(place for each in self.passes for place in each.after.items()))
        for number in sorted({buffer for _, buffer in places}):
            elements = {x: x.tensor.element for x, buffer in places if buffer == number}
            memory = team.allocate(max(elements.values(), key=lambda e: e.bytes), "row")
            for value, element in elements.items():
                typed = memory if element is memory.element else None
                self.buffers[value, number] = typed or view(self.b, memory, team.room, element)

    def run(self) -> None:
        b, team = self.b, self.team
        for each in self.passes:
            self.row.values[each.op.result] = self.reduce(each)
        if not self.kernel.writes_summed_axes:
            for _ in b.when(team.exists, -team.member):
                self.row.at(k=0).write()
            return
        for _ in b.when(team.exists, -team.member) if self.kernel.row_writes else ():
            write_totals(self.row)
        kept = self.passes[-1].after if self.keeps else {}
        for _ in b.when(team.exists):
            for k, tail in team.vectors(self.length):
                self.recalled(kept, self.kernel.written, 0, k, tail).write()

    def recalled(
        self, kept: Mapping[Value, int], wanted: Values, start: Size, k: Size, tail: Shape
    ) -> Point:
        """A vector with the kept values that `wanted` needs. A longer row computes them again."""
        b, lanes = self.b, self.team.lanes
        point = self.row.at(k=start + k).vector(lanes, () if self.is_vectorized else tail)
        used = self.kernel.used_by(wanted, kept)
        needed, found = [value for value in kept if value in used], list[Var]()
        for fits in b.branch(b.holds(self.spare), found) if needed else ():
            anew = point.at()
            found[:] = [
                b.load(self.buffers[x, kept[x]], self.team.slot(k), lanes)
                if fits
                else anew[x].widened(lanes)
                for x in needed
            ]
        point.values.update(zip(needed, found, strict=True))
        return point

    @property
    def is_vectorized(self) -> bool:
        counts = (self.length, *(op["block"] for op in self.kernel.sums))
        return all(count % self.team.lanes == 0 for count in counts)

    def stage(self, each: _Pass, buffer: Buffer, start: Size, count: Size) -> None:
        value, b = each.staged, self.b
        kept = {} if value in each.before else each.before
        cone = self.kernel.cone(value)
        reads = sum(op.name == "kernel.read" and "$k" in self.kernel.depends[op] for op in cone)
        is_light = not each.before and reads and cycles_of(cone) <= _READ_CYCLES

        def compute(k: Size, tail: Shape) -> Var:
            x = self.recalled(kept, value, start, k, tail)[value]
            if each.op["block"] == 1:  # as a block, which starts from the identity
                reduction = Reduction.of(b, each.op, 1)
                return reduction.join(reduction.identity(1), x)
            return x

        for _ in b.when(*[-1 - self.spare] * (value in each.before)):
            self.team.fill(buffer, count, compute, -(-_LOADS_IN_FLIGHT // reads) if is_light else 1)
            barrier(b)

    def reduce(self, each: _Pass) -> Var:
        b, team = self.b, self.team
        buffer = self.buffers[each.staged, each.after[each.staged]]
        reduction = Reduction.of(b, each.op, self.length)

        def term(start: Size, k: Size) -> Var:
            point = self.row.at(k=start + k)
            point.values[each.staged] = b.load(buffer, team.slot(k))
            return point[each.op.operands[0]]

        def in_lanes(start: Size, count: Size) -> Var:
            total = [reduction.identity(1)]
            for first, filled in team.chunks(count, total):
                self.stage(each, buffer, start + first, filled)
                total[0] = team.chain(reduction, total[0], filled, partial(term, start + first))
                barrier(b)
            return across_cluster(reduction, total[0], team.in_cluster)

        def in_pairs(start: Size, count: Size) -> Var:
            self.stage(each, buffer, start, count)
            total = team.pair_off(reduction, buffer, count)(count)
            barrier(b)
            return total

        if reduction.block == 1:
            return replace(reduction, block=team.chunk).over_blocks(in_pairs)
        return reduction.over_blocks(in_lanes)


RECIPE = Recipe(_default_schedule, _lower, _check)
