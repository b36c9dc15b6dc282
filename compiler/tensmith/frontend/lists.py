"""Lists of tensors. The graph dialect has none, so a list is its items, or one tensor of them."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import TypeAlias

from tensmith_dialect import sizes
from tensmith_dialect.definition import Condition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType, TensorType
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


TensorList: TypeAlias = Tensors | Stacked | Ragged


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

    def __or__(self, other: Pattern) -> Pattern:
        if (self.element, len(self.shape)) != (other.element, len(other.shape)):
            sides = (f"{x.element} of rank {len(x.shape)}" for x in (self, other))
            raise Mismatch("a tensor would have to be both {} and {}".format(*sides))
        pairs = zip(self.shape, other.shape, strict=True)
        return Pattern(self.element, tuple(a if a == b else None for a, b in pairs))


def patterns_in(x: TensorList) -> list[Pattern]:
    if isinstance(x, Tensors):
        return [*map(Pattern.of, x.items)]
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
    return (x.whole if isinstance(x, Stacked) else x.ends).tensor.shape[0]


def merged(g: Graph, stack: Value, axis: int) -> Value:
    """The tensors along its first axis, joined along one of their own."""
    count, *shape = stack.tensor.shape
    return reshaped(g, moved(g, stack, 0, axis), axis, axis + 2, count * shape[axis])


def packed(g: Graph, x: TensorList, pattern: Pattern | None = None) -> Stacked | Ragged:
    """The list as one tensor, in the form that holds any items of the pattern."""
    pattern = pattern or common_pattern(x)
    open = [axis for axis, size in enumerate(pattern.shape) if size is None]
    if len(open) > 1:
        raise Mismatch("its sequence would hold tensors that differ along more than one axis")
    if isinstance(x, Tensors):
        shape = (*[0][len(open) :], *(size or 0 for size in pattern.shape))
        parts = x.items if open else [g.unsqueeze(item, axes=[0]) for item in x.items]
        if not parts:
            parts = [g.filled(0, TensorType(shape, pattern.element))]
        whole = g.concat(*parts, axis=sum(open)) if parts[1:] else parts[0]
        ends = itertools.accumulate(item.tensor.shape[axis] for axis in open for item in x.items)
        return Ragged(whole, g.vector(tuple(ends)), open[0]) if open else Stacked(whole)
    if isinstance(x, Ragged) or not open:
        return x
    each = g.size(x.whole.tensor.shape[1 + open[0]])
    return Ragged(
        merged(g, x.whole, *open), g.mul(g.add(g.positions(length_of(x)), 1), each), *open
    )


def joined(g: Graph, *lists: TensorList) -> TensorList:
    listed = [x for x in lists if isinstance(x, Tensors)]
    if len(listed) == len(lists):
        return Tensors(tuple(item for x in listed for item in x.items))
    parts = [packed(g, x, common_pattern(*lists)) for x in lists if length_of(x) != 0]
    if len(parts) < 2:
        return parts[0] if parts else Tensors(())
    if not (ragged := [x for x in parts if isinstance(x, Ragged)]):
        return Stacked(g.concat(*(x.whole for x in parts), axis=0))
    axis = ragged[0].axis
    starts = itertools.accumulate((x.whole.tensor.shape[axis] for x in ragged), initial=0)
    ends = (g.add(x.ends, g.size(start)) for x, start in zip(ragged, starts, strict=False))
    return Ragged(g.concat(*(x.whole for x in ragged), axis=axis), g.concat(*ends, axis=0), axis)


def _starts(g: Graph, x: Ragged) -> Value:
    """Each item's, and then the last one's end."""
    return g.pad(x.ends, pads=[1, 0])


def part_of(g: Graph, x: TensorList, start: Size, end: Size) -> TensorList:
    if (start, end) == (0, length_of(x)) or start == end:
        return Tensors(()) if start == end else x
    if isinstance(x, Tensors) and isinstance(start, int) and isinstance(end, int):
        return Tensors(x.items[start:end])
    if isinstance(x := packed(g, x), Stacked):
        return Stacked(g.part(x.whole, 0, start, end))
    low, high = (g.gather(_starts(g, x), g.size(at)) for at in (start, end))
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
    start = g.gather(g.part(_starts(g, x), 0, 0, length_of(x)), position)
    length = g.counted(g.sub(g.gather(x.ends, position), start))
    return g.dynamic_slice(x.whole, start, axis=x.axis, size=length)


def items_of(g: Graph, x: TensorList) -> tuple[Value, ...]:
    """It needs the length as a number."""
    return tuple(item_at(g, x, g.size(at)) for at in range(g.number(length_of(x))))


def stacked(g: Graph, x: TensorList) -> Value:
    """The items along a new first axis. The call fails unless they have one shape."""
    if isinstance(x, Tensors):
        return g.concat(*(g.unsqueeze(item, axes=[0]) for item in x.items), axis=0)
    if isinstance(x, Stacked):
        return x.whole
    count = length_of(x)
    each = sizes.floordiv(x.whole.tensor.shape[x.axis], count)
    even = g.mul(g.add(g.positions(count), 1), g.size(each))
    uneven = g.reduce(g.to(g.compare(x.ends, even, kind="ne"), even.tensor.element), kind="sum")
    g.require(Condition(g.counted(g.shaped(uneven, ())), "eq", 0, "its tensors differ in shape"))
    return moved(g, reshaped(g, x.whole, x.axis, x.axis + 1, count, each), x.axis, 0)


def concatenated(g: Graph, x: TensorList, axis: int) -> Value:
    if isinstance(x, Tensors):
        return g.concat(*x.items, axis=axis)
    if isinstance(x, Ragged) and x.axis == axis:
        return x.whole
    return merged(g, stacked(g, x), axis)
