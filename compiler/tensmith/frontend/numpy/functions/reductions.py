"""The methods `reduce`, `accumulate` and `at` of ufuncs, and the statistics made of them."""

from __future__ import annotations

import functools
import math
from functools import partial
from typing import Any

import numpy as np

from tensmith.frontend.numpy.arrays import (
    RULES,
    Traced,
    Unsupported,
    asarray,
    destination,
    op,
    rule,
    written,
)
from tensmith.frontend.numpy.conversion import as_index
from tensmith.frontend.numpy.indexing import Selection
from tensmith.frontend.numpy.numbers import number, promoted, size_of
from tensmith.frontend.numpy.tracer import current, refusal
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ops.reductions.reduction import identity

from .creation import full
from .shapes import axes_of, broadcast_to, with_axis

_KINDS: dict[Any, str] = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}
_KINDS |= {np.logical_or: "max", np.logical_and: "min"}
_ON_FLAGS = {"sum": "max", "prod": "min"}
_SCATTERS: dict[Any, str] = {
    np.add: "add",
    np.multiply: "mul",
    np.maximum: "max",
    np.minimum: "min",
}


def _terms(ufunc: Any, a: Any, dtype: Any, out: Any) -> tuple[Traced, str]:
    """In the accumulator's type, and the kind of the op. Sums of narrow integers have 64 bits."""
    a, out = asarray(a), out[0] if type(out) is tuple else out
    if ufunc in (np.logical_or, np.logical_and):
        dtype = bool
    elif dtype is None and out is not None:
        dtype = np.promote_types(a.dtype, out.dtype)
    a = asarray(a, dtype or ufunc.reduce(np.zeros(1, a.dtype)).dtype)
    return a, _ON_FLAGS.get(_KINDS[ufunc], _KINDS[ufunc]) if a.dtype == bool else _KINDS[ufunc]


def _into(out: Any, result: Any) -> Any:
    return written(out, result, "unsafe")


