"""Attention: two matrix products with a softmax between them, and no buffer of all the scores.

A task owns a block of queries. Under online softmax it takes the keys a block at a time. Otherwise
it keeps its own rows of scores whole, so that their softmax has the bits of the plain op.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.matrix import Matrix
from tensmith.kernel.cpu.sweep import Span, vectors
from tensmith.kernel.cpu.tasks import Side, block_of, threads_for_each
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.recipes.attention.online import Attention, with_grouped_heads
from tensmith.recipes.contraction.cpu.operands import factor, float_instruction, named
from tensmith.recipes.contraction.cpu.recipe import TileSchedule
from tensmith.recipes.reduction.cpu.row_passes import RowPasses
from tensmith.targets import Cpu
from tensmith.targets.register_tiles import register_tile
from tensmith_dialect import sizes
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32

from .query_block import QueryBlock
from .running_softmax import PART_TILES, OnlineSoftmax

# Keys and values are packed once for each task, which this many tiles of rows repay.
_ROW_TILES = 72
# The keys that are packed at a time, for whole rows of scores.
_PACKED_KEYS = 256
# Whole rows of scores take at most this much of a thread's scratch, down to one tile of them.
_SCORE_BYTES = 2 << 20


def _default_schedule(kernel: Kernel, target: Cpu) -> TileSchedule:
    tile = register_tile(target, kernel.sums[-1].result.tensor.element)
    return TileSchedule(tile.rows, tile.vectors, tile.lanes, _ROW_TILES * tile.rows)


def _lower(frame: Frame, schedule: TileSchedule) -> Grid:
    attention = Attention.of(with_grouped_heads(frame.kernel))
    frame = replace(frame, kernel=attention.kernel)
    b, element = frame.b, attention.values.tensor.element
    batches, m, n, keys, depth = frame.kernel.extents.values()
    # Zeros complete the last run of keys, so any number of them suits the instruction.
    tile = score_tile = schedule.tile(float_instruction(attention.outer, 0, b.target))
    if attention.inner:
        score_tile = schedule.tile(float_instruction(attention.inner, depth, b.target))
    is_online = attention.outer.name == "kernel.attend"
    limit: Size = -(-schedule.block_rows // tile.rows)
    if not is_online:
        fitting = _SCORE_BYTES // element.bytes // tile.rows // sizes.maximum(keys, 1)
        limit = sizes.minimum(limit, sizes.maximum(fitting, 1))
    down = Side("m", m, tile.rows, limit)
    blocks = down.blocks_for(threads_for_each(batches))
    g, block = b.split(TASK, g=batches, row_block=blocks)
    # The last rows of a causal mask are the most work, so they go first.
    rows = down.share(b, blocks - 1 - block, blocks)
    columns = Span("n", 0, n, sizes.round_up(n, tile.columns))
    height, width = (
        (PART_TILES * tile.rows, attention.outer["block"]) if is_online else (rows.most, keys)
    )
    width = sizes.round_up(width, math.lcm(LANES, tile.columns))
    scores = Matrix.allocate(b, height + tile.rows, width, element, "scores")
    sums = Matrix.allocate(b, rows.most + tile.rows, columns.most, element, "sums")
    weights = scores
    if tile.instruction.left is not element:
        weights = Matrix.allocate(b, height + tile.rows, width, tile.instruction.left, "weights")
    origin = frame.at(g=g)
    task = QueryBlock(origin, attention, tile, score_tile, rows, columns, scores, weights, sums)
    if is_online:
        OnlineSoftmax(task).run()
    else:
        _whole_rows(task)
    return Grid(batches * blocks, instructions=named(score_tile.instruction, tile.instruction))


def _whole_rows(task: QueryBlock) -> None:
    b, attention, length = task.b, task.attention, task.extent("k")
    step = sizes.evaluate(sizes.round_up(_PACKED_KEYS, task.tile.columns), {})
    for number in b.range(sizes.ceildiv(length, step), hint="keys"):
        count = block_of(b, "keys", length, step, number, task.tile.lanes)
        task.score(Span("k", number * step, count, step), task.scores.moved(0, number * step))
    for row in b.range(task.rows.count, hint="row"):
        scores = task.scores.moved(row, 0)
        kept = {attention.inner.result: scores} if attention.inner else {}
        passes = RowPasses(task.origin, Span("m", task.rows.start + row, 1, 1), kept, LANES)
        for op in task.kernel.sums:
            if op.name == "kernel.reduce":
                passes.reduce(op)
        for _, here in passes.each():
            for k, tail in vectors(b, length, LANES):
                point = passes.at(here, 0, k, attention.weights, LANES, tail)
                weight = point[factor(attention.weights, task.tile.instruction)]
                if tail and task.weights is not task.scores:  # zeros complete the last run
                    weight = b.select(b.holds(*tail, lanes=LANES), weight.convert(F32), 0)
                task.store_weights(row, k, weight)
    task.weigh(Span("k", 0, length), adds=False)
    task.epilogue.write_block(task.sums)


RECIPE = Recipe(_default_schedule, _lower)
