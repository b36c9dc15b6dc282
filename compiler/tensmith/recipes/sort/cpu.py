"""Sorts of runs, and merges of them.

A run that keeps few of its elements passes them by a bar, in vectors. Those that beat it gather in
a short buffer, and whenever that is full a sort cuts it down to the best and raises the bar. So
keeping k of n takes n log k steps at the worst, and usually little more than reading them.

A merge gives each task a stretch of the result. The task finds the parts of the runs that make up
just that stretch, and sorts them.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Buffer, Var, lane
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64

from .entries import Entry, key_element, true_lanes
from .merge_sort import Sorter, SortSchedule
from .runs import Row, Runs, rows_of

_TASK_ELEMENTS = 4096
# The keys that meet the bar at a time, and the least room for those that beat it.
_BARRED_LANES, _LEAST_ROOM = 32, 64
# Finding a stretch takes some hundred steps for each run, so it has many more elements than that.
_STRETCH_PER_RUN = 1024


def _room(runs: Runs) -> Size:
    """How many entries a run sorts at a time."""
    if runs.keep == runs.length:
        return runs.longest
    return sizes.minimum(runs.longest, 2 * runs.keep + _LEAST_ROOM)


def _default_schedule(kernel: Kernel, target: Cpu) -> SortSchedule:
    assert kernel.routine is not None
    element = kernel.routine.operands[0].tensor.element
    return SortSchedule.of(target, element, _room(Runs.made_by(kernel.routine)))


def _sort_runs(frame: Frame, schedule: SortSchedule) -> Grid:
    b, tensors = frame.b, Tensors(frame)
    runs, rows = Runs.made_by(tensors.op), rows_of(tensors.op)
    room, element = _room(runs), tensors.op.operands[0].tensor.element
    sorter = Sorter.allocate(b, room, element, schedule, spare=_BARRED_LANES)
    per_task = sizes.maximum(_TASK_ELEMENTS // sizes.maximum(runs.longest, 1), 1)
    counts = {"rows": sizes.ceildiv(rows, per_task), "run": runs.count}
    (block, number), tall = b.split(TASK, **counts), b.let("tall", per_task, 1)
    start = number * runs.run
    length, kept = b.let("length", runs.length_of(number)), b.let("kept", runs.kept_of(number))
    for r in b.range(block_of(b, "here", rows, tall, block), hint="r"):
        row = Row.numbered(tensors, block * tall + r)
        if room == runs.longest:
            _gather(row, sorter, start, length, 0)
            base = sorter.sort(0, length)
        else:
            base = _best(row, sorter, start, length, kept, b.let("room", room))
        _hand_on(row, sorter, base, kept, number * runs.stride)
    return Grid(sizes.product(counts.values()))


def _gather(row: Row, sorter: Sorter, start: Size, count: Size, to: Size) -> None:
    b, lanes = sorter.entries.b, sorter.schedule.lanes
    for first, tail in vectors(b, count, lanes):
        at = start + first + lane
        entries = Entry.of(row.keys(at, lanes, tail), b.index(at, lanes=lanes))
        sorter.entries.store(to + first + lane, entries)


def _hand_on(row: Row, sorter: Sorter, base: Size, count: Size, to: Size) -> None:
    b, lanes = sorter.entries.b, sorter.schedule.lanes
    for first, tail in vectors(b, count, lanes):
        source = b.let("from", sorter.entries.load(base + first + lane, lanes).position)
        row.move(source, to + first + lane, lanes, tail)


def _best(row: Row, sorter: Sorter, start: Size, length: Size, kept: Size, room: Size) -> Size:
    """Leaves a run's first `kept` entries in order, and gives their base."""
    b, entries, lanes = sorter.entries.b, sorter.entries, _BARRED_LANES
    opening = b.let("opening", sizes.minimum(room, length))
    _gather(row, sorter, start, opening, 0)
    state = [b.index(0), b.index(opening), b.index(opening)]
    for again in b.repeat(state):
        base = sorter.sort(b.let("base", state[0]), b.let("count", state[1]))
        bar, filling = entries.load(base + kept - 1).key, [b.index(kept), state[2]]
        for at, keys, exist in _while_there_is_room(row, filling, start, length, room - lanes):
            count, better = filling[:1], (keys < bar) & exist  # a later position loses a tie
            for any_better in b.branch(b.any(better), count):
                if any_better:
                    end = base + b.let("end", count[0])
                    entries.store(end + lane, Entry.of(keys, b.index(at + lane, lanes=lanes)))
                    for n in true_lanes(better, count):
                        entries.store(base + b.let("count", count[0]), entries.load(end + n))
                        count[0] += 1
            filling[0] = count[0]
        state[:] = b.index(base), *filling
        again(filling[0] > b.index(kept))
    return b.let("base", state[0])


def _while_there_is_room(
    row: Row, filling: list[Var], start: Size, length: Size, most: Size
) -> Iterator[tuple[Size, Var, Var]]:
    """Vectors of keys, and their masks. `filling` has the entries held and the elements seen."""
    b, lanes = row.tensors.frame.b, _BARRED_LANES
    end, full = b.index(length), b.index(most)
    for _ in b.as_long_as(lambda held, seen: (seen < end) & (held <= full), filling):
        seen, loaded = b.let("seen", filling[1]), list[Var]()
        for is_whole in b.branch(b.holds(length - seen - lanes), loaded):
            tail = () if is_whole else (length - 1 - seen - lane,)
            loaded += [row.keys(start + seen + lane, lanes, tail)]
            loaded += [b.holds(*tail, lanes=lanes).widened(lanes)]
        yield start + seen, loaded[0], loaded[1]
        filling[1] += lanes