def reduce(
    ufunc: Any,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a, kind = _terms(ufunc, a, dtype, out)
    axes = axes_of(a, axis)
    if ufunc.identity is None and initial is None:
        if where is not True:
            raise refusal(f"{ufunc.__name__} has no identity, so `where` needs `initial`")
        for at in axes:
            reason = f"{ufunc.__name__} has no identity, so it cannot reduce an empty axis"
            current().require(Condition(a.extents[at], "ge", 1, reason))
    if where is not True:
        neutral = a.dtype.type(identity(kind, a.type.element))
        a = np.where(broadcast_to(where, a.extents), a, neutral)
    attributes = {"axes": axes, "keepdims": bool(keepdims), "noop_with_empty_axes": True}
    result = op("reduce", a, kind=kind, **attributes)
    return _into(out, result if initial is None else ufunc(asarray(initial, a.dtype), result))


def accumulate(ufunc: Any, a: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    a, kind = _terms(ufunc, a, dtype, out)
    a, axis = with_axis(a, axis)
    terms = asarray(a, np.uint8) if a.dtype == bool else a
    return _into(out, asarray(op("scan", terms, kind=kind, axis=axis), a.dtype))


def at(ufunc: Any, a: Any, indices: Any, b: Any) -> None:
    selection = Selection(a := destination(a), indices)
    if selection.is_basic:
        ufunc(selection.view, b, out=selection.view)
    elif not np.can_cast(promoted(a, b), a.dtype, "same_kind"):
        raise refusal(f"{ufunc.__name__}.at cannot join {promoted(b)} to an array of {a.dtype}")
    elif ufunc is np.subtract:
        selection.write(-asarray(b, a.dtype), "add")
    else:
        selection.write(b, _SCATTERS[ufunc])


def _on_any_axis(
    method: Any, ufunc: Any, a: Any, axis: Any = None, *rest: Any, out: Any = None, **named: Any
) -> Any:
    return method(ufunc, a, axis, *rest, **named, **{} if out is None else {"out": out})


def _without_dtype(
    ufunc: Any, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, **named: Any
) -> Any:
    return reduce(ufunc, a, axis, None, out, keepdims, **named)


def _without_nan(
    function: Any, fill: float, a: Any, *rest: Any, out: Any = None, **named: Any
) -> Any:
    return _into(out, function(np.where(a != a, a.dtype.type(fill), a), *rest, **named))


RULES |= {ufunc.reduce: partial(reduce, ufunc) for ufunc in _KINDS}
RULES |= {ufunc.accumulate: partial(accumulate, ufunc) for ufunc in _KINDS}
RULES |= {ufunc.at: partial(at, ufunc) for ufunc in (*_SCATTERS, np.subtract)}
for _name, _ufunc in ("sum", np.add), ("prod", np.multiply):
    for _prefix, _method in ("", reduce), ("cum", accumulate):
        RULES[_plain := getattr(np, _prefix + _name)] = partial(_on_any_axis, _method, _ufunc)
        RULES[getattr(np, f"nan{_prefix}{_name}")] = partial(_without_nan, _plain, _ufunc.identity)
RULES |= dict.fromkeys((np.max, np.amax), partial(_without_dtype, np.maximum))
RULES |= dict.fromkeys((np.min, np.amin), partial(_without_dtype, np.minimum))
RULES[np.any] = partial(_without_dtype, np.logical_or)
RULES[np.all] = partial(_without_dtype, np.logical_and)


def _extreme_number(
    function: Any, fill: float, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    over = {"axis": axis, "keepdims": keepdims}
    if a.dtype.kind != "f":
        return function(a, **over)
    return np.where(np.all(a != a, **over), np.nan, _without_nan(function, fill, a, **over))[()]


def _position(kind: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    flat, at = with_axis(a, axis)
    result = op("reduce", flat, kind=kind, axes=[at], keepdims=keepdims)
    return result.reshape((1,) * a.ndim) if keepdims and axis is None else result


RULES |= {
    np.nanmax: partial(_extreme_number, np.max, -math.inf),
    np.nanmin: partial(_extreme_number, np.min, math.inf),
    np.argmax: partial(_position, "argmax"),
    np.argmin: partial(_position, "argmin"),
    np.ptp: lambda a, axis=None, *, keepdims=False: (
        a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)
    ),
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: (a != 0).sum(axis, keepdims=keepdims),
}


def _counted(a: Traced, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is True:
        return number(math.prod(a.extents[at] for at in axes_of(a, axis)))
    return np.sum(broadcast_to(where, a.extents), axis, keepdims=keepdims)


def _inexact(a: Traced, dtype: Any) -> tuple[Any, Any]:
    """The type of a statistic, and of its sums."""
    result = np.dtype(dtype or (a.dtype if a.dtype.kind in "fc" else float))
    return result, np.float32 if result == np.float16 else result


@rule(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    result, wide = _inexact(a := asarray(a), dtype)
    total = np.sum(a, axis, wide, keepdims=keepdims, where=where)
    return asarray(total / asarray(_counted(a, axis, keepdims, where), wide), result)


@rule(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
) -> Any:
    result, wide = _inexact(a := asarray(a), dtype)
    squares = squared(a - mean(a, axis, wide, keepdims=True, where=where))
    count = asarray(np.maximum(_counted(a, axis, keepdims, where) - ddof, 0), squares.dtype)
    total = np.sum(squares, axis, keepdims=keepdims, where=where)
    return asarray(total / count, np.finfo(result).dtype)


def squared(x: Any) -> Any:
    """The squared magnitude."""
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


RULES[np.std] = functools.wraps(var)(lambda *given, **named: np.sqrt(var(*given, **named)))


def _of_numbers(function: Any, a: Any, *rest: Any, where: Any = True, **named: Any) -> Any:
    return function(a, *rest, where=a == a if where is True else (a == a) & where, **named)


for _name in "mean", "var", "std":
    RULES[getattr(np, f"nan{_name}")] = partial(_of_numbers, getattr(np, _name))


@rule(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    a = asarray(a)
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    dtype = promoted(a, weights, *[np.float64(0)] * (a.dtype.kind not in "fc"))
    weights = asarray(weights, dtype)
    if weights.ndim != a.ndim:
        if weights.ndim != 1 or axis is None:
            raise Unsupported(" with weights that have neither the array's axes nor one of them")
        weights = weights[(..., *[None] * (a.ndim - 1 - axes_of(a, axis)[0]))]
    over = {"axis": axis, "keepdims": keepdims}
    return np.sum(a * weights, **over) / np.sum(broadcast_to(weights, a.extents), **over)


@rule(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    g, x = current(), as_index(x)
    below = (
        size_of(np.count_nonzero(x < 0)) if x.is_settled else g.counted((-x.min(initial=0)).value)
    )
    g.require(Condition(0, "ge", below, "bincount takes no negative numbers"))
    length = np.maximum(x.max(initial=-1) + 1, minlength)
    length = size_of(length) if length.is_settled else g.counted(length.value)
    counts = full(length, 0, np.intp if weights is None else float)
    Selection(counts, x).write(1 if weights is None else weights, "add")
    return counts
