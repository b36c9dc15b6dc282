"""The functions that give views, and the members that describe an array."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensmith.frontend.numpy.arrays import RULES, Traced, asarray, op, rule
from tensmith.frontend.numpy.conversion import broadcast, common_shape, spelled
from tensmith.frontend.numpy.indexing import permuted
from tensmith.frontend.numpy.memory import View
from tensmith.frontend.numpy.numbers import is_weak, number, promoted, shape_of
from tensmith.frontend.numpy.tracer import current, element_for, refusal
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size
from tensmith_dialect.views import inverse


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """The index that has `key` at one axis."""
    return (*[slice(None)] * axis, key)


def with_axis(a: Any, axis: Any) -> tuple[Any, int]:
    """No axis stands for the flattened array."""
    a = asarray(a)
    return (np.ravel(a), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


def axes_of(a: Any, axis: Any) -> tuple[int, ...]:
    """No axis stands for all of them."""
    return tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)


@rule(np.shape)
def shape(a: Any) -> tuple[Any, ...]:
    return tuple(map(number, asarray(a).extents))


@rule(np.size, "size")
def size(a: Any, axis: int | None = None) -> Any:
    return number(a.type.count if axis is None else a.extents[axis])


@rule(np.result_type)
def result_type(*given: Any) -> Any:
    traced = promoted(*(x for x in given if isinstance(x, Traced) and not is_weak(x)), False)
    others = (x.__class__() if is_weak(x) else x for x in given if type(x) is not Traced)
    return np.result_type(traced, *others)


_ITEM = "a traced value cannot become a Python number: leave out .item(), and return the array"


@rule(np.copy, "copy")
def copy(a: Traced, order: str = "C") -> Any:
    result = Traced(a.value, a.is_scalar)
    result.buffer.is_ordered = order == "C" or (order != "F" and a.is_ordered)
    return result


def _with_shape(a: Traced, shape: Sequence[Size]) -> Traced:
    """For shapes that differ by axes of 1, which any strides allow, or for contiguous memory."""
    g, before = current(), a.extents
    view = View(lambda x: g.shaped(x, shape), lambda _, part: g.shaped(part, before), True, True)
    return a.viewed(view)


@rule(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Any:
    g, a, wanted = current(), asarray(a), [*shape_of(shape)]
    if order == "F":
        return reshape(a.T, wanted[::-1]).T
    if order != "C" and not a.is_ordered:
        raise refusal(f"order='{order}' depends on strides, which a traced array does not have")
    g.minds_layout |= order != "C"
    wrong = f"an array of shape {spelled(a.extents)} cannot become {spelled(tuple(wanted))}"
    if -1 in wanted:
        rest = -sizes.product(wanted)
        if wanted.count(-1) > 1 or rest == 0:
            raise refusal(wrong)
        wanted[wanted.index(-1)] = a.type.count // rest
    count = sizes.product(wanted)
    if not g.is_late(count, a.type.count) and not g.equal(count, a.type.count):
        raise refusal(wrong)
    if [n for n in wanted if n != 1] == [n for n in a.extents if n != 1]:
        return _with_shape(a, wanted)
    return _with_shape(contiguous(a), wanted)


@rule(np.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    return reshape(contiguous(a) if order == "C" else a, (a.type.count,), order)


def contiguous(a: Traced) -> Any:
    """The array itself if it is C-contiguous. Otherwise NumPy may or may not copy it."""
    a.buffer.is_reshaped = True
    if a.is_dense:
        return a
    result = copy(a)
    result.buffer.join(a.buffer)
    return result


@rule("flat")
class _Flat:
    """A read gives a copy, and a write reaches the array whatever its strides."""

    def __init__(self, a: Traced) -> None:
        self._line = _with_shape(a, [a.type.count])

    def __len__(self) -> int:
        return len(self._line)

    def __iter__(self) -> Any:
        return iter(self._line)

    def __getitem__(self, key: Any) -> Any:
        return self._line[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._line[key] = value


@rule(np.transpose, "T")
def transpose(a: Any, axes: Any = None) -> Any:
    a = asarray(a)
    order = [*range(a.ndim)][::-1] if axes is None else [*normalize_axis_tuple(axes, a.ndim)]
    if len(order) != a.ndim:
        raise refusal(f"the axes {axes} do not match an array that has {a.ndim}")
    long = [axis for axis in order if a.extents[axis] != 1]
    is_kept, back = long == sorted(long), inverse(order)
    view = View(partial(permuted, order=order), lambda _, x: permuted(x, back), is_kept, is_kept)
    return a.viewed(view)


@rule(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = [*range(a.ndim)]
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(a, order)


@rule(np.matrix_transpose, np.linalg.matrix_transpose, "mT")
def matrix_transpose(x: Any) -> Any:
    return swapaxes(x, -1, -2)


@rule(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    source, destination = (normalize_axis_tuple(x, a.ndim) for x in (source, destination))
    order = [axis for axis in range(a.ndim) if axis not in source]
    for to, axis in sorted(zip(destination, source, strict=True)):
        order.insert(to, axis)
    return transpose(a, order)


@rule(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    rank = a.ndim + np.size(axis)
    axes, rest = normalize_axis_tuple(axis, rank), iter(a.extents)
    return _with_shape(asarray(a), [1 if at in axes else next(rest) for at in range(rank)])


@rule(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    axes = axes_of(a, axis)
    ones = [at for at in axes if current().equal(a.extents[at], 1)]
    if axis is not None and len(ones) != len(axes):
        raise refusal(f"only an axis of size 1 can be squeezed out of {spelled(a.extents)}")
    return _with_shape(asarray(a), [n for at, n in enumerate(a.extents) if at not in ones])


def _viewable(a: Any) -> Any:
    """A plain array stays plain, since a write to its view has to reach its memory."""
    return a if type(a) is np.ndarray else asarray(a)


def at_least(rank: int, *arrays: Any) -> Any:
    def raised(a: Traced) -> Any:
        if a.ndim >= rank:
            return a
        return raised(a[None] if a.ndim < 2 else a[..., None])

    results = tuple(raised(_viewable(a)) for a in arrays)
    return results[0] if len(results) == 1 else results


RULES |= {getattr(np, f"atleast_{rank}d"): partial(at_least, rank) for rank in (1, 2, 3)}


@rule(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    array, shape = asarray(array), shape_of(shape)
    if array.ndim > len(shape):
        raise refusal(f"shape {spelled(array.extents)} does not broadcast to {spelled(shape)}")
    return array.viewed(View(partial(broadcast, shape=shape)))


@rule(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    arrays = [*map(asarray, args)]
    shape = common_shape(*(a.extents for a in arrays))
    pairs = zip(args, arrays, strict=True)
    return tuple(_viewable(x) if a.extents == shape else broadcast_to(a, shape) for x, a in pairs)


@rule(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = axes_of(m, axis)
    return m[tuple(slice(None, None, -1 if at in axes else 1) for at in range(m.ndim))]


RULES |= {np.flipud: lambda m: flip(m, 0), np.fliplr: lambda m: flip(m, 1)}


@rule(np.rot90)
def rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Any:
    return m[...] if k % 4 == 0 else rot90(swapaxes(flip(m, axes[1]), *axes), k - 1, axes)


@rule(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = moveaxis(a, (axis1, axis2), (-2, -1))
    a = a[..., offset:] if offset >= 0 else a[..., -offset:, :]
    side = number(current().least(*a.extents[-2:]))
    return a[..., :side, :side].viewed(View(partial(current().einsum, equation="...ii->...i")))


@rule(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    g = current()
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, "axis", True)
    for at, width in zip(axes, shape_of(window_shape), strict=True):
        if not g.at_least(x.extents[at], width):
            raise refusal("a window cannot be larger than its array")
        x = moveaxis(x.viewed(View(partial(g.frame, axis=at, size=g.number(width)))), at + 1, -1)
    return x


@rule(np.real)
def real(val: Any) -> Any:
    if val.dtype.kind != "c":
        return val
    g = current()
    view = View(g.real, lambda z, part: g.complex(part, g.imag(z)))
    return op("real", val) if val.is_scalar else val.viewed(view)


@rule(np.imag)
def imag(val: Any) -> Any:
    g = current()
    view = View(g.imag, lambda z, part: g.complex(g.real(z), part))
    view = view if val.dtype.kind == "c" else View(lambda x: g.filled(0, x.tensor))
    return Traced(view.read(val.value)) if val.is_scalar else val.viewed(view)


@rule("conj", "conjugate")
def conjugate(a: Traced) -> Any:
    """Unlike the ufunc, the method gives a real array itself."""
    return np.conj(a) if a.dtype.kind == "c" else a


@rule("view")
def view(a: Traced, dtype: Any = None) -> Any:
    g, before, after = current(), a.type.element, element_for(dtype or a.dtype)
    if after is before:
        return a[...]
    return a.viewed(
        View(partial(g.bitcast, to=after), lambda _, x: g.bitcast(x, to=before), True, True)
    )


@rule(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    ary, axis = with_axis(ary, axis)
    if np.ndim(cuts := indices_or_sections) == 0:
        if (count := operator.index(cuts)) < 1:
            raise refusal(f"an array cannot be split into {count} parts")
        each, extra = divmod(ary.shape[axis], count)
        cuts = [each * at + min(at, extra) for at in range(1, count)]
    return [ary[along(axis, slice(*x))] for x in zip([0, *cuts], [*cuts, None], strict=True)]


@rule(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if np.ndim(indices_or_sections) == 0 and ary.shape[axis] % indices_or_sections:
        raise refusal(f"axis {axis} of {spelled(ary.extents)} does not split into equal parts")
    return array_split(ary, indices_or_sections, axis)


RULES |= {
    np.vsplit: lambda ary, indices_or_sections: split(ary, indices_or_sections, 0),
    np.hsplit: lambda ary, indices_or_sections: split(
        ary, indices_or_sections, min(ary.ndim - 1, 1)
    ),
    np.dsplit: lambda ary, indices_or_sections: split(ary, indices_or_sections, 2),
}
if hasattr(np, "unstack"):  # since NumPy 2.1
    RULES[np.unstack] = lambda x, axis=0: tuple(moveaxis(x, axis, 0))


RULES |= {
    np.ndim: lambda a: a.ndim,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
    "itemsize": lambda a: a.dtype.itemsize,
    "nbytes": lambda a: a.size * a.itemsize,
    "fill": lambda a, value: operator.setitem(a, ..., value),
    "item": lambda a, *at: a.known(_ITEM).item(*at),
    "flatten": lambda a, order="C": copy(ravel(a, order)),
    "reshape": lambda a, *to, **named: reshape(a, to[0] if len(to) == 1 else to, **named),
    "transpose": lambda a, *axes: transpose(a, axes[0] if len(axes) == 1 else axes or None),
}
