"""Fourier transforms of rows that fit a core's cache.

A row's real and imaginary parts lie apart in scratch, so no butterfly shuffles. Vectors run either
*across* rows, one to a lane, or *along* one row. Along a row, the first stages have long runs of c
and the last have long runs of k, and one transposition between them keeps both contiguous.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.cpu.sweep import vectors
from tensmith.kernel.cpu.tasks import block_of
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid, Recipe, check_lanes, require
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Buffer, LoopBuilder, lane
from tensmith.loop.complex import Complex
from tensmith.loop.transpose import transpose
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Shape, Size

from .stockham import Algorithm, Rows, Sweep

# Lanes count through this many rows, if the trailing axes have as many: few vectors are partial.
_SIDE_ROWS = 64
# Memory that is far apart from slot to slot is read in runs of this length.
_RUN_BYTES = 512


@dataclass(frozen=True)
class FftSchedule:
    lanes: int
    across: bool
    vectors: int = 1  # of rows, that are read and written together
    task_points: int = 8192

    def __post_init__(self) -> None:
        check_lanes(self.lanes)
        require(min(self.vectors, self.task_points) > 0, "vectors and task_points are positive")


def _width(count: int, lanes: int) -> int:
    """The longest vector that `count` elements fill."""
    return min(lanes, 1 << count.bit_length() - 1)


def _steps(count: int, lanes: int) -> int:
    return -(-count // _width(count, lanes))


def _turning_point(rows: Rows, lanes: int) -> tuple[int, int]:
    """Along a row: how many vectors are loaded, and how many stages precede the transposition."""

    def loads(turn: int) -> int:
        total = 0
        for number, stage in enumerate(rows.stages):
            outer, inner = (stage.done, stage.rest)[:: 1 if number < turn else -1]
            total += stage.radix * outer * _steps(inner, lanes)
            if number == turn > 0:
                height, width = stage.done, stage.radix * stage.rest
                tile = _width(min(height, width), lanes)
                total += tile * _steps(height, tile) * _steps(width, tile)
        return total

    return min((loads(turn), turn) for turn in range(len(rows.stages) + 1))


def _side(rows: Rows, lanes: int) -> int:
    """The first of the trailing axes of `rows.shape` that lanes count through."""
    first = len(rows.shape)
    while first and (count := sizes.limit(sizes.product(rows.shape[first:]))) < _SIDE_ROWS:
        if first == rows.axis and 2 * count >= lanes and count > 1:
            break
        first -= 1
    return first


def _default_schedule(kernel: Kernel, target: Cpu) -> FftSchedule:
    rows = Rows(kernel)
    lanes = target.vectors.lanes(rows.transform.part)
    count = sizes.limit(sizes.product(rows.shape[_side(rows, lanes) :]))
    if any(rows.lie_side_by_side) and count > 1:
        lanes = _width(2 * count - 1, lanes)
        run = _RUN_BYTES // (2 * rows.transform.part.bytes * lanes)
        return FftSchedule(lanes, across=True, vectors=max(min(run, count // _SIDE_ROWS), 1))
    # Across rows, each stage loads every point, and so does a transposition at either end. Scratch
    # that is several times the first-level cache costs about as much again.
    loads = (len(rows.stages) + 2) * rows.padded * -(-count // lanes)
    loads *= 2 if 2 * rows.padded * target.vectors.bytes > target.l1_bytes else 1
    return FftSchedule(lanes, across=loads < count * _turning_point(rows, lanes)[0])


def _overlapping(b: LoopBuilder, count: int, width: int, hint: str) -> Iterator[Size]:
    """The starts of vectors that cover [0, count). The last one does some of the work again."""
    for step in b.range(-(-count // width), hint=hint):
        yield b.let(hint, sizes.minimum(step * width, count - width), 0, count - width)


@dataclass(frozen=True)
class _Planes:
    """Scratch with `size` real parts and as many imaginary ones."""

    b: LoopBuilder
    buffer: Buffer
    size: int
    start: Size = 0

    def of_vector(self, number: Size) -> _Planes:
        return replace(self, start=2 * self.size * number)

    def load(self, at: Size, lanes: int) -> Complex:
        at += self.start
        return Complex(*(self.b.load(self.buffer, at + n, lanes) for n in (0, self.size)))

    def store(self, at: Size, z: Complex, lanes: int) -> None:
        at += self.start
        self.b.store(self.buffer, at, z.real, lanes)
        self.b.store(self.buffer, at + self.size, z.imag, lanes)

    def transpose_into(
        self, other: _Planes, tile: int, source: tuple[Size, int], target: tuple[Size, int]
    ) -> None:
        """A square tile. Each place is its first element's offset and the step between its rows."""
        b, along = self.b, lane if tile > 1 else 0
        for plane in b.range(2, hint="plane"):
            start = self.start + plane * self.size + source[0]
            end = other.start + plane * other.size + target[0]
            rows = [b.load(self.buffer, start + n * source[1] + along, tile) for n in range(tile)]
            for n, column in enumerate(transpose(rows)):
                b.store(other.buffer, end + n * target[1] + along, column)


