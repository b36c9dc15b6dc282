"""Which elements a slice takes, on axes of any size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.backward import Backward
from tensmith_dialect.definition import Concrete
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.limits import MAX_SLICE_CLAMPS
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.site import Site, normal_axes
from tensmith_dialect.sizes import Call, Shape, Size
from tensmith_dialect.types import Array

from .view_derivatives import unsliced

# Exporters write "to the end" as a huge bound. From here on a bound lies outside any axis.
_ENDLESS = 2**62


@dataclass(frozen=True)
class Stride:
    """What a slice takes from one axis."""

    start: Size
    step: int
    count: Size


def _slice_axes(attributes: Attributes) -> list[tuple[int, Any, Any, int]]:
    count = len(attributes["starts"])
    axes = range(count) if attributes["axes"] is None else attributes["axes"]
    steps = (1,) * count if attributes["steps"] is None else attributes["steps"]
    if not len(axes) == len(attributes["ends"]) == len(steps) == count:
        raise CompileError("'starts', 'ends', 'axes' and 'steps' must be equally long")
    if 0 in steps:
        raise CompileError("a step cannot be 0")
    return list(zip(axes, attributes["starts"], attributes["ends"], steps, strict=True))


def _slice_bound(site: Site, bound: Size, size: Size, step: int, is_start: bool) -> Size:
    """A number counts from the end if negative and is clamped; a symbolic bound has to fit.

    A bound that has crossed the other one gives an empty slice anyway, so on a symbolic axis each
    is clamped on one side only. Then `1:-1` has `max(N-2, 0)` elements, and sizes stay short.
    """
    low, high = (0, size) if step > 0 else (-1, size - 1)
    if not isinstance(bound, int):
        site.at_least(bound, 0, "a symbolic slice bound cannot be negative")
        site.at_least(size, bound, "a symbolic slice bound must lie inside its axis")
        return bound if step > 0 else sizes.minimum(bound, high)
    if abs(bound) >= _ENDLESS:
        return high if bound > 0 else low
    is_lower, is_fixed = is_start == (step > 0), isinstance(size, int)
    if bound < 0:
        return sizes.maximum(size + bound, low) if is_lower or is_fixed else size + bound
    return bound if is_lower and not is_fixed else sizes.minimum(bound, high)


def _at_least_0(size: Size) -> Size:
    """max(size, 0). Along a chain of slices, max(max(a, 0) - k, 0) is max(a - k, 0)."""
    offset = sizes.constant_term(size)
    inner = sizes.as_atom(size - offset)
    if isinstance(inner, Call) and inner.function == "max" and inner.left == 0 and offset <= 0:
        size = inner.right + offset
    return sizes.maximum(size, 0)


def slice_strides(site: Site) -> list[Stride]:
    (x,) = site.tensors
    strides, ranges = [Stride(0, 1, size) for size in x.shape], Ranges()
    entries = _slice_axes(site.attributes)
    axes = normal_axes([entry[0] for entry in entries], x.rank)
    for axis, (_, start, end, step) in zip(axes, entries, strict=True):
        first = ranges.simplify(_slice_bound(site, start, x.shape[axis], step, True))
        last = ranges.simplify(_slice_bound(site, end, x.shape[axis], step, False))
        span = _at_least_0(last - first if step > 0 else first - last)
        if sizes.clamps_in(span) > MAX_SLICE_CLAMPS:
            raise CompileError(
                "its size is too involved: give the slices before it symbolic bounds"
            )
        strides[axis] = Stride(first, step, sizes.ceildiv(ranges.simplify(span), abs(step)))
    return strides


def sliced_index(op: Op, index: Shape) -> Shape:
    strides = slice_strides(Site([op.operands[0].type], op.attributes))
    return tuple(each.start + each.step * at for each, at in zip(strides, index, strict=True))


def slice_derivative(d: Backward, x: Value) -> Value:
    g = d.cotangent
    for axis, each in enumerate(slice_strides(Site([x.type], d.op.attributes))):
        g = unsliced(d.b, g, axis, each.start, each.step, x.tensor.shape[axis])
    return g


def sliced(op: Concrete, x: Array) -> Array:
    index = [slice(None)] * x.ndim
    for axis, start, end, step in _slice_axes(op.attributes):
        index[axis] = slice(start, end, step)
    return x[tuple(index)]
