"""Lists of tensors. The graph dialect has none, so a list is its items, or one tensor of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, DType, TensorType
from tensmith_dialect.views import moved, reshaped

from .graph import Graph


@dataclass(frozen=True)
class Tensors:
    """A list whose length is known at import."""

    items: tuple[Value, ...]


@dataclass(frozen=True)
class Stacked:
    """A list of any length, whose items have one shape. They lie along a new first axis."""

    whole: Value


@dataclass(frozen=True)
class Ragged:
    """A list of any length, whose items differ along `axis`. They are joined along it."""

    whole: Value
    ends: Value
    axis: int


@dataclass(frozen=True)
class Flat:
    """A list of any length, whose items differ along several axes. Each is kept as a vector."""

    vectors: Ragged
    shapes: Value  # a row for each item
    pattern: Pattern


TensorList: TypeAlias = Tensors | Stacked | Ragged | Flat


class Mismatch(CompileError):
    """No one type holds both of two values."""


@dataclass(frozen=True)
class Pattern:
    """What several tensors' types have in common. An axis on which they differ is None."""

    element: DType
    shape: tuple[Size | None, ...]

    @staticmethod
    def of(x: Value) -> Pattern:
        return Pattern(x.tensor.element, x.tensor.shape)

    @property
    def open_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size is None]

    def __or__(self, other: Pattern) -> Pattern:
        if (self.element, len(self.shape)) != (other.element, len(other.shape)):
            sides = (f"{x.element} of rank {len(x.shape)}" for x in (self, other))
            raise Mismatch("a tensor would have to be both {} and {}".format(*sides))
        pairs = zip(self.shape, other.shape, strict=True)
        return Pattern(self.element, tuple(a if a == b else None for a, b in pairs))


def patterns_in(x: TensorList) -> list[Pattern]:
    if isinstance(x, Tensors):
        return [*map(Pattern.of, x.items)]
    if isinstance(x, Flat):
        return [x.pattern]
    element, shape = x.whole.tensor.element, x.whole.tensor.shape
    if isinstance(x, Stacked):
        return [Pattern(element, shape[1:])]
    return [Pattern(element, (*shape[: x.axis], None, *shape[x.axis + 1 :]))]


def common_pattern(*lists: TensorList) -> Pattern:
    if not (patterns := [pattern for x in lists for pattern in patterns_in(x)]):
        raise CompileError("the sequence is empty")
    return functools.reduce(Pattern.__or__, patterns)


def length_of(x: TensorList) -> Size:
    if isinstance(x, Tensors):
        return len(x.items)
    if isinstance(x, Flat):
        return x.shapes.tensor.shape[0]
    return (x.whole if isinstance(x, Stacked) else x.ends).tensor.shape[0]


def merged(g: Graph, stack: Value, axis: int) -> Value:
    """The tensors along its first axis, joined along one of their own."""
    count, *shape = stack.tensor.shape
    return reshaped(g, moved(g, stack, 0, axis), axis, axis + 2, count * shape[axis])


def packed(g: Graph, x: TensorList, pattern: Pattern | None = None) -> Stacked | Ragged | Flat:
    """The list as one tensor, in the form that holds any items of the pattern."""
    pattern = pattern or common_pattern(x)
    if isinstance(x, Flat) or len(pattern.open_axes) > 1:
        return _flat(g, x, pattern)
    if pattern.open_axes:
        return _ragged(g, x, pattern)
    if isinstance(x, Tensors) and not x.items:
        return Stacked(g.filled(0, TensorType((0, *_least(pattern)), pattern.element)))
    return Stacked(stacked(g, x))


def _least(pattern: Pattern) -> Shape:
    return tuple(size or 0 for size in pattern.shape)


def _join(g: Graph, parts: Sequence[Value], axis: int) -> Value:
    return g.concat(*parts, axis=axis) if parts[1:] else parts[0]


def even_ends(g: Graph, count: Size, each: Size) -> Value:
    return g.mul(g.add(g.positions(count), 1), g.size(each))


