"""sin, cos and tan. Each splits its argument as n pi/2 + r, with |r| <= pi/4 in two parts."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from tensmith.loop.builder import Var
from tensmith_dialect.types import F32, I32, I64, Array

from .coefficients import COS, SIN, TWO_OVER_PI
from .floats import (
    Format,
    bits_of,
    cancelling,
    exact_product,
    exact_sum,
    format_of,
    magnitude,
    polynomial,
    times_sign,
)

HALF_PI = 1 / TWO_OVER_PI


def _reduce_moderate(x: Var) -> list[Var]:
    """Cody and Waite's reduction, with pi/2 in three parts."""
    b, format = x.b, format_of(x)
    high, middle, low = format.parts(-HALF_PI, 3)
    rounded = b.fma(x, float(TWO_OVER_PI), format.rounder)
    n = rounded - format.rounder
    product, product_error = exact_product(n, middle)
    r, sum_error = exact_sum(cancelling(n, high, x), product)
    return [bits_of(rounded), r, sum_error + b.fma(n, low, product_error)]


def _window_bytes(format: Format) -> int:
    """One word of 2/pi is lost to the mantissa's width, and one to the worst cancellation."""
    return 3 * format.signed.bytes


@cache
def _digits(format: Format) -> Array:
    """2/pi after a word of zeros. Each entry has two bytes, so a byte can start at any bit."""
    count = format.bias // 8 + _window_bytes(format) + 1
    digits = [int(TWO_OVER_PI * 256**k) & 0xFFFF for k in range(count)]
    return np.array([0] * format.signed.bytes + digits, np.int32)


def _quarter_turns(x: Var) -> tuple[Var, Var]:
    """The two top words of x 2/pi modulo 4 in fixed point, for a finite x >= 1.

    With x = m 2^e for an integer m, the bits of 2/pi above 2^(1-e) add only whole turns. A window
    of the bits below is multiplied by m, a byte at a time from its far end.
    """
    b, format = x.b, format_of(x)
    word, window, top_byte = format.unsigned, _window_bytes(format), x.element.bits - 8
    bits, table = x.bitcast(word), b.table(_digits(format))
    mantissa = bits & format.fraction_mask | 1 << format.fraction_bits
    # The window's last bit weighs 2^-end.
    end = (bits >> format.fraction_bits) + (8 * window - 2 - format.bias - format.fraction_bits)
    entry = ((end + 7) >> 3) + word.bytes
    last = b.let("digit", entry.convert(I64), window - 1, len(_digits(format)) - 1)
    state = [bits.like(0)] * 3
    for k in b.range(window, carry=state, hint="byte"):
        carry, high, low = state
        digit = b.load(table, last - k, x.lanes).convert(word) >> (-end & 7) & 0xFF
        total = mantissa * digit + carry
        state[:] = total >> 8, high >> 8 | total << top_byte, low >> 8 | high << top_byte
    return state[1], state[2]


def _reduce_large(x: Var) -> list[Var]:
    """Payne and Hanek's reduction."""
    b, format, width = x.b, format_of(x), x.element.bits
    high, low = _quarter_turns(x)
    n = (high + (1 << width - 3)) >> width - 2
    # What is left of a quarter turn is signed. Pieces of 16 bits convert to floats exactly.
    words = [(high - (n << width - 2)).bitcast(format.signed), low]
    pieces = [word >> shift for word in words for shift in range(width - 16, -1, -16)]
    head, tail = pieces[0].convert(I32).convert(x.element) * 2.0**-14, x.like(0)
    for k, piece in enumerate(pieces[1:], 1):
        digits = (piece.convert(I32) & 0xFFFF).convert(x.element)
        head, error = exact_sum(head, digits * 2.0 ** (-14 - 16 * k))
        tail = tail + error
    pi_high, pi_low = format.parts(HALF_PI)
    r, error = exact_product(head, pi_high)
    return [n.bitcast(format.signed), r, b.fma(tail, pi_high, b.fma(head, pi_low, error))]


def _quadrant(x: Var) -> tuple[Var, Var, Var]:
    """n, sin r and cos r for |x|. Only the two low bits of n count."""
    b, a = x.b, magnitude(x)
    # Up to here, n is the nearest integer or close enough for the polynomials, and the three parts
    # of pi/2 outlast the worst cancellation.
    limit = 2.0**17 if x.element is F32 else 2.0**30
    large = (a > limit) & (a < math.inf)
    state = _reduce_moderate(a)
    for needed in b.branch(b.any(large), state):
        if needed:
            exact = _reduce_large(b.select(large, a, limit))
            state[:] = [b.select(large, *pair) for pair in zip(exact, state, strict=True)]
    n, r, tail = state
    z = r * r
    sine = r + b.fma(z, b.fma(r, polynomial(z, SIN[x.element]), -0.5 * tail), tail)
    return n, sine, 1 + b.fma(z, polynomial(z, COS[x.element]), -(r * tail))


def _sine(n: Var, sine: Var, cosine: Var) -> Var:
    """sin(n pi/2 + r)."""
    return times_sign(n.b.select((n & 1).eq(0), sine, cosine), n << n.element.bits - 2)


def sin(x: Var) -> Var:
    return times_sign(_sine(*_quadrant(x)), x)


def cos(x: Var) -> Var:
    n, sine, cosine = _quadrant(x)
    return _sine(n + 1, sine, cosine)


def tan(x: Var) -> Var:
    n, sine, cosine = _quadrant(x)
    even = (n & 1).eq(0)
    return times_sign(x.b.select(even, sine, -cosine) / x.b.select(even, cosine, sine), x)
