"""Casts to and from f16 and bf16, which the loop dialect converts only to and from f32.

Rounding twice can land on a tie that the exact value missed. So a wider source is first rounded to
odd: its last bit then records whether anything was lost, and the second rounding is the only one.
"""

from __future__ import annotations

from tensmith.loop.builder import Var
from tensmith_dialect.types import BF16, F32, F64, NARROW, UI32, DType

from .floats import magnitude

# The bits of a 64-bit integer that f64 may have no room for.
_LOST_BITS = 0x7FF


def cast(x: Var, to: DType) -> Var:
    if x.element is to:
        return x
    if x.element in NARROW:
        x = x.convert(F32)
    # An integer that f32 has to round is beyond f16's range either way.
    if to is BF16 and x.element.is_integer and x.element.bits > 16:
        x = _odd_double(x)
    if to in NARROW:
        x = _odd_single(x) if x.element is F64 else x.convert(F32)
    return x.convert(to)


def _odd_double(x: Var) -> Var:
    if x.element.bits < 64:
        return x.convert(F64)
    b, odd = x.b, (x | ((x & _LOST_BITS) + _LOST_BITS)) & ~_LOST_BITS
    return b.select(magnitude(x.convert(F64)) < 2.0**53, x, odd).convert(F64)


def _odd_single(x: Var) -> Var:
    nearest = x.convert(F32)
    back = nearest.convert(F64)
    truncated = nearest.bitcast(UI32) - (magnitude(back) > magnitude(x)).convert(UI32)
    return (truncated | back.ne(x).convert(UI32)).bitcast(F32)
