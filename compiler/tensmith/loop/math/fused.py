"""x y + z, rounded once, also on a target whose own FMA may round the product first."""

from __future__ import annotations

import math

from tensmith.loop.builder import Var
from tensmith_dialect.types import F32, I32, I64

from .floats import bits_of, magnitude, unpacked

# The product's 48 bits and the addend's 24 are raised to end just below an i64's top two.
_PRODUCT_SHIFT, _ADDEND_SHIFT = 13, 37


def fma(x: Var, y: Var, z: Var) -> Var:
    b = x.b
    if b.target.fuses_products or x.element is not F32:
        return b.fma(x, y, z)
    (mx, ex), (my, ey), (mz, ez) = (unpacked(each) for each in (x, y, z))
    # Each term is an integer times 2^exponent.
    product = mx.convert(I64) * my.convert(I64) << _PRODUCT_SHIFT
    product_exponent = (ex + ey).bitcast(I32) - (300 + _PRODUCT_SHIFT)
    addend, addend_exponent = (
        mz.convert(I64) << _ADDEND_SHIFT,
        ez.bitcast(I32) - (150 + _ADDEND_SHIFT),
    )
    exponent = b.apply("max", product_exponent, addend_exponent)
    total = _aligned(product, exponent - product_exponent, bits_of(x) ^ bits_of(y))
    total = total + _aligned(addend, exponent - addend_exponent, bits_of(z))
    half = exponent >> 1
    rounded = total.convert(F32) * _power_of_two(half) * _power_of_two(exponent - half)
    # A product that is 0 or not finite is exact. Beside an infinity, a finite one does not count.
    is_exact = ~(_is_ordinary(x) & _is_ordinary(y))
    beside_z = b.select(magnitude(z) < math.inf, b.select(z.eq(0), x * y, rounded), z)
    return b.select(is_exact, x * y + z, beside_z)


def _is_ordinary(x: Var) -> Var:
    return (magnitude(x) > 0) & (magnitude(x) < math.inf)


def _aligned(term: Var, shift: Var, sign: Var) -> Var:
    """Shifted right, with a last bit that is set if anything was lost."""
    count = term.b.apply("min", shift, 62).convert(I64)
    kept = term >> count
    odd = kept | (kept << count).ne(term).convert(I64)
    return term.b.select(sign < 0, -odd, odd)


def _power_of_two(n: Var) -> Var:
    return (n + 127 << 23).bitcast(F32)
