"""exp and the hyperbolic functions. Each splits its argument as e^x = 2^n e^r, |r| <= ln 2 / 2."""

from __future__ import annotations

import math
from fractions import Fraction

from tensmith.loop.builder import Var
from tensmith_dialect.types import F32

from .coefficients import COARSE_EXP2, EXP, EXPM1, LN2
from .floats import (
    at_least,
    at_most,
    bits_of,
    cancelling,
    exact_sum,
    format_of,
    magnitude,
    polynomial,
    stretched,
    times_sign,
)


def _octaves(x: Var, rate: Fraction | int, shift: int) -> tuple[Var, Var]:
    """n = round(rate x / ln 2), and an integer whose low bits are the exponent of 2^(n + shift)."""
    format = format_of(x)
    rounder = format.rounder + format.bias + shift
    rounded = x.b.fma(x, float(rate / LN2), rounder)
    return rounded - rounder, bits_of(rounded)


def _power_of_two(exponent: Var, like: Var) -> Var:
    return (exponent << format_of(like).fraction_bits).bitcast(like.element)


def _reduced(x: Var, n: Var) -> Var:
    """x - n ln 2."""
    format = format_of(x)
    spare = 0 if x.b.target.fuses_products else format.bias.bit_length() + 1  # n * high is exact
    high, low = format.parts(-LN2, spare=spare)
    return x.b.fma(n, low, x.b.fma(n, high, x))


def split(x: Var, shift: int) -> tuple[Var, Var]:
    """2^(n + shift) and r, where e^x = 2^n e^r."""
    n, exponent = _octaves(x, 1, shift)
    return _power_of_two(exponent, x), _reduced(x, n)


def split_product(x: Var, y: Var, rate: Fraction, shift: int) -> tuple[Var, Var]:
    """As `split` for x y, whose rounding error would be hundreds of ulps in the exponential."""
    format = format_of(x)
    n, exponent = _octaves(x * y, rate, shift)
    high, low = format.parts(-LN2 / rate, spare=format.bias.bit_length() + 1)  # n * high is exact
    return _power_of_two(exponent, x), x.b.fma(n, low, cancelling(x, y, n * high))


def _scaled(y: Var, exponent: Var) -> Var:
    """y 2^n, given n + 2 bias. 2^n itself may be out of range, so it comes in two halves."""
    half = exponent >> 1
    return y * _power_of_two(half, y) * _power_of_two(exponent - half, y)


def clamp_exponent(x: Var) -> Var:
    """Far enough out that exp is infinite or a clean 0, which is faster than a subnormal."""
    format = format_of(x)
    return at_most(at_least(x, format.underflow - 8), format.overflow + 1)


def exp(x: Var) -> Var:
    x = clamp_exponent(x)
    n, exponent = _octaves(x, 1, format_of(x).bias)
    return _scaled(polynomial(_reduced(x, n), (1, *EXP[x.element])), exponent)


def exp_of_nonpositive(x: Var) -> Var:
    """The bits of `exp` for x <= 0 or NaN, with one clamp and one product fewer."""
    lift = 2 * format_of(x).precision  # enough that neither factor is ever subnormal
    power, r = split(at_least(x, format_of(x).underflow - 8), lift)
    return polynomial(r, stretched((1, *EXP[x.element]), 1, 2.0**-lift)) * power


def coarse_exp_of_nonpositive(x: Var) -> Var:
    """To 2^-13, for a result that is rounded to bf16. Below the normal numbers it soon gives 0."""
    x = at_least(x, float(-format_of(x).bias * LN2))
    n, exponent = _octaves(x, 1, 0)
    fraction = x.b.fma(x, float(1 / LN2), -n)
    return polynomial(fraction, (1, *COARSE_EXP2[x.element])) * _power_of_two(exponent, x)


def exp_of_sum(x: Var, tail: Var) -> Var:
    """e^(x + tail) for a clamped x and a tiny tail, to little more than half an ulp."""
    b, format = x.b, format_of(x)
    n, exponent = _octaves(x, 1, format.bias)
    high, low = format.parts(-LN2)
    r, tail = exact_sum(cancelling(n, high, x), b.fma(n, low, tail))
    head, error = exact_sum(x.like(1), r)
    rest = b.fma(r * r, polynomial(r, EXPM1[x.element]), b.fma(tail, head, error))
    return _scaled(head + rest, exponent)


def _growth(x: Var, shift: int) -> Var:
    """2^shift (e^x - 1)."""
    power, r = split(x, shift)
    return x.b.fma(power, x.b.fma(r * r, polynomial(r, EXPM1[x.element]), r), power - 2.0**shift)


def saturating_growth(x: Var, rate: int) -> Var:
    """(e^(rate x) - 1) / rate, for a rate of plus or minus a power of two.

    It is for functions that flatten as n grows, to which the second part of ln 2 hardly matters.
    f32 does without it. f64, whose first part is less lucky, takes it to first order. Either way
    r is exact.
    """
    b = x.b
    n, exponent = _octaves(x, rate, 0)
    high, low = format_of(x).parts(-LN2 / rate)
    power, r = _power_of_two(exponent, x), cancelling(n, high, x)
    bend = polynomial(r, stretched(EXPM1[x.element], rate, rate))
    if x.element is F32:
        small = b.fma(r * r, bend, r)
    else:
        small = r + b.fma(r, b.fma(r, bend, n * (rate * low)), n * low)
    return b.fma(power, small, b.fma(power, 1 / rate, -1 / rate))


def _unless_tiny(x: Var, y: Var) -> Var:
    """Scaling loses the low bits of a subnormal, and a sum the sign of a zero."""
    return x.b.select(magnitude(x) < 2.0 ** -format_of(x).precision, x, y)


def expm1(x: Var) -> Var:
    format = format_of(x)
    clamped = at_most(at_least(x, -format.saturation), format.overflow + 0.1)
    return _unless_tiny(x, 2 * _growth(clamped, shift=-1))


def _quarter_growth(x: Var) -> Var:
    """(e^|x| - 1) / 4, which is still finite where sinh and cosh overflow."""
    return _growth(at_most(magnitude(x), format_of(x).overflow + math.log(2) + 0.1), shift=-2)


def sinh(x: Var) -> Var:
    g = _quarter_growth(x)
    return _unless_tiny(x, times_sign(x.b.fma(g, 2, g / x.b.fma(g, 2, 0.5)), x))


def cosh(x: Var) -> Var:
    """1 + (e^x - 1)^2 / 2 e^x, which cannot fall below 1."""
    g = _quarter_growth(x)
    return x.b.fma(g, 2 * (g / (g + 0.25)), 1)


def tanh(x: Var) -> Var:
    """h / (1 + h) with h = (e^2x - 1) / 2.

    As it stands, that quotient is off by 2.5 ulp. It equals c - c^2 / (1 + h) both for c = h and
    for c = 1, and with the lesser of them the division yields only a correction.
    """
    h = saturating_growth(at_most(magnitude(x), format_of(x).saturation / 2), rate=2)
    c = at_most(h, 1)
    return times_sign(x.b.fma(-c, c / (1 + h), c), x)
