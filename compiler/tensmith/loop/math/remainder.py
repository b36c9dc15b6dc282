"""C's fmod, which is exact: long division with almost a mantissa of the quotient to a step."""

from __future__ import annotations

import math

from tensmith.loop.builder import Var

from .floats import bits_of, format_of, magnitude, times_sign


def rem(x: Var, y: Var) -> Var:
    b, format = x.b, format_of(x)
    dividend, divisor = magnitude(x), magnitude(y)
    normal = b.select(divisor < format.least_normal, divisor * 2.0**format.precision, divisor)
    mantissa = bits_of(normal) & format.fraction_mask
    state = [b.select((dividend < math.inf) & (divisor > 0), dividend, math.nan)]
    for again in b.repeat(state):
        rest = state[0]
        # The divisor times a power of two, such that the quotient is an integer that a float holds.
        level = (bits_of(rest) & ~format.fraction_mask | mantissa).bitcast(x.element)
        step = level * 2.0 ** (2 - format.precision)
        step = b.select(step > divisor, step, divisor)
        # Rounding can make the quotient one too large. Either way the difference is exact.
        left = b.fma(-b.apply("trunc", rest / step), step, rest)
        state[0] = b.select(rest >= divisor, b.select(left < 0, left + step, left), rest)
        again(b.any(state[0] >= divisor))
    return times_sign(state[0], x)
