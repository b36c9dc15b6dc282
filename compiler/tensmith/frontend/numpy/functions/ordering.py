"""Sorting, and what is found with a sort or in a sorted array."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from tensmith.frontend.numpy.arrays import RULES, Traced, Unsupported, asarray, dispatch, rule
from tensmith.frontend.numpy.conversion import unified
from tensmith.frontend.numpy.numbers import is_weak, promoted, size_of
from tensmith.frontend.numpy.tracer import current, refusal
from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition

from .shapes import axes_of, moveaxis, with_axis


def _sorted(result: int, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Every kind is stable."""
    a, axis = with_axis(a, axis)
    keys = asarray(a, np.uint8) if a.dtype == bool else a
    found = Traced(current().results("sort", keys.value, axis=axis)[result])
    return found if result else asarray(found, a.dtype)


RULES |= {
    np.sort: partial(_sorted, 0),
    np.argsort: partial(_sorted, 1),
    np.partition: lambda a, kth, axis=-1: _sorted(0, a, axis),
    np.argpartition: lambda a, kth, axis=-1: _sorted(1, a, axis),
    "sort": lambda a, *rest, **named: operator.setitem(a, ..., np.sort(a, *rest, **named)),
    np.isin: lambda element, test_elements, *, invert=False: (
        (asarray(element)[..., None] == asarray(test_elements).ravel()).any(-1) ^ invert
    ),
}


@rule(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    """A binary search, which finds one bit of every position in each step. NaN is greatest."""
    g, (a, v) = current(), unified(asarray(a), asarray(v))
    if side not in ("left", "right"):
        raise refusal(f"the side has to be 'left' or 'right', not {side!r}")
    (length,), found = a.shape, np.zeros_like(v, np.intp)
    if a.extents == (0,):
        return found
    bits = 1
    while not g.is_late(*a.extents) and length >= 2**bits:
        bits += 1 if a.type.is_static else 8  # few guards on a symbolic length
    for bit in reversed(range(40 if g.is_late(*a.extents) else bits)):
        probe = a[np.minimum(found + 2**bit, length) - 1]
        low, high = (probe, v) if side == "left" else (v, probe)
        is_below = (low < high) | ((high != high) & (low == low))
        found = found + 2**bit * ((is_below == (side == "left")) & (found + 2**bit <= length))
    return found[()]


@rule(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = asarray(bins), "left" if right else "right"
    falling = bins.size - searchsorted(bins[::-1], x, side)
    return np.where(bins[0] > bins[-1], falling, searchsorted(bins, x, side))[()]


def _edges(a: Any, count: Any, ends: Any) -> Any:
    low, high = ends if ends is not None else (a.min(), a.max()) if a.size else (0, 1)
    if not any(isinstance(x, Traced) for x in (low, high)) and low > high:
        raise refusal(f"a histogram's range cannot fall, as from {low} to {high}")
    dtype, margin = promoted(low, high, a), 0.5 * (low == high)
    if isinstance(margin, Traced) and not is_weak(margin):
        margin = asarray(margin, promoted(low, high, 0.0))
    dtype = dtype if dtype.kind == "f" else np.dtype(float)
    return dispatch(np.linspace, low - margin, high + margin, count + 1, dtype=dtype)


@rule(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if isinstance(bins, str):
        raise Unsupported(f" with bins={bins!r}: give their number or their edges")
    a = asarray(a).ravel()
    edges = asarray(bins).copy() if np.ndim(bins) else _edges(a, bins, range)
    shares = asarray(1 if weights is None else np.ravel(weights))
    # The last bin has its right edge too. What lies outside goes to a bin at either end.
    places = searchsorted(edges, a, "right") - (a == edges[-1])
    counts = np.zeros_like(shares, shape=edges.size + 1)
    np.add.at(counts, places, shares)
    counts = counts[1:-1].copy()
    return counts / asarray(np.diff(edges), float) / counts.sum() if density else counts, edges


@rule(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = asarray(x, float), asarray(xp, float), asarray(fp, promoted(fp, np.float64(0)))
    at = np.clip(searchsorted(xp, x, "right") - 1, 0, max(xp.size - 2, 0))
    after = np.minimum(at + 1, xp.size - 1)
    inside = (fp[after] - fp[at]) / (xp[after] - xp[at]) * (x - xp[at]) + fp[at]
    cases = [x < xp[0], x > xp[-1], x == xp[-1], (x == xp[at]) & np.isnan(inside)]
    ends = [fp[0] if left is None else left, fp[-1] if right is None else right, fp[-1], fp[at]]
    return np.select(cases, ends, inside)[()]


@rule(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Any:
    values, first, inverse, counts = map(Traced, current().binding("unique", ar.ravel().value))
    extras = (
        (first, return_index),
        (inverse.reshape(ar.shape), return_inverse),
        (counts, return_counts),
    )
    wanted = [x for x, is_wanted in extras if is_wanted]
    return (values, *wanted) if wanted else values


def _rows_in_order(a: Any, axis: Any) -> tuple[Any, list[int]]:
    """With the axes joined as a last one, and the shape under `keepdims`. A NaN fills its row."""
    a = asarray(a, promoted(a, 0.0))
    axes = axes_of(a, axis)
    moved = moveaxis(a, axes, range(-len(axes), 0))
    kept = moved.extents[: a.ndim - len(axes)]
    rows = np.sort(moved.reshape((*kept, sizes.product(moved.extents[len(kept) :]))))
    shape = [1 if at in axes else n for at, n in enumerate(a.shape)]
    return np.where(np.isnan(rows[..., -1:]), np.nan, rows), shape


@rule(np.median)
def median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    rows, shape = _rows_in_order(a, axis)
    low, high = rows[..., (rows.shape[-1] - 1) // 2], rows[..., rows.shape[-1] // 2]
    result = np.where(low == high, low, (low + high) / 2)[()]
    return result.reshape(shape) if keepdims else result


@rule(np.quantile)
def quantile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    rows, shape = _rows_in_order(a, axis)
    dtype, share = promoted(rows, q), asarray(q, float)
    is_wrong = np.any(~((share >= 0) & (share <= 1)))
    reason = "a quantile has to lie between 0 and 1, and a percentile between 0 and 100"
    current().require(Condition(0, "ge", size_of(asarray(is_wrong, np.int64)), reason))
    place, rows = share * (rows.shape[-1] - 1), moveaxis(rows, -1, 0)
    low, high = (rows[asarray(each(place), np.intp)] for each in (np.floor, np.ceil))
    weight = asarray(place % 1, dtype)[(..., *[None] * (rows.ndim - 1))]
    result = low + (high - low) * weight
    return result.reshape((*share.shape, *shape)) if keepdims else result


@rule(np.percentile)
def percentile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return quantile(a, (q if is_weak(q) else asarray(q)) / 100, axis, keepdims=keepdims)
