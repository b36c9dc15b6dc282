"""Ops that make tensors, ask for shapes, or move elements about."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from tensmith.frontend.broadcasting import aligned
from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import IMPORTERS, Node, imports
from tensmith.frontend.onnx.types import element_coded
from tensmith.frontend.source import Unsupported
from tensmith.frontend.symbolic import is_likely_nonnegative
from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.limits import SLICEABLE_CLAMPS
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.site import normal_axes, normal_axis
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import F32, F64, I64, TensorType

# Exporters write "to the end" as the greatest i32 or i64. From here on a bound means that.
_ENDLESS = 2**31 - 1

IMPORTERS.update(
    Shape=lambda g, n, x: g.vector(x.tensor.shape[n["start"] : n["end"]]),
    Size=lambda g, n, x: g.size(x.tensor.count),
    Flatten=lambda g, n, x: g.flatten(x, **n.pick("axis")),
    Transpose=lambda g, n, x: g.transpose(x, **n.pick("perm")),
)


def axes_of(g: Graph, n: Node, input: Value | None) -> list[int] | None:
    """Later opsets made an input of the attribute."""
    return g.numbers_in(input) if input else n["axes"]


@imports("Constant")
def _constant(g: Graph, n: Node) -> Value:
    if len(n.attributes) != 1:
        raise CompileError("it needs exactly one value")
    ((kind, value),) = n.attributes.items()
    if isinstance(value, Value):
        return value
    if kind.startswith("value_string"):
        raise Unsupported("there are no strings")
    return g.literal(np.array(value, np.float32 if kind.startswith("value_float") else np.int64))


@imports("ConstantOfShape")
def _constant_of_shape(g: Graph, n: Node, shape: Value) -> Value:
    fill = g.shaped(n["value"] or g.scalar(0, F32), ())
    return g.broadcast(fill, shape=g.shape_in(shape, signed=False))


def _range_length(g: Graph, start: Value, limit: Value, delta: Value) -> Size:
    step = g.constant_in(delta)
    if step == 0:
        raise CompileError("its delta cannot be 0")
    is_known = step is not None and not (g.obstacle(start) or g.obstacle(limit))
    if step is not None and start.tensor.element.is_integer:
        low = g.size_in(start)
        # Upwards from 0 or more, any negative limit does what 0 does.
        is_count = step > 0 and isinstance(low, int) and low >= 0 and g.obstacle(limit)
        return _steps_between(g, low, (g.count_in if is_count else g.size_in)(limit), int(step))
    if is_known:
        bounds = [g.known[x].item() for x in (start, limit, delta)]
        if all(isinstance(x, sizes.Expr) or float(x).is_integer() for x in bounds):
            return _steps_between(g, *(x if isinstance(x, sizes.Expr) else int(x) for x in bounds))
        if not any(isinstance(x, sizes.Expr) for x in bounds):
            if not math.isfinite(steps := (bounds[1] - bounds[0]) / bounds[2]):
                raise CompileError("its bounds must be finite")
            return max(math.ceil(steps), 0)
    first, last, each = (g.to(x, F64) for x in (start, limit, delta))
    count = g.to(g.ceil(g.div(g.sub(last, first), each)), I64)
    return g.counted(count, g.cause_of(count))


def _steps_between(g: Graph, low: Size, high: Size, step: Size) -> Size:
    span = high - low if g.number(step) > 0 else low - high
    if g.is_late(span):
        span = Ranges().simplify(sizes.maximum(span, 0))
    elif not g.at_least(span, 0, True):
        return 0
    return sizes.ceildiv(span, abs(g.number(step)))


@imports("Range")
def _range(g: Graph, n: Node, *bounds: Value) -> Value:
    start, limit, delta = (g.shaped(bound, ()) for bound in bounds)
    element, count = start.tensor.element, _range_length(g, start, limit, delta)
    first, step = g.constant_in(start), g.constant_in(delta)
    wide = F32 if element.is_float and element.bits < 32 else element
    counted = g.iota(type=TensorType((count,), wide))
    scaled = counted if step == 1 else g.mul(counted, g.to(delta, wide))
    return g.to(scaled if first == 0 else g.add(scaled, g.to(start, wide)), element)


def _zeros_copied(g: Graph, x: TensorType, wanted: Shape) -> Shape:
    """A size of 0 stands for the input's on that axis, also where only a call makes it 0."""
    shape = [x.shape[normal_axis(i, x.rank)] if n == 0 else n for i, n in enumerate(wanted)]
    pairs = list(zip(shape, x.shape, strict=False))
    # For each axis, a size that is 1 where copying changes it, and else less.
    changes = {
        axis: sizes.minimum(own, 1) - size
        for axis, (size, own) in enumerate(pairs)
        if not isinstance(size, int) and not Condition(size, "ge", own, "").decide()
    }
    if changes and -1 not in shape and sizes.product(shape) == x.count:
        # The input is empty then. Unless another axis stays 0, the copy cannot be what was meant.
        after = (*(size + own for size, own in pairs), *shape[x.rank :])
        least = functools.reduce(sizes.minimum, after)
        if g.at_least(least, functools.reduce(sizes.maximum, changes.values()), True):
            return tuple(shape)
    for axis, change in changes.items():
        if not g.at_least(0, change, True):
            shape[axis] = x.shape[axis]
    return tuple(shape)


