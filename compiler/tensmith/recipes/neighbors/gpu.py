"""Building a k-d tree, and searching for neighbours with a thread for each query.

One block builds the tree, level by level and in place, since only a block has a barrier. Its
threads form a team for each node.
"""

from __future__ import annotations

from collections.abc import Callable

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.own_rows import MOST_BYTES, OwnRows, staged_items
from tensmith.kernel.gpu.threads import BlockSchedule, barrier, gpu_of, grid_for, shared_out
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, is_power_of_two, require
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Var
from tensmith.recipes.sort.entries import Entry, key_of
from tensmith.recipes.sort.gpu import bitonic_pairs
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64

from .kd_tree import Box, TreeBuffers, depth_for, range_of
from .ranking import Ranking
from .search import depth_of_tree, queries_of, search_panels, search_tree


def _build_tree(frame: Frame, schedule: BlockSchedule) -> Grid:
    b, tensors, threads = frame.b, Tensors(frame), schedule.threads
    count, tree = tensors.op.operands[0].tensor.shape[0], TreeBuffers(tensors)
    (thread,), depth = b.split(THREAD, item=threads), b.let("depth", depth_for(b, count))
    for at in shared_out(b, count, thread, threads):
        b.store(tree.order, at, b.index(at))
    barrier(b)
    for level in b.range(depth + 1, hint="level"):
        nodes = b.index(1) << b.index(level)
        team = b.let("team", b.apply("max", b.index(threads) >> b.index(level), 1), 1)
        teams, member = b.let("teams", threads // team, 1), b.let("member", thread % team)
        longest = b.let("longest", (b.index(count - 1) >> b.index(level)) + 1)
        for batch in b.range(b.let("nodes", nodes) // teams, hint="batch"):
            number = b.index(batch * teams + thread // team)
            start, own = range_of(count, b.index(level), number)
            box = _box_of(tree, start, own, member, team, threads)
            for _ in b.when(-member):
                tree.store_box(nodes + number, box)
            for _ in b.when(depth - 1 - level):
                axis = box.widest()
                for i, j in bitonic_pairs(b, longest, longest, member, team):
                    lower, upper = b.let("lower", i), b.let("upper", j)
                    for _ in b.when(own - 1 - upper):
                        _put_in_order(tree, start + lower, start + upper, axis)
    for at in shared_out(b, count, thread, threads):
        tree.store_coordinates(at, b.load(tree.order, at))
    for _ in b.when(-thread):
        tree.clear_unused(b.index(depth))
    return Grid(1, threads)


def _box_of(
    tree: TreeBuffers, start: Size, count: Size, member: Size, team: Size, threads: int
) -> Box:
    """In every member of the team."""
    b, box, thread = tree.tensors.frame.b, Box.empty(tree.tensors), sizes.symbol(THREAD)
    shared = [b.alloc(threads, part.element, "box", "shared") for part in box.parts]
    for at in shared_out(b, count, member, team, box.parts):
        box.include(tree.tensors, b.load(tree.order, start + at))
    doublings = b.let("doublings", b.apply("popcount", b.index(team - 1)))
    for doubling in b.range(doublings, carry=box.parts, hint="doubling"):
        partner = b.let("partner", b.index(thread) ^ b.index(1) << b.index(doubling))
        for buffer, part in zip(shared, box.parts, strict=True):
            b.store(buffer, thread, part)
        barrier(b)
        box.join([b.load(buffer, partner) for buffer in shared])
        barrier(b)
    return box


def _put_in_order(tree: TreeBuffers, lower: Size, upper: Size, axis: Size) -> None:
    b = tree.tensors.frame.b

    def entry(index: Var) -> Entry:
        return Entry.of(key_of(tree.tensors.read(0, (b.let("point", index), axis))), index)

    x, y = (entry(b.load(tree.order, at)) for at in (lower, upper))
    for at, sorted_entry in zip((lower, upper), x.ordered(y), strict=True):
        b.store(tree.order, at, sorted_entry.position)


def _for_each_query(search: Callable[[Tensors, Size], None]) -> Recipe[BlockSchedule]:
    def lower(frame: Frame, schedule: BlockSchedule) -> Grid:
        count, threads = queries_of(Tensors(frame).op), schedule.threads
        for staged, query in staged_items(frame, _results(frame, threads), count, threads, threads):
            search(Tensors(staged), query)
        return grid_for(count, threads)

    return Recipe(lambda kernel, target: BlockSchedule(128), lower)


def _results(frame: Frame, threads: int) -> list[OwnRows]:
    """They go through shared memory if a block's fit there."""
    k, room = Tensors(frame).op["k"], min(MOST_BYTES, gpu_of(frame.b).shared_bytes)
    cells = threads * (k + 1)
    if (
        not isinstance(k, int)
        or k <= 1
        or cells * sum(x.element.bytes for x in frame.outputs) > room
    ):
        return []
    return [OwnRows(x, k, cells, lambda query: query) for x in frame.outputs]


def _search_tree(tensors: Tensors, query: Size) -> None:
    search_tree(Ranking.allocate(tensors, 1)(query, 0), depth_of_tree(tensors), lanes=1)


def _tree_schedule(kernel: Kernel, target: Gpu) -> BlockSchedule:
    """Each thread has a box in shared memory: two corners and an index."""
    assert kernel.routine is not None
    points = kernel.routine.operands[0].tensor
    box = 2 * sizes.evaluate(points.shape[1], {}) * points.element.bytes + I64.bytes
    fitting = 1 << (target.shared_bytes // box).bit_length() - 1
    return BlockSchedule(min(fitting, target.most_threads, 512))


BUILD_TREE = Recipe(
    _tree_schedule,
    _build_tree,
    lambda kernel, target, x: require(is_power_of_two(x.threads), "threads is a power of two"),
)
SEARCH_TREE = _for_each_query(_search_tree)
SEARCH_PANELS = _for_each_query(lambda x, query: search_panels(x, query, 1, 1, 1, 1))
