"""Any kernel: vectors run along a parallel axis, and all else is loops at each vector.

A task takes a block of rows and columns. Several registers' worth of columns go together, which
gives the core chains that do not wait for each other. Where vectors would mostly gather, several
scalars go together instead, and a long reduction has vectors of its own.

What is costly and needed again is kept in scratch, with its columns side by side: a gathered read
that every row or every step of a sum repeats, or an inner sum that several passes need.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.cost import executions, op_cycles
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import Span
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.fixed_order import UNROLLED_LENGTH
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, check_lanes, power_of_two_for, require
from tensmith.loop.builder import lane
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.kernels.dependences import Axes
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Size
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import DType

from .columns import best_columns, cycles, is_shared, kept_in, shares_columns
from .nest import Index, Nest
from .nested import runner_of
from .scratch import Kept, lines_of, most_lines
from .walk import Walk

# A task that keeps something for all its rows has at least so many. Its columns are as many
# as stay in L1.
_KEPT_ROWS, _KEPT_COLUMNS, _KEPT_ELEMENTS = 64, 512, 4096
_WIDEST = 64


@dataclass(frozen=True)
class GeneralSchedule:
    across_rows: bool  # whether neighbouring lanes take neighbouring points
    lanes: int
    vectors: int  # that go together, or so many scalars
    task_elements: int  # the points of a task, times the steps and terms of each

    def __post_init__(self) -> None:
        check_lanes(self.lanes)
        require(self.vectors in (1, 2, 4, 8), "vectors is 1, 2, 4 or 8")
        require(self.task_elements > 0, "task_elements is positive")
        is_narrow = not self.across_rows or self.lanes * self.vectors <= _WIDEST
        require(is_narrow, f"lanes times vectors is at most {_WIDEST}")


def _main_elements(nest: Nest) -> list[DType]:
    """What fills the vectors: the sums and the carried floats. Beside those, a count, a position or
    a wide result is little work."""
    varying = [op for op in nest.kernel.all_ops if not nest.axes[op].isdisjoint(nest.parallel)]
    state = [x.tensor.element for op in varying if nest.is_nested(op) for x in op.results]
    return [element for element in state if not element.is_integer] or state or [nest.kernel.widest]


def schedule_for(nest: Nest, target: Cpu) -> GeneralSchedule:
    kernel = nest.kernel
    carried = [x.tensor.element for op in kernel.all_ops if op.regions for x in op.results]
    lanes = min(map(target.vectors.lanes, _main_elements(nest)))
    columns = best_columns(nest, lanes)
    length = sizes.limit(kernel.count(columns))
    lanes = power_of_two_for(length, 2, lanes) if columns else lanes
    across = bool(columns) and cycles(nest, columns, lanes) <= cycles(nest, [], lanes)
    looping = [op for op in kernel.sums if not nest.is_unrolled(op)]
    # Each value that a loop carries takes a register, and about one more while it is computed.
    state = max(len(carried), len(looping[:1]) * len(nest.side_by_side({})))
    count = 1 << (max(target.vectors.registers // (2 * state + 2), 1).bit_length() - 1)
    if across:
        is_heavy = any(op_cycles(op) > UNROLLED_LENGTH for op in kernel.all_ops)
        most = power_of_two_for(
            length // lanes, 1, 1 if nest.unrolled and not state else 2 if is_heavy else 4
        )
    else:
        is_chained = kernel.has_control_flow or any(op.name == "kernel.contract" for op in looping)
        most = 8 if is_chained and all(op.name == "kernel.contract" for op in looping) else 1
    return GeneralSchedule(across, lanes, min(count, most), task_elements=32768)


@dataclass(frozen=True)
class _Tasks:
    frame: Frame
    nest: Nest
    schedule: GeneralSchedule

    @cached_property
    def columns(self) -> list[str]:
        return best_columns(self.nest, self.schedule.lanes)

    @cached_property
    def outer(self) -> list[str]:
        return [axis for axis in self.nest.parallel if axis not in self.columns]

    @cached_property
    def rows(self) -> list[str]:
        """The axes that a task's rows count through. What it keeps for them fixes the others."""
        kept = kept_in(self.nest, self.columns, self.schedule.lanes * self.is_across)
        shared = (self.nest.axes[op] for op in kept if is_shared(self.nest, op, self.columns))
        fixed = Axes().union(*shared)
        return [*itertools.takewhile(lambda axis: axis not in fixed, self.outer[::-1])][::-1]

    @property
    def batch(self) -> list[str]:
        return [axis for axis in self.outer if axis not in self.rows]

    @property
    def is_across(self) -> bool:
        return self.schedule.across_rows and bool(self.columns)

    def lower(self) -> Grid:
        b, nest, kernel, schedule = self.frame.b, self.nest, self.nest.kernel, self.schedule
        across = self.is_across
        unit = schedule.vectors * (schedule.lanes if across else 1)
        height, width = kernel.count(self.rows), kernel.count(self.columns)
        points = sizes.maximum(schedule.task_elements // sizes.maximum(self.work(), 1), 1)
        wide, least_rows = unit * sizes.ceildiv(points, unit), 1
        if shares_columns(nest, self.columns, schedule.lanes * across):
            kept = kept_in(nest, self.columns, schedule.lanes * across)
            lines = sizes.maximum(sizes.total(lines_of(nest, op) for op in kept), 1)
            most = sizes.minimum(_KEPT_ELEMENTS // unit // lines, _KEPT_COLUMNS // unit)
            wide, least_rows = unit * sizes.maximum(most, 1), _KEPT_ROWS
        tall = sizes.maximum(points // sizes.maximum(sizes.minimum(width, wide), 1), least_rows)
        tall = tall if self.outer else 1
        counts = {
            "g": kernel.count(self.batch),
            "row_block": sizes.ceildiv(height, tall),
            "column_block": sizes.ceildiv(width, wide),
        }
        g, row_block, column_block = b.split(TASK, **counts)
        most, tall, wide = wide, b.let("tall", tall, 1), unit * b.let("wide", wide // unit, 1)
        rows = Span("r", row_block * tall, block_of(b, "rows", height, tall, row_block))
        count = block_of(b, "columns", width, wide, column_block, unit)
        columns = Span("c", column_block * wide, count, most)
        origin = dict.fromkeys((*nest.single, *self.columns), 0) | kernel.digits(self.batch, g)
        for in_vectors in b.branch(b.holds(*self.suits_vectors())) if across else [False]:
            self.block(origin, rows, columns, in_vectors, unit if in_vectors or not across else 1)
        return Grid(sizes.product(counts.values()))

    def work(self) -> Size:
        """The steps and terms at one point of the parallel axes."""
        kernel, parallel = self.nest.kernel, self.nest.parallel
        one = replace(kernel, extents={**kernel.extents, **dict.fromkeys(parallel, 1)})
        counts = (n for op, n in executions(one).items() if self.nest.axes[op] >= {*parallel})
        return max(counts, key=sizes.limit, default=1)

    def suits_vectors(self) -> Iterator[Size]:
        """None of these is negative if it does. A lone chain is faster as scalar code."""
        nest, kernel = self.nest, self.nest.kernel
        if kernel.has_control_flow or (nest.looped and not nest.longest):
            yield kernel.count(self.columns) - 2
        for op in kept_in(nest, self.columns, self.schedule.lanes):
            yield most_lines(op) - lines_of(nest, op)

    def block(self, origin: Index, rows: Span, columns: Span, in_vectors: bool, unit: int) -> None:
        b, nest, kept = (
            self.frame.b,
            self.nest,
            kept_in(self.nest, self.columns, self.schedule.lanes * in_vectors),
        )
        walk, lanes = (
            Walk(self.frame, nest, runner_of, spare=self.schedule.lanes),
            self.schedule.lanes if in_vectors else 1,
        )
        for op in (op for op in kept if is_shared(nest, op, self.columns)):
            scratch = Kept(walk, op, self.columns, columns, lanes)
            if scratch.run:
                scratch.turn(origin)
            elif scratch.is_wide:
                for inner, indices, _ in self.steps(walk, origin, columns, in_vectors, lanes):
                    inner.keep(op, scratch.table, indices, Axes(nest.parallel))
            else:
                walk.keep(op, scratch.table, [origin], Axes(self.batch))
            walk = replace(walk, tables={**walk.tables, op: scratch.table})
        self.hoist(walk, origin, self.batch)
        for r in b.range(rows.count, hint="row"):
            row, index = walk.inside(), {**origin, **nest.kernel.digits(self.rows, rows.start + r)}
            self.hoist(row, index, self.outer)
            for inner, indices, span in self.steps(row, index, columns, in_vectors, unit):
                for op in (op for op in kept if op not in walk.tables):
                    scratch = Kept(inner, op, self.columns, span, lanes)
                    if scratch.run:
                        scratch.turn(index)
                    else:
                        inner.keep(op, scratch.table, indices, Axes(nest.parallel))
                    inner = replace(inner, tables={**inner.tables, op: scratch.table})
                inner.finish(indices)

    def hoist(self, walk: Walk, index: Index, bound: Sequence[str]) -> None:
        """The sums and loops that vary along these axes alone."""
        nest = self.nest
        if not nest.kernel.has_stores:
            ops = nest.frontier(nest.kernel.writes, Axes(bound)) if nest.parallel else ()
            walk.compute((op, index) for op in ops if op.results)

    def steps(
        self, walk: Walk, index: Index, columns: Span, in_vectors: bool, unit: int
    ) -> Iterator[tuple[Walk, list[Index], Span]]:
        """The points that go together, and their columns: `unit` of them, and at the end one vector
        or scalar. Columns that lie next to each other in memory are steps of their last axis."""
        b, lanes = walk.b, self.schedule.lanes if in_vectors else 1

        def together(first: Size, count: Size, most: int) -> tuple[Walk, list[Index], Span]:
            span, tail = Span("c", columns.start + first, count, most), (count - 1 - lane,)
            steps: Sequence[Size] = [lane] if in_vectors else range(most)
            points: list[Index] = [
                {**index, **dict.fromkeys(self.columns[-1:], span.start + n)} for n in steps
            ]
            return (
                walk.vector(most, tail * (count != most)) if in_vectors else walk.inside(),
                points,
                span,
            )

        for step in b.range(full := columns.count // unit, hint="v"):
            yield together(unit * step, unit, unit)
        rest = columns.count - unit * full
        for step in b.range(sizes.ceildiv(rest, lanes), hint="rest"):
            yield together(
                unit * full + lanes * step, block_of(b, "lanes", rest, lanes, step), lanes
            )


def lower_nest(frame: Frame, nest: Nest, schedule: GeneralSchedule) -> Grid:
    return _Tasks(frame, nest, schedule).lower()


def _default_schedule(kernel: Kernel, target: Cpu) -> GeneralSchedule:
    return schedule_for(Nest(kernel, keeps=True), target)


def _lower(frame: Frame, schedule: GeneralSchedule) -> Grid:
    return lower_nest(frame, Nest(frame.kernel, keeps=True), schedule)


RECIPE = Recipe(_default_schedule, _lower)
