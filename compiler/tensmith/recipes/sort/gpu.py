"""Sorts of runs in shared memory, and merges in which each element works out its own rank."""

from __future__ import annotations

from collections.abc import Iterator

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.threads import (
    BlockSchedule,
    barrier,
    grid_for,
    own_item,
    shared_out,
    whole_subgroups,
)
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import LoopBuilder, Var
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size

from .entries import Entries, Entry
from .runs import Row, Runs, rows_of

_ROW = 16  # so many entries' words span the banks of shared memory


def bitonic_pairs(
    b: LoopBuilder, longest: Size, keep: Size, member: Size, team: Size
) -> Iterator[tuple[Var, Var]]:
    """One member's share of the pairs (i, j) to put in order, with barriers between the rounds.

    That brings the first `keep` of up to `longest` elements into place. Always i < j, so a pair
    whose j lies beyond the end can be left out. A merge of two blocks mirrors the first `width` of
    one on those of the other, and then halves the distance. Once `width` reaches `keep` it stays,
    and the upper half of each merge is dropped.
    """
    blocks = [b.index(1), b.index(1)]
    for merge_again in b.repeat(blocks):
        apart, width = blocks
        live = b.select(width < b.index(keep), 2 * width, width)
        rounds = [width]
        for again in b.repeat(rounds):
            (distance,), is_mirror = rounds, rounds[0].eq(width)
            each = b.select(is_mirror, width, live >> 1)
            merges = (b.index(longest - 1) >> _log2(2 * apart)) + 1
            for number in shared_out(b, b.let("pairs", merges * each), member, team):
                pair, merge = b.index(number) & each - 1, b.index(number) >> _log2(each)
                i = 2 * (merge * apart + pair) - (pair & distance - 1)
                yield i, i + b.select(is_mirror, apart + width - 1 - 2 * pair, distance)
            barrier(b)
            rounds[0] = distance >> 1
            again(rounds[0] > 0)
        blocks[:] = 2 * apart, live
        merge_again(blocks[0] < b.index(longest))


def _log2(power: Var) -> Var:
    return power.b.apply("popcount", power - 1)


def _slot(position: Var) -> Size:
    """Near pairs take the same half of the places in neighbouring rows. With every other row
    reversed, those lie in different banks."""
    is_odd = (position & _ROW).ne(0)
    return position.b.let("slot", position.b.select(is_odd, position ^ _ROW - 1, position))


def _capacity(runs: Runs) -> int:
    return min(runs.run, runs.length) if isinstance(runs.length, int) else runs.run


def _default_schedule(kernel: Kernel, target: Gpu) -> BlockSchedule:
    assert kernel.routine is not None
    pairs = _capacity(Runs.made_by(kernel.routine)) // 2
    return BlockSchedule(whole_subgroups(target, min(max(pairs - pairs % target.subgroup, 1), 256)))


def _sort_runs(frame: Frame, schedule: BlockSchedule) -> Grid:
    b, tensors, team = frame.b, Tensors(frame), schedule.threads
    runs = Runs.made_by(tensors.op)
    if (most := b.target.longest_sort) and _capacity(runs) > most:
        raise CompileError(f"a GPU sorts runs of at most {most} elements", tensors.op.location)
    room, element = sizes.round_up(_capacity(runs), _ROW), tensors.op.operands[0].tensor.element
    entries = Entries.allocate(b, room, element, "shared")
    counts = {"rows": rows_of(tensors.op), "run": runs.count}
    (r, number), (member,) = b.split(TASK, **counts), b.split(THREAD, member=team)
    row, length = Row.numbered(tensors, r), b.let("length", runs.length_of(number))
    for at in shared_out(b, length, member, team):
        source = number * runs.run + at
        entries.store(_slot(b.index(at)), Entry.of(row.keys(source), b.index(source)))
    barrier(b)
    for i, j in bitonic_pairs(b, length, runs.keep, member, team):
        for _ in b.when(length - 1 - b.let("upper", j)):
            lower, upper = _slot(i), _slot(j)
            least, greatest = entries.load(lower).ordered(entries.load(upper))
            entries.store(lower, least)
            entries.store(upper, greatest)
    for at in shared_out(b, runs.kept_of(number), member, team):
        source = b.let("from", entries.load(_slot(b.index(at))).position)
        row.move(source, number * runs.stride + at)
    return Grid(sizes.product(counts.values()), team)


def _merge_runs(frame: Frame, schedule: BlockSchedule) -> Grid:
    b, tensors, team = frame.b, Tensors(frame), schedule.threads
    runs, sources = Runs.made_by(tensors.op), Runs.merged_by(tensors.op)
    length, ways = tensors.op.operands[0].tensor.shape[tensors.op["axis"]], runs.run // sources.run
    count = rows_of(tensors.op) * length
    for item in own_item(b, count, team):
        length, stride = b.let("length", length), b.let("stride", sources.stride)
        r = b.let("r", item // length)
        row, at = Row.numbered(tensors, r), item - r * length
        own = b.let("own", at // stride)
        number, key, rank = b.let("run", own // ways), row.keys(at), [b.index(at - own * stride)]
        end = sizes.minimum(sources.count, (number + 1) * ways)
        for other in b.range(end, number * ways, carry=rank, hint="other"):
            start, is_earlier = b.index(other * stride), b.holds(own - 1 - other)
            stop = start + b.select(b.index(other - own).eq(0), 0, b.index(sources.kept_of(other)))
            rank[0] += row.place_of(key, start, stop, after_equals=is_earlier) - start
        place = b.let("place", rank[0])
        for _ in b.when(runs.keep - 1 - place):
            row.move(at, number * runs.stride + place)
    return grid_for(count, team)


SORT_RUNS = Recipe(_default_schedule, _sort_runs)
MERGE_RUNS = Recipe(lambda kernel, target: BlockSchedule(), _merge_runs)
