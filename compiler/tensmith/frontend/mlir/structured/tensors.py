"""The `tensor` dialect. Upstream leaves an access out of bounds undefined, and here it fails the
call, or in a kernel is clamped."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from tensmith.frontend.mlir.kernels import Kernel
from tensmith.frontend.mlir.nodes import Node, Type
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64

# In a list of numbers, it stands for the next operand.
_DYNAMIC = I64.limits[0]


def mixed(t: Translator, n: Node, given: Iterable[Value], *names: str) -> list[list[Value]]:
    rest = [*given]
    return [[rest.pop(0) if x == _DYNAMIC else t.g.size(x) for x in n.ints(name)] for name in names]


def _sizes(t: Translator, values: Iterable[Value]) -> Shape:
    return tuple(t.g.size_in(x, signed=False) for x in values)


def _shape(t: Translator, type: Type, given: Sequence[Value]) -> Shape:
    open_sizes = [*_sizes(t, given)]
    return tuple(open_sizes.pop(0) if size is None else size for size in type.shape)


@importer("tensor.empty", "bufferization.alloc_tensor")
def _empty(t: Translator, n: Node, *given: Value) -> Value:
    if given and given[-1].tensor.rank:
        return given[-1]  # a copy
    return t.g.spread(t.g.scalar(0, n.type.dtype), _shape(t, n.type, given))


importer("tensor.cast")(lambda t, n, x: x)
importer("tensor.rank")(lambda t, n, x: t.g.size(x.tensor.rank))
importer("tensor.dim")(lambda t, n, x, axis: t.g.size(x.tensor.shape[t.g.numbers_in(axis)[0]]))
importer("tensor.splat")(lambda t, n, x, *given: t.g.spread(x, _shape(t, n.type, given)))
importer("tensor.extract")(lambda t, n, x, *at: t.element(x, at))
importer("tensor.concat")(lambda t, n, *parts: t.g.concat(*parts, axis=n["dim"]))
importer("tensor.reshape")(lambda t, n, x, shape: t.g.reshaped(x, t.g.sizes_in(shape, False)))


@importer("tensor.from_elements")
def _from_elements(t: Translator, n: Node, *elements: Value) -> Value:
    g, shape = t.g, _shape(t, n.type, ())
    if len(elements) < 2:
        return g.spread(elements[0], shape) if elements else _empty(t, n)
    return g.reshaped(g.concat(*(g.reshaped(x, [1]) for x in elements), axis=0), shape)


@importer("tensor.insert")
def _insert(t: Translator, n: Node, element: Value, x: Value, *at: Value) -> Value:
    if not at or 0 in x.tensor.shape:
        return x if at else element
    return t.g.dynamic_update(x, t.g.reshaped(element, [1] * len(at)), *at, axes=[*range(len(at))])


@importer("tensor.collapse_shape")
def _collapse_shape(t: Translator, n: Node, x: Value) -> Value:
    shape = x.tensor.shape
    return t.g.reshaped(x, [sizes.product(shape[a] for a in axes) for axes in n["reassociation"]])


@importer("tensor.expand_shape")
def _expand_shape(t: Translator, n: Node, x: Value, *given: Value) -> Value:
    return t.g.reshaped(x, _sizes(t, *mixed(t, n, given, "static_output_shape")))


def _slice(
    t: Translator, n: Node, given: Sequence[Value]
) -> tuple[list[Value], Shape, list[Value]]:
    offsets, counts, strides = mixed(
        t, n, given, "static_offsets", "static_sizes", "static_strides"
    )
    return offsets, _sizes(t, counts), strides


def _places(t: Translator, offset: Value, count: Size, stride: Value) -> Value:
    return t.g.add(t.g.mul(t.g.positions(count), stride), offset)


@importer("tensor.extract_slice")
def _extract_slice(t: Translator, n: Node, x: Value, *given: Value) -> Value:
    g, (offsets, shape, strides) = t.g, _slice(t, n, given)
    for axis, (offset, count, stride) in enumerate(zip(offsets, shape, strides, strict=True)):
        start, step = g.number_in(offset), g.number_in(stride)
        if (start, count, step) == (0, x.tensor.shape[axis], 1):
            continue
        if step == 1:
            x = g.dynamic_slice(x, offset, axis=axis, size=count)
        else:
            x = g.gather(x, _places(t, offset, count, stride), axis=axis)
    # The result may leave out axes of size 1.
    stated, kept = [*n.type.shape], list[Size]()
    for size, fixed in zip(shape, n.ints("static_sizes"), strict=True):
        if fixed != 1 or stated[len(kept) :][:1] == [1]:
            kept.append(size)
    return g.reshaped(x, kept)


@importer("tensor.insert_slice")
def insert_slice(t: Translator, n: Node, part: Value, x: Value, *given: Value) -> Value:
    g, (offsets, shape, strides), rank = t.g, _slice(t, n, given), x.tensor.rank
    part = g.reshaped(part, shape)
    if all(g.number_in(stride) == 1 for stride in strides):
        return g.dynamic_update(x, part, *offsets, axes=[*range(rank)]) if rank else part
    places = itertools.starmap(_places, zip([t] * rank, offsets, shape, strides, strict=True))
    columns = (g.placed(index, [axis], (*shape, 1)) for axis, index in enumerate(places))
    return g.scatter_nd(x, g.concat(*columns, axis=-1), part)


def _generated(t: Translator, n: Node, shape: Shape) -> Value:
    place = (k := Kernel(t)).axes(shape)
    return k.written(k.run(n.regions[0], *map(k.index, place)), [place])[0]


importer("tensor.generate")(lambda t, n, *given: _generated(t, n, _shape(t, n.type, given)))


@importer("tensor.pad")
def _pad(t: Translator, n: Node, x: Value, *given: Value) -> Value:
    g, (region,) = t.g, n.regions
    low, high = (_sizes(t, each) for each in mixed(t, n, given, "static_low", "static_high"))
    if all({*region.arguments}.isdisjoint(node.operands) for node in region.walk()):
        return g.padded(x, t.run(region, *[g.size(0)] * x.tensor.rank)[0], low, high)
    shape = tuple(map(sizes.total, zip(x.tensor.shape, low, high, strict=True)))
    around = _generated(t, n, shape)
    return g.dynamic_update(around, x, *map(g.size, low), axes=[*range(len(shape))])
