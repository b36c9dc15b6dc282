"""Elementwise functions that are no ufuncs, and differences along an axis."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tensmith.frontend.numpy.arrays import RULES, Unsupported, asarray, op, rule
from tensmith.frontend.numpy.conversion import unified
from tensmith.frontend.numpy.numbers import Number, promoted
from tensmith.frontend.numpy.tracer import refusal

from .shapes import along, axes_of, broadcast_to, with_axis


@rule(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result = asarray(a).copy()
    for limit, bound in (
        (np.maximum, a_min),
        (np.maximum, min),
        (np.minimum, a_max),
        (np.minimum, max),
    ):
        if type(bound) is int and result.dtype.kind in "iu":
            low, high = result.type.element.limits
            bound = None if (bound < low if limit is np.maximum else bound > high) else bound
        result = result if bound is None else limit(result, bound)
    return result


@rule(np.round, np.around)
def round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind == "c":
        return op("complex", round(a.real, decimals), round(a.imag, decimals))
    if a.dtype.kind in "iu" and decimals >= 0:
        return a.copy()
    scale = 10.0 ** abs(decimals)
    result = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return asarray(result, a.dtype)


@rule(np.nan_to_num)
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind == "c":
        return op(
            "complex",
            *(nan_to_num(p, nan=nan, posinf=posinf, neginf=neginf) for p in (x.real, x.imag)),
        )
    if x.dtype.kind != "f":
        return x.copy()
    most = np.finfo(x.dtype).max
    values = nan, most if posinf is None else posinf, -most if neginf is None else neginf
    cases = [x != x, x == math.inf, x == -math.inf]
    return np.select(cases, [asarray(each, x.dtype) for each in values], x)[()]


@rule(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = unified(a, b, 0.0)[:2]
    is_near = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return is_near | ((a != a) & (b != b)) if equal_nan else is_near


def _flag(flags: Any) -> Number:
    """Whether all hold, as a Python bool."""
    return Number(flags.all().value)


@rule(np.array_equal)
def array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and _flag(asarray(a1) == a2)


@rule(np.sinc)
def sinc(x: Any) -> Any:
    turn = math.pi * x  # at 0, the series gives the second derivative too
    return np.where(x == 0, 1 - turn * turn / 6, np.sin(turn) / turn)[()]


@rule(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    turn = np.arctan2(z.imag, z.real)
    return np.degrees(turn) if deg else turn


@rule(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    return functools.reduce(lambda y, c: y * x + c, asarray(p), np.zeros_like(asarray(x)))


def _part(a: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return a[along(axis, slice(start, stop))]


@rule(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise refusal(f"the order of a difference cannot be negative, as {n} is")
    a, axis = with_axis(a, axis)
    edge = (*a.extents[:axis], 1, *a.extents[axis + 1 :])
    parts = [
        x if np.ndim(x) else broadcast_to(x, edge) for x in (prepend, a, append) if x is not None
    ]
    a = np.concatenate(parts, axis) if n and parts[1:] else a
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(
            _part(a, axis, 1, None), _part(a, axis, None, -1)
        )
    return a


@rule(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None) -> Any:
    f = asarray(f, promoted(f, 0.0))
    axes = axes_of(f, axis)
    if any(map(np.ndim, varargs)):
        raise Unsupported(" with coordinates: give one spacing for each axis")
    spacings = varargs if len(varargs) > 1 else (varargs or (1.0,)) * len(axes)
    results = []
    for at, spacing in zip(axes, spacings, strict=True):
        if f.shape[at] < 2:
            raise ValueError("a gradient needs at least two elements along each axis")
        inside = (_part(f, at, 2, None) - _part(f, at, None, -2)) / (2 * spacing)
        first, last = (diff(_part(f, at, *end), 1, at) / spacing for end in ((0, 2), (-2, None)))
        results.append(asarray(np.concatenate([first, inside, last], at), f.dtype))
    return results[0] if len(results) == 1 else tuple(results)


@rule(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y, at = with_axis(y, axis)
    if x is not None:
        x = asarray(x)
        dx = diff(x)[(..., *[None] * (y.ndim - 1 - at))] if x.ndim == 1 else diff(x, 1, axis)
    return (dx * (_part(y, at, 1, None) + _part(y, at, None, -1)) / 2.0).sum(at)


RULES |= {
    np.allclose: functools.wraps(isclose)(lambda *given, **named: _flag(isclose(*given, **named))),
    np.fix: lambda x: np.trunc(x),
    np.isposinf: lambda x: x == math.inf,
    np.isneginf: lambda x: x == -math.inf,
    np.isreal: lambda x: x.imag == 0,
    np.iscomplex: lambda x: x.imag != 0,
    np.ediff1d: lambda ary: diff(np.ravel(ary)),
}
