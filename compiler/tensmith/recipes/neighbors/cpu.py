"""Building a k-d tree, and searching for neighbours.

Each thread builds the part of the tree above a range of leaves, in an order of the points that is
its own. Threads repeat each other's work on the few nodes that they share, and so never wait.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, require
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Buffer, lane
from tensmith.recipes.sort.entries import Entry, key_of, trailing_zeros
from tensmith.recipes.sort.merge_sort import Sorter, SortSchedule, halvings
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, WORKERS
from tensmith_dialect.ops.routines.neighbors import LEAF
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I32, I64

from .kd_tree import Box, TreeBuffers, depth_for, range_of
from .ranking import Ranking
from .search import depth_of_tree, likely_child, queries_of, search_panels, search_tree

# Each builder has scratch for all the points. With this many, shared nodes take most of the time.
_MOST_BUILDERS = 8
_TASKS_PER_THREAD = 2


def _building_schedule(kernel: Kernel, target: Cpu) -> SortSchedule:
    assert kernel.routine is not None
    return SortSchedule.of(target, kernel.routine.operands[0].tensor.element, 2 * LEAF)


def _build_tree(frame: Frame, schedule: SortSchedule) -> Grid:
    b, tensors, lanes = frame.b, Tensors(frame), schedule.lanes
    points, tree = tensors.op.operands[0].tensor, TreeBuffers(tensors)
    count, tasks = points.shape[0], sizes.minimum(sizes.symbol(WORKERS), _MOST_BUILDERS)
    sorter = Sorter.allocate(b, count, points.element, schedule)
    order = b.alloc(count, I64, "order")
    (task,), depth = b.split(TASK, builder=tasks), depth_for(b, count)
    first_leaf, end_leaf = ((b.index(task + side) << depth) / b.index(tasks) for side in (0, 1))
    for at, tail in vectors(b, count, lanes):
        b.store(order, at + lane, b.index(at + lane, lanes=lanes), where=tail)
    for _ in b.when(-task):
        tree.clear_unused(depth)
    # Depth first, so that a subtree's points stay in the cache: the nodes that start at each leaf.
    for leaf in map(b.index, b.range(b.let("end", end_leaf), b.let("first", first_leaf))):
        height = b.let("height", b.select(leaf.eq(first_leaf), depth, trailing_zeros(leaf)))
        for below in (b.index(height - step) for step in b.range(height + 1, hint="step")):
            level, number = depth - below, leaf >> below
            start, own = range_of(count, level, number)
            box = _box_of(tensors, order, start, own, lanes)
            for is_ours in b.branch((number << below).eq(leaf)):
                if is_ours:
                    tree.store_box((level.like(1) << level) + number, box)
            for is_leaf in b.branch(below.eq(0)):
                if is_leaf:
                    _store_leaf(tree, order, start, own, lanes)
                else:
                    _sort_node(tensors, sorter, order, start, own, box.widest())
    return Grid(tasks)


def _box_of(tensors: Tensors, order: Buffer, start: Size, count: Size, lanes: int) -> Box:
    b, box = tensors.frame.b, Box.empty(tensors, lanes)
    for at, tail in vectors(b, count, lanes, box.parts):
        box.include(tensors, b.load(order, start + at + lane, lanes, tail), tail)
    for half in halvings(lanes // 2):
        upper = [b.shuffle(x, x, range(half, 2 * half)) for x in box.parts]
        box = Box([b.shuffle(x, x, range(half)) for x in box.parts])
        box.join(upper)
    return box


def _sort_node(
    tensors: Tensors, sorter: Sorter, order: Buffer, start: Size, count: Size, axis: Size
) -> None:
    b, lanes = tensors.frame.b, sorter.schedule.lanes
    for at, tail in vectors(b, count, lanes):
        index = b.load(order, start + at + lane, lanes, tail)
        key = key_of(tensors.read(0, (b.let("point", index), axis), lanes, tail))
        sorter.entries.store(at + lane, Entry.of(key, index))
    base = sorter.sort(0, count)
    for at, tail in vectors(b, count, lanes):
        index = sorter.entries.load(base + at + lane, lanes).position
        b.store(order, start + at + lane, index, where=tail)


def _store_leaf(tree: TreeBuffers, order: Buffer, start: Size, count: Size, lanes: int) -> None:
    b = tree.tensors.frame.b
    for vector in b.range(sizes.ceildiv(count, lanes), hint="v"):
        at, tail = start + vector * lanes + lane, (count - 1 - vector * lanes - lane,)
        index = b.load(order, at, lanes, tail)
        b.store(tree.order, at, index, where=tail)
        tree.store_coordinates(at, index, tail)


@dataclass(frozen=True)
class WalkSchedule(SortSchedule):
    queries: int = 1 << 16  # at most, in a task: the more, the closer they lie to each other

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.queries <= 1 << 24, "queries is at least 1 and at most 2^24")


@dataclass(frozen=True)
class PanelSchedule:
    rows: int  # the queries in a tile
    queries: int = 64  # at most, in a task

    def __post_init__(self) -> None:
        require(0 < self.rows <= 16, "rows is at least 1 and at most 16")
        require(0 < self.queries <= 4096, "queries is at least 1 and at most 4096")


def _panel_schedule(kernel: Kernel, target: Cpu) -> PanelSchedule:
    """The sums take half of the registers."""
    assert kernel.routine is not None
    found = kernel.routine.results[0].tensor
    rows = target.vectors.registers // 2 * target.vectors.lanes(found.element) // LEAF
    return PanelSchedule(max(min(rows, sizes.limit(found.shape[0])), 1))


def _queries_of_task(frame: Frame, most: int) -> tuple[Size, Size, Grid]:
    """The first and how many. Few queries are still shared among the threads."""
    b, queries = frame.b, queries_of(Tensors(frame).op)
    share = sizes.ceildiv(queries, _TASKS_PER_THREAD * sizes.symbol(WORKERS))
    per_task = sizes.maximum(sizes.minimum(share, most), 1)
    tasks = sizes.ceildiv(queries, per_task)
    (task,), tall = b.split(TASK, block=tasks), b.let("tall", per_task, 1)
    return task * tall, block_of(b, "here", queries, tall, task), Grid(tasks)


def _search_tree(frame: Frame, schedule: WalkSchedule) -> Grid:
    """Queries go in the order of their leaves, so that each finds its nodes in the cache."""
    b, tensors = frame.b, Tensors(frame)
    first, count, grid = _queries_of_task(frame, schedule.queries)
    most = sizes.minimum(queries_of(tensors.op), schedule.queries)
    sorter, depth = Sorter.allocate(b, most, I32, schedule), depth_of_tree(tensors)
    (nodes,) = sorter.entries.words
    for r in b.range(count, hint="r"):
        b.store(nodes, r, b.index(1))
    for _ in b.range(b.let("depth", depth), hint="level"):  # outermost, so that the loads overlap
        for r in b.range(count, hint="r"):
            b.store(nodes, r, likely_child(tensors, b.load(nodes, r), first + r))
    for r in b.range(count, hint="r"):
        sorter.entries.store(r, Entry.of(b.load(nodes, r).convert(I32), b.index(r)))
    base, ranking_of = sorter.sort(0, count), Ranking.allocate(tensors, 1)
    for r in b.range(count, hint="r"):
        query = first + b.let("query", sorter.entries.load(base + r).position)
        search_tree(ranking_of(query, 0), depth, LEAF)
    return grid


def _search_panels(frame: Frame, schedule: PanelSchedule) -> Grid:
    first, count, grid = _queries_of_task(frame, schedule.queries)
    search_panels(Tensors(frame), first, count, schedule.queries, schedule.rows, LEAF)
    return grid


BUILD_TREE = Recipe(_building_schedule, _build_tree)
SEARCH_TREE = Recipe(
    lambda kernel, target: WalkSchedule(target.vectors.lanes(I64), 2), _search_tree
)
SEARCH_PANELS = Recipe(_panel_schedule, _search_panels)
