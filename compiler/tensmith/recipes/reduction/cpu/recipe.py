"""Kernels with reductions over one set of axes: a sum, or a whole softmax or layer norm.

Each row takes one pass for each reduction and one for the result, all while it is in the cache.
Vectors run along the row where that is contiguous, and otherwise across neighbouring rows. The
order of the arithmetic is the same either way.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.kernel import Kernel, Values
from tensmith.kernel.cpu.sweep import Span, vectors
from tensmith.kernel.cpu.tasks import block_of, deal_blocks
from tensmith.kernel.fixed_order import UNROLLED_LENGTH, Reduction, compute_serially
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, require
from tensmith.loop.builder import Var, lane
from tensmith.recipes.general.short import longest_short_row, unless_short_rows
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.loop import TASK, WORKERS
from tensmith_dialect.sizes import Size

from .row_passes import RowPasses, extremes_of_result, run_length, worth_keeping
from .rows import RowSchedule, deal_strips, row_schedule, side_by_side
from .strips import Strip

# Short rows take each pass together, with an element for so many bytes of L1. A row's
# passes wait for each other, and so the core has several rows to work on.
_L1_PER_ELEMENT = 32
# Rows that lie in runs do so too, as far as that leaves each thread a few tiles. Neighbours' runs
# then make one stretch of memory, of two pages.
_RUN_ELEMENTS, _TILES_PER_THREAD = 2048, 2
# Unrolled this far, a reduction is about as much code as its loops over scratch.
_UNROLLED_OPS = 128


@dataclass(frozen=True)
class ReductionSchedule(RowSchedule):
    short_rows: int  # rows up to this length are turned, for vectors along a longer axis

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.short_rows <= 1024, "short_rows is from 0 to 1024")


def _default_schedule(kernel: Kernel, target: Cpu) -> ReductionSchedule:
    rows = asdict(row_schedule(kernel, target, unrolls=True))
    return ReductionSchedule(**rows, short_rows=longest_short_row(kernel, target))


def _lower(frame: Frame, schedule: ReductionSchedule) -> Grid:
    return unless_short_rows(frame, schedule.short_rows, partial(_in_rows, frame, schedule))


def _in_rows(frame: Frame, schedule: RowSchedule) -> Grid:
    rows, summed = frame.kernel.row_axes(), frame.kernel.summed
    length = frame.kernel.count(summed)
    if not schedule.across_rows:
        return _along_rows(frame.regroup(r=rows, k=summed), schedule)
    if isinstance(length, int) and length <= UNROLLED_LENGTH:
        return _in_registers(side_by_side(frame), schedule)
    grid, strip, _ = deal_strips(side_by_side(frame), schedule)
    _across_rows(strip.turned())
    return grid


def _in_registers(frame: Frame, schedule: RowSchedule) -> Grid:
    b, kernel, lanes = frame.b, frame.kernel, schedule.lanes
    batches, rows, length = kernel.extents.values()
    tall = lanes * max(schedule.task_elements // lanes // max(sizes.limit(length), 1), 1)
    grid, _, outer, inner = deal_blocks(b, 1, ("g", batches, 1), ("r", rows, lanes), tall)
    for g in b.range(outer.count, hint="g"):
        for first, tail in vectors(b, inner.count, lanes):
            row = frame.at(g=outer.start + g, r=inner.start + first + lane)
            compute_serially(row.vector(lanes, tail))
    return grid


def _keep_invariants(strip: Strip, value: Values) -> None:
    """What is costly and the same at every step, such as a sum's reciprocal, is computed once."""
    kernel = strip.kernel
    for op in kernel.cone(value, strip.kept):
        if op_cycles(op) > 1 and "$r" in kernel.depends[op] and "$k" not in kernel.depends[op]:
            line = strip.lines(1, op.result.tensor.element, "invariant")
            for at, point in strip.points(strip.origin, op.result):
                line.store(0, at, point[op.result], strip.lanes)
            strip.kept[op.result] = line


