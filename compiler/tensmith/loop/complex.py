"""Complex numbers in generated code: interleaved in memory, and two vectors of parts in registers.

The loop dialect has none. `ComplexBuilder` takes them wherever a recipe loads, stores, selects or
shuffles, so no recipe has to know of them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import COMPLEX_OF, BufferType, DType

from .builder import Buffer, LoopBuilder, Operand, Var, lane, packed


@dataclass(frozen=True, eq=False)
class Complex:
    real: Var
    imag: Var

    @staticmethod
    def of(x: Var) -> Complex:
        return x.parts if isinstance(x, ComplexVar) else Complex(x, x.like(0))

    @staticmethod
    def deinterleaved(pairs: Var) -> Complex:
        return Complex(*(pairs.b.shuffle(pairs, pairs, range(n, pairs.lanes, 2)) for n in (0, 1)))

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: Complex) -> Complex:
        fma = self.real.b.fma
        return Complex(
            fma(self.real, other.real, -(self.imag * other.imag)),
            fma(self.real, other.imag, self.imag * other.real),
        )

    def scaled(self, factor: Operand) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def where(self, condition: Var, other: Complex) -> Complex:
        select = condition.b.select
        return Complex(
            select(condition, self.real, other.real), select(condition, self.imag, other.imag)
        )


class ComplexVar(Var):
    """A `Complex` where a `Var` is passed around. It has no single value for an op to take."""

    __slots__ = ("parts",)

    def __init__(self, z: Complex) -> None:
        self.b, self.depth = z.real.b, max(z.real.depth, z.imag.depth)
        self.element, self.lanes = COMPLEX_OF[z.real.element], max(z.real.lanes, z.imag.lanes)
        self.parts = Complex(z.real.widened(self.lanes), z.imag.widened(self.lanes))

    def widened(self, lanes: int) -> Var:
        return ComplexVar(Complex(self.parts.real.widened(lanes), self.parts.imag))


class _Interleaved(Buffer):
    @property
    def element(self) -> DType:
        return COMPLEX_OF[super().element]


def interleaved(even: Var, odd: Var) -> Var:
    if (lanes := even.lanes) == 1:
        return packed([even, odd])
    return even.b.shuffle(even, odd, (at // 2 + at % 2 * lanes for at in range(2 * lanes)))


def doubled(where: Shape) -> Shape:
    """Conditions on the lanes of a vector, for one with two lanes in place of each."""

    def double(condition: Size) -> Size:
        match sizes.linear_in(condition, LANE):
            case (1, rest):
                return 2 * rest + lane
            case (-1, rest):
                return 2 * rest + 1 - lane
        return sizes.substitute(condition, {LANE: lane // 2})

    return tuple(map(double, where))


def _both_parts(at: Size) -> Size:
    return 2 * sizes.substitute(at, {LANE: lane // 2}) + lane % 2


class ComplexBuilder(LoopBuilder):
    def argument(self, type: BufferType, name: str, read_only: bool = False) -> Buffer:
        buffer = super().argument(type.of_parts(), name, read_only)
        return _Interleaved(buffer.value, read_only) if type.element.is_complex else buffer

    def alloc(self, count: Size, element: DType, name: str, space: str = "private") -> Buffer:
        if not element.is_complex:
            return super().alloc(count, element, name, space)
        return _Interleaved(super().alloc(2 * count, element.part, name, space).value)

    def constant(self, number: float | Dense, element: DType, lanes: int = 1) -> Var:
        if not element.is_complex:
            return super().constant(number, element, lanes)
        z = complex(number.elements[0] if isinstance(number, Dense) else number)
        return ComplexVar(
            Complex(*(self.constant(x, element.part, lanes) for x in (z.real, z.imag)))
        )

    def select(self, condition: Var, a: Operand, b: Operand) -> Var:
        if not isinstance(a, ComplexVar) and not isinstance(b, ComplexVar):
            return super().select(condition, a, b)
        x, y = map(Complex.of, self._aligned((a, b)))
        return ComplexVar(x.where(condition, y))

    def shuffle(self, a: Var, b: Var, lanes: Iterable[int]) -> Var:
        if not isinstance(a, ComplexVar):
            return super().shuffle(a, b, lanes)
        x, y, picked = a.parts, Complex.of(b), tuple(lanes)
        return ComplexVar(
            Complex(self.shuffle(x.real, y.real, picked), self.shuffle(x.imag, y.imag, picked))
        )

    def _direction(self, at: Size, where: Shape, lanes: int) -> int:
        """1 or -1 if the lanes of an access lie side by side, forwards or backwards, and else 0."""
        if lanes == 1 or self.varies(*(sizes.substitute(x, {LANE: 0}) for x in (at, *where))):
            return 0
        step, _ = sizes.linear_in(self._settle(at, (), lanes)[0], LANE) or (0, 0)
        return step if isinstance(step, int) and abs(step) == 1 else 0

    def _is_one_access(self, *indices: Size) -> bool:
        """Neighbouring threads that took one part at a time would use half of each sector."""
        return self.target.is_simt and not self.varies(*indices)

    def load(
        self, buffer: Buffer, at: Size, lanes: int = 1, where: Shape = (), tail: Shape = ()
    ) -> Var:
        if not isinstance(buffer, _Interleaved):
            return super().load(buffer, at, lanes, where, tail)
        parts, direction = (
            Buffer(buffer.value, buffer.read_only),
            self._direction(at, (*where, *tail), lanes),
        )
        if direction < 0:
            at, *mirrored = _mirrored((at, *where, *tail), lanes)
            return self.load(buffer, at, lanes, tuple(mirrored)).reversed()
        if direction > 0:
            pairs = self.load(parts, _both_parts(at), 2 * lanes, doubled(where), doubled(tail))
            return ComplexVar(Complex.deinterleaved(pairs))
        if self._is_one_access(at, *where):
            return ComplexVar(Complex.deinterleaved(self.load(parts, 2 * at + lane, 2, where)))
        return ComplexVar(
            Complex(*(self.load(parts, 2 * at + n, lanes, where, tail) for n in (0, 1)))
        )

    def store(
        self, buffer: Buffer, at: Size, value: Var, lanes: int = 1, where: Shape = ()
    ) -> None:
        if not isinstance(buffer, _Interleaved):
            super().store(buffer, at, value, lanes, where)
            return
        lanes = max(lanes, value.lanes)
        parts, z = Buffer(buffer.value), Complex.of(value := value.widened(lanes))
        match self._direction(at, where, lanes):
            case -1:
                at, *mirrored = _mirrored((at, *where), lanes)
                self.store(buffer, at, value.reversed(), lanes, tuple(mirrored))
            case 1:
                self.store(
                    parts, _both_parts(at), interleaved(z.real, z.imag), where=doubled(where)
                )
            case _ if lanes == 1 and self._is_one_access(at, *where):
                self.store(parts, 2 * at + lane, packed([z.real, z.imag]), where=where)
            case _:
                self.store(parts, 2 * at, z.real, where=where)
                self.store(parts, 2 * at + 1, z.imag, where=where)

    def prefetch(self, buffer: Buffer, at: Size, level: int = 1, write: bool = False) -> None:
        super().prefetch(buffer, 2 * at if isinstance(buffer, _Interleaved) else at, level, write)


def _mirrored(indices: Shape, lanes: int) -> Shape:
    return tuple(sizes.substitute(index, {LANE: lanes - 1 - lane}) for index in indices)
