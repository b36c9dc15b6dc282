"""Suppression. A block takes a group, and works in the result as a selection sort does.

The boxes that it has kept stand first, and those that are left follow, with -1 for the dropped
ones. In one pass the threads drop what overlaps the last kept box, and find the best of the others.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensmith.kernel.gpu.threads import BlockSchedule, barrier, exchange, in_lock_step, shared_out
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Var
from tensmith.recipes.sort.entries import Entries, Entry
from tensmith_dialect.numerics import HALVES
from tensmith_dialect.ops.loop import THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, I64

from .groups import Group, groups_of, longest_group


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
    width = in_lock_step(board.b.target)
    for half in (half for half in HALVES if half < width):
        own = own.ordered(Entry([exchange(word, half) for word in own.words]))[0]
    board.store(thread // width, own, (-(thread % width),))
    barrier(board.b)
    for cluster in range(threads // width):
        own = own.ordered(board.load(cluster))[0]
    return own


def _rounds(group: Group, most: Var, state: list[Var]) -> Iterator[Var]:
    """One for each kept box, with whether it has work. Where memory may not decide how many
    barriers are passed, there are as many as the largest group has boxes."""
    b = most.b

    def goes_on(kept: Var, has_more: Var) -> Var:
        return has_more & (kept < most)

    if in_lock_step(b.target) > 1:
        yield from (b.constant(1, I1) for _ in b.as_long_as(goes_on, state))
    else:
        rounds = b.range(longest_group(group.tensors.op), carry=state, hint="round")
        yield from (goes_on(*state) for _ in rounds)


def _lower(frame: Frame, schedule: BlockSchedule) -> Grid:
    b, tensors, threads = frame.b, Tensors(frame), schedule.threads
    group, picks = Group.of_task(tensors), tensors.buffer(0)
    (thread,) = b.split(THREAD, item=threads)
    element = tensors.op.operands[0].tensor.element
    board = Entries.allocate(b, threads // in_lock_step(b.target), element, "shared")
    for at in shared_out(b, group.count, thread, threads):
        b.store(picks, group.first + at, group.candidate(at))
    barrier(b)
    most, state = b.apply("min", group.limit, b.index(group.count)), [b.index(0), b.constant(1, I1)]
    for has_work in _rounds(group, most, state):
        own = [b.index(0), *board.last().words]
        for works in b.branch(has_work, own):
            if works:
                kept = b.let("kept", state[0], 0, group.count - 1)
                own[:] = _own_best(group, board.last(), kept, thread, threads)
        place, *words = own
        best = _least(Entry(words), board, thread, threads)
        has_more = best < board.last()
        for is_own in b.branch(has_more & ~(best < Entry(words))):
            if is_own:
                kept = b.let("kept", state[0], 0, group.count - 1)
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
    lambda kernel, target: BlockSchedule(256 if in_lock_step(target) > 1 else 32), _lower
)
