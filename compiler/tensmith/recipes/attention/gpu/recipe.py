"""Attention: two matrix products with a softmax between them, and no buffer of all the scores."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.recipes.attention.online import Attention
from tensmith.recipes.contraction.gpu.resources import instruction_of, instructions_in
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK

from . import flash, score_rows

AttentionSchedule: TypeAlias = flash.FlashSchedule | score_rows.ScoreRowsSchedule


def _default_schedule(kernel: Kernel, target: Gpu) -> AttentionSchedule:
    attention = Attention.of(kernel)
    if attention.outer.name == "kernel.attend" and instruction_of(attention.outer).on_tensor_cores:
        return flash.default_schedule(attention, target)
    return score_rows.default_schedule(attention, target)


def _check(kernel: Kernel, target: Gpu, schedule: AttentionSchedule) -> None:
    if isinstance(schedule, flash.FlashSchedule):
        flash.check(Attention.of(kernel), target, schedule)
    else:
        score_rows.check(Attention.of(kernel), target, schedule)


def _lower(frame: Frame, schedule: AttentionSchedule) -> Grid:
    attention = Attention.of(frame.kernel)
    batches, m, n, _, _ = attention.kernel.extents.values()
    n = sizes.maximum(n, 1) if frame.kernel.statistics else n  # those need no values
    blocks = sizes.ceildiv(m, schedule.block_rows)
    counts = {"g": batches, "row_block": blocks, "strip": sizes.ceildiv(n, schedule.block_columns)}
    g, row_block, strip = frame.b.split(TASK, **counts)
    # The last rows of a causal mask are the most work, so they go first.
    corner = (blocks - 1 - row_block) * schedule.block_rows, strip * schedule.block_columns
    origin = replace(frame, kernel=attention.kernel).at(g=g)
    block: flash.Block | score_rows.Block
    if isinstance(schedule, flash.FlashSchedule):
        block = flash.Block(origin, attention, schedule, corner)
    else:
        block = score_rows.Block(origin, attention, schedule, corner)
    block.run()
    names = tuple(instruction.name for instruction in instructions_in(frame.kernel))
    return Grid(sizes.product(counts.values()), block.place.threads, names)


RECIPE = Recipe(_default_schedule, _lower, _check)
