"""The gates of neural networks, and erf. Each keeps its relative accuracy down its whole tail."""

from __future__ import annotations

import math
from fractions import Fraction

from tensmith.loop.builder import Var

from .coefficients import ERF, EXP, GELU_RATE, HAZARD, HAZARD_DIVISOR, NORMAL_PEAK
from .exponential import clamp_exponent, exp_of_sum, saturating_growth, split, split_product
from .floats import (
    at_least,
    at_most,
    cancelling,
    format_of,
    magnitude,
    polynomial,
    stretched,
    times_sign,
)
from .logarithm import log1p

_CUBIC = Fraction("0.044715")


def _headroom(x: Var) -> int:
    """2^n is taken this many octaves high, so that only the last step can be subnormal."""
    return 2 * format_of(x).precision


def _floor(x: Var) -> float:
    """Below it, even x e^x is 0."""
    return format_of(x).underflow - 10


def _logistic_divisor(power: Var, r: Var, rate: float = 1) -> Var:
    """2^n + e^-r, with the headroom. The sigmoid of n ln 2 + r is 2^n over it."""
    one = 2.0 ** _headroom(r)
    return r.b.fma(r, polynomial(r, stretched(EXP[r.element], -rate, -rate * one)), power + one)


def sigmoid(x: Var) -> Var:
    x = at_most(at_least(x, _floor(x)), format_of(x).saturation)
    power, r = split(x, shift=_headroom(x))
    return power / _logistic_divisor(power, r)


def silu(x: Var) -> Var:
    x = at_least(x, _floor(x))
    power, r = split(x, shift=_headroom(x))
    return x.b.select(x > format_of(x).saturation, x, x * power / _logistic_divisor(power, r))


def softplus(x: Var) -> Var:
    return at_least(x, 0) + log1p(exp_of_sum(clamp_exponent(-magnitude(x)), x.like(0)))


def erf(x: Var) -> Var:
    """1 - e^-t, where t = -log erfc(x) is nearly a parabola: one formula for the whole range."""
    a = at_most(magnitude(x), math.floor(math.sqrt(format_of(x).saturation)))
    return times_sign(saturating_growth(x.b.fma(a, polynomial(a, ERF[x.element]), a), rate=-1), x)


def _gelu_erf(x: Var) -> Var:
    """max(x, 0) - a Phi(-a) for a = |x|, since 1 + erf cancels to nothing for a negative x.

    Phi(-a) is the density over the hazard a + P / Q. Where P and Q round worst, they count least.
    """
    b, headroom = x.b, _headroom(x)
    a = at_most(magnitude(x), math.sqrt(-2 * _floor(x)))
    power, r = split_product(a, a, Fraction(-1, 2), headroom)
    peak = format_of(x).parts(NORMAL_PEAK)[0] * 2.0**-headroom
    density = polynomial(r, stretched((1, *EXP[x.element]), -0.5, peak))
    p, q = polynomial(a, HAZARD[x.element]), polynomial(a, HAZARD_DIVISOR[x.element])
    return b.fma(-(a * power), density * (q / b.fma(a, q, p)), at_least(x, -0.0))


def _gelu_argument(u: float) -> float:
    """Nearly the x > 0 at which the tanh form of GELU is x sigmoid(u), for a large u."""
    root = math.cbrt(u / GELU_RATE)
    return root - 1 / (3 * _CUBIC * root)


def _gelu_tanh(x: Var) -> Var:
    """x sigmoid(rate x w) for w = x^2 + 1 / 0.044715, which is kept in two parts."""
    b, format, rate = x.b, format_of(x), float(GELU_RATE)
    x = at_least(x, -_gelu_argument(-_floor(x)))
    high, low = format.parts(1 / _CUBIC, spare=6)  # high - w is exact, as w < 2^6 high
    w = b.fma(x, x, high)
    power, r = split_product(x, w, GELU_RATE, _headroom(x))
    r = b.fma(x, cancelling(x, x, high - w) + low, r)
    saturated = x > _gelu_argument(format.saturation)
    return b.select(saturated, x, x * power / _logistic_divisor(power, r, rate))


def gelu(x: Var, approximate: str = "none") -> Var:
    return _gelu_tanh(x) if approximate == "tanh" else _gelu_erf(x)
