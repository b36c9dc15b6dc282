"""Suppression. A block takes a group, and works in the result as a selection sort does.

The boxes that it has kept stand first, and those that are left follow, with -1 for the dropped
ones. In one pass the threads drop what overlaps the last kept box, and find the best of the others.
"""

from __future__ import annotations

from tensmith.kernel.fixed_order import HALVES, LANES
from tensmith.kernel.gpu.threads import BlockSchedule, barrier, check_clusters, exchange, shared_out
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Var
from tensmith.recipes.sort.entries import Entries, Entry
from tensmith_dialect.ops.loop import THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, I64

from .groups import Group, groups_of


def _own_best(group: Group, none: Entry, kept: Size, thread: Size, threads: int) -> list[Var]:
    """Of a thread's share of what is left: its place, and its entry's words."""
    b, picks = group.tensors.frame.b, group.tensors.buffer(0)
    last = group.box(b.load(picks, group.first + kept - 1, where=(kept - 1,)))
    best = [b.index(0), *none.words]
    for at in shared_out(b, group.count - kept, thread, threads, best):
        place = group.first + kept + at
        candidate = b.load(picks, place)
        for is_left in b.branch(candidate >= 0, best):
            if is_left:
                beaten = b.holds(kept - 1) & group.overlap(last, group.box(candidate))
                b.store(picks, place, b.select(beaten, -1, candidate))
                entry = group.entry(candidate, candidate - b.index(group.origin))
                wins = ~beaten & (entry < Entry(best[1:]))
                found = zip((b.index(kept + at), *entry.words), best, strict=True)
                best[:] = [b.select(wins, new, old) for new, old in found]
    return best


def _least(own: Entry, board: Entries, thread: Size, threads: int) -> Entry:
    """Over the block, in every thread."""
    for half in HALVES:
        own = own.ordered(Entry([exchange(word, half) for word in own.words]))[0]
    board.store(thread // LANES, own, (-(thread % LANES),))
    barrier(board.b)
    for cluster in range(threads // LANES):
        own = own.ordered(board.load(cluster))[0]
    return own


def _lower(frame: Frame, schedule: BlockSchedule) -> Grid:
    b, tensors, threads = frame.b, Tensors(frame), schedule.threads
    group, picks = Group.of_task(tensors), tensors.buffer(0)
    (thread,) = b.split(THREAD, item=threads)
    board = Entries.allocate(b, threads // LANES, tensors.op.operands[0].tensor.element, "shared")
    for at in shared_out(b, group.count, thread, threads):
        b.store(picks, group.first + at, group.candidate(at))
    barrier(b)
    most, state = b.apply("min", group.limit, b.index(group.count)), [b.index(0), b.constant(1, I1)]
    for _ in b.as_long_as(lambda kept, has_more: has_more & (kept < most), state):
        kept = b.let("kept", state[0], 0, group.count - 1)
        place, *words = _own_best(group, board.last(), kept, thread, threads)
        best = _least(Entry(words), board, thread, threads)
        has_more = best < board.last()
        for is_own in b.branch(has_more & ~(best < Entry(words))):
            if is_own:
                ends = [
                    group.first + at for at in (kept, b.let("at", place, kept, group.count - 1))
                ]
                for at, value in zip(ends[::-1], [b.load(picks, at) for at in ends], strict=True):
                    b.store(picks, at, value)
        barrier(b)
        state[:] = state[0] + has_more.convert(I64), has_more
    kept = b.let("kept", state[0], 0, group.count)
    for at in shared_out(b, group.count - kept, thread, threads):
        b.store(picks, group.first + kept + at, b.constant(-1, I64))
    return Grid(groups_of(tensors.op), threads)


RECIPE = Recipe(
    lambda kernel, target: BlockSchedule(), _lower, lambda _, target, __: check_clusters(target)
)
