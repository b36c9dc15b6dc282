"""Which elements of its operands an op's result element comes from."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of, names_of
from tensmith_dialect.ops.layers.windows import Window
from tensmith_dialect.ops.movement.views import broadcast_index, pad_widths
from tensmith_dialect.sizes import Shape, Size

CONTRACTIONS, PIECEWISE = names_of("contraction"), names_of("piecewise")
# Those that may be computed for more elements, or for fewer: a check would then fail other calls.
PURE_POINTWISE = frozenset(names_of("pointwise")) - {"graph.check_index"}


class IndexedValue(NamedTuple):
    """`value[index]`, which exists only where no size in `where` is negative."""

    value: Value
    index: Shape  # type: ignore[assignment]  # it hides `tuple.index`
    where: Shape = ()


def shifted(index: Shape, axis: int, offset: Size) -> Shape:
    return tuple(at + offset * (own == axis % len(index)) for own, at in enumerate(index))


def view_source(op: Op, index: Shape) -> IndexedValue:
    (x,) = op.operands
    if source_index := definition_of(op.name).source_index:
        return IndexedValue(x, source_index(op, index))
    # A reshape. [A, W] and [B, W] have as many elements if W is 0, and then no rows correspond.
    count = op.result.tensor.count
    where = () if count in (0, x.tensor.count) else (count - 1,)
    return IndexedValue(x, reshape_index(index, op.result.tensor.shape, x.tensor.shape), where)


@lru_cache(maxsize=1024)  # a model repeats its layers
def reshape_index(index: Shape, shape: Shape, other: Shape) -> Shape:
    """The same position in another shape. Axes shared at either end need no division."""
    if 0 in shape:  # there are none. What depends on the empty axis is never read.
        return (index[shape.index(0)],) * len(other)
    if shape and other and shape[0] == other[0]:
        return (index[0], *reshape_index(index[1:], shape[1:], other[1:]))
    if shape and other and shape[-1] == other[-1]:
        return (*reshape_index(index[:-1], shape[:-1], other[:-1]), index[-1])
    return sizes.delinearize(sizes.linearize(index, shape), other)


def pieces(op: Op, index: Shape) -> list[IndexedValue]:
    """The element is the first of these that exists, or else zero."""
    if op.name == "graph.concat":
        axis, found = op["axis"] % len(index), []
        at = index[axis]
        for part in op.operands:
            size = part.tensor.shape[axis]
            found.append(
                IndexedValue(part, (*index[:axis], at, *index[axis + 1 :]), (at, size - 1 - at))
            )
            at = at - size
        return found
    x, *fill = op.operands
    source, where = [], list[Size]()
    widths = pad_widths(op.attributes, len(index))
    for at, size, (before, after) in zip(index, x.tensor.shape, widths, strict=True):
        at = at - before
        if (before, after) != (0, 0):
            if op["mode"] == "constant":
                where += [at, size - 1 - at]
            else:
                at = _folded(at, size, op["mode"])
        source.append(at)
    fills = (IndexedValue(value, ()) for value in fill)
    return [IndexedValue(x, tuple(source), tuple(where)), *fills]


def _folded(at: Size, size: Size, mode: str) -> Size:
    """A position outside [0, size), brought back inside."""
    if mode == "edge":
        return sizes.maximum(sizes.minimum(at, size - 1), 0)
    period = sizes.maximum(size if mode == "wrap" else 2 * size - 2, 1)
    at = at % period
    return at if mode == "wrap" else sizes.minimum(at, period - at)


def contracted_extents(op: Op) -> Shape:
    """In the order of the sum. A convolution's has the channels inside the taps."""
    a, b = (operand.tensor for operand in op.operands[:2])
    if op.name == "graph.winograd":
        return (b.shape[0], *a.shape[1:])
    return (*b.shape[2:], b.shape[1]) if op.name == "graph.conv" else a.shape[-1:]


def contraction_sources(op: Op, index: Shape, summed: Shape) -> list[IndexedValue]:
    if op.name == "graph.winograd":
        (x, filters), (product, channel, *pixel) = op.operands, summed
        return [
            IndexedValue(x, (index[0], channel, *pixel)),
            IndexedValue(filters, (product, channel, index[1])),
        ]
    if op.name != "graph.conv":
        a, b = _matmul_sources(op, index, *summed)
        masks = (IndexedValue(x, broadcast_index(a.index, x.tensor.shape)) for x in op.operands[2:])
        return [a, b, *masks]
    x, filters = op.operands
    (image, output, *position), (*tap, channel) = index, summed
    window = Window.of(op.attributes, x.tensor.shape, filters.tensor.shape)
    outputs, channels = filters.tensor.shape[:2]
    first = 0 if op["group"] == 1 else output // (outputs // op["group"]) * channels
    axes = zip(position, tap, window.strides, window.dilations, strict=True)
    seen = (at * stride + t * dilation for at, t, stride, dilation in axes)
    return [
        IndexedValue(x, (image, first + channel, *seen)),
        IndexedValue(filters, (output, channel, *tap)),
    ]


def _matmul_sources(op: Op, index: Shape, depth: Size) -> tuple[IndexedValue, IndexedValue]:
    a, b = op.operands[:2]
    rows, columns = int(a.tensor.rank > 1), int(b.tensor.rank > 1)
    batch = index[: len(index) - rows - columns]
    row, column = index[len(batch) : len(batch) + rows], index[len(batch) + rows :]
    return (
        IndexedValue(a, (*broadcast_index(batch, a.tensor.shape[:-2]), *row, depth)),
        IndexedValue(b, (*broadcast_index(batch, b.tensor.shape[:-2]), depth, *column)),
    )
