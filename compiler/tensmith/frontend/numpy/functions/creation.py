"""The functions that make an array from a shape, a range or a list."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tensmith.frontend.numpy.arrays import RULES, Traced, Unsupported, asarray, iota, rule
from tensmith.frontend.numpy.conversion import assigned
from tensmith.frontend.numpy.numbers import number, promoted, shape_of, size_of
from tensmith.frontend.numpy.tracer import current, refusal
from tensmith_dialect import sizes

from .shapes import broadcast_arrays, contiguous


@rule(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    fill = asarray(fill_value, dtype)
    result = Traced(assigned(fill, fill.dtype, shape_of(shape)), is_scalar=False)
    result.buffer.is_ordered = order != "F"
    return result


@rule(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    a = asarray(a)
    return full(a.extents if shape is None else shape, fill_value, dtype or a.dtype)


def _filled(fill: int, shape: Any, dtype: Any = None, order: str = "C") -> Any:
    return full(shape, fill, dtype or float, order)


def _filled_like(fill: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return full_like(a, fill, dtype, shape=shape)


for _name, _fill in ("zeros", 0), ("ones", 1), ("empty", 0):
    RULES[getattr(np, _name)] = partial(_filled, _fill)
    RULES[getattr(np, f"{_name}_like")] = partial(_filled_like, _fill)


@rule(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = None, ndmin: int = 0
) -> Any:
    """Without a copy, a plain array stays plain: a write to it has to reach its memory."""
    if isinstance(object, np.ndarray) and not isinstance(object, Traced) and not copy:
        return np.array(object, dtype, copy=copy, order=order, ndmin=ndmin)
    result = asarray(object, dtype)
    if copy or result.is_scalar:
        is_ordered = result.is_ordered
        result = Traced(result.value, is_scalar=False)
        result.buffer.is_ordered = order == "C" or (order != "F" and is_ordered)
    elif order in ("C", "F"):
        result = contiguous(result) if order == "C" else contiguous(result.T).T
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


@rule(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


RULES[np.ascontiguousarray] = lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1)


@rule(np.arange)
def arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    g, (start, stop) = current(), (0, start) if stop is None else (start, stop)
    if (common := promoted(start, stop, step, np.int64(0))).kind != "i" or step == 0:
        raise Unsupported(" with bounds that are not integers: scale np.arange(n), or use linspace")
    first, last, step = size_of(start), size_of(stop), int(step)
    count = sizes.ceildiv(g.greatest(last - first if step > 0 else first - last, 0), abs(step))
    if (first, step) == (0, 1) and np.dtype(dtype or common).kind in "iuf":
        return iota(count, dtype or common)
    return asarray(iota(count) * step + number(first), dtype)


@rule(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
) -> Any:
    common = promoted(start, stop, 0.0)
    start, stop = broadcast_arrays(asarray(start, common), asarray(stop, common))
    count = number(size_of(num))
    at = iota(size_of(num))[(..., *[None] * start.ndim)]
    gaps = count - 1 if endpoint else count
    step = (stop - start) / max(gaps, 1)
    points = asarray(at, common) * step + start
    if endpoint and count > 1:
        points = np.where(at == gaps, stop, points)
    if dtype is not None:
        points = asarray(np.floor(points) if np.dtype(dtype).kind in "iu" else points, dtype)
    return (points, step if gaps > 0 else np.nan) if retstep else points


def _offsets(rows: Any, columns: Any) -> Any:
    """Of each element from the main diagonal."""
    return iota(size_of(rows if columns is None else columns)) - iota(size_of(rows))[:, None]


@rule(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return asarray(_offsets(N, M) == k, dtype)


@rule(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return asarray(_offsets(N, M) <= k, dtype)


def _triangle(keeps: Any, m: Any, k: Any = 0) -> Any:
    return np.where(keeps(_offsets(*(m.shape * 2)[-2:]), k), m, m.dtype.type(0))


RULES |= {
    np.identity: lambda n, dtype=float: eye(n, dtype=dtype),
    np.tril: partial(_triangle, np.less_equal),
    np.triu: partial(_triangle, np.greater_equal),
}


@rule(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim == 2:
        return np.diagonal(v, k)
    padded = np.pad(v, (k, 0) if k >= 0 else (0, -k))
    return np.where(eye(padded.size, k=k, dtype=bool), padded, v.dtype.type(0))


@rule(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    a[(arange(min(a.shape)),) * a.ndim] = val


@rule(np.meshgrid)
def meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise refusal(f"the indexing has to be 'xy' or 'ij', not {indexing!r}")
    axes = [*range(len(xi))]
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shapes = ([-1 if at == axis else 1 for at in range(len(xi))] for axis in axes)
    grids = [asarray(x).reshape(shape) for x, shape in zip(xi, shapes, strict=True)]
    return tuple(x.copy() for x in (grids if sparse else broadcast_arrays(*grids)))


@rule(np.indices)
def indices(dimensions: Any, dtype: Any = int) -> Any:
    return np.stack(meshgrid(*(arange(n, dtype=dtype) for n in dimensions), indexing="ij"))
