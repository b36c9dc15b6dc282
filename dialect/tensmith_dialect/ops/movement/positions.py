"""Brings every gather to `graph.gather`, and every scatter to `routine.scatter`.

Each component of an index is checked against its own axis. The components are then joined into
one row-major position, which is in range because they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensmith_dialect import sizes
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, UI64, DType, TensorType
from tensmith_dialect.views import OpBuilder, cast, reshaped, shown_below, with_shape

# What gives the result of a `routine.scatter`, as `in_order` does.
Apply: TypeAlias = Callable[..., Value]


def scatter_kind(attributes: Attributes) -> str:
    """A scatter's `kind`, which ONNX's ops spell as `reduction`."""
    kind: str = attributes.get("kind") or attributes["reduction"]
    return "replace" if kind == "none" else kind


def mean_element(element: DType) -> DType:
    """What the sum of a mean is taken in."""
    return {"signed": I64, "unsigned": UI64}.get(element.kind, element)


class _Positions(NamedTuple):
    """Row-major positions in a tensor's axes from `start` to `stop`."""

    flat: Value
    start: int
    stop: int


def gather_rows(b: OpBuilder, op: Op, x: Value, index: Value) -> Value:
    if op.name == "graph.gather_nd":
        at = _of_tuples(b, x.tensor.shape, index, op["batch_dims"])
    else:
        at = _of_elements(b, x.tensor.shape, index, op["axis"] % x.tensor.rank, 0)
    rows = reshaped(b, x, 0, at.stop, sizes.product(x.tensor.shape[: at.stop]))
    return with_shape(b, b.graph("gather", rows, at.flat), op.result.tensor.shape)


def in_order(b: OpBuilder, x: Value, index: Value, updates: Value, **how: Any) -> Value:
    return b.create("routine.scatter", [x, index, updates], how).result


def scatter_rows(b: OpBuilder, op: Op, *operands: Value, apply: Apply = in_order) -> Value:
    x, index, updates = operands
    shape, kind = x.tensor.shape, scatter_kind(op.attributes)
    lists: Size = 1
    if op.name == "graph.scatter_nd":
        at = _of_tuples(b, shape, index, 0)
    elif op.name == "graph.scatter":
        axis = op["axis"] % len(shape)
        at = _Positions(b.graph("check_index", index, size=shape[axis]), axis, axis + 1)
    else:
        axis = op["axis"] % len(shape)
        start = next((n for n in range(axis) if index.tensor.shape[n] != shape[n]), axis)
        at, lists = _of_elements(b, shape, index, axis, start), sizes.product(shape[:start])
    parts = shape[: at.start], shape[at.start : at.stop], shape[at.stop :]
    batch, rows, width = map(sizes.product, parts)
    count = sizes.product(at.flat.tensor.shape[at.start if lists != 1 else 0 :])
    index = with_shape(b, at.flat, (lists, count))
    updates = with_shape(b, updates, (batch, count, width))
    if kind == "mean":
        return _mean(b, x, index, updates, rows, apply)
    return apply(b, x, index, updates, kind=kind, rows=rows)


def counter(b: OpBuilder, shape: Shape, axis: int) -> Value:
    """The index along one axis of this shape, as it broadcasts over the others."""
    return b.graph("iota", type=TensorType((shape[axis], *[1] * len(shape[axis + 1 :])), I64))


def row_major(b: OpBuilder, components: Sequence[Value], extents: Shape) -> Value:
    position, *rest = components
    for component, extent in zip(rest, extents[1:], strict=True):
        position = b.graph("add", b.graph("mul", position, b.graph("size", of=extent)), component)
    return shown_below(b, position, sizes.product(extents)) if rest else position


def _of_tuples(b: OpBuilder, shape: Shape, index: Value, batch_dims: int) -> _Positions:
    *outer, length = index.tensor.shape
    stop = batch_dims + sizes.evaluate(length, {})
    components = [counter(b, tuple(outer), axis) for axis in range(batch_dims)]
    for at, extent in enumerate(shape[batch_dims:stop]):
        column = b.graph("slice", index, axes=[-1], starts=[at], ends=[at + 1])
        components.append(b.graph("check_index", with_shape(b, column, outer), size=extent))
    return _Positions(row_major(b, components, shape[:stop]), 0, stop)


def _of_elements(b: OpBuilder, shape: Shape, index: Value, axis: int, start: int) -> _Positions:
    """An index that is only broadcast along whole trailing axes points at rows."""
    own, stop = index.tensor.shape, len(shape)
    if index.op is not None and index.op.name == "graph.broadcast":
        (source,) = index.op.operands
        varying = (*[1] * (len(own) - source.tensor.rank), *source.tensor.shape)
        while stop > axis + 1 and varying[stop - 1] == 1 and own[stop - 1] == shape[stop - 1]:
            stop -= 1
        index = b.graph("broadcast", with_shape(b, source, varying[:stop]), shape=own[:stop])
    components = [
        b.graph("check_index", index, size=shape[n]) if n == axis else counter(b, own[:stop], n)
        for n in range(start, stop)
    ]
    return _Positions(row_major(b, components, shape[start:stop]), start, stop)


def _mean(b: OpBuilder, x: Value, index: Value, updates: Value, rows: Size, apply: Apply) -> Value:
    wide, (lists, count) = mean_element(x.tensor.element), index.tensor.shape
    batch, _, width = updates.tensor.shape
    total = apply(b, cast(b, x, wide), index, cast(b, updates, wide), kind="add", rows=rows)
    ones = [b.graph("broadcast", b.scalar(1, I64), shape=[lists, n, 1]) for n in (rows, count)]
    counts = cast(b, apply(b, ones[0], index, ones[1], kind="add", rows=rows), wide)
    total = with_shape(b, total, (batch, rows, width))
    if wide.is_integer:  # division truncates
        total = b.graph("sub", total, b.graph("mod", total, counts))
    return with_shape(b, cast(b, b.graph("div", total, counts), x.tensor.element), x.tensor.shape)
