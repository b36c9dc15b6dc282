"""A product with one row, which is bound by reading the matrix once.

The fixed order's chains are independent, so a thread takes one chain of a few columns, straight
from memory. The chains then meet in shared memory and are added in order. Bytes take `dp4a`.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.kernel.gpu.threads import barrier, clamped
from tensmith.kernel.gpu.vector_access import tail_of, unpacked
from tensmith.kernel.point import Frame, Point
from tensmith.kernel.recipe import power_of_two_for
from tensmith.loop.builder import Buffer, Var, packed, run_from
from tensmith.recipes.contraction.matrices import Matrices
from tensmith.targets import Gpu
from tensmith.targets.dot_instructions import WORD
from tensmith_dialect import sizes
from tensmith_dialect.fragments import BYTE_FORMATS
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType

from .tiles import read_lanes, runs_along, widest_run
from .words import dot, uncast, words_across, words_along

# The steps, or words of them, that a thread loads before it waits for the first.
_STEPS = 8
MOST_LANES = 4
# The threads that read a sector of f32 together.
_LEAST_SIDE = 8
# A block with more elements of the matrix is narrowed, if multiprocessors would else be idle.
_BRIEF = 1 << 14


@dataclass(frozen=True)
class MatrixVector:
    """A block is `chains` x `side` threads, each with `lanes` columns."""

    matrices: Matrices
    chains: int
    side: int
    lanes: int
    format: str | None  # of a product of bytes

    @staticmethod
    def of(
        matrices: Matrices, threads: int, target: Gpu, format: str | None, columns: int
    ) -> MatrixVector:
        """For a call with so many `columns` in all its matrices."""
        kernel, depth = matrices.kernel, matrices.kernel.extents["$k"]
        wanted, lanes = sizes.ceildiv(depth, matrices.contraction["block"]), 1
        is_many = columns * sizes.smallest(wanted) >= target.filling_threads
        spread = columns // target.multiprocessors
        widest = max(spread, _BRIEF // max(sizes.limit(depth), 1))  # of a block, in columns
        if (is_many or format) and not runs_along(kernel, matrices.b, "k", "n"):
            fitting = power_of_two_for(widest // (2 * _LEAST_SIDE) + 1, 1, MOST_LANES)
            most = MOST_LANES if format else fitting
            lanes = widest_run(kernel, matrices.b, "n", read_lanes(kernel, matrices.b, "n", most))
        least = max(target.line_bytes // 4 // lanes, _LEAST_SIDE)
        chains = power_of_two_for(sizes.limit(wanted), 1, max(threads // least, 1))
        while threads // chains > _LEAST_SIDE and threads // chains * lanes > widest:
            chains *= 2
        return MatrixVector(matrices, chains, threads // chains, lanes, format)

    @property
    def blocks(self) -> dict[str, Size]:
        batches, _, n, _ = self.matrices.kernel.extents.values()
        return {"g": batches, "strip": sizes.ceildiv(n, self.side * self.lanes)}

    @property
    def steps(self) -> int:
        return _STEPS * WORD if self.format else _STEPS

    def lower(self, frame: Frame, ends: Buffer) -> None:
        """`ends` is shared, with room for `MOST_LANES` sums of each thread."""
        b, op, lanes = frame.b, self.matrices.contraction, self.lanes
        (_, _, n, depth), block = frame.kernel.extents.values(), op["block"]
        b.multiplies_in("scalar")
        g, strip = b.split(TASK, **self.blocks)
        y, x = b.split(THREAD, y=self.chains, x=self.side)
        vector, vectors = strip * self.side + x, sizes.ceildiv(n, lanes)
        first = clamped(b, "vector", vector, vectors) * lanes
        point = frame.at(g=g, m=0, n=run_from(first, lanes)).vector(lanes, tail_of(first, lanes, n))
        element, chains = op.result.tensor.element, sizes.maximum(sizes.ceildiv(depth, block), 1)

        def place(y: Size) -> Size:
            return run_from((y * self.side + x) * lanes, lanes)

        total = [b.constant(-0.0, element, lanes)]
        for turn in b.range(sizes.ceildiv(chains, self.chains), carry=total, hint="turn"):
            start = (turn * self.chains + y) * block
            count = b.let("count", sizes.maximum(sizes.minimum(block, depth - start), 0), 0, block)
            is_whole = depth % self.steps == 0 and block % self.steps == 0
            b.store(ends, place(y), self._chain(point, start, count, is_whole))
            barrier(b)
            made = sizes.minimum(self.chains, chains - turn * self.chains)
            for _ in b.when(-y, carry=total):
                for at in b.range(made, carry=total, hint="chain"):
                    total[0] += b.load(ends, place(at), lanes)
            barrier(b)
        for _ in b.when(-y, vectors - 1 - vector):
            point.values[op.result] = total[0]
            point.write()

    def _chain(self, point: Point, start: Size, count: Size, is_whole: bool) -> Var:
        b, steps, operands = point.frame.b, self.steps, (self.matrices.a, self.matrices.b)
        chain = [b.constant(0, operands[0].tensor.element, self.lanes)]

        def extend(first: Size, count: int) -> None:
            for x, y in zip(*(self._steps(point, x, first, count) for x in operands), strict=True):
                chain[0] = b.fma(x, y, chain[0])

        def add_dots(format: str, first: Size) -> None:
            sides = zip(operands, BYTE_FORMATS[format], strict=True)
            for x, y in zip(*(self._words(point, *side, first) for side in sides), strict=True):
                chain[0] = dot(format, x, y, chain[0])

        for step in b.range(count // steps, carry=chain, hint="k"):
            if self.format:
                add_dots(self.format, start + step * steps)
            else:
                extend(start + step * steps, steps)
        if not is_whole:
            for k in b.range(count, count // steps * steps, carry=chain, hint="k"):
                extend(start + k, 1)
        return chain[0]

    def _has_columns(self, value: Value) -> bool:
        return self.lanes > 1 and "$n" in self.matrices.kernel.axes_of(value)

    def _loaded(self, point: Point, value: Value, first: Size, count: int) -> list[Var]:
        """So many steps of an operand: each a vector of its columns, or else vectors of steps."""
        if self._has_columns(value):
            return [point.at(k=first + at)[value].widened(self.lanes) for at in range(count)]
        kernel = point.frame.kernel
        lanes = widest_run(kernel, value, "k", read_lanes(kernel, value, "k", count))
        scalar = point.frame.at(g=point.names["$g"], m=0, n=point.names["$n"]).vector(lanes)
        vectors = (scalar.at(k=run_from(first + at, lanes)) for at in range(0, count, lanes))
        return [vector[value].widened(lanes) for vector in vectors]

    def _steps(self, point: Point, value: Value, first: Size, count: int) -> list[Var]:
        loaded = self._loaded(point, value, first, count)
        return loaded if self._has_columns(value) else [x for run in loaded for x in unpacked(run)]

    def _words(self, point: Point, value: Value, element: DType, first: Size) -> list[Var]:
        loaded = self._loaded(point, uncast(value, element), first, self.steps)
        parts = [x.convert(element) for x in loaded]
        if not self._has_columns(value):
            return words_along(parts)
        return [packed(words_across(parts[at : at + WORD])) for at in range(0, len(parts), WORD)]
