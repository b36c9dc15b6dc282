"""The layout of f32 and f64, and the small steps that every family of functions takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from tensmith.loop.builder import Var
from tensmith_dialect.types import F32, F64, I32, I64, UI32, UI64, DType


@dataclass(frozen=True)
class Format:
    signed: DType
    unsigned: DType
    fraction_bits: int
    bias: int

    @property
    def precision(self) -> int:
        return self.fraction_bits + 1

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding it rounds a small number to an integer, which the sum's low bits then hold."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def overflow(self) -> float:
        """Where exp becomes infinite."""
        return (self.bias + 1) * math.log(2)

    @property
    def underflow(self) -> float:
        """Where exp becomes 0."""
        return -(self.bias + self.fraction_bits) * math.log(2)

    @property
    def saturation(self) -> float:
        """From here on, exp(-x) vanishes beside 1."""
        return (self.precision + 3) * math.log(2)

    def parts(self, value: Fraction, count: int = 2, spare: int = 0) -> list[float]:
        """Floats that add up to a constant. The first leaves its `spare` low bits zero."""
        unit = Fraction(2) ** (math.frexp(value)[1] - self.precision + spare)
        head = round(value / unit) * unit
        return [float(head), *(self.parts(value - head, count - 1) if count > 1 else ())]


FORMATS = {F32: Format(I32, UI32, 23, 127), F64: Format(I64, UI64, 52, 1023)}


def format_of(x: Var) -> Format:
    return FORMATS[x.element]


def bits_of(x: Var) -> Var:
    return x.bitcast(format_of(x).signed)


def magnitude(x: Var) -> Var:
    return x.b.apply("abs", x)


def unpacked(x: Var) -> tuple[Var, Var]:
    """The significand of |x| as an integer, and its exponent, which is 1 for a subnormal."""
    format, bits = format_of(x), magnitude(x).bitcast(format_of(x).unsigned)
    exponent = x.b.apply("max", bits >> format.fraction_bits, 1)
    return bits - (exponent - 1 << format.fraction_bits), exponent


def times_sign(y: Var, x: Var) -> Var:
    """y, negated where x has its sign bit set."""
    sign = x.bitcast(format_of(y).signed) & (1 << y.element.bits - 1)
    return (bits_of(y) ^ sign).bitcast(y.element)


def at_most(x: Var, limit: float) -> Var:
    """Keeps NaN, and is a single instruction on x86, which loop.min is not."""
    return x.b.select(x > limit, limit, x)


def at_least(x: Var, limit: float) -> Var:
    return x.b.select(x < limit, limit, x)


def polynomial(x: Var, coefficients: Sequence[float]) -> Var:
    """Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = x.b.fma(total, x, coefficient)
    return total


def stretched(coefficients: Sequence[float], rate: float, factor: float = 1) -> list[float]:
    """The coefficients of factor * P(rate * x)."""
    return [factor * c * float(Fraction(rate) ** k) for k, c in enumerate(coefficients)]


def exact_sum(large: Var, small: Var) -> tuple[Var, Var]:
    """The sum and its rounding error, provided that `large` is a multiple of the ulp of `small`."""
    total = large + small
    return total, (large - total) + small


def _is_fused(x: Var) -> bool:
    """A type that the target lacks is emulated, with an FMA that rounds once."""
    return x.b.target.fuses_products or x.element in x.b.target.lacks


def exact_product(x: Var, y: Var | float) -> tuple[Var, Var]:
    """The product and its rounding error."""
    product = x * y
    if _is_fused(x):
        return product, x.b.fma(x, y, -product)
    # Dekker's: the products of the halves are exact, and so is each sum of them.
    (a, b), (c, d) = _halves(x), _halves(y if isinstance(y, Var) else x.like(y))
    return product, a * c - product + a * d + b * c + b * d


def _halves(x: Var) -> tuple[Var, Var]:
    high = (bits_of(x) & -(1 << (format_of(x).precision + 1) // 2)).bitcast(x.element)
    return high, x - high


def cancelling(x: Var, y: Var | float, z: Var) -> Var:
    """x y + z, where so much cancels that the product must not be rounded by itself."""
    if _is_fused(x):
        return x.b.fma(x, y, z)
    product, error = exact_product(x, y)
    return product + z + error
