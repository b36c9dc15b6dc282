"""Bounds on the error of complex arithmetic and of Fourier transforms, in the 2-norm.

One part of a product may lose all its digits to cancellation, and so may one element of a spectrum.
So the error is held against the magnitude of the number, or of the row. Where an operand is not
finite, or something on the way may overflow, nothing is promised.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.ops.routines.fourier import scale_of, signal_length
from tensmith_dialect.sizes import evaluate
from tensmith_dialect.types import Array


def real_problems(name: str, inputs: Sequence[Array]) -> list[list[Array]]:
    """The operands on which a sum or a matmul gives the real part, and the imaginary part."""
    if name != "graph.matmul":
        return [[x.real for x in inputs], [x.imag for x in inputs]]
    a, b = inputs
    both, depth = np.concatenate([a.real, a.imag], -1), max(b.ndim - 2, 0)
    return [[both, np.concatenate(pair, depth)] for pair in ((b.real, -b.imag), (b.imag, b.real))]


def _share(error: Array, allowed: Array, is_judged: Array) -> Array:
    share = np.nan_to_num(error / allowed, nan=np.inf, posinf=np.inf)
    return np.where(is_judged & (error != 0), share, 0)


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
    places = _share(np.abs(widen(got) - widen(expected)), spacing + faint, is_judged)
    # In f64 the reference errs as much again.
    return places / (ulps * (2 if info.bits == 64 else 1)), places


def transform_errors(
    name: str, attributes: Mapping[str, Any], x: Array, got: Array, expected: Array
) -> tuple[Array, Array]:
    """For each element, its row's error as a share of the bound, and in units of roundoff."""
    info, axis = np.finfo(expected.dtype), attributes["axis"]
    n = evaluate(signal_length(name, attributes, x.shape), {})

    def norm(values: Array) -> Array:
        return np.asarray(np.hypot.reduce(np.abs(values), axis, keepdims=True, initial=0))

    # Parseval's theorem gives the spectrum's norm. Half of one stands for the other half too.
    used = np.take(
        widen(x), range(n // 2 + 1 if name == "graph.irfft" else n)[: x.shape[axis]], axis
    )
    reach = norm(used) * math.sqrt(2 * n if name == "graph.irfft" else n)
    unit = float(info.eps) / 2 * reach * scale_of(name, attributes, n)
    unit += n * float(info.smallest_subnormal)
    units = _share(norm(widen(got) - widen(expected)), unit, reach < float(info.max) / (8 * n))
    units = np.broadcast_to(units, got.shape)
    return units / (2 * math.log2(n) + 2), units