def _is_worth_unrolling(strip: Strip, op: Op) -> bool:
    """Whether a reduction has a few cheap terms, which all come from scratch."""
    kernel, length = strip.kernel, strip.kernel.extents["$k"]
    ops = [x for x in kernel.cone(op.operands[0], strip.kept) if kernel.depends[x]]
    if not isinstance(length, int) or length > min(LANES, op["block"]):
        return False
    is_cheap = all(op_cycles(x) == 1 and x.name != "kernel.read" for x in ops)
    return is_cheap and length * (len(ops) + 1) <= _UNROLLED_OPS


def _reduce_unrolled(strip: Strip, op: Op) -> None:
    (operand,), length = op.operands, sizes.limit(strip.kernel.extents["$k"])
    reduction = Reduction.of(strip.b, op, length, strip.lanes)
    result = strip.lines(1, reduction.element, "sum")
    for at in strip.columns():
        points = (strip.point(strip.origin.at(k=k), operand, at, ()) for k in range(length))
        result.store(0, at, reduction.in_registers([point[operand] for point in points]))
    strip.kept[op.result] = result


def _reduce_strip(strip: Strip, op: Op) -> None:
    b, kernel, lanes, (operand,) = strip.b, strip.kernel, strip.lanes, op.operands
    reduction = Reduction.of(b, op, kernel.extents["$k"])
    keep = {
        value: strip.lines(reduction.length, value.tensor.element, "kept")
        for value in (worth_keeping(kernel, op, strip.kept) if strip.is_short else ())
    }

    def terms(k: Size) -> Iterator[tuple[Size, Var]]:
        for at, point in strip.points(strip.origin.at(k=k), operand, 1):
            yield at, point[operand]
            for value, lines in keep.items():
                lines.store(k, at, point[value], lanes)

    totals, result = strip.reduce_blocks(reduction, terms), strip.lines(1, reduction.element, "sum")
    for at in strip.columns():
        total = partial(totals.load, column=at, lanes=lanes)
        result.store(0, at, replace(reduction, width=lanes).of_blocks(total))
    strip.kept.update({**keep, op.result: result})


def _across_rows(strip: Strip) -> None:
    kernel, origin = strip.kernel, strip.origin
    length = kernel.extents["$k"]
    for op in kernel.sums:
        _keep_invariants(strip, op.operands[0])
        (_reduce_unrolled if _is_worth_unrolling(strip, op) else _reduce_strip)(strip, op)
    if kernel.writes_summed_axes:
        _keep_invariants(strip, kernel.written)
    for k in strip.b.range(length if kernel.writes_summed_axes else 1, hint="k"):
        for at, point in strip.points(origin.at(k=k), kernel.written, 1, writes=True):
            strip.write(point, at)
    strip.finish()
    for write in kernel.row_writes:
        for _, point in strip.points(origin.at(k=0), write.operands[0]):
            point.write(write)


def _along_rows(frame: Frame, schedule: RowSchedule) -> Grid:
    b, kernel = frame.b, frame.kernel
    rows, length = kernel.extents.values()
    tile = b.target.l1_bytes // _L1_PER_ELEMENT // sizes.maximum(sizes.round_up(length, LANES), 1)
    if (run := run_length(kernel, kernel.ops)) is not None:
        share = rows // (_TILES_PER_THREAD * sizes.symbol(WORKERS))
        tile = sizes.minimum(_RUN_ELEMENTS // sizes.maximum(run, 1), share)
    tile = 1 if rows == 1 else sizes.maximum(tile, 1)
    tiles = sizes.maximum(schedule.task_elements // sizes.maximum(length * tile, 1), 1)
    tasks = sizes.ceildiv(rows, tiles * tile)
    (task,) = b.split(TASK, task=tasks)
    tall, tiles = b.let("tall", tile, 1), b.let("tiles", tiles, 1)
    here = block_of(b, "tiles", sizes.ceildiv(rows, tall), tiles, task)
    for number in (task * tiles + step for step in b.range(here, hint="tile")):
        span = Span("r", number * tall, block_of(b, "rows", rows, tall, number), tile)
        passes = RowPasses(frame.at(), span, {}, min(schedule.lanes, LANES))
        riding = extremes_of_result(kernel)
        for op in (op for op in kernel.sums if op not in riding):
            passes.reduce(op)
        passes.write(riding)
    return Grid(tasks)


RECIPE = Recipe(_default_schedule, _lower)
