"""`loop.dot_bf16`, bit for bit. It computes in f64, where a product of two bf16 is exact."""

from __future__ import annotations

import numpy as np

from tensmith_dialect.numerics import LEAST_NORMAL
from tensmith_dialect.ops.arithmetic import two_sum
from tensmith_dialect.types import Array

# What rounds up to that in 24 bits. x86 flushes a sum after it has rounded it.
NEARLY_NORMAL = LEAST_NORMAL * (1 - 2.0**-25)
DROPPED_BITS = 29  # of an f64's fraction, that an f32 lacks


def _flushed(x: Array, least: float = LEAST_NORMAL) -> Array:
    return np.where(np.abs(x) < least, x * 0, x)


def _to_odd(x: Array, y: Array) -> Array:
    """x + y, cut to 24 bits, of which the last is set if anything was lost."""
    total, lost = two_sum(x, y)
    is_inexact = np.abs(lost) > 0
    bits = total.view(np.int64) - (is_inexact & ((lost < 0) != (total < 0)))
    rest = bits & (1 << DROPPED_BITS) - 1
    bits = bits - rest | (is_inexact | (rest != 0)).astype(np.int64) << DROPPED_BITS
    return _in_f32(_flushed(bits.view(np.float64)))


def _in_f32(x: Array) -> Array:
    return x.astype(np.float32).astype(np.float64)


@np.errstate(all="ignore")
def dot_bf16(a: Array, b: Array, sums: Array, rounding: str) -> Array:
    def widened(words: Array) -> Array:
        return _flushed(words.view(np.float32).astype(np.float64))

    low, high = widened(a << 16) * widened(b << 16), widened(a & -65536) * widened(b & -65536)
    total = _flushed(sums.astype(np.float64))
    if rounding == "odd":
        total = _to_odd(total, _to_odd(_in_f32(_flushed(low)), _in_f32(_flushed(high))))
    else:
        for product in high, low:
            total = _in_f32(_flushed(total + product, NEARLY_NORMAL))
    return total.astype(np.float32)
