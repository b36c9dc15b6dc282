"""Depthwise convolutions and pools: one thread for each element, in the result's order."""

from __future__ import annotations

from tensmith.kernel.gpu.threads import BlockSchedule
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.recipes.general.staged import grid_of
from tensmith.recipes.map.gpu import for_each_element

from .sums import with_taps, write_directly


def _lower(frame: Frame, schedule: BlockSchedule) -> Grid:
    frame = with_taps(frame, i=frame.kernel.written_axes())
    grid = for_each_element(frame, schedule, lambda point: write_directly([point]))
    return grid_of(frame.kernel, grid.tasks, schedule.threads)


RECIPE = Recipe(lambda kernel, target: BlockSchedule(), _lower)
