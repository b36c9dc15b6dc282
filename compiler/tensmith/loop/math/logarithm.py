"""log and the inverse hyperbolic functions. Each splits its argument as 2^n (1 + f)."""

from __future__ import annotations

import math

from tensmith.loop.builder import Var
from tensmith_dialect.types import I32

from .coefficients import LN2, LOG1P
from .floats import bits_of, format_of, magnitude, polynomial, times_sign


def split(x: Var) -> tuple[Var, Var]:
    """n and f, where x = 2^n (1 + f) and 1 + f lies between sqrt(1/2) and sqrt(2).

    f is always finite. Where the logarithm is not, n is the logarithm.
    """
    b, format = x.b, format_of(x)
    state = [x, x.like(0)]
    # One unsigned comparison finds all but the positive normal numbers.
    least, count = 1 << format.fraction_bits, 2 * format.bias << format.fraction_bits
    for unusual in b.branch(b.any(x.bitcast(format.unsigned) - least >= count), state):
        if unusual:
            small = x < format.least_normal
            offset = b.select(small, x.like(-format.precision), b.select(x < math.inf, 0, x))
            offset = b.select(x < 0, math.nan, b.select(x.eq(0), -math.inf, offset))
            state[:] = b.select(small, x * 2.0**format.precision, x), offset
    normal, offset = state
    root = bits_of(x.like(math.sqrt(0.5)))
    above = bits_of(normal) - root
    mantissa = ((above & format.fraction_mask) + root).bitcast(x.element)
    return (above >> format.fraction_bits).convert(I32).convert(x.element) + offset, mantissa - 1


def _log(n: Var, f: Var) -> Var:
    return n.b.fma(n, float(LN2), n.b.fma(f * f, polynomial(f, LOG1P[f.element]), f))


def log(x: Var) -> Var:
    return _log(*split(x))


def _log1p(x: Var, doublings: Var | None = None) -> Var:
    """log(2^doublings (1 + x)). What rounding took from u = 1 + x returns through log's slope."""
    u = 1 + x
    n, f = split(u)
    lost = x.b.select((u > 0) & (u < 2.0 ** format_of(x).precision), (x - (u - 1)) / u, 0)
    return _log(n if doublings is None else n + doublings, f) + lost


def log1p(x: Var) -> Var:
    return x.b.select(x.eq(0), x, _log1p(x))


def _area(x: Var, excess: Var) -> Var:
    """log(1 + excess), or log(2 x) where x is so large that the excess may have overflowed."""
    large = x > 2.0 ** format_of(x).precision
    return _log1p(x.b.select(large, x, excess), x.b.select(large, x.like(1), 0))


def asinh(x: Var) -> Var:
    b, a = x.b, magnitude(x)
    return times_sign(_area(a, b.fma(a, a / (1 + b.apply("sqrt", b.fma(a, a, 1))), a)), x)


def acosh(x: Var) -> Var:
    b, t = x.b, x - 1
    return b.select(x < 1, math.nan, _area(x, t + b.apply("sqrt", b.fma(t, t, t + t))))


def atanh(x: Var) -> Var:
    a = magnitude(x)
    return times_sign(0.5 * _log1p((a + a) / (1 - a)), x)
