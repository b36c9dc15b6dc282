"""Roots of unity that a kernel computes: in f64, or in fixed point on a target that lacks it.

Emulated f64 would do, but a shader compiler inlines every call of it, and then takes minutes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensmith.loop.builder import Var
from tensmith.loop.complex import Complex
from tensmith_dialect.ops.routines.fourier_factors import cosine_and_sine
from tensmith_dialect.types import F32, F64, I64, DType

# The Taylor series' degree that leaves less than a hundredth of an ulp.
_DEGREES = {F32: 12, F64: 18}
_POINT = 31  # bits after it


@dataclass(frozen=True)
class _Fixed:
    """A number in an i64. No product may reach 2."""

    bits: Var

    def __add__(self, other: _Fixed | float) -> _Fixed:
        return _Fixed(self.bits + _bits_of(other))

    def __mul__(self, other: _Fixed | float) -> _Fixed:
        return _Fixed(self.bits * _bits_of(other) + (1 << _POINT - 1) >> _POINT)

    __radd__, __rmul__ = __add__, __mul__

    def convert(self, element: DType) -> Var:
        return self.bits.convert(element) * 2.0**-_POINT


def _bits_of(x: _Fixed | float) -> Var | int:
    return x.bits if isinstance(x, _Fixed) else round(x * 2**_POINT)


def as_power(integer: Var) -> Var:
    """In the type that `root` takes."""
    return integer.convert(I64 if F64 in integer.b.target.lacks else F64)


def root(power: Var, n: Var, part: DType) -> Complex:
    """exp(-2 pi i * power / n), for a power from 0 to n."""
    turns, whole = 4 * power, as_power(n)
    rest: Var | _Fixed
    if power.element is F64:
        quarters = power.b.apply("round", turns * (1 / whole))
        rest = (quarters * whole - turns) / whole
    else:
        quarters = (turns + (whole >> 1)) / whole
        rest = _Fixed((quarters * whole - turns << _POINT) / whole)
    cosine, sine = cosine_and_sine(rest * (math.pi / 2), _DEGREES[part])
    z, quarters = Complex(cosine.convert(part), sine.convert(part)), quarters.convert(part)
    z = Complex(z.imag, -z.real).where(quarters.eq(1) | quarters.eq(3), z)
    return (-z).where(quarters.eq(2) | quarters.eq(3), z)