def _unless_negative(g: Graph, size: Size) -> Size:
    """A late number may be the -1."""
    return -1 if g.is_late(size) and not g.at_least(size, 0, True) and g.equal(size, -1) else size


@imports("Reshape")
def _reshape(g: Graph, n: Node, x: Value, shape: Value) -> Value:
    stated = tuple(_unless_negative(g, size) for size in g.shape_in(shape))
    wanted = list(stated if n["allowzero"] else _zeros_copied(g, x.tensor, stated))
    known = sizes.product(size for size in wanted if size != -1)
    if wanted.count(-1) == 1 and known != 0:
        wanted[wanted.index(-1)] = sizes.floordiv(x.tensor.count, known)
    return g.shaped(x, wanted)


@imports("Squeeze")
def _squeeze(g: Graph, n: Node, x: Value, given: Value | None = None) -> Value:
    axes = axes_of(g, n, given)
    if axes is None:
        axes = [axis for axis, size in enumerate(x.tensor.shape) if g.equal(size, 1)]
    return g.squeeze(x, axes=axes) if axes else x


@imports("Unsqueeze")
def _unsqueeze(g: Graph, n: Node, x: Value, axes: Value | None = None) -> Value:
    return g.unsqueeze(x, axes=axes_of(g, n, axes))


@imports("Expand")
def _expand(g: Graph, n: Node, x: Value, shape: Value) -> Value:
    wanted = g.shape_in(shape)
    if wanted == x.tensor.shape:
        return x
    x, like = aligned(g, [x, g.filled(0, x.tensor.with_shape(wanted))])
    return g.broadcast(x, shape=like.tensor.shape)


@imports("Tile")
def _tile(g: Graph, n: Node, x: Value, repeats: Value) -> Value:
    counts = g.shape_in(repeats, signed=False)
    if len(counts) != x.tensor.rank:
        raise CompileError(f"it needs {x.tensor.rank} repeats")
    return g.tiled(x, counts)


@imports("Concat")
def _concat(g: Graph, n: Node, *parts: Value) -> Value:
    # PyTorch lets an empty vector join anything, and exports that as it stands.
    parts = tuple(part for part in parts if part.tensor.shape != (0,)) or parts[:1]
    return g.concat(*parts, axis=n["axis"]) if len(parts) > 1 else parts[0]


