"""The arithmetic of a Fourier transform that fits one kernel, for every device.

It is Stockham's decimation in time. After stages whose radices multiply to l, y[k, c] is element k
of the transform of x[c::n/l]. A stage of radix r, with m = n / (l * r), computes

    y'[k + l * q, c] = sum over p of  w(r)^(p * q) * w(l * r)^(p * k) * y[k, c + m * p]

A recipe keeps a row's points in numbered slots and runs `Sweep`s over them. It chooses what its
lanes or threads run along, and whether y is stored by rows or by columns. Neither changes a bit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import lane
from tensmith.loop.complex import Complex, ComplexVar, doubled, interleaved
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.ops.routines.fourier_factors import (
    Transform,
    chirp_and_filter,
    folding_factors,
    padded_length,
    radices,
    roots,
)
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import Array

from .butterflies import dft

Load: TypeAlias = Callable[[Size], Complex]
Stores: TypeAlias = list[tuple[Size, Complex]]


@dataclass(frozen=True)
class Phase:
    """Independent steps over a rectangle. Along `inner`, each slot moves by one or minus one."""

    outer: int
    inner: int
    step: Callable[[Load, Size, Size], Stores]


# Loops that read the slots as the sweep before left them, and together fill them anew.
Sweep: TypeAlias = Sequence[Phase]


@dataclass(frozen=True)
class Stage:
    done: int  # l
    radix: int
    rest: int  # m


@dataclass(frozen=True)
class Rows:
    """The rows that a kernel transforms. A row is named by its indices along the other axes."""

    kernel: Kernel

    @property
    def op(self) -> Op:
        assert self.kernel.routine is not None
        return self.kernel.routine

    @cached_property
    def axis(self) -> int:
        return int(self.op["axis"] % self.op.result.tensor.rank)

    @cached_property
    def shape(self) -> Shape:
        shape = self.op.result.tensor.shape
        return (*shape[: self.axis], *shape[self.axis + 1 :])

    def index(self, row: Shape, at: Size) -> Shape:
        return (*row[: self.axis], at, *row[self.axis :])

    @cached_property
    def transform(self) -> Transform:
        """It takes a fixed length, as all that follows does."""
        return Transform.of(self.op)

    @cached_property
    def stages(self) -> list[Stage]:
        stages, done = [], 1
        for radix in radices(self.padded):
            stages.append(Stage(done, radix, self.padded // (done * radix)))
            done *= radix
        return stages

    @property
    def slots_in(self) -> int:
        return self.transform.length // 2 + 1 if self.transform.kind == "irfft" else self.points

    @property
    def slots_out(self) -> int:
        return self.transform.length // 2 + 1 if self.transform.kind == "rfft" else self.points

    @property
    def points(self) -> int:
        return self.transform.points

    @cached_property
    def padded(self) -> int:
        """The length that the stages transform."""
        return padded_length(self.points)

    @property
    def slots(self) -> int:
        return max(self.slots_in, self.padded, self.slots_out)

    @cached_property
    def lie_side_by_side(self) -> tuple[bool, bool]:
        """For what the kernel reads, and for what it writes: whether memory runs across the rows,
        and not along each."""
        kernel, axis = self.kernel, self.axis
        table, (element,) = self.op.operands[0].op, kernel.elements_of(0)
        assert table is not None
        others = [n + (n >= axis) for n, size in enumerate(self.shape) if size != 1]
        sides = (
            (kernel.reads(table.operands[0]), table["axes"]),
            ([kernel.write, *kernel.reads(kernel.root)], [*map(sizes.as_atom, element["at"])]),
        )
        strided = [
            [sum(not kernel.is_dense(op, axes[n] or "", 4) for op in ops) for n in (axis, last)]
            for ops, axes in sides
            for last in others[-1:] or [axis]
        ]
        reads, writes = (across < along for along, across in strided)
        return reads, writes


@dataclass(frozen=True)
class Algorithm:
    tensors: Tensors
    rows: Rows

    def read(self, row: Shape, slot: Size, lanes: int = 1, tail: Shape = ()) -> Complex:
        """What a slot starts with. Either `row` or `slot` may count through the lanes."""
        transform, index, read = self.rows.transform, self.rows.index, self.tensors.read
        if transform.kind != "rfft" or not transform.is_paired:
            return Complex.of(read(0, index(row, slot), lanes, tail))
        if LANE in sizes.names(slot):
            pairs = read(0, index(row, 2 * slot - lane), 2 * lanes, doubled(tail))
            return Complex.deinterleaved(pairs)
        return Complex(*(read(0, index(row, 2 * slot + n), lanes, tail) for n in (0, 1)))

    def write(self, row: Shape, slot: Size, z: Complex, tail: Shape = ()) -> None:
        """Hands on what a slot ends with."""
        transform, index, write = self.rows.transform, self.rows.index, self.tensors.write
        z = z if transform.scale == 1 else z.scaled(transform.scale)
        if transform.kind != "irfft":
            write(index(row, slot), {0: ComplexVar(z)}, tail)
        elif not transform.is_paired:
            write(index(row, slot), {0: z.real}, tail)
        elif LANE in sizes.names(slot):
            write(index(row, 2 * slot - lane), {0: interleaved(z.real, z.imag)}, doubled(tail))
        else:
            write(index(row, 2 * slot), {0: z.real}, tail)
            write(index(row, 2 * slot + 1), {0: z.imag}, tail)

    def run(self, sweep: Callable[[Sweep], None], stages: Callable[[bool], None]) -> None:
        """All between `read` and `write`. `stages` runs the butterflies, given `inverse`."""
        rows, transform = self.rows, self.rows.transform
        if transform.kind == "irfft":
            sweep(self._from_half_spectrum())
        if rows.padded == rows.points:
            stages(transform.inverse)
        else:
            chirp, filter = chirp_and_filter(rows.points, transform.inverse)
            sweep([self._times(chirp), self._zeros()])
            stages(False)
            sweep([self._times(filter)])
            stages(True)
            sweep([self._times(chirp)])
        if transform.kind == "rfft" and transform.is_paired:
            sweep(self._to_half_spectrum())

    def _times(self, factors: Array) -> Phase:
        factor = self._table(factors)

        def step(load: Load, outer: Size, k: Size) -> Stores:
            z = load(k)
            return [(k, z * factor(k, z.real.lanes))]

        return Phase(1, len(factors), step)

    def _zeros(self) -> Phase:
        rows, b = self.rows, self.tensors.frame.b
        zero = Complex.of(b.constant(0, rows.transform.part))
        return Phase(1, rows.padded - rows.points, lambda load, outer, k: [(rows.points + k, zero)])

    def _table(self, numbers: Array) -> Callable[[Size, int], Complex]:
        """Looks up one number, or a vector of consecutive ones."""
        b, parts = self.tensors.frame.b, np.stack([numbers.real, numbers.imag])
        table = b.table(parts.astype(self.rows.transform.part.dtype).ravel())
        return lambda at, lanes: Complex(*(b.load(table, at + n, lanes) for n in (0, numbers.size)))

    def butterflies(self, stage: Stage, inverse: bool, by_columns: bool = False) -> Sweep:
        done, radix, rest = stage.done, stage.radix, stage.rest
        powers = np.outer(np.arange(1, radix), np.arange(done))
        twiddle = self._table(roots(powers, done * radix, inverse)) if done > 1 else None

        def step(load: Load, outer: Size, inner: Size) -> Stores:
            k, c = (inner, outer) if by_columns else (outer, inner)

            def slot(k: Size, c: Size, height: int) -> Size:
                return c * height + k if by_columns else k * (self.rows.padded // height) + c

            xs = [load(slot(k, c + rest * p, done)) for p in range(radix)]
            if twiddle:
                xs[1:] = [x * twiddle(p * done + k, x.real.lanes) for p, x in enumerate(xs[1:])]
            return [
                (slot(k + done * q, c, done * radix), y) for q, y in enumerate(dft(xs, inverse))
            ]

        return [Phase(rest, done, step) if by_columns else Phase(done, rest, step)]

    def _from_half_spectrum(self) -> Sweep:
        """From half of a real signal's spectrum to the points of the complex transform."""
        transform, points = self.rows.transform, self.rows.points

        def ends(load: Load, outer: Size, inner: Size) -> Stores:
            first = load(0).real
            if not transform.is_paired:
                return [(0, Complex.of(first))]
            last = load(points).real
            return [(0, Complex(first + last, first - last))]

        def mirror(load: Load, outer: Size, k: Size) -> Stores:
            x = load(k + 1)
            return [(k + 1, x), (points - 1 - k, x.conjugate())]

        between = self._folding() if transform.is_paired else Phase(1, points // 2, mirror)
        return [Phase(1, 1, ends), between]

    def _to_half_spectrum(self) -> Sweep:
        """From the transform of a real signal's pairs to half of its spectrum."""

        def ends(load: Load, outer: Size, inner: Size) -> Stores:
            z = load(0)
            return [
                (0, Complex.of(z.real + z.imag)),
                (self.rows.points, Complex.of(z.real - z.imag)),
            ]

        return [Phase(1, 1, ends), self._folding()]

    def _folding(self) -> Phase:
        transform = self.rows.transform
        factor = self._table(folding_factors(transform.length, transform.inverse))

        def step(load: Load, outer: Size, inner: Size) -> Stores:
            k = inner + 1
            z, partner = load(k), load(transform.points - k).conjugate()
            twice = (z + partner) + (z - partner) * factor(k, z.real.lanes)
            return [(k, twice if transform.inverse else twice.scaled(0.5))]

        return Phase(1, transform.points - 1, step)
