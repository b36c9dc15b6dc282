"""Fourier transforms of a symbolic length: each block plans once, for its share of the rows.

No bound on the length is known, so its matrices lie in the workspace.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.kernel.gpu.threads import check_threads
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, require
from tensmith.kernel.routine import Tensors
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.types import BufferType

from .plan import Team, memory_size
from .rows import PlannedRows


@dataclass(frozen=True)
class PlannedFftSchedule:
    threads: int
    blocks: int  # at the most

    def __post_init__(self) -> None:
        check_threads(self.threads)
        require(self.blocks > 0, "blocks is positive")


def _lower(frame: Frame, schedule: PlannedFftSchedule) -> Grid:
    b, rows, threads = frame.b, PlannedRows(Tensors(frame)), schedule.threads
    teams, size = sizes.minimum(rows.count, schedule.blocks), memory_size(rows.length)
    (team,), (thread,) = b.split(TASK, team=teams), b.split(THREAD, item=threads)
    memory, start = b.argument(BufferType(teams * size, rows.part), "matrices"), team * size
    rows.transform(Team(b, memory, start, 1, threads, thread), team, teams)
    return Grid(teams, threads)


RECIPE = Recipe(lambda kernel, target: PlannedFftSchedule(256, target.parallel_tasks), _lower)
