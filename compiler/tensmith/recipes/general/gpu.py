"""Any kernel: a thread for each point, or a cluster of them where the points have long sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.fixed_order import UNROLLED_LENGTH
from tensmith.kernel.gpu.threads import BlockSchedule, gpu_of, in_lock_step
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, require
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.kernel import overwritten
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size

from .nest import Nest
from .nested import runner_of
from .recurrences import recurrences_in
from .staged import grid_of, is_across, where_rows_fit, worth_staging
from .versions import either
from .walk import Walk

_NEIGHBOURS = 8  # so many threads' words are one sector


@dataclass(frozen=True)
class GeneralSchedule(BlockSchedule):
    threads: int = 128
    clusters: bool = False  # whether a point's threads are the fixed order's lanes


def _has_one_owner(kernel: Kernel) -> bool:
    """All of a cluster's threads read for their point, and nothing holds back the one that writes
    until the others have. Only a kernel without sums writes over the very cells that it reads."""
    return kernel.has_stores or bool(overwritten(kernel.op.attributes) and not kernel.sums)


def _default_schedule(kernel: Kernel, target: Gpu) -> GeneralSchedule:
    """A cluster pays where its threads have an axis to share, and then read neighbouring elements,
    or where the points alone would leave the device idle."""
    nest = Nest(kernel, keeps=False)
    shared = {*nest.written} - {*nest.parallel, *nest.unrolled}
    for op, axes in kernel.over.items():
        is_outermost = nest.axes[op] <= {*nest.written}
        shared.update(axes if op.name == "kernel.reduce" and is_outermost else ())
    long = [axis for axis in shared if sizes.limit(kernel.extents[axis]) >= LANES]
    if not long or _has_one_owner(kernel) or in_lock_step(target) == 1:
        return GeneralSchedule()
    is_few = sizes.at_most(kernel.count(nest.parallel), target.filling_threads)
    return GeneralSchedule(clusters=is_few or not is_across(nest))


def _check(kernel: Kernel, target: Gpu, schedule: GeneralSchedule) -> None:
    if schedule.clusters:
        rule = f"it needs subgroups of a multiple of {LANES} threads, not {target.subgroup}"
        require(in_lock_step(target) > 1, rule)
        require(not _has_one_owner(kernel), "a point that reads what it writes is one thread's")


def unless_short(
    frame: Frame,
    lengths: Sequence[Size],
    rows: Size,
    threads: int,
    lower: Callable[[], Grid],
    taken: int,
) -> Grid:
    """`lower`, which has `taken` so many shared bytes, unless there are rows for a whole block,
    each so short that it is one thread's."""

    def in_general() -> Grid:
        nest = Nest(frame.kernel, keeps=False, longest=UNROLLED_LENGTH)
        short = dict.fromkeys(filter(sizes.names, lengths), UNROLLED_LENGTH)
        in_place = partial(_in_teams, frame, nest, threads, threads, 1)
        return where_rows_fit(frame, nest, threads, in_place, short=short, taken=taken)

    where = [*(UNROLLED_LENGTH - length for length in lengths), rows - threads]
    return either(frame.b, where, in_general, lower)


def _points_in_block(count: Size, threads: int, team: int, target: Gpu) -> Size:
    """Few points go to all multiprocessors, even if that leaves threads of each block idle."""
    unit = max(_NEIGHBOURS // team, 1)
    each = sizes.maximum(count // (unit * target.multiprocessors), 1)
    return unit * sizes.minimum(each, threads // team // unit)


def _lower(frame: Frame, schedule: GeneralSchedule) -> Grid:
    """Clusters are there to read rows together. Many points need none if their rows are staged."""
    kernel, threads, target = frame.kernel, schedule.threads, gpu_of(frame.b)
    nest, team = Nest(kernel, keeps=False), LANES if schedule.clusters else 1
    share = _points_in_block(count := kernel.count(nest.parallel), threads, team, target)
    in_place = partial(_in_teams, frame, nest, share, threads, team)
    if not schedule.clusters:
        grid = where_rows_fit(frame, nest, threads, in_place, share=share)
        return replace(grid, recurrences=recurrences_in(kernel))
    if not (staged := worth_staging(nest, target)) or not is_across(nest, staged):
        return in_place()
    return where_rows_fit(frame, nest, threads, in_place, where=(count - target.filling_threads,))


def _in_teams(frame: Frame, nest: Nest, share: Size, threads: int, team: int) -> Grid:
    b, kernel = frame.b, frame.kernel
    count, origin = kernel.count(nest.parallel), dict.fromkeys(nest.single, 0)
    tasks = sizes.ceildiv(count, share)
    (block,) = b.split(TASK, block=tasks)
    own, member = b.split(THREAD, item=threads // team, member=team)
    for _ in b.when(count - 1 - (number := block * share + own), share - 1 - own):
        walk = Walk(frame, nest, runner_of, member=member if team > 1 else None)
        walk.finish([origin | kernel.digits(nest.parallel, number)])
    return grid_of(kernel, tasks, threads)


RECIPE = Recipe(_default_schedule, _lower, _check)