def _merge_runs(frame: Frame, schedule: SortSchedule) -> Grid:
    b, tensors = frame.b, Tensors(frame)
    runs, sources = Runs.made_by(tensors.op), Runs.merged_by(tensors.op)
    rows, ways = rows_of(tensors.op), runs.run // sources.run
    most_ways = sizes.minimum(sources.count, ways)
    most = sizes.minimum(runs.stride, sizes.maximum(sources.run, _STRETCH_PER_RUN * most_ways))
    sorter = Sorter.allocate(b, most, tensors.op.operands[0].tensor.element, schedule)
    cuts = b.alloc(4 * most_ways, I64, "cuts")
    per_task = sizes.maximum(_TASK_ELEMENTS // sizes.maximum(most * most_ways, 1), 1)
    stretches = sizes.ceildiv(runs.stride, sizes.maximum(most, 1))
    counts = {"rows": sizes.ceildiv(rows, per_task), "run": runs.count, "stretch": stretches}
    (block, number, stretch), tall = b.split(TASK, **counts), b.let("tall", per_task, 1)
    first, rank = number * ways, stretch * b.let("most", most)
    here = b.let("ways", sizes.minimum(sources.count - first, ways))
    count = b.let("count", sizes.maximum(sizes.minimum(runs.kept_of(number) - rank, most), 0))
    stride, to = b.let("stride", sources.stride), number * runs.stride + rank
    for r in b.range(block_of(b, "here", rows, tall, block), hint="r"):
        row = Row.numbered(tensors, block * tall + r)
        for is_copy in b.branch(b.holds(1 - here)):
            if is_copy:
                for at, tail in vectors(b, count, schedule.lanes):
                    row.move(
                        first * stride + rank + at + lane, to + at + lane, schedule.lanes, tail
                    )
                continue
            _find_stretch(row, cuts, sources, first, here, rank, count)
            held = [b.index(0)]
            for way in b.range(here, carry=held, hint="way"):
                start, end = (b.let("cut", b.load(cuts, 4 * way + n)) for n in (_START, _LOW))
                _gather(row, sorter, start, end - start, b.let("held", held[0]))
                held[0] += b.index(end - start)
            _hand_on(row, sorter, sorter.sort(0, count), count, to)
    return Grid(sizes.product(counts.values()))


# What `cuts` has for each run: where the stretch starts, bounds on the cut that is sought, and a
# trial for it.
_START, _LOW, _HIGH, _TRIAL = range(4)


def _find_stretch(
    row: Row, cuts: Buffer, runs: Runs, first: Size, ways: Size, rank: Size, count: Size
) -> None:
    """Cuts each run where the merged order reaches `rank`, and again `count` further on.

    The key at a cut is found bit by bit. Of the entries with that key, earlier runs give theirs
    first. The second cut starts from the first, so the two are `count` apart whatever the data.
    """
    b, key = row.tensors.frame.b, key_element(row.tensors.op.operands[0].tensor.element)
    stride = b.let("stride", runs.stride)
    for way in b.range(ways, hint="way"):
        b.store(cuts, 4 * way + _LOW, b.index((first + way) * stride))
    for side in b.range(2, hint="side"):
        for way in b.range(ways, hint="way"):
            b.store(cuts, 4 * way + _START, b.load(cuts, 4 * way + _LOW))
            end = (first + way) * stride + runs.kept_of(first + way)
            b.store(cuts, 4 * way + _HIGH, b.index(end))
        found = [b.constant(key.limits[0], key), b.index(rank + side * (count - rank))]
        for bit in b.range(key.bits, carry=found, hint="bit"):
            trial = found[0] + (found[0].like(1) << b.index(key.bits - 1 - bit, key))
            wanting = found[1:]
            for way in b.range(ways, carry=wanting, hint="way"):
                low, high = (b.load(cuts, 4 * way + n) for n in (_LOW, _HIGH))
                cut = row.place_of(trial, low, high)
                b.store(cuts, 4 * way + _TRIAL, cut)
                wanting[0] -= cut - low
            fits = wanting[0] >= 0
            bound = b.let("bound", b.select(fits, b.index(_LOW), _HIGH))
            for way in b.range(ways, hint="way"):
                b.store(cuts, 4 * way + bound, b.load(cuts, 4 * way + _TRIAL))
            found[:] = b.select(fits, trial, found[0]), b.select(fits, wanting[0], found[1])
        wanting = found[1:]
        for way in b.range(ways, carry=wanting, hint="way"):
            low, high = (b.load(cuts, 4 * way + n) for n in (_LOW, _HIGH))
            given = b.apply("min", high - low, wanting[0])
            b.store(cuts, 4 * way + _LOW, low + given)
            wanting[0] -= given


SORT_RUNS = Recipe(_default_schedule, _sort_runs)
MERGE_RUNS = Recipe(_default_schedule, _merge_runs)
