"""A team of clusters for each row of a reduction or a scan.

The fixed order gives neighbouring elements to different lanes, and memory is fastest in vectors of
neighbours. So a team first computes a chunk of its row in vectors, into shared memory, and the
order is applied from there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.fixed_order import UNROLLED_LENGTH, Reduction, prefers_across_rows
from tensmith.kernel.gpu.banks import padding_for
from tensmith.kernel.gpu.threads import (
    BlockSchedule,
    barrier,
    clamped,
    in_lock_step,
    shared_out,
    shared_room,
    whole_subgroups,
)
from tensmith.kernel.gpu.vector_access import access_lanes, check_access_lanes
from tensmith.kernel.recipe import Grid, one_of, require
from tensmith.loop.builder import Buffer, LoopBuilder, Var, run_from
from tensmith.targets import Gpu
from tensmith.targets.gpus import SECTOR_BYTES
from tensmith_dialect import sizes
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, DType

LONGEST_CHUNK = 4096
# With 16 elements for each thread, a multiprocessor has enough of its rows' loads in flight.
_THREAD_ELEMENTS = 16
_TEAMS = (32, 64, 128, 256)
# The neighbouring rows that a block takes: a sector of f32, or all of so few.
SIDE, _WIDEST_SIDE = 8, 16


@dataclass(frozen=True)
class RowSchedule(BlockSchedule):
    threads: int = 128
    across_rows: bool = False  # whether neighbouring threads take neighbouring rows
    # The threads for a row. With 0, its length decides at run time.
    team: int = one_of((0, *_TEAMS), default=0)
    lanes: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_access_lanes(self.lanes)
        if self.team:
            fits = self.team % LANES == 0 and self.team > 0 and self.threads % self.team == 0
            require(fits, "team is 0, or a multiple of 32 that divides threads")
        elif not self.across_rows:
            require(self.threads % (4 * LANES) == 0, "with a team of 0, 128 divides threads")


def chunk_for(target: Gpu, element_bytes: int) -> int:
    """The elements that a block keeps. A power of two, so that chunks pair off as elements do."""
    return min(1 << (shared_room(target) // element_bytes).bit_length() - 1, LONGEST_CHUNK)


def row_schedule(
    kernel: Kernel, target: Gpu, chunk: int, kept_bytes: int, length: Size, pieces: Size = 1
) -> RowSchedule:
    """For rows that come in independent pieces of at most `length` elements, each of which
    takes `kept_bytes` in shared memory."""
    in_pairs = any(op["block"] == 1 for op in kernel.sums)  # which only a team does side by side
    if prefers_across_rows(kernel, whole_subgroups(target, 1)) and not in_pairs:
        is_short, side = sizes.at_most(length, UNROLLED_LENGTH), _side(kernel, target, pieces)
        return RowSchedule(128 if is_short else LANES * side, across_rows=True)
    rows = kernel.count(kernel.row_axes()) * pieces
    lanes = access_lanes(kernel.regroup(r=kernel.row_axes(), k=kernel.summed), "$k")
    lanes = min(lanes, VECTOR_BYTES // kept_bytes)  # a second vector would conflict in the banks
    is_alone = in_lock_step(target) == 1
    if not isinstance(length, int):
        return RowSchedule(64, team=64, lanes=lanes) if is_alone else RowSchedule(lanes=lanes)
    is_few = isinstance(rows, int) and rows < 4 * target.multiprocessors
    wanted = length // (lanes if is_few else _THREAD_ELEMENTS)
    team = next((team for team in _TEAMS if wanted <= team), _TEAMS[-1])
    threads = whole_subgroups(target, team if is_few or is_alone else max(team, 128))
    while _capacity(length, chunk) * (threads // team) > chunk:
        team *= 2
    team = threads if is_alone else team
    return RowSchedule(threads, team=team, lanes=lanes if length >= 2 * LANES else 1)


def _side(kernel: Kernel, target: Gpu, pieces: Size) -> int:
    """A block that has all of a few columns reads one contiguous run. Where the pieces alone fill
    the device, it also takes more of those rows that end in the middle of a sector."""
    columns, most = kernel.extents[kernel.row_axes()[-1]], target.most_threads // LANES
    if not isinstance(columns, int) or columns <= 1:
        return SIDE
    is_ragged = columns * kernel.widest.bytes % SECTOR_BYTES != 0
    if is_ragged and sizes.limit(pieces) >= target.multiprocessors:
        return min(columns, most)
    return columns if columns <= min(_WIDEST_SIDE, most) else SIDE


def check_teams(schedule: RowSchedule, target: Gpu, chunk: int, length: Size) -> None:
    if in_lock_step(target) == 1 and not schedule.across_rows:
        require(schedule.team == schedule.threads, "without subgroups, a team is the whole block")
    if schedule.team and not schedule.across_rows:
        room = _capacity(length, chunk) * (schedule.threads // schedule.team)
        require(room <= chunk, f"a block's rows have room for {chunk} elements: take a larger team")


def _capacity(length: Size, chunk: int) -> int:
    return min(-(-max(length, 1) // LANES) * LANES, chunk) if isinstance(length, int) else chunk


@dataclass(frozen=True)
class Team:
    """The threads of one row, as one of them sees it."""

    b: LoopBuilder
    size: Size
    member: Size
    in_cluster: Size  # this thread's number in its cluster
    lanes: int
    row: Size
    exists: Size  # negative in a team past the last row, which repeats that and must not write
    chunk: int
    # Where its part starts in a shared buffer of elements, and in one of tiles of 32 of those.
    first_slot: Size
    first_tile: Size
    room: int  # the elements of a buffer, for all the block's teams
    tiles: int
    spread: Callable[[Size], Size] = lambda k: k  # how far element k lies from the first

    @staticmethod
    def of(
        b: LoopBuilder, schedule: RowSchedule, chunk: int, rows: Size, length: Size
    ) -> tuple[Team, Grid]:
        size: Size
        teams: Size
        tiles: Size
        if schedule.team:
            size, teams = schedule.team, schedule.threads // schedule.team
            tiles, room = _capacity(length, chunk) // LANES, _capacity(length, chunk) * teams
        else:  # one, two or four rows, as many as fit
            half, quarter = (
                sizes.minimum(sizes.maximum(chunk // parts + 1 - length, 0), 1) for parts in (2, 4)
            )
            teams, quarters, room = 1 + half + 2 * quarter, 4 - 2 * half - quarter, chunk
        blocks = sizes.ceildiv(rows, teams)
        (block,) = b.split(TASK, block=blocks)
        cluster, in_cluster = b.split(THREAD, cluster=schedule.threads // LANES, member=LANES)
        if not schedule.team:
            teams, quarters = b.let("teams", teams, 1, 4), b.let("quarters", quarters, 1, 4)
            size, tiles = schedule.threads // 4 * quarters, chunk // LANES // 4 * quarters
        clusters = size // LANES
        place = b.let("team", cluster // clusters, 0, teams - 1)
        member = b.let("rank", cluster % clusters, 0, clusters - 1) * LANES + in_cluster
        row = clamped(b, "row", number := block * teams + place, rows)
        threads = size, member, in_cluster, schedule.lanes
        parts = place * tiles * LANES, place * tiles, room, room // LANES
        team = Team(b, *threads, row, rows - 1 - number, chunk, *parts)
        return team, Grid(blocks, schedule.threads)

    @staticmethod
    def side_by_side(
        b: LoopBuilder, side: int, chunk: int, element: DType, first: Size, rows: Size
    ) -> tuple[Team, Team]:
        """For so many neighbouring rows, a thread is in two teams: its cluster, and one whose
        threads lie `side` apart, which suits global memory. The rows are interleaved in shared
        memory as they are there, and each has a spare tile."""
        own, padding = 1 << (chunk // side).bit_length() - 1, padding_for(b, side, element)
        tiles = own // LANES + 1

        def spread(k: Size) -> Size:
            return k * side + padding(k)

        def team(x: Size, y: Size) -> Team:
            row, exists = clamped(b, "row", first + x, rows), rows - 1 - first - x
            parts = x, x * tiles, sizes.limit(spread(own)), side * tiles
            return Team(b, LANES, y, y, 1, row, exists, own, *parts, spread)

        y, x = b.split(THREAD, y=LANES, x=side)
        return team(*b.split(THREAD, cluster=side, member=LANES)), team(x, y)

    def allocate(self, element: DType, name: str) -> Buffer:
        return self.b.alloc(self.room, element, name, "shared")

    def slot(self, k: Size) -> Size:
        return self.first_slot + self.spread(k)

    def chunks(self, count: Size, carry: list[Var]) -> Iterator[tuple[Size, Size]]:
        """(first element, number of elements) of each."""
        most = self.chunk
        if self.b.ranges.nonnegative(most - count):
            yield 0, count
            return
        for chunk in self.b.range(sizes.ceildiv(count, most), carry=carry, hint="chunk"):
            filled = sizes.minimum(most, count - most * chunk)
            yield most * chunk, self.b.let("filled", filled, 1, most)

    def elements(self, count: Size) -> Iterator[Size]:
        """This thread's share of `count` steps."""
        return shared_out(self.b, count, self.member, self.size)

    def vectors(self, count: Size) -> Iterator[tuple[Size, Shape]]:
        """This thread's share of `count` elements: the index of each vector, and its tail."""
        for vector in self.elements(sizes.ceildiv(count, self.lanes)):
            yield self._vector(vector), (count - 1 - self._vector(vector),) * (self.lanes > 1)

    def _vector(self, number: Size) -> Size:
        return run_from(number * self.lanes, self.lanes)

    def fill(
        self, buffer: Buffer, count: Size, compute: Callable[[Size, Shape], Var], together: int = 1
    ) -> None:
        """Stores `compute(k, tail)` in slot k. A thread loads vectors `together`, then waits."""
        b, vectors = self.b, sizes.ceildiv(count, self.lanes)
        if isinstance(steps := sizes.ceildiv(vectors, self.size), int) and steps > 0:
            together = -(-steps // -(-steps // together))
        if together == 1:
            for k, tail in self.vectors(count):
                b.store(buffer, self.slot(k), compute(k, tail), self.lanes)
            return
        for step in b.range(sizes.ceildiv(vectors, self.size * together), hint="step"):
            numbers = [(step * together + at) * self.size + self.member for at in range(together)]
            values = [
                compute(
                    self._vector(clamped(b, "vector", number, vectors)),
                    (count - 1 - self._vector(number),) * (self.lanes > 1),
                )
                for number in numbers
            ]
            for number, value in zip(numbers, values, strict=True):
                at = self.slot(self._vector(number))
                b.store(buffer, at, value, self.lanes, (vectors - 1 - number,))

    def chain(
        self, reduction: Reduction, total: Var, count: Size, term: Callable[[Size], Var]
    ) -> Var:
        """Joins each term to its lane's total. Every cluster does, so none waits to be told."""
        carry = [total]
        for k in shared_out(self.b, count, self.in_cluster, LANES, carry):
            carry[0] = reduction.join(carry[0], term(k))
        return carry[0]

    def pair_off(self, reduction: Reduction, buffer: Buffer, count: Size) -> Callable[[Size], Var]:
        """Joins a chunk pairwise, in place, and gives the reduction of its first so many elements.

        This is Fenwick's tree: slot j - 1 ends up with the subtree of the elements before j that
        j's lowest set bit counts.
        """
        b = self.b
        width = [b.constant(1, I64)]
        for again in b.repeat(width):
            half = b.let("half", width[0], 1, self.chunk)
            for pair in self.elements(count // (2 * half)):
                last = self.slot(2 * half * (pair + 1) - 1)
                b.store(
                    buffer, last, reduction.join(b.load(buffer, last - half), b.load(buffer, last))
                )
            barrier(b)
            width[0] *= 2
            again(width[0] * 2 <= b.index(sizes.minimum(count, self.chunk)))

        def prefix(end: Size) -> Var:
            state = [b.index(end), reduction.identity(1)]
            for _ in b.when(end - 1, carry=state):
                for more in b.repeat(state):
                    j, total = state
                    subtree = b.load(buffer, self.slot(b.let("end", j, 1, self.chunk) - 1))
                    state[:] = j & (j - 1), reduction.join(subtree, total)
                    more(state[0].ne(0))
            return state[1]

        return prefix
