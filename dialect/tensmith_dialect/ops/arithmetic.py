"""NumPy arithmetic with the language's rules at the edges, for the ops' references."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensmith_dialect.types import F64, NARROW, Array, DType


def widen(x: Array) -> Array:
    return np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64)


def scalar_function(function: Callable[..., float], *arrays: Array) -> Array:
    return widen(np.frompyfunc(function, len(arrays), 1)(*arrays))


def _to_odd(rounded: Array, error: Array) -> Array:
    """Re-rounds to odd, given the sign of what was lost, so that a second rounding is harmless."""
    even = rounded.view(f"u{rounded.itemsize}") & 1 == 0
    toward = np.where(error > 0, np.inf, -np.inf).astype(rounded.dtype)
    inexact = np.isfinite(rounded) & (np.abs(error) > 0)
    return np.where(even & inexact, np.nextafter(rounded, toward), rounded)


def convert(x: Array, to: DType) -> Array:
    """One rounding to a float; truncation and saturation from a float to an integer."""
    x = np.asarray(x)
    if x.dtype == to.dtype:
        return x
    if to.is_integer and x.dtype.kind not in "iub":
        low, high = to.limits
        whole = np.trunc(np.nan_to_num(widen(x), nan=0.0))
        over = whole >= float(high + 1)
        inside = np.where(over, 0, np.maximum(whole, low)).astype(to.dtype)
        return np.where(over, np.array(high, to.dtype), inside)
    if to in NARROW:
        single = x.astype(np.float32)
        x = _to_odd(single, x.astype(np.longdouble) - single)
    return x.astype(to.dtype)


def _exact_fma(a: float, b: float, c: float) -> float:
    from fractions import Fraction

    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what it lacks."""
    total = np.asarray(a + b)
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two f64 of 26 bits that add up to x, so that their products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _double_fma(a: Array, b: Array, c: Array) -> Array:
    """The product is split into two f64, and the two small terms are added with rounding to odd.
    Operands that might underflow or overflow on that way take fractions."""
    a, b, c = np.broadcast_arrays(a, b, c)
    (a1, a2), (b1, b2), product = _halves(a), _halves(b), a * b
    total, lost = two_sum(c, product)
    rest = _to_odd(*two_sum(lost, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2))
    is_plain = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b) | np.isnan(c)
    result = np.where(is_plain, total, total + rest)
    exponent = np.maximum(np.abs(np.frexp(a)[1]), np.abs(np.frexp(b)[1]))
    if (extreme := ~is_plain & ((exponent > 400) | (np.abs(c) > 2.0**900))).any():
        result[extreme] = scalar_function(_exact_fma, a[extreme], b[extreme], c[extreme])
    return result


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype.kind in "iu":
        return np.asarray(a * b + c)
    if a.dtype == F64.dtype:
        with np.errstate(all="ignore"):
            return _double_fma(a, b, c)
    return _to_odd(*two_sum(widen(a) * widen(b), widen(c))).astype(np.float32)  # an exact product


def remainder(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return np.asarray(np.fmod(a, b))
    trivial = (b == 0) | (b == -1)
    return np.asarray(np.fmod(a, np.where(trivial, np.ones_like(b), b)))


def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return np.asarray(a / b)
    return np.where(b == 0, np.zeros_like(a), (a - remainder(a, b)) // b)


def power(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return np.asarray(np.power(widen(a), widen(b)))
    # 1 / a^n truncates to 0, except for a = 1 and a = -1.
    whole = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (a != 1) & (a != -1), np.zeros_like(whole), whole)


def maximum(a: Array, b: Array) -> Array:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def minimum(a: Array, b: Array) -> Array:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def extremes(kind: str, apply: Callable[..., Any], *arrays: Array) -> Array:
    """`apply(ufunc, *arrays)` for "max", "min" or "fmax", with -0 below +0. NumPy leaves open which
    of two zeros wins, so a second run, on 1 and -1 in their places, gives a zero its sign."""
    function = {"max": np.maximum, "min": np.minimum, "fmax": np.fmax}[kind]
    best = np.asarray(apply(function, *arrays))
    if best.dtype.kind in "iub":
        return best
    signed = (np.where(x == 0, np.copysign(np.ones_like(x), x), x) for x in arrays)
    return np.where(best == 0, np.copysign(best, apply(function, *signed)), best)


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def gated(x: Array, gate: Array) -> Array:
    """x * gate for a gate that vanishes at -inf faster than x grows."""
    return np.where(x == -np.inf, -0.0, x * gate)


def gelu(x: Array, approximate: Any) -> Array:
    if approximate == "tanh":
        return gated(x, sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return gated(x, scalar_function(math.erfc, -x / math.sqrt(2)) / 2)
