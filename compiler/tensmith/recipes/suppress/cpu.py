"""Suppression. A task takes a group's boxes by descending score, until it has kept enough.

It compares each with vectors of those that it has kept, up to the first that overlaps it. Often
few boxes are reached, so they come from a tournament tree instead of a sort: node n holds the
better of the nodes 2n and 2n + 1, and the candidates are the leaves.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import vectors
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, check_lanes
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Buffer, Var, lane
from tensmith.recipes.sort.entries import Entries, Entry
from tensmith.targets import Cpu
from tensmith_dialect.ops.selection.suppression import Box
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, I64

from .groups import Group, groups_of, longest_group


@dataclass(frozen=True)
class SuppressSchedule:
    lanes: int

    def __post_init__(self) -> None:
        check_lanes(self.lanes)


def _default_schedule(kernel: Kernel, target: Cpu) -> SuppressSchedule:
    assert kernel.routine is not None
    return SuppressSchedule(target.vectors.lanes(kernel.routine.operands[0].tensor.element))


def _play(tree: Entries, group: Group, lanes: int) -> None:
    b, count = tree.b, group.count
    for at, tail in vectors(b, count, lanes):
        candidates, places = group.candidate(at + lane, lanes, tail), b.index(at + lane, I64, lanes)
        tree.store(count + at + lane, group.entry(candidates, places, tail), tail)
    for played in b.range(count - 1, hint="played"):
        node = count - 1 - played
        tree.store(node, tree.load(2 * node).ordered(tree.load(2 * node + 1))[0])


def _take_winner(tree: Entries, count: Size) -> Size:
    """The best candidate left. The games on its way to the root are played again without it."""
    b = tree.b
    winner = b.let("winner", tree.load(1).position, 0, count - 1)
    tree.store(count + winner, tree.last())
    state = [b.index(count + winner), *tree.last().words]
    for _ in b.as_long_as(lambda node, *_: node > 1, state):
        rival = tree.load(b.let("rival", state[0] ^ 1, 2, 2 * count - 1))
        best = rival.ordered(Entry(state[1:]))[0]
        state[:] = state[0] >> 1, *best.words
        tree.store(b.let("node", state[0], 1, count - 1), best)
    return winner


def _is_beaten(group: Group, box: Box, kept: list[Buffer], count: Size, lanes: int) -> Var:
    b = group.tensors.frame.b
    state = [b.index(0), b.constant(0, I1)]
    for _ in b.as_long_as(lambda at, beaten: (at < b.index(count)) & ~beaten, state):
        at = b.let("earlier", state[0], 0, count - 1) + lane
        earlier = Box(*(b.load(parts, at, lanes) for parts in kept))
        overlaps = group.overlap(box, earlier) & b.holds(count - 1 - at, lanes=lanes)
        state[:] = state[0] + lanes, b.any(overlaps)
    return state[1]


def _lower(frame: Frame, schedule: SuppressSchedule) -> Grid:
    b, tensors, lanes = frame.b, Tensors(frame), schedule.lanes
    group, picks, most = Group.of_task(tensors), tensors.buffer(0), longest_group(tensors.op)
    real = tensors.op.operands[0].tensor.element
    kept = [b.alloc(most + lanes, real, name) for name in Box._fields]
    _play(tree := Entries.allocate(b, 2 * most, real), group, lanes)
    for at, tail in vectors(b, group.count, lanes):
        b.store(picks, group.first + at + lane, b.constant(-1, I64), lanes, tail)
    state = [b.index(group.count), b.index(0)]
    for _ in b.as_long_as(lambda left, count: (left > 0) & (count < group.limit), state):
        count = b.let("kept", state[1], 0, group.count - 1)
        candidate = group.candidate(_take_winner(tree, group.count))
        box = group.box(candidate)
        for is_beaten in b.branch(_is_beaten(group, box, kept, count, lanes), state):
            if not is_beaten:
                b.store(picks, group.first + count, candidate)
                # A whole vector, so that the lanes beyond the last box hold ordinary numbers.
                for parts, part in zip(kept, box, strict=True):
                    b.store(parts, count + lane, part, lanes)
                state[1] += 1
        state[0] -= 1
    return Grid(groups_of(tensors.op))


RECIPE = Recipe(_default_schedule, _lower)
