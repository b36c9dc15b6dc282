"""`x[key]` and `x[key] = value`.

Integers, slices and new axes make a view. Index arrays and masks then gather from that view, or
scatter to it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.views import flipped, inverse

from .arrays import Traced, asarray, rule
from .conversion import as_index, assigned, broadcast, common_shape, spelled
from .memory import View
from .numbers import polynomial_of, size_of
from .tracer import current, refusal


@dataclass(frozen=True)
class _Range:
    """`count` elements of an axis, `step` apart, from the lowest. Only the run may know that."""

    axis: int
    start: Size | Value
    count: Size
    step: int = 1

    @property
    def span(self) -> Size:
        return (self.count - 1) * self.step + 1

    def offset(self) -> Value:
        return self.start if isinstance(self.start, Value) else current().size(self.start)

    def read(self, x: Value) -> Value:
        g, start, axes = current(), self.start, [self.axis]
        if isinstance(start, Value):
            x, start = g.dynamic_slice(x, start, axis=self.axis, size=self.span), 0
        end = start + g.greatest(self.span, 0) if self.step > 1 else start + self.count
        x = g.slice(x, axes=axes, starts=[start], ends=[end], steps=[self.step])
        shape = x.tensor.shape
        return g.shaped(x, (*shape[: self.axis], self.count, *shape[self.axis + 1 :]))


def _bound(bound: Size, length: Size, low: Size, high: Size) -> Size:
    g = current()
    if g.is_late(bound):
        is_negative = sizes.minimum(sizes.maximum(-bound, 0), 1)
        if Condition(bound, "ge", 0, "").decide():
            return sizes.minimum(bound, high)
        return sizes.minimum(sizes.maximum(bound + is_negative * length, low), high)
    return g.least(bound, high) if g.at_least(bound, 0) else g.greatest(bound + length, low)


def _sliced(axis: int, key: slice, length: Size) -> tuple[_Range, bool]:
    """The elements in ascending order, and whether the slice has them in reverse."""
    g, step = current(), 1 if key.step is None else operator.index(key.step)
    if step == 0:
        raise refusal("a slice's step cannot be zero")
    start, stop = (None if x is None else size_of(x) for x in (key.start, key.stop))
    if start is not None and stop is not None and g.is_late(start) and step > 0:
        is_window = not g.is_late(stop - start) and g.at_least(stop - start, 1)
        if is_window:  # it keeps its length wherever it moves, so it may not leave the axis
            if not Condition(start, "ge", 0, "").decide():
                reason = "a slice with a traced start cannot stop at 0, where NumPy's is empty"
                g.require(Condition(sizes.maximum(stop, -stop), "ge", 1, reason))
            return _Range(axis, g.size(start), sizes.ceildiv(stop - start, step), step), False
    low, high = (0, length) if step > 0 else (-1, length - 1)
    first, last = (low, high) if step > 0 else (high, low)
    first = first if start is None else _bound(start, length, low, high)
    last = last if stop is None else _bound(stop, length, low, high)
    distance = last - first if step > 0 else first - last
    count = sizes.ceildiv(g.greatest(distance, 0), abs(step))
    lowest = first if step > 0 else g.least(first + (count - 1) * step, length)
    return _Range(axis, 0 if count == 0 else lowest, count, abs(step)), step < 0


def _picked(axis: int, key: Any, length: Size) -> _Range:
    g, at = current(), polynomial_of(key)
    if at is None and isinstance(key, Traced):
        return _Range(axis, as_index(key).value, 1)
    at = size_of(key)
    if g.is_late(at, length):
        return _Range(axis, g.size(at), 1)
    start = at if g.at_least(at, 0) else at + length
    if not (g.at_least(start, 0) and g.at_least(length, start + 1)):
        index, size = (sizes.substitute(x, g.example) for x in (at, length))
        raise refusal(f"index {index} is out of bounds for axis {axis} with size {size}")
    return _Range(axis, start, 1)


def _updated(whole: Value, ranges: Sequence[_Range], part: Value) -> Value:
    g = current()
    if part.tensor.count == 0:
        return whole
    if strided := next((each for each in ranges if each.step > 1), None):
        others = [each for each in ranges if each is not strided]
        if others:
            part = _updated(strided.read(whole), others, part)
        first = g.check_index(strided.offset(), size=whole.tensor.shape[strided.axis], span=0)
        places = g.add(g.mul(g.positions(strided.count), strided.step), first)
        return g.scatter(whole, places, part, kind="replace", axis=strided.axis)
    if not ranges:
        return part
    offsets = (each.offset() for each in ranges)
    return g.dynamic_update(whole, part, *offsets, axes=[each.axis for each in ranges])


def _basic_view(shape: Shape, keys: Sequence[Any]) -> View:
    g, axes = current(), iter(enumerate(shape))
    ranges, reversed_axes, result = list[_Range](), list[int](), list[Size]()
    is_dense, is_leading = True, True
    for key in keys:
        if key is None:
            result.append(1)
            continue
        axis, length = next(axes)
        if type(key) is slice:
            taken, is_reversed = _sliced(axis, key, length)
            result.append(taken.count)
            reversed_axes += [axis] * is_reversed
        else:
            taken = _picked(axis, key, length)
        if (taken.start, taken.count) != (0, length):
            ranges.append(taken)
            is_dense &= is_leading and taken.step == 1
        is_leading &= taken.count == 1
    counts = {each.axis: each.count for each in ranges}

    def turned(x: Value) -> Value:
        for axis in reversed_axes:
            x = g.shaped(flipped(g, x, axis), x.tensor.shape)
        return x

    def read(x: Value) -> Value:
        for each in ranges:
            x = each.read(x)
        return g.shaped(turned(x), result)

    def write(whole: Value, part: Value) -> Value:
        part = g.shaped(part, [counts.get(axis, size) for axis, size in enumerate(shape)])
        return _updated(whole, ranges, turned(part))

    return View(read, write, keeps_dense=is_dense and not reversed_axes)


def _is_array(key: Any) -> bool:
    return isinstance(key, Traced) and (key.ndim > 0 or key.dtype == bool)


def _width(key: Any) -> int:
    """How many axes it indexes."""
    if key is None or key is ...:
        return 0
    return int(key.ndim) if _is_array(key) and key.dtype == bool else 1


def _entries(x: Traced, key: Any) -> list[Any]:
    """With arrays for sequences, and an ellipsis in any case."""
    listed = (list, tuple, range, np.ndarray, bool, np.bool_)
    keys = [*key] if type(key) is tuple else [key]
    keys = [asarray(k) if isinstance(k, listed) else k for k in keys]
    if sum(k is ... for k in keys) > 1:
        raise refusal("an index can only have a single ellipsis")
    if (used := sum(map(_width, keys))) > x.ndim:
        raise refusal(f"too many indices: the array has {x.ndim} axes, but {used} were indexed")
    return keys if any(k is ... for k in keys) else [*keys, ...]


@rule(np.nonzero)
def nonzero(a: Any) -> tuple[Traced, ...]:
    g, a = current(), asarray(a, bool)
    if a.is_settled and a.type.is_static:
        return tuple(map(asarray, np.nonzero(a.plain())))
    (places,) = g.binding("nonzero", a.value)
    count = places.tensor.shape[1]
    return tuple(Traced(g.shaped(g.part(places, 0, n, n + 1), (count,))) for n in range(a.ndim))


class Selection:
    """A view, and the index arrays for some of its axes."""

    def __init__(self, x: Traced, key: Any) -> None:
        keys = _entries(x, key)
        is_advanced = any(map(_is_array, keys))
        basic: list[Any] = []
        self._keys: dict[int, Any] = {}  # by the first axis of the view that each indexes
        places = []
        for place, k in enumerate(keys):
            if k is ...:
                basic += [slice(None)] * (x.ndim - sum(map(_width, keys)))
            elif k is None or type(k) is slice or not is_advanced:
                basic.append(k)
            else:
                self._keys[len(basic)] = k if _width(k) else k[None]
                basic += [slice(None)] * _width(k) or [None]
                places.append(place)
        self.view = x.viewed(_basic_view(x.extents, basic))
        self.is_basic = not is_advanced
        # NumPy leaves the index's axes in place if nothing stands between the arrays.
        is_together = is_advanced and places[-1] - places[0] == len(places) - 1
        self._place = min(self._keys) if is_together else 0
        for axis, k in self._keys.items():
            if _is_array(k) and k.dtype == bool:
                self._check_mask(k, self.view.extents[axis : axis + k.ndim])

    @staticmethod
    def _check_mask(mask: Traced, shape: Shape) -> None:
        reason = f"a mask of shape {spelled(mask.extents)} cannot index axes of {spelled(shape)}"
        for a, b in zip(mask.extents, shape, strict=True):
            current().require(Condition(a, "eq", b, reason))

    def _indices(self) -> tuple[list[int], Value]:
        """The indexed axes, and a tuple of positions on them along a last axis."""
        g, found = current(), dict[int, Traced]()
        for axis, k in self._keys.items():
            is_mask = _is_array(k) and k.dtype == bool
            found.update(enumerate(nonzero(k) if is_mask else [as_index(k)], axis))
        shape = common_shape(*(x.extents for x in found.values()))
        parts = [g.shaped(broadcast(x.value, shape), (*shape, 1)) for x in found.values()]
        return [*found], g.concat(*parts, axis=-1) if parts[1:] else parts[0]

    def _orders(self, axes: list[int], rank: int) -> tuple[list[int], list[int]]:
        """What brings the indexed axes to the front, and then the index's axes to their place."""
        rest = [axis for axis in range(self.view.ndim) if axis not in axes]
        behind = [*range(rank, rank + len(rest))]
        return axes + rest, [*behind[: self._place], *range(rank), *behind[self._place :]]

    def read(self) -> Traced:
        g, (axes, index) = current(), self._indices()
        shape = index.tensor.shape[:-1]
        if axes == [self._place]:
            value = g.gather(self.view.value, g.shaped(index, shape), axis=self._place)
        else:
            front, back = self._orders(axes, len(shape))
            value = permuted(g.gather_nd(permuted(self.view.value, front), index), back)
        result = Traced(value)
        result.buffer.is_ordered = self._place == 0
        return result

    def write(self, value: Any, kind: str = "replace") -> None:
        g, view = current(), self.view
        if kind == "replace" and self._select(value := asarray(value, view.dtype)):
            return
        axes, index = self._indices()
        shape = index.tensor.shape[:-1]
        front, back = self._orders(axes, len(shape))
        gathered = (*shape, *(view.extents[axis] for axis in front[len(axes) :]))
        updates = assigned(value, view.dtype, tuple(gathered[axis] for axis in back))
        if axes == [self._place]:
            index = g.shaped(index, shape)
            view.store(g.scatter(view.value, index, updates, kind=kind, axis=self._place))
            return
        operands = permuted(view.value, front), index, permuted(updates, inverse(back))
        whole = g.scatter_nd(*operands, reduction="none" if kind == "replace" else kind)
        view.store(permuted(whole, inverse(front)))

    def _select(self, value: Traced) -> bool:
        """One mask, and the same value wherever it holds, need no list of positions."""
        g, view, ((axis, mask), *others) = current(), self.view, self._keys.items()
        if others or mask.dtype != bool or value.ndim > (after := view.ndim - axis - mask.ndim):
            return False
        chosen = broadcast(g.shaped(mask.value, (*mask.extents, *[1] * after)), view.extents)
        view.store(g.select(chosen, broadcast(value.value, view.extents), view.value))
        return True


def permuted(x: Value, order: Sequence[int]) -> Value:
    return x if [*order] == sorted(order) else current().transpose(x, perm=order)


@rule(operator.getitem)
def getitem(x: Traced, key: Any) -> Traced:
    selection = Selection(x, key)
    if not selection.is_basic:
        return selection.read()
    has_ellipsis = any(k is ... for k in (key if type(key) is tuple else [key]))
    return selection.view if selection.view.ndim or has_ellipsis else Traced(selection.view.value)


@rule(operator.setitem)
def setitem(x: Traced, key: Any, value: Any) -> None:
    if x.is_scalar or not x.buffer.is_in_scope:
        x.store(x.value)  # it raises
    selection = Selection(x, key)
    view = selection.view
    if not selection.is_basic:
        selection.write(value)
    elif not _is_same_view(view, value):
        view.store(assigned(value, view.dtype, view.extents))


def _is_same_view(view: Traced, value: Any) -> bool:
    """`x[1:] += y` writes through a view, and then assigns that view to the same place."""
    if not (isinstance(value, Traced) and value.buffer is view.buffer):
        return False
    is_writable = all(each.write for each in view.views)
    return is_writable and current().original(value.value) is current().original(view.value)