class _Scratch:
    """The slots of one row, or of a row for each lane. A sweep goes from one copy to the other."""

    def __init__(self, frame: Frame, schedule: FftSchedule) -> None:
        self.b, self.rows = frame.b, Rows(frame.kernel)
        self.lanes, self.across = schedule.lanes, schedule.across
        self.algorithm = Algorithm(Tensors(frame), self.rows)
        # One more vector keeps the four planes off each other's cache sets.
        size = -(-self.rows.slots // self.lanes) * self.lanes
        size = size * (self.lanes if self.across else 1) + self.lanes
        self.now, self.next = (
            self.planes(size, name, schedule.vectors) for name in ("slots", "others")
        )

    def planes(self, size: int, name: str, copies: int = 1) -> _Planes:
        return _Planes(
            self.b, self.b.alloc(2 * size * copies, self.rows.transform.part, name), size
        )

    def at(self, slot: Size) -> Size:
        return slot * self.lanes + lane if self.across else slot

    def run(self, sweep: Sweep) -> None:
        for loop in (loop for loop in sweep if loop.inner):
            width = 1 if self.across else _width(loop.inner, self.lanes)
            lanes = self.lanes if self.across else width

            def load(slot: Size, lanes: int = lanes) -> Complex:
                return self.now.load(self.at(slot), lanes)

            for outer in self.b.range(loop.outer, hint="outer"):
                for inner in _overlapping(self.b, loop.inner, width, "inner"):
                    for slot, z in loop.step(load, outer, inner + lane if width > 1 else inner):
                        self.next.store(self.at(slot), z, lanes)
        self.now, self.next = self.next, self.now

    def turn(self, height: int, width: int) -> None:
        """From y by rows to y by columns."""
        tile = _width(min(height, width), self.lanes)
        for k in _overlapping(self.b, height, tile, "k"):
            for c in _overlapping(self.b, width, tile, "c"):
                source, target = (k * width + c, width), (c * height + k, height)
                self.now.transpose_into(self.next, tile, source, target)
        self.now, self.next = self.next, self.now

    def stages(self, inverse: bool) -> None:
        rows = self.rows
        turn = len(rows.stages) if self.across else _turning_point(rows, self.lanes)[1]
        for number, stage in enumerate(rows.stages):
            if number == turn > 0:
                self.turn(stage.done, stage.radix * stage.rest)
            self.run(self.algorithm.butterflies(stage, inverse, by_columns=number >= turn))

    def transform(self, vector: Size = 0) -> None:
        self.now, self.next = self.now.of_vector(vector), self.next.of_vector(vector)
        self.algorithm.run(self.run, self.stages)


def _along(scratch: _Scratch, row: Shape) -> None:
    b, lanes, algorithm = scratch.b, scratch.lanes, scratch.algorithm
    for slot, tail in vectors(b, scratch.rows.slots_in, lanes):
        scratch.now.store(slot + lane, algorithm.read(row, slot + lane, lanes, tail), lanes)
    scratch.transform()
    for slot, tail in vectors(b, scratch.rows.slots_out, lanes):
        algorithm.write(row, slot + lane, scratch.now.load(slot + lane, lanes), tail)


@dataclass(frozen=True)
class _Bundle:
    """`count` rows with a lane each. Where memory runs along them, they pass through a tile."""

    scratch: _Scratch
    row: Callable[[Size], Shape]
    count: Size

    def _vectors(self) -> Iterator[Size]:
        return self.scratch.b.range(sizes.ceildiv(self.count, self.scratch.lanes), hint="vector")

    def _side_by_side(self, slots: int) -> Iterator[tuple[_Planes, Shape, Size, Shape]]:
        """(planes, rows, slot, tail) for each vector of each slot."""
        scratch, lanes = self.scratch, self.scratch.lanes
        for slot in scratch.b.range(slots, hint="slot"):
            for first, tail in vectors(scratch.b, self.count, lanes):
                yield scratch.now.of_vector(first // lanes), self.row(first + lane), slot, tail

    def _runs(self, slots: int) -> Iterator[tuple[Size, Size]]:
        """(vector, first slot) for each tile."""
        for vector in self._vectors():
            for run in self.scratch.b.range(-(-slots // self.scratch.lanes), hint="run"):
                yield vector, run * self.scratch.lanes

    def _tile_rows(
        self, vector: Size, slot: Size, slots: int
    ) -> Iterator[tuple[Size, Shape, Shape]]:
        """(place in the tile, row, tail) for each row of a tile."""
        b, lanes = self.scratch.b, self.scratch.lanes
        for is_full in b.branch(b.holds(slots - slot - lanes if slots % lanes else 0)):
            tail = () if is_full else (slots - slot - 1 - lane,)
            for n in b.range(block_of(b, "present", self.count, lanes, vector), hint="row"):
                yield n * lanes + lane, self.row(vector * lanes + n), tail

    def run(self) -> None:
        scratch, lanes = self.scratch, self.scratch.lanes
        rows, algorithm = scratch.rows, scratch.algorithm
        reads_across, writes_across = rows.lie_side_by_side
        tile = scratch.planes(lanes * lanes, "tile")
        if reads_across:
            for planes, row, slot, tail in self._side_by_side(rows.slots_in):
                planes.store(scratch.at(slot), algorithm.read(row, slot, lanes, tail), lanes)
        else:
            for vector, slot in self._runs(rows.slots_in):
                for at, row, tail in self._tile_rows(vector, slot, rows.slots_in):
                    tile.store(at, algorithm.read(row, slot + lane, lanes, tail), lanes)
                planes = scratch.now.of_vector(vector)
                tile.transpose_into(planes, lanes, (0, lanes), (slot * lanes, lanes))
        for vector in self._vectors():
            scratch.transform(vector)
        if writes_across:
            for planes, row, slot, tail in self._side_by_side(rows.slots_out):
                algorithm.write(row, slot, planes.load(scratch.at(slot), lanes), tail)
        else:
            for vector, slot in self._runs(rows.slots_out):
                planes = scratch.now.of_vector(vector)
                planes.transpose_into(tile, lanes, (slot * lanes, lanes), (0, lanes))
                for at, row, tail in self._tile_rows(vector, slot, rows.slots_out):
                    algorithm.write(row, slot + lane, tile.load(at, lanes), tail)


def _lower(frame: Frame, schedule: FftSchedule) -> Grid:
    b, scratch = frame.b, _Scratch(frame, schedule)
    rows, together = scratch.rows, schedule.lanes * schedule.vectors if schedule.across else 1
    first = _side(rows, schedule.lanes) if schedule.across else 0
    front, side = rows.shape[:first], rows.shape[first:]
    groups = sizes.ceildiv(total := sizes.product(side), together)
    per_task = max(schedule.task_points // (together * rows.padded), 1)
    counts = {"g": sizes.product(front), "block": sizes.ceildiv(groups, per_task)}
    g, block = b.split(TASK, **counts)
    for step in b.range(block_of(b, "groups", groups, per_task, block), hint="group"):
        group = block * per_task + step

        def row(number: Size, start: Size = group * together) -> Shape:
            return (*sizes.delinearize(g, front), *sizes.delinearize(start + number, side))

        if schedule.across:
            count = block_of(b, "rows", total, together, group, schedule.lanes)
            _Bundle(scratch, row, count).run()
        else:
            _along(scratch, row(0))
    return Grid(sizes.product(counts.values()))


RECIPE = Recipe(_default_schedule, _lower)
