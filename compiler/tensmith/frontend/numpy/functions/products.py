"""Sums of products, norms, and Fourier transforms."""

from __future__ import annotations

import functools
import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensmith.frontend.numpy.arrays import RULES, Traced, Unsupported, asarray, op, rule
from tensmith.frontend.numpy.conversion import spelled, unified
from tensmith.frontend.numpy.numbers import promoted, size_of
from tensmith.frontend.numpy.tracer import current, refusal
from tensmith_dialect.conditions import Condition

from .creation import eye
from .reductions import squared
from .shapes import at_least, axes_of, broadcast_to, moveaxis, sliding_window_view


def _contracted(name: str, *operands: Any, **attributes: Any) -> Any:
    arrays = unified(*map(asarray, operands))
    if arrays[0].dtype == bool:
        return op(name, *(asarray(x, np.int64) for x in arrays), **attributes) != 0
    return op(name, *arrays, **attributes)


@rule(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any) -> Any:
    return _contracted("matmul", a, b)


@rule(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = asarray(a), asarray(b)
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    first, second = normalize_axis_tuple(first, a.ndim), normalize_axis_tuple(second, b.ndim)
    reason = f"shapes {spelled(a.extents)} and {spelled(b.extents)} differ along the summed axes"
    for left, right in zip(first, second, strict=True):
        current().require(Condition(a.extents[left], "eq", b.extents[right], reason))
    a, b = moveaxis(a, first, range(-len(first), 0)), moveaxis(b, second, range(len(second)))
    rows, columns = a.extents[: a.ndim - len(first)], b.extents[len(second) :]
    depth = math.prod(b.extents[: len(second)])
    a = op("reshape", a, shape=(math.prod(rows), depth), allowzero=True)
    b = op("reshape", b, shape=(depth, math.prod(columns)), allowzero=True)
    return op("reshape", matmul(a, b), shape=(*rows, *columns), allowzero=True)


@rule(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = asarray(a), asarray(b)
    if not (a.ndim and b.ndim):
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@rule(np.inner)
def inner(a: Any, b: Any) -> Any:
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else dot(a, b)


@rule(np.vecdot, np.linalg.vecdot)
def vecdot(a: Any, b: Any, axis: int = -1) -> Any:
    a, b = (moveaxis(asarray(x), axis, -1) for x in (a, b))
    return matmul(a.conj()[..., None, :], b[..., None])[..., 0, 0][()]


def _sums_nothing(subscripts: str) -> bool:
    given, arrow, kept = subscripts.replace(".", "").replace(" ", "").partition("->")
    return {*given} == {*kept} if arrow else len({*given}) == len(given)


@rule(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise Unsupported(" with lists for its subscripts: give a string")
    result = _contracted("einsum", *operands, equation=subscripts.replace(" ", ""))
    if len(operands) == 1 and _sums_nothing(subscripts):
        result.buffer.join(operands[0].buffer)  # NumPy gives a view
    return result


@rule(np.kron)
def kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = (asarray(x)[(None,) * (rank - np.ndim(x))] for x in (a, b))
    product = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return product.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


@rule(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (moveaxis(x, axis, -1) for x in unified(asarray(a), asarray(b)))
    if not a.shape[-1] == b.shape[-1] == 3:
        raise Unsupported(" for vectors that do not have three elements")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axis)


@rule(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    if n < 0:
        raise Unsupported(" with a negative power")
    if n < 2:
        return a if n else broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.extents).copy()
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@rule(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = asarray(x, promoted(x, 0.0))
    axes = axes_of(x, axis)
    over: Any = {"axis": axes, "keepdims": keepdims}
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return np.sqrt(np.sum(squared(x), **over))
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = abs(x).sum(axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
        return (np.max if ord > 0 else np.min)(sums, **over)
    if len(axes) != 1 or isinstance(ord, str):
        raise Unsupported(f" with ord={ord!r} over {len(axes)} axes")
    if math.isinf(ord):
        return abs(x).max(initial=0, **over) if ord > 0 else abs(x).min(**over)
    if ord == 0:
        return asarray(x != 0, x.real.dtype).sum(**over)
    return (abs(x) ** ord).sum(**over) ** (1 / ord)


@rule(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = at_least(1, a, v)
    a, v = (v, a) if v.size > a.size else (a, v)
    taps = int(v.size)
    widths = {"full": (taps - 1,) * 2, "same": (taps // 2, (taps - 1) // 2), "valid": (0, 0)}
    if mode not in widths:
        raise refusal(f"the mode has to be 'full', 'same' or 'valid', not {mode!r}")
    return sliding_window_view(np.pad(a, widths[mode]), taps) @ v[::-1]


@rule(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = asarray(a), asarray(v).conj()
    return (
        convolve(v, a[::-1], mode)[::-1].copy() if v.size > a.size else convolve(a, v[::-1], mode)
    )


@rule(np.cov)
def cov(m: Any, *, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    x = at_least(2, asarray(m, promoted(m, np.float64(0))))
    x = x if rowvar or m.ndim == 1 else x.T
    x = x - x.mean(1, keepdims=True)
    return np.squeeze(x @ x.T.conj() / (x.shape[1] - (int(not bias) if ddof is None else ddof)))


@rule(np.corrcoef)
def corrcoef(x: Any, *, rowvar: bool = True) -> Any:
    if not (c := cov(x, rowvar=rowvar)).ndim:
        return c / c
    spread = np.sqrt(np.diagonal(c))
    return np.clip(c / spread[:, None] / spread, -1, 1)


def _fourier(name: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    real = np.promote_types(promoted(a, 0.0), np.float32)
    a = asarray(a, real if name == "rfft" else np.promote_types(real, np.complex64))
    more = {"inverse": True} if name == "ifft" else {}
    more |= {} if n is None else {"n": size_of(n)}  # type: ignore[dict-item]
    return op("fft" if name == "ifft" else name, a, axis=axis, norm=norm or "backward", **more)


def _fourier_over(
    name: str, usual: Any, a: Any, s: Any = None, axes: Any = None, norm: Any = None
) -> Any:
    """A real transform takes the last axis: first on the way there, and last on the way back."""
    if axes is None:
        axes = usual or range(-(a.ndim if s is None else len(s)), 0)
    others = {"rfft": "fft", "irfft": "ifft"}.get(name, name)
    names = [name if at == len(axes) - 1 else others for at in range(len(axes))]
    steps = [*zip(names, [None] * len(axes) if s is None else s, axes, strict=True)]
    for each, n, axis in steps if name == "irfft" else steps[::-1]:
        is_whole = not isinstance(n, Traced) and n == -1
        a = _fourier(each, a, a.shape[axis] if is_whole else n, axis, norm)
    return a


def _shifted(sign: int, x: Any, axes: Any = None) -> Any:
    axes = axes_of(x, axes)
    return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


for _name in "fft", "ifft", "rfft", "irfft":
    RULES[getattr(np.fft, _name)] = partial(_fourier, _name)
    RULES[getattr(np.fft, f"{_name}2")] = partial(_fourier_over, _name, (-2, -1))
    RULES[getattr(np.fft, f"{_name}n")] = partial(_fourier_over, _name, None)
RULES |= {
    np.fft.fftshift: partial(_shifted, 1),
    np.fft.ifftshift: partial(_shifted, -1),
    np.vdot: lambda a, b: vecdot(asarray(a).ravel(), asarray(b).ravel()),
    np.outer: lambda a, b: asarray(a).ravel()[:, None] * asarray(b).ravel(),
    np.trace: lambda a, offset=0, axis1=0, axis2=1: np.diagonal(a, offset, axis1, axis2).sum(-1),
    np.linalg.multi_dot: lambda arrays: functools.reduce(matmul, arrays),
}