def _ragged(g: Graph, x: Tensors | Stacked | Ragged, pattern: Pattern) -> Ragged:
    (axis,) = pattern.open_axes
    if isinstance(x, Ragged):
        return x
    if isinstance(x, Stacked):
        ends = even_ends(g, length_of(x), x.whole.tensor.shape[1 + axis])
        return Ragged(merged(g, x.whole, axis), ends, axis)
    parts = x.items or [g.filled(0, TensorType(_least(pattern), pattern.element))]
    lengths = (item.tensor.shape[axis] for item in x.items)
    return Ragged(_join(g, parts, axis), g.vector(tuple(itertools.accumulate(lengths))), axis)


def _flat(g: Graph, x: TensorList, pattern: Pattern) -> Flat:
    if isinstance(x, Flat):
        return replace(x, pattern=pattern)
    table, vector = (length_of(x), len(pattern.shape)), Pattern(pattern.element, (None,))
    if isinstance(x, Tensors):
        items = Tensors(tuple(g.shaped(item, (item.tensor.count,)) for item in x.items))
        shapes = g.vector(tuple(size for item in x.items for size in item.tensor.shape))
        return Flat(_ragged(g, items, vector), g.shaped(shapes, table), pattern)
    shape = x.whole.tensor.shape
    if isinstance(x, Stacked):
        rows = Stacked(g.shaped(x.whole, (shape[0], sizes.product(shape[1:]))))
        shapes = g.broadcast(g.vector(shape[1:]), shape=table)
        return Flat(_ragged(g, rows, vector), shapes, pattern)
    elements = g.shaped(x.whole, (x.whole.tensor.count,))
    places = g.shaped(_places(g, x.ends, shape, x.axis), elements.tensor.shape)
    across = g.size(sizes.product((*shape[: x.axis], *shape[x.axis + 1 :])))
    vectors = Ragged(g.scatter_elements(elements, places, elements), g.mul(x.ends, across), 0)
    is_open = g.literal(np.arange(len(shape)) == x.axis)
    lengths = g.unsqueeze(g.sub(x.ends, _starts(g, x.ends)), axes=[1])
    return Flat(vectors, g.select(is_open, lengths, g.vector(shape)), pattern)


def _places(g: Graph, ends: Value, shape: Shape, axis: int) -> Value:
    """For each element of a ragged list, its position among the items' vectors."""
    before, after = sizes.product(shape[:axis]), sizes.product(shape[axis + 1 :])
    length = shape[axis]
    # Along the axis: the start of the item that lies there, and its end.
    edges = g.filled(0, TensorType((length + 1,), I64))
    low = g.scan(g.scatter_elements(edges, ends, ends, reduction="max"), kind="max")
    edges = g.add(edges, g.size(length))
    high = g.scatter_elements(edges, ends, ends, reduction="min")
    high = g.scan(high, kind="min", reverse=True)
    low, high = (g.along(g.part(x, 0, at, length + at), 1, 3) for at, x in enumerate((low, high)))
    rows = g.add(g.mul(low, g.size(before - 1)), g.mul(g.positions(before, 0, 3), g.sub(high, low)))
    rows = g.add(rows, g.positions(length, 1, 3))
    return g.shaped(g.add(g.mul(rows, g.size(after)), g.positions(after)), shape)


def _along(g: Graph, x: Flat, axis: int) -> Ragged:
    """The call fails unless the items differ along that axis alone."""
    columns = (g.gather(x.shapes, at, axis=1) for at in range(len(x.pattern.shape)))
    shape = list(_least(x.pattern))
    for at, column in enumerate(columns):
        if at == axis:
            ends = g.scan(column, kind="sum")
            shape[at] = g.counted(g.reduce(column, kind="sum", keepdims=False))
        elif at in x.pattern.open_axes:
            shape[at] = g.counted(g.reduce(column, kind="max", keepdims=False))
            _require_equal(g, column, g.size(shape[at]))
    # An empty list has no places either, but no gather takes an empty axis.
    elements = g.pad(x.vectors.whole, pads=[0, 1])
    return Ragged(g.gather(elements, _places(g, ends, tuple(shape), axis)), ends, axis)


def _require_equal(g: Graph, a: Value, b: Value) -> None:
    others = g.reduce(g.to(g.compare(a, b, kind="ne"), I64), kind="sum", keepdims=False)
    g.require(Condition(g.counted(others), "eq", 0, "its tensors differ in shape"))


