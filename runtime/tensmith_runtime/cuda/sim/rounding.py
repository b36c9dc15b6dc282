"""Correctly rounded arithmetic that NumPy lacks: fused multiply-add, and narrow formats.

Rounding twice is harmless if the first rounding is to odd and keeps two more bits than the second
(Boldo and Melquiond, "Emulation of a FMA and correctly rounded sums", 2008).
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from tensmith_dialect.types import Array

from .lanes import some
from .types import Type, unsigned


def _to_odd(nearest: Array, error: Array) -> Array:
    """Of the two floats around `nearest + error`, the one whose last bit is set."""
    is_even = nearest.view(unsigned(8 * nearest.itemsize)) & 1 == 0
    beyond = np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype))
    return np.where(is_even & (np.abs(error) > 0), beyond, nearest)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _split(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    product, (a1, a0), (b1, b0) = a * b, _split(a), _split(b)
    return product, (((a1 * b1 - product) + a1 * b0) + a0 * b1) + a0 * b0


def fma_to_odd(a: Array, b: Array, c: Array) -> Array:
    """In f64, for operands of at most 26 bits: their product is exact."""
    return _to_odd(*_two_sum(np.multiply(a, b, dtype=np.float64), c.astype(np.float64)))


def fma32(a: Array, b: Array, c: Array) -> Array:
    wide = np.multiply(a, b, dtype=np.float64) + c
    result: Array = wide.astype(np.float32)
    # The second rounding can only go wrong from halfway between two f32 values.
    suspects = (wide.view(np.uint64) << 36 == 0) & (wide != result)
    if some(suspects) and some(suspects & ~np.isnan(result)):
        return fma_to_odd(a, b, c).astype(np.float32)
    return result


def _exact_fma(a: float, b: float, c: float) -> float:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def fma64(a: Array, b: Array, c: Array) -> Array:
    a, b, c = np.broadcast_arrays(a, b, c)
    product, low = _two_product(a, b)
    high, middle = _two_sum(c, product)
    result = high + _to_odd(*_two_sum(middle, low))
    is_plain = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
    result = np.where(is_plain, product + c, np.where(np.isfinite(c), result, c))
    # Near either end of the range the error terms overflow or underflow.
    size = np.abs(product)
    is_extreme = (size < 2.0**-900) | (np.maximum(np.maximum(abs(a), abs(b)), size) > 2.0**990)
    hard = (is_extreme | (np.abs(c) > 2.0**990)) & ~is_plain & np.isfinite(c)
    if some(hard):
        result[hard] = list(map(_exact_fma, *(x[hard].tolist() for x in (a, b, c))))
    return result


def widen(x: Array, type: Type) -> Array:
    """A register's float as one that NumPy has arithmetic for."""
    match type.name:
        case "bf16":
            return (x.astype(np.uint32) << 16).view(np.float32)
        case "tf32":
            return (x & 0xFFFFE000).view(np.float32)
        case "f16":
            return x.view(np.float16).astype(np.float32)
    return x


def narrow(x: Array, type: Type) -> Array:
    """Rounds a float to the nearest of `type`, with ties to even."""
    if type.name != "bf16":
        return x.astype(type.dtype, copy=False)
    if x.dtype == np.float64:
        nearest = x.astype(np.float32)
        x = _to_odd(nearest, x - nearest)
    bits = x.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(x), 0x7FFF, rounded).astype(np.uint16)


def without_payload(x: Array, type: Type) -> Array:
    """PTX leaves a NaN's bits open below f64. A GPU sets all but the sign, which NumPy never does,
    so code that counts on a NaN's sign or low bits shows."""
    is_nan = np.isnan(widen(x, type))
    if type.bits == 64 or not some(is_nan):
        return x
    bits = x.view(unsigned(type.bits))
    return np.where(is_nan, (1 << type.bits - 1) - 1, bits).view(x.dtype)


def narrow_toward(x: Array, type: Type, mode: str) -> Array:
    """Rounds toward zero (`rz`), minus infinity (`rm`) or plus infinity (`rp`)."""
    nearest = narrow(x, type)
    bits, got = nearest.view(unsigned(type.bits)), np.abs(widen(nearest, type))
    outward = np.signbit(x) == (mode == "rm") if mode != "rz" else np.False_
    stepped: Array = bits + (outward & (got < np.abs(x))) - (~outward & (got > np.abs(x)))
    return stepped.view(type.dtype)
