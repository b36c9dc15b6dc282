"""x^y as exp(y log x). The product can be in the hundreds, so the logarithm comes in two parts."""

from __future__ import annotations

import math
from fractions import Fraction

from tensmith.loop.builder import Var

from .coefficients import ATANH, LN2
from .exponential import clamp_exponent, exp_of_sum
from .floats import (
    cancelling,
    exact_product,
    exact_sum,
    format_of,
    magnitude,
    polynomial,
    times_sign,
)
from .logarithm import split


def _long_log(n: Var, f: Var) -> tuple[Var, Var]:
    """n ln 2 + log(1 + f). The latter is 2 atanh s = 2 s + 2 s^3 / 3 + ... for s = f / (2 + f)."""
    b, format = f.b, format_of(f)
    inverse = 1 / (2 + f)
    s = f * inverse
    s_tail = cancelling(-s, f, b.fma(s, -2, f)) * inverse
    square, square_tail = exact_product(s, s)
    cube, cube_tail = exact_product(square, s)
    third, third_tail = format.parts(Fraction(1, 3))
    cubic, cubic_tail = exact_product(cube, third)
    tail = b.fma(cube, b.fma(square, polynomial(square, ATANH[f.element]), third_tail), cubic_tail)
    tail = b.fma(b.fma(square_tail, s, cube_tail), third, tail)
    tail = b.fma(s_tail, b.fma(square, 1 + square, 1), tail)  # the slope of atanh
    high, low = format.parts(LN2 / 2, spare=format.bias.bit_length() + 1)  # n * high is exact
    head, first_error = exact_sum(n * high, s)
    head, second_error = exact_sum(head, cubic)
    head, tail = exact_sum(head, b.fma(n, low, tail + (first_error + second_error)))
    return head + head, tail + tail


def _is_whole(x: Var) -> Var:
    return x.b.apply("trunc", x).eq(x)


def pow(x: Var, y: Var) -> Var:
    b, base = x.b, magnitude(x)
    n, f = split(base)
    log, log_tail = _long_log(n, f)
    product, tail = exact_product(y, b.select(magnitude(n) < math.inf, log, n))
    clamped = clamp_exponent(product)
    result = exp_of_sum(clamped, b.select(clamped.eq(product), b.fma(y, log_tail, tail), 0))
    # The cases that C defines, in which the product above is 0 times an infinity or a NaN.
    result = b.select(y.eq(0) | x.eq(1) | (x.eq(-1) & _is_whole(y)), 1, result)
    result = b.select(_is_whole(y) & ~_is_whole(0.5 * y), times_sign(result, x), result)
    return b.select((x < 0) & (x > -math.inf) & ~_is_whole(y), math.nan, result)
