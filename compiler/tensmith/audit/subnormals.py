"""What is left of a promise on a device that may take subnormal numbers as zeros.

That concerns f32 and bf16. An f16 is widened before any arithmetic, and is then a normal number.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith_dialect.numerics import LEAST_NORMAL
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.types import BF16, F32, Array, element_of


def may_flush(dtype: np.dtype[np.generic]) -> bool:
    element = element_of(dtype)
    return element is not None and element.part in (F32, BF16)


def is_subnormal(x: Array) -> Array:
    """Of a complex number, whether either part is."""
    if not may_flush(x.dtype):
        return np.zeros(x.shape, bool)
    if x.dtype.kind == "c":
        return np.asarray(is_subnormal(x.real) | is_subnormal(x.imag))
    size = np.abs(widen(x))
    return np.asarray((size > 0) & (size < LEAST_NORMAL))


def without_subnormals(x: Array) -> Array:
    """With zeros in their place."""
    return np.where(flushed, np.zeros_like(x), x) if (flushed := is_subnormal(x)).any() else x


@np.errstate(all="ignore")
def excused(operands: Sequence[Array], got: Array, expected: Array, pointwise: bool) -> Array:
    """`got`, with the expected value wherever flushing accounts for the difference: where the error
    is below the least normal number, or an operand of a pointwise op is subnormal."""
    is_excused = np.zeros(got.shape, bool)
    if may_flush(got.dtype):
        error = np.abs(widen(got) - widen(expected))
        is_excused |= (error <= LEAST_NORMAL) & ((error > 0) | is_subnormal(expected))
    for operand in operands if pointwise else ():
        is_excused |= is_subnormal(operand)
    return np.where(is_excused, expected, got)
