"""The functions that copy elements: joining, padding, repeating, choosing and taking."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensmith.frontend.numpy.arrays import (
    RULES,
    Traced,
    Unsupported,
    asarray,
    destination,
    iota,
    op,
    rule,
)
from tensmith.frontend.numpy.conversion import as_index, check_broadcast, unified
from tensmith.frontend.numpy.indexing import nonzero
from tensmith.frontend.numpy.numbers import number, polynomial_of, shape_of, size_of
from tensmith.frontend.numpy.tracer import current, refusal

from .shapes import along, at_least, broadcast_to, expand_dims, with_axis


@rule(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = [with_axis(asarray(x, dtype), axis)[0] for x in arrays]
    return op("concat", *unified(*parts), axis=axis or 0)


@rule(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    return concatenate([expand_dims(asarray(x), axis) for x in arrays], axis, dtype=dtype)


@rule(np.hstack)
def hstack(tup: Any) -> Any:
    parts = [at_least(1, x) for x in tup]
    return concatenate(parts, min(parts[0].ndim - 1, 1))


@rule(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([x if np.ndim(x) > 1 else at_least(2, x).T for x in tup], 1)


def _pairs(given: Any, rank: int) -> list[Any]:
    """What stands before and after each axis, from any of the short forms."""
    rows = [*given] if np.ndim(given) == 2 else [given if np.ndim(given) else [given]]
    return [[*row] * (2 // len(row)) for row in rows] * (rank if len(rows) == 1 else 1)


@rule(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "wrap", "symmetric"):
        raise Unsupported(f" with the mode {mode!r}")
    g, result = current(), asarray(array).copy()
    widths, fills = _pairs(pad_width, array.ndim), _pairs(constant_values, array.ndim)
    for axis, (width, fill) in enumerate(zip(widths, fills, strict=True)):
        before, after = shape_of(width)
        if not all(g.is_late(n) or g.at_least(n, 0) for n in (before, after)):
            raise ValueError("index can't contain negative values")
        if mode == "symmetric":
            period = 2 * array.shape[axis]
            at = (iota(before + array.extents[axis] + after) - number(before)) % period
            result = take(result, np.minimum(at, period - 1 - at), axis)
        elif mode != "constant":
            result = op("pad", result, axes=[axis], pads=[before, after], mode=mode)
        else:
            sides = [(before, after)] if fill[0] is fill[1] else [(before, 0), (0, after)]
            for pads, value in zip(sides, fill, strict=False):
                result = op("pad", result, asarray(value, array.dtype), axes=[axis], pads=pads)
    return result


@rule(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(np.ravel(a), shift, 0).reshape(a.shape)
    shifts = [*shift] if np.ndim(shift) else [shift]
    axes = normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)
    a = asarray(a).copy()
    for which, at in np.broadcast(range(len(shifts)), axes):
        by, at, length = shifts[which], int(at), a.shape[at]
        if type(by) is int and not current().is_late(a.extents[at]) and abs(by) < length:
            a = concatenate([a[along(at, slice(-by, None))], a[along(at, slice(-by))]], at)
        else:
            a = take(a, (iota(a.extents[at]) - by) % length, at)
    return a


@rule(np.tile)
def tile(A: Any, reps: Any) -> Any:
    a, counts = asarray(A), shape_of(reps)
    return Traced(current().tiled(a.value, (1,) * (a.ndim - len(counts)) + counts))


@rule(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = with_axis(a, axis)
    if np.ndim(repeats):
        ends = np.cumsum(broadcast_to(as_index(repeats), a.extents[axis]))
        total = size_of(np.sum(broadcast_to(as_index(repeats), a.extents[axis])))
        return take(a, np.searchsorted(ends, iota(total), "right"), axis)
    before, length, after = a.extents[:axis], a.extents[axis], a.extents[axis + 1 :]
    spread = broadcast_to(
        expand_dims(a, axis + 1), (*before, length, times := size_of(repeats), *after)
    )
    return op("reshape", spread, shape=(*before, length * times, *after), allowzero=True)


@rule(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    check_broadcast(*(operands := [asarray(condition, bool), *unified(x, y)]))
    return Traced(op("select", *operands).value, is_scalar=False)


@rule(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    *choices, last = unified(*choicelist, default)
    pairs = [*zip(condlist, choices, strict=True)][::-1]
    return functools.reduce(lambda rest, pair: where(pair[0], pair[1], rest), pairs, last)


@rule(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    (a, axis), index = with_axis(a, axis), as_index(indices)
    if mode not in ("raise", "wrap", "clip"):
        raise refusal(f"the mode has to be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode != "raise":
        index = index % a.shape[axis] if mode == "wrap" else index.clip(0, a.shape[axis] - 1)
    return op("gather", a, index, axis=axis)


def _along_axis(arr: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    others = (iota(n)[(..., *[None] * (arr.ndim - 1 - at))] for at, n in enumerate(arr.extents))
    return tuple(indices if at == axis else each for at, each in enumerate(others))


@rule(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    (arr, axis), index = with_axis(arr, axis), as_index(indices)
    if all(
        a == b or at == axis
        for at, (a, b) in enumerate(zip(arr.extents, index.extents, strict=True))
    ):
        return op("gather_elements", arr, index, axis=axis)
    return arr[_along_axis(arr, index, axis)]


@rule(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    arr, axis = with_axis(destination(arr), axis)
    arr[_along_axis(arr, indices, axis)] = values


@rule(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    return take(a, nonzero(condition)[0], axis)


@rule(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = with_axis(arr, axis)
    if polynomial_of(obj) is not None:
        arr[along(axis, obj)]  # it has to be in range
        before, rest = arr[along(axis, slice(obj))], arr[along(axis, slice(obj, None))]
        return concatenate([before, rest[along(axis, slice(1, None))]], axis)
    kept = iota(arr.extents[axis]) >= 0
    kept[[*obj] if type(obj) is tuple else obj] = False
    return compress(kept, arr, axis)


RULES |= {
    np.vstack: lambda tup: concatenate([at_least(2, x) for x in tup], 0),
    np.dstack: lambda tup: concatenate([at_least(3, x) for x in tup], 2),
    np.append: lambda arr, values, axis=None: concatenate([arr, values], axis),
    np.flatnonzero: lambda a: nonzero(np.ravel(a))[0],
    np.argwhere: lambda a: stack(nonzero(a), 1),
    np.extract: lambda condition, arr: compress(np.ravel(condition), arr),
    "compress": lambda a, condition, axis=None: compress(condition, a, axis),
}
