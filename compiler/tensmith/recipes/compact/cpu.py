"""Compaction. A task lists the positions that a block picks, and then moves their values.

Eight flags make a byte, and a table has the positions of each byte's set bits. All eight go to the
end of the list, which grows only by the number of those bits, so no branch depends on the mask.
A block without picks is not read.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, check_lanes, require
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Buffer, lane
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.types import I32, I64, UI8, UI64

from .blocks import Block, blocks_of

_FLAGS = 8
_BITS = np.arange(1 << _FLAGS)[:, None] >> np.arange(_FLAGS) & 1
_SET_BITS = np.argsort(1 - _BITS, stable=True).astype(np.uint8).ravel()
# A product with it has the lowest bit of each of eight bytes in its highest byte.
_GATHER_BITS = sum(1 << 56 - 7 * n for n in range(_FLAGS))


@dataclass(frozen=True)
class CompactSchedule:
    lanes: int
    task_blocks: int

    def __post_init__(self) -> None:
        check_lanes(self.lanes)
        require(self.task_blocks > 0, "task_blocks is positive")


def _default_schedule(kernel: Kernel, target: Cpu) -> CompactSchedule:
    return CompactSchedule(target.vectors.lanes(I32), task_blocks=32)


def _list_picks(tensors: Tensors, block: Block, positions: Buffer) -> None:
    b = tensors.frame.b
    end = [b.constant(0, I64)]
    for at, tail in vectors(b, block.length, _FLAGS, end):
        mask = tensors.read(0, (block.first + at + lane,), _FLAGS, tail)
        flags = b.pure("bitcast", [(mask & b.holds(*tail, lanes=_FLAGS)).convert(UI8)], UI64)
        spread = flags * _GATHER_BITS
        byte = b.let("byte", (spread >> 56).convert(I64), 0, (1 << _FLAGS) - 1)
        picked = b.load(b.table(_SET_BITS), _FLAGS * byte + lane, _FLAGS).convert(I32)
        b.store(positions, b.let("end", end[0], 0, at) + lane, picked + b.index(at, I32))
        end[0] += b.apply("popcount", flags).convert(I64)


def _move_values(tensors: Tensors, block: Block, positions: Buffer, lanes: int) -> None:
    b = tensors.frame.b
    for at, tail in vectors(b, block.picks, lanes):
        listed = b.load(positions, at + lane, lanes, tail=tail).convert(I64)
        position = block.first + b.let("position", listed, 0, block.length - 1)
        values = tensors.read(1, (position,), lanes, tail)
        tensors.write((block.start + at + lane,), {0: values}, tail)


def _lower(frame: Frame, schedule: CompactSchedule) -> Grid:
    b, tensors, each = frame.b, Tensors(frame), schedule.task_blocks
    blocks = blocks_of(tensors.op)
    (task,) = b.split(TASK, part=sizes.ceildiv(blocks, each))
    positions = b.alloc(sizes.round_up(tensors.op["block"], _FLAGS), I32, "positions")
    for number in b.range(block_of(b, "blocks", blocks, each, task), hint="block"):
        block = Block.of(tensors, task * each + number)
        for _ in b.when(block.picks - 1):
            _list_picks(tensors, block, positions)
            _move_values(tensors, block, positions, schedule.lanes)
    return Grid(sizes.ceildiv(blocks, each))


RECIPE = Recipe(_default_schedule, _lower)
