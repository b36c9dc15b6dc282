"""An operand's tiles in shared memory, and how a block's threads fill them.

A tile lies as its operand does, so it is filled in whole vectors. A vector of padding stands before
each row that would start in the first bank again. Eight rows then start in eight different groups
of banks, so a column of vectors takes one pass, and so does a run of short rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.vector_access import is_vectorizable
from tensmith.kernel.point import Point
from tensmith.loop.builder import Buffer, run_from
from tensmith.targets.matrix_instructions import MatrixInstruction
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.ops.loop import LANE, THREAD
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import DType

from .words import byte_type, is_zero, uncast

_BANK_GROUPS = 8  # of 16 bytes each
# The threads along each of two overlapping rows, which then fetch the same sectors together.
_HALF_WARP = 16


@dataclass(frozen=True)
class Tile:
    """`positions` rows of A or columns of B, and `depth` steps of the sum."""

    element: DType
    positions: int
    depth: int
    along_depth: bool  # whether those steps are what is contiguous
    # A warp takes words of four rows at once, which then have to start two vectors apart.
    by_words: bool = False
    start: Size = 0
    # For bytes that `ldmatrix` transposes in pairs: of 16 steps, the first 8 rows have the first
    # half of each word, and the next 8 the second.
    in_halves: bool = False

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.element.bytes

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows in memory, and the vectors in each."""
        rows, length = (self.positions, self.depth)[:: 1 if self.along_depth else -1]
        return rows, -(-length // self.vector)

    def row_start(self, row: Size) -> Size:
        vectors = self.shape[1]
        if self.by_words:
            return self.vector * row * (vectors + (2 - vectors) % 4)
        common = 0 if vectors % 2 else math.gcd(vectors, _BANK_GROUPS)
        return self.vector * (row * vectors + row * common // _BANK_GROUPS)

    @property
    def count(self) -> int:
        return sizes.limit(self.row_start(self.shape[0]))

    @property
    def bytes(self) -> int:
        return self.count * self.element.bytes

    def at(self, position: Size, k: Size) -> Size:
        row, column = (position, k) if self.along_depth else (k, position)
        return self.start + self.row_start(row) + column

    def step_in(self, row: Size) -> Size:
        """The step of the sum that a row holds, where positions are contiguous."""
        if not self.in_halves:
            return row
        return row // 16 * 16 + row % 8 // 2 * 4 + row // 8 % 2 * 2 + row % 2

    def moved(self, elements: Size) -> Tile:
        return replace(self, start=self.start + elements)


@dataclass(frozen=True)
class Operand:
    """A value along the axes `position` and `depth`, and how it had best be read."""

    value: Value
    position: str
    depth: str
    tile: Tile
    lanes: int  # that a thread takes at once
    read: Op | None  # if it is just that read
    spacing: int = 0  # the bytes between the tile's rows in global memory, where that is known
    # For one that is not made an element at a time: fills a tile with the steps in [first, end).
    fill: Callable[[Buffer, Tile, Size, Size], None] | None = None

    @property
    def is_copied(self) -> bool:
        """Whether it can go to shared memory without passing through registers."""
        return self.read is not None and self.lanes == self.tile.vector

    @property
    def overlaps(self) -> bool:
        """Whether the tile's rows share sectors, as windows over a few channels do."""
        return 0 < self.spacing < self.tile.shape[1] * VECTOR_BYTES

    @staticmethod
    def of(
        kernel: Kernel,
        value: Value,
        instruction: MatrixInstruction,
        along_depth: bool | None = None,
        **extents: int,
    ) -> Operand:
        """`extents` has the tile's positions and then its depth, each under its axis's name."""
        (position, positions), (depth, steps) = extents.items()
        element = (instruction.takes_bytes and byte_type(value)) or instruction.operand
        unpadded = _without_padding(uncast(_without_padding(value), element))
        read = unpadded.op if unpadded.tensor.element is element else None
        if read is None or read.name != "kernel.read" or kernel.needs[read]:
            read = None
        value = read.result if read else uncast(value, element)
        if along_depth is None:
            along_depth = runs_along(kernel, value, depth, position)
        by_words = instruction.format == "tf32" and not along_depth
        in_halves = instruction.takes_bytes and instruction.on_tensor_cores and not along_depth
        tile = Tile(element, positions, steps, along_depth, by_words, in_halves=in_halves)
        axis, most = depth if along_depth else position, tile.vector
        if instruction.takes_bytes:  # 16 floats for each vector of bytes would take the registers
            most = read_lanes(kernel, value, axis, most)
        lanes = widest_run(kernel, value, axis, most)
        spacing = spacing_of(kernel, value, position if along_depth else depth, axis)
        return Operand(value, position, depth, tile, lanes, read, spacing)


def spacing_of(kernel: Kernel, value: Value, down: str, along: str) -> int:
    """The bytes from the first row of a matrix to the second, or 0 if only the call knows them."""
    for read in kernel.reads(value):
        if kernel.depends[read] >= {f"${down}", f"${along}"}:
            offset = kernel.accesses[read].offset
            first, second = (sizes.substitute(offset, {f"${down}": row}) for row in (0, 1))
            if isinstance(step := second - first, int):
                return abs(step) * read.result.tensor.element.bytes
    return 0


def runs_along(kernel: Kernel, value: Value, axis: str, other: str) -> bool:
    """Whether `value` is at least as contiguous along `axis` as along the `other`."""

    def merit(axis: str) -> int:
        strides = (kernel.stride(read, f"${axis}", 2) for read in kernel.reads(value))
        return sum({0: 1, 1: 2, -1: 2}.get(s, 0) if isinstance(s, int) else 0 for s in strides)

    return merit(axis) >= merit(other)


def read_lanes(kernel: Kernel, value: Value, axis: str, most: int) -> int:
    """The elements in a vector of the widest type that is read along `axis`, up to `most`."""
    reads = (read for read in kernel.reads(value) if f"${axis}" in kernel.depends[read])
    return min(VECTOR_BYTES // max((x.result.tensor.element.bytes for x in reads), default=1), most)


def widest_run(kernel: Kernel, value: Value, axis: str, most: int) -> int:
    """The most neighbours along `axis`, in halves of `most`, that each read gets at once."""
    reads = kernel.reads(value)
    while most > 1 and not all(is_vectorizable(kernel, op, f"${axis}", most) for op in reads):
        most //= 2
    return most


def _without_padding(value: Value) -> Value:
    """Zeros around a read need no select: the read gives 0 where its conditions fail."""
    if value.op is None or value.op.name != "graph.select":
        return value
    condition, inside, outside = value.op.operands
    holds, read = condition.op, (narrow_source(inside) or inside).op
    if not (holds and read) or (holds.name, read.name) != ("kernel.holds", "kernel.read"):
        return value
    return inside if is_zero(outside) and {*holds["where"]} <= {*read["where"]} else value


@dataclass(frozen=True, eq=False)
class GuardedPoint(Point):
    """A point that may lie outside the kernel's extents, where each of its reads gives 0."""

    inside: Shape = ()

    @staticmethod
    def of(point: Point, *inside: Size) -> GuardedPoint:
        return GuardedPoint(point.frame, point.names, point.lanes, (), point.values, inside)

    def access(self, op: Op) -> tuple[Size, Shape]:
        offset, where = super().access(op)
        return offset, (*where, *self.inside) if op.name == "kernel.read" else where


class Staging:
    """One thread's part in filling an operand's tiles.

    Eight neighbouring vectors have to reach all the banks. Where a row has only g of them to give,
    they come from 8 / g neighbouring rows.
    """

    def __init__(
        self, origin: Point, operand: Operand, buffer: Buffer, threads: int, asynchronous: bool
    ) -> None:
        self.origin, self.operand, self.buffer = origin, operand, buffer
        self.b, self.asynchronous = origin.frame.b, asynchronous and operand.is_copied
        (rows, vectors), vector, lanes = operand.tile.shape, operand.tile.vector, operand.lanes
        g = math.gcd(vectors, _BANK_GROUPS)
        run = min(g * vector, _HALF_WARP * lanes) if operand.overlaps else g * vector
        digits = (  # from the fastest: (count, rows, columns) for each step
            (run // lanes, 0, lanes),
            (_BANK_GROUPS // g, 1, 0),
            (vectors * vector // run, 0, run),
            (rows * g // _BANK_GROUPS, _BANK_GROUPS // g, 0),
        )
        thread, used = sizes.symbol(THREAD), 1
        self.places: list[tuple[Size, Size]] = [(0, 0)]
        for count, down, across in digits:  # threads take what they can, and unrolling the rest
            shared = math.gcd(count, threads // used)
            own = self.b.let("digit", thread // used % shared, 0, shared - 1) if shared > 1 else 0
            steps = itertools.product(range(0, count, shared), self.places)
            self.places = [(r + (own + at) * down, c + (own + at) * across) for at, (r, c) in steps]
            used *= shared
        self.takes_part = (used - 1 - thread,) * (used < threads)

    def slots(self, tile: Tile) -> Iterator[Size]:
        """Where this thread writes."""
        lanes = self.operand.lanes
        return (tile.start + tile.row_start(r) + run_from(c, lanes) for r, c in self.places)

    def start(
        self, tile: Tile, first: Size, k_first: Size, k_end: Size, end: Size | None = None
    ) -> Callable[[], None]:
        """Starts to read a tile, and gives what finishes the job. Steps from `k_end` on are 0.
        Positions from `end` on, or past the last, are not read and may be anything."""
        b, operand, kernel = self.b, self.operand, self.origin.frame.kernel
        if fill := operand.fill:
            return lambda: fill(self.buffer, tile, k_first, k_end)
        end, pending = kernel.extents[f"${operand.position}"] if end is None else end, []
        for (row, column), slot in zip(self.places, self.slots(tile), strict=True):
            run = run_from(column, operand.lanes)
            position, k = (row, run) if tile.along_depth else (run, tile.step_in(row))
            point = self.origin.at(
                **{operand.position: first + position, operand.depth: k_first + k}
            )
            inside = (end - 1 - first - position, k_end - 1 - k_first - k)
            point = GuardedPoint.of(point.vector(operand.lanes), *inside, *self.takes_part)
            if not (self.asynchronous and self._copy(point, slot)):
                for read in kernel.reads(operand.value):
                    point[read.result]
                pending.append((point, slot))

        def finish() -> None:
            for point, slot in pending:
                x = point[operand.value]
                if operand.read is None:
                    x = b.select(b.holds(point.inside[1], lanes=operand.lanes), x, 0)
                b.store(self.buffer, slot, x.convert(tile.element), operand.lanes, self.takes_part)

        return finish

    def _copy(self, point: GuardedPoint, slot: Size) -> bool:
        """Copies a vector, unless it is no prefix of 16 contiguous bytes."""
        b, lanes, read = self.b, self.operand.lanes, self.operand.read
        assert read is not None
        ranges, (offset, where) = b.ranges.below(LANE, lanes), point.access(read)
        source = point.frame.inputs[read.operands[0]]
        lines = [sizes.linear_in(ranges.simplify(size), LANE) for size in (offset, *where)]
        (slope, origin), *conditions = (line or (None, 0) for line in lines)
        if slope != 1 or any(step not in (0, -1) for step, _ in conditions):
            return False
        count: Size = lanes
        admitted = []
        for step, room in conditions:
            if step == 0 or (room + 1) % lanes == 0:
                admitted.append(room)
            else:
                count = sizes.minimum(count, room + 1)
        at = sizes.substitute(slot, {LANE: 0})
        undecided = tuple(dict.fromkeys(c for c in admitted if not b.ranges.nonnegative(c)))
        for _ in b.when(*self.takes_part):
            for aligned in b.branch(b.holds(-(origin % lanes))):
                if aligned:
                    stated = {"origin": origin, "at": at, "count": count, "where": undecided}
                    b.effect("copy", [source, self.buffer], **stated)
                else:
                    b.store(self.buffer, slot, point.at()[read.result], lanes)
        return True
