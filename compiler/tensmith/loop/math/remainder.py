"""C's fmod, which is exact: long division with almost a mantissa of the quotient to a step."""

from __future__ import annotations

import math

from tensmith.loop.builder import Var

from .floats import bits_of, format_of, magnitude, times_sign, unpacked


def rem(x: Var, y: Var) -> Var:
    b, format = x.b, format_of(x)
    if not (b.target.fuses_products and b.target.keeps_subnormals):
        return _rem_in_integers(x, y)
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


def _rem_in_integers(x: Var, y: Var) -> Var:
    """For an inexact FMA: a step takes as many bits as a word has beyond the significand."""
    b, format = x.b, format_of(x)
    (dividend, high), (divisor, low) = unpacked(x), unpacked(y)
    state = [dividend, b.apply("max", high, low) - low]
    for again in b.repeat(state):
        rest, left = state
        step = b.apply("min", left, x.element.bits - format.precision)
        state[:] = b.apply("rem", rest << step, b.apply("max", divisor, 1)), left - step
        again(b.any(state[1].ne(0)))
    unit = (low << format.fraction_bits).bitcast(x.element)
    result = state[0].convert(x.element) * 2.0**-format.fraction_bits * unit
    result = b.select(magnitude(x) < magnitude(y), x, times_sign(result, x))
    return b.select((magnitude(x) < math.inf) & (magnitude(y) > 0), result, math.nan)