@imports("Split")
def _split(g: Graph, n: Node, x: Value, split: Value | None = None) -> Sequence[Value]:
    parts = g.shape_in(split, signed=False) if split else n["split"]
    if parts:
        return g.results("split", x, axis=n["axis"], split=parts)
    count, length = len(n.outputs), x.tensor.shape[normal_axis(n["axis"], x.tensor.rank)]
    if n.version < 18:
        return g.results("split", x, axis=n["axis"], split=[length // count] * count)
    return g.results("split", x, axis=n["axis"], num_outputs=n["num_outputs"] or count)


def _is_endless(number: int, size: Size) -> bool:
    return abs(number) >= _ENDLESS and (isinstance(size, sizes.Expr) or abs(number) > size)


def _clamped(g: Graph, bound: Size, size: Size) -> Size:
    """A bound inside its axis, whatever the run gives."""
    is_negative = sizes.minimum(sizes.maximum(-bound, 0), 1)
    inside = sizes.minimum(sizes.maximum(bound + size * is_negative, 0), size)
    return g.short(Ranges().simplify(inside), SLICEABLE_CLAMPS)


def _is_window(g: Graph, start: Size, end: Size, size: Size) -> bool:
    """Whether a part of a known length lies at a late position, and inside its axis. It keeps that
    plain length for as long as no call has shown otherwise."""
    if not g.is_late(start) or g.is_late(end - start):
        return False
    low, high = (start, end) if is_likely_nonnegative(end - start) else (end, start)
    return is_likely_nonnegative(low) and g.assumes(low, 0) and g.assumes(size, high)


def _bound(g: Graph, bound: Size, size: Size, step: int, is_start: bool) -> Size:
    """A bound as graph.slice wants it: a symbolic one has to lie inside its axis."""
    if isinstance(bound, int):
        if _is_endless(bound, size):
            bound = int(math.copysign(2**62, bound))
        # Backwards, ONNX clamps the start to the first element, where Python gives nothing.
        is_before = bound < 0 and step < 0 and is_start and not g.at_least(size + bound, 0, True)
        return 0 if is_before else bound
    if g.is_late(bound, size) and (step > 0 or is_start or g.at_least(bound + size, 0, True)):
        return _clamped(g, bound, size)
    if g.is_late(bound, size):
        return -(2**62)
    if not g.at_least(bound, 0, is_likely_nonnegative(bound)):
        bound += size
        if not g.at_least(bound, 0, True):
            return 0 if step > 0 or is_start else -(2**62)
    return bound if g.at_least(size, bound, True) else size


@imports("Slice")
def _slice(g: Graph, n: Node, x: Value, *given: Value | None) -> Value:
    lists = [g.sizes_in(input) if input else None for input in (*given, None, None)][:4]
    starts, ends, axes, steps = lists if given else (n["starts"], n["ends"], n["axes"], None)
    assert starts is not None and ends is not None
    numbers = list(map(g.number, range(len(starts)) if axes is None else axes))
    strides = [1] * len(starts) if steps is None else list(map(g.number, steps))
    if not len(starts) == len(ends) == len(numbers) == len(strides):
        raise CompileError("its starts, ends, axes and steps must be equally long")
    along = normal_axes(numbers, x.tensor.rank)
    x = g.shortened(x, along, SLICEABLE_CLAMPS)
    lengths, first, last = [x.tensor.shape[axis] for axis in along], [], []
    for start, end, length, step in zip(starts, ends, lengths, strides, strict=True):
        is_window = _is_window(g, start, end, length)
        first.append(start if is_window else _bound(g, start, length, step, True))
        last.append(end if is_window else _bound(g, end, length, step, False))
    # A step that passes the whole axis takes only the first element. Its offset would overflow.
    leaps = [at for at, step in enumerate(strides) if _is_endless(step, lengths[at])]
    for at in leaps:
        strides[at] //= abs(strides[at])
    y = g.slice(x, starts=first, ends=last, axes=numbers, steps=strides if steps else None)
    for at in leaps:
        y = g.part(y, numbers[at], 0, 1)
    return y


@imports("Pad")
def _pad(
    g: Graph,
    n: Node,
    x: Value,
    pads: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
) -> Value:
    fill = g.scalar(n["value"], x.tensor.element) if n["value"] is not None else fill
    operands = [g.shaped(fill, ())] if fill and n["mode"] == "constant" else []
    widths, along = g.shape_in(pads) if pads else n["pads"], axes_of(g, n, axes)
    if x.tensor.count == 0 and (empty := g.pad(x, pads=widths, axes=along)).tensor.count == 0:
        return empty  # in any mode
    if n["mode"] != "constant":  # what a negative pad crops is not repeated
        crops = [0 if g.at_least(width, 0, True) else width for width in widths]
        x = g.pad(x, pads=crops, axes=along) if any(crop != 0 for crop in crops) else x
        widths = [width - crop for width, crop in zip(widths, crops, strict=True)]
    return g.pad(x, *operands, pads=widths, axes=along, mode=n["mode"])


def _diagonals(g: Graph, x: Value) -> tuple[Value, Value]:
    """Each element's row and column, in the last two axes."""
    if x.tensor.rank < 2:
        raise CompileError(f"it takes matrices, not a {x.type}")
    matrix = TensorType(x.tensor.shape[-2:], I64)
    return g.iota(type=matrix, axis=0), g.iota(type=matrix, axis=1)


@imports("EyeLike")
def _eye_like(g: Graph, n: Node, x: Value) -> Value:
    rows, columns = _diagonals(g, x)
    element = element_coded(n["dtype"]) if n["dtype"] else x.tensor.element
    return g.to(g.compare(columns, g.add(rows, n["k"]), kind="eq"), element)


@imports("Trilu")
def _trilu(g: Graph, n: Node, x: Value, k: Value | None = None) -> Value:
    rows, columns = _diagonals(g, x)
    sides = (g.sub(columns, rows), g.shaped(k, ())) if k else (columns, rows)  # rows + k may wrap
    return g.select(g.compare(*sides, kind="ge" if n["upper"] else "le"), x, 0)
