"""Depthwise convolutions and pools: one thread for each element, in the result's order."""

from __future__ import annotations

from tensmith.kernel.gpu.threads import BlockSchedule
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.recipes.map.gpu import for_each_element
from tensmith.targets.matrix_instructions import scalar_instruction

from .sums import with_taps, write_directly


def _lower(frame: Frame, schedule: BlockSchedule) -> Grid:
    frame = with_taps(frame, i=frame.kernel.written_axes())
    grid = for_each_element(frame, schedule, lambda point: write_directly([point]))
    products = (
        op.result.tensor.element for op in frame.kernel.sums if op.name == "kernel.contract"
    )
    return Grid(grid.tasks, grid.threads, tuple(scalar_instruction(x).name for x in products))


RECIPE = Recipe(lambda kernel, target: BlockSchedule(), _lower)
