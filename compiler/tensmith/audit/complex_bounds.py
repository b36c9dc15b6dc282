"""Bounds on the error of complex arithmetic.

One part of a product may lose all its digits to cancellation, so the error is held against the
magnitude. Where an operand is not finite, or something on the way may overflow, nothing is
promised.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith_dialect.numerics import share_of
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.types import Array


def real_problems(name: str, inputs: Sequence[Array]) -> list[list[Array]]:
    """The operands on which a sum or a matmul gives the real part, and the imaginary part."""
    if name != "graph.matmul":
        return [[x.real for x in inputs], [x.imag for x in inputs]]
    a, b = inputs
    both, depth = np.concatenate([a.real, a.imag], -1), max(b.ndim - 2, 0)
    return [[both, np.concatenate(pair, depth)] for pair in ((b.real, -b.imag), (b.imag, b.real))]


def formula_errors(
    name: str, ulps: float, inputs: Sequence[Array], got: Array, expected: Array
) -> tuple[Array, Array]:
    """Each element's error as a share of its bound, and in units in the last place."""
    info, size = np.finfo(expected.dtype), np.abs(widen(expected))
    sizes, huge = [np.abs(widen(x)) for x in inputs], float(info.max) / 4
    is_judged = np.all([x < huge for x in np.broadcast_arrays(size, *sizes)], 0)
    spacing = np.ldexp(float(info.eps) / 2, np.frexp(size)[1]) * (size != 0)
    faint: Array | float = float(info.smallest_subnormal)
    if name in ("graph.div", "graph.reciprocal"):  # what underflows above or below is magnified
        faint = faint * (1 + (1 + size) / sizes[-1])
    places = share_of(np.abs(widen(got) - widen(expected)), spacing + faint, is_judged)
    # In f64 the reference errs as much again.
    return places / (ulps * (2 if info.bits == 64 else 1)), places
