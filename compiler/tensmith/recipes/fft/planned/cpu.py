"""Fourier transforms of a symbolic length: each task plans once, for its share of the rows."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, check_lanes, require
from tensmith.kernel.routine import Tensors
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, WORKERS

from .plan import RUN, Team, memory_size
from .rows import PlannedRows

# Several tasks for each thread even out the threads' speeds, where a task is large enough for its
# plan to cost a few percent.
_MOST_TASKS, _TASK_ROWS, _TASK_POINTS = 8, 128, 32768


@dataclass(frozen=True)
class PlannedFftSchedule:
    lanes: int

    def __post_init__(self) -> None:
        check_lanes(self.lanes)
        require(self.lanes <= RUN, f"lanes is at most {RUN}")


def _default_schedule(kernel: Kernel, target: Cpu) -> PlannedFftSchedule:
    assert kernel.routine is not None
    return PlannedFftSchedule(target.vectors.lanes(kernel.routine.result.tensor.element))


def _lower(frame: Frame, schedule: PlannedFftSchedule) -> Grid:
    b, rows = frame.b, PlannedRows(Tensors(frame))
    workers, size = sizes.symbol(WORKERS), memory_size(rows.length)
    worth = sizes.minimum(rows.count // _TASK_ROWS, rows.count * rows.length // _TASK_POINTS)
    each = sizes.maximum(sizes.minimum(worth // workers, _MOST_TASKS), 1)
    teams = sizes.minimum(rows.count, workers * each)
    (team,) = b.split(TASK, team=teams)
    memory = b.alloc(size, rows.part, "matrices")
    rows.transform(Team(b, memory, 0, schedule.lanes), team, teams)
    return Grid(teams)


RECIPE = Recipe(_default_schedule, _lower)
