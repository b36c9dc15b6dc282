"""Compaction. A cluster of threads takes a block, 32 neighbouring elements at a time.

Each thread learns by exchanges how many of those before it have a pick, and writes its own.
Without subgroups, one thread takes a block.
"""

from __future__ import annotations

from tensmith.kernel.gpu.threads import BlockSchedule, exchange, in_lock_step
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.numerics import HALVES
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I32, I64

from .blocks import Block, blocks_of


def _count_flags(flag: Var, member: Size) -> tuple[Var, Var]:
    """Those of the cluster's earlier members, and those of all."""
    b, total = flag.b, flag.convert(I32)
    before = total.like(0)
    for half in sorted(half for half in HALVES if half < in_lock_step(b.target)):
        other = exchange(total, half)
        before += b.select((b.index(member, I32) & half).ne(0), other, 0)
        total += other
    return before, total


def _compact(tensors: Tensors, block: Block, member: Size) -> None:
    b, width = tensors.frame.b, in_lock_step(tensors.frame.b.target)
    end = [b.constant(0, I32)]
    for step in b.range(sizes.ceildiv(block.length, width), carry=end, hint="step"):
        own = step * width + member
        at = block.first + b.let("at", sizes.minimum(own, block.length - 1), 0, block.length - 1)
        flag = tensors.read(0, (at,)) & b.holds(block.length - 1 - own)
        before, total = _count_flags(flag, member)
        rank = (end[0] + before).convert(I64)
        for is_picked in b.branch(flag & (rank < b.index(block.picks))):
            if is_picked:
                place = block.start + b.let("rank", rank, 0, block.picks - 1)
                tensors.write((place,), {0: tensors.read(1, (at,))})
        end[0] += total


def _lower(frame: Frame, schedule: BlockSchedule) -> Grid:
    b, tensors, width = frame.b, Tensors(frame), in_lock_step(frame.b.target)
    blocks, clusters = blocks_of(tensors.op), schedule.threads // width
    (task,) = b.split(TASK, part=sizes.ceildiv(blocks, clusters))
    cluster, member = b.split(THREAD, cluster=clusters, member=width)
    for _ in b.when(blocks - 1 - task * clusters - cluster):
        block = Block.of(tensors, task * clusters + cluster)
        for _ in b.when(block.picks - 1):
            _compact(tensors, block, member)
    return Grid(sizes.ceildiv(blocks, clusters), schedule.threads)


RECIPE = Recipe(lambda kernel, target: BlockSchedule(), _lower)