def joined(g: Graph, *lists: TensorList) -> TensorList:
    listed = [x for x in lists if isinstance(x, Tensors)]
    if len(listed) == len(lists):
        return Tensors(tuple(item for x in listed for item in x.items))
    parts = [packed(g, x, common_pattern(*lists)) for x in lists if length_of(x) != 0]
    if len(parts) < 2:
        return parts[0] if parts else Tensors(())
    if flats := [x for x in parts if isinstance(x, Flat)]:
        shapes = g.concat(*(x.shapes for x in flats), axis=0)
        return Flat(_chained(g, [x.vectors for x in flats]), shapes, flats[0].pattern)
    if ragged := [x for x in parts if isinstance(x, Ragged)]:
        return _chained(g, ragged)
    return Stacked(g.concat(*(stacked(g, x) for x in parts), axis=0))


def _chained(g: Graph, lists: Sequence[Ragged]) -> Ragged:
    axis = lists[0].axis
    starts = itertools.accumulate((x.whole.tensor.shape[axis] for x in lists), initial=0)
    ends = (g.add(x.ends, g.size(start)) for x, start in zip(lists, starts, strict=False))
    return Ragged(g.concat(*(x.whole for x in lists), axis=axis), g.concat(*ends, axis=0), axis)


def _starts(g: Graph, ends: Value) -> Value:
    return g.pad(ends, pads=[1, -1])


def part_of(g: Graph, x: TensorList, start: Size, end: Size) -> TensorList:
    if (start, end) == (0, length_of(x)) or start == end:
        return Tensors(()) if start == end else x
    if isinstance(x, Tensors) and isinstance(start, int) and isinstance(end, int):
        return Tensors(x.items[start:end])
    if isinstance(x := packed(g, x), Stacked):
        return Stacked(g.part(x.whole, 0, start, end))
    if isinstance(x, Ragged):
        return _cut(g, x, start, end)
    return Flat(_cut(g, x.vectors, start, end), g.part(x.shapes, 0, start, end), x.pattern)


def _cut(g: Graph, x: Ragged, start: Size, end: Size) -> Ragged:
    low, high = (g.gather(g.pad(x.ends, pads=[1, 0]), g.size(at)) for at in (start, end))
    whole = g.part(x.whole, x.axis, g.counted(low), g.counted(high))
    return Ragged(whole, g.sub(g.part(x.ends, 0, start, end), low), x.axis)


def item_at(g: Graph, x: TensorList, position: Value) -> Value:
    """A negative position counts from the end."""
    if isinstance(x, Tensors):
        try:
            if g.constant_in(position) is None:
                return item_at(g, packed(g, x), position)
        except Mismatch:
            pass  # then the position has to be known
        if not -len(x.items) <= (at := g.numbers_in(position)[0]) < len(x.items):
            raise CompileError(f"position {at} lies outside a sequence of {len(x.items)}")
        return x.items[int(at)]
    if isinstance(x, Stacked):
        return g.gather(x.whole, position)
    if isinstance(x, Flat):
        row, shape = g.gather(x.shapes, position), list(_least(x.pattern))
        for axis in x.pattern.open_axes:
            shape[axis] = g.counted(g.gather(row, axis))
        return g.shaped(item_at(g, x.vectors, position), shape)
    start = g.gather(_starts(g, x.ends), position)
    length = g.counted(g.sub(g.gather(x.ends, position), start))
    return g.dynamic_slice(x.whole, start, axis=x.axis, size=length)


def stacked(g: Graph, x: TensorList) -> Value:
    """The items along a new first axis. The call fails unless they have one shape."""
    if isinstance(x, Tensors):
        return _join(g, [g.unsqueeze(item, axes=[0]) for item in x.items], 0)
    if isinstance(x, Stacked):
        return x.whole
    x, count = _along(g, x, x.pattern.open_axes[0]) if isinstance(x, Flat) else x, length_of(x)
    each = sizes.floordiv(x.whole.tensor.shape[x.axis], sizes.maximum(count, 1))
    _require_equal(g, x.ends, even_ends(g, count, each))
    return moved(g, reshaped(g, x.whole, x.axis, x.axis + 1, count, each), x.axis, 0)


def concatenated(g: Graph, x: TensorList, axis: int) -> Value:
    if isinstance(x, Tensors):
        return g.concat(*x.items, axis=axis)
    if isinstance(x, Flat):
        return _along(g, x, axis).whole
    if isinstance(x, Ragged) and x.axis == axis:
        return x.whole
    return merged(g, stacked(g, x), axis)
