"""Brings every gather to `graph.gather`, and every scatter to `routine.scatter`.

Each component of an index is checked against its own axis. The components are then joined into
one row-major position, which is in range because they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensmith.passes.discardable import rewrite_generated
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops.movement.indexing import mean_element, scatter_kind
from tensmith_dialect.ops.reductions.reduction import JOINS, identity
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, TensorType
from tensmith_dialect.views import cast, reshaped, with_shape

from .index_checks import shown_below

_GATHERS = ("graph.gather_elements", "graph.gather_nd")
SCATTERS = ("graph.scatter", "graph.scatter_elements", "graph.scatter_nd")
# Updates for each private table: a task's share of a call, unless it cannot sort so many at once.
_TABLE_UPDATES = 32768
# Filling and joining a private table is worth it where each row gets this many updates.
_UPDATES_PER_ROW = 8
# Updates need no sort if one thread can take them all in about the time of a launch, or if the
# columns alone give every task a block of threads.
_FEW_UPDATES, _TASK_COLUMNS = 16, 256


@dataclass(frozen=True)
class _Positions:
    """Row-major positions in a tensor's axes from `start` to `stop`."""

    index: Value
    start: int
    stop: int


def with_plain_indexing(module: Module, target: Target) -> Module:
    def expand(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if op.name in _GATHERS:
            return _gather(b, op, *operands)
        return _scatter(b, op, operands, target) if op.name in SCATTERS else None

    has_any = any(op.name in (*_GATHERS, *SCATTERS) for op in module.entry.ops)
    return rewrite_generated(module, expand) if has_any else module


def _gather(b: Builder, op: Op, x: Value, index: Value) -> Value:
    if op.name == "graph.gather_nd":
        at = _of_tuples(b, x.tensor.shape, index, op["batch_dims"])
    else:
        at = _of_elements(b, x.tensor.shape, index, op["axis"] % x.tensor.rank, 0)
    rows = reshaped(b, x, 0, at.stop, sizes.product(x.tensor.shape[: at.stop]))
    return with_shape(b, b.graph("gather", rows, at.index), op.result.tensor.shape)


def _scatter(b: Builder, op: Op, operands: Sequence[Value], target: Target) -> Value:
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
        start = next(
            n for n, size in enumerate(index.tensor.shape) if n == axis or size != shape[n]
        )
        at, lists = _of_elements(b, shape, index, axis, start), sizes.product(shape[:start])
    parts = shape[: at.start], shape[at.start : at.stop], shape[at.stop :]
    batch, rows, width = map(sizes.product, parts)
    count = sizes.product(at.index.tensor.shape[at.start if lists != 1 else 0 :])
    index = with_shape(b, at.index, (lists, count))
    updates = with_shape(b, updates, (batch, count, width))
    rowwise = _RowScatter(b, index, rows, target)
    return rowwise.mean(x, updates) if kind == "mean" else rowwise.apply(x, updates, kind)


def _counter(b: Builder, shape: Shape, axis: int) -> Value:
    """The index along one axis of this shape, as it broadcasts over the others."""
    return b.graph("iota", type=TensorType((shape[axis], *[1] * len(shape[axis + 1 :])), I64))


def _row_major(b: Builder, components: Sequence[Value], extents: Shape) -> Value:
    position, *rest = components
    for component, extent in zip(rest, extents[1:], strict=True):
        position = b.graph("add", b.graph("mul", position, b.graph("size", of=extent)), component)
    return shown_below(b, position, sizes.product(extents)) if rest else position


def _of_tuples(b: Builder, shape: Shape, index: Value, batch_dims: int) -> _Positions:
    *outer, length = index.tensor.shape
    stop = batch_dims + sizes.evaluate(length, {})
    components = [_counter(b, tuple(outer), axis) for axis in range(batch_dims)]
    for at, extent in enumerate(shape[batch_dims:stop]):
        column = b.graph("slice", index, axes=[-1], starts=[at], ends=[at + 1])
        components.append(b.graph("check_index", with_shape(b, column, outer), size=extent))
    return _Positions(_row_major(b, components, shape[:stop]), 0, stop)


def _of_elements(b: Builder, shape: Shape, index: Value, axis: int, start: int) -> _Positions:
    """An index that is only broadcast along whole trailing axes points at rows."""
    own, stop = index.tensor.shape, len(shape)
    if index.op is not None and index.op.name == "graph.broadcast":
        (source,) = index.op.operands
        varying = (*[1] * (len(own) - source.tensor.rank), *source.tensor.shape)
        while stop > axis + 1 and varying[stop - 1] == 1 and own[stop - 1] == shape[stop - 1]:
            stop -= 1
        index = b.graph("broadcast", with_shape(b, source, varying[:stop]), shape=own[:stop])
    components = [
        b.graph("check_index", index, size=shape[n]) if n == axis else _counter(b, own[:stop], n)
        for n in range(start, stop)
    ]
    return _Positions(_row_major(b, components, shape[start:stop]), start, stop)


@dataclass(frozen=True)
class _RowScatter:
    """Scatters of updates [B, E, W] by checked indices, as `routine.scatter` takes them."""

    b: Builder
    index: Value
    rows: Size
    target: Target

    def apply(self, x: Value, updates: Value, kind: str) -> Value:
        """Few rows, as a histogram has, cannot be shared among threads. Where the order changes no
        bit, the updates can: each share fills a table of its own."""
        (batch, count, width), element = updates.tensor.shape, x.tensor.element
        table = self.rows * width * element.bytes
        commutes = kind in ("max", "min") or (kind != "replace" and element.is_integer)
        is_small = isinstance(table, int) and 0 < table <= self.target.private_cache_bytes
        if commutes and batch == 1 and is_small:
            least = _UPDATES_PER_ROW * sizes.evaluate(self.rows, {})
            share = max(self.target.longest_sort or _TABLE_UPDATES, least)
            if not isinstance(count, int) or count > share:
                return self.through_tables(x, updates, kind, share)
        return self.in_order(x, updates, kind)

    def in_order(self, x: Value, updates: Value, kind: str) -> Value:
        """For threads in lock step, a stable sort makes each row's updates one run, in order."""
        b, how = self.b, {"kind": kind, "rows": self.rows}
        batch, count, width = updates.tensor.shape
        is_wide = sizes.smallest(batch * width) >= self.target.parallel_tasks * _TASK_COLUMNS
        if not self.target.is_simt or is_wide or sizes.at_most(count, _FEW_UPDATES):
            return b.create("routine.scatter", [x, self.index, updates], how).result
        index, order = b.create("graph.sort", [self.index], {"axis": 1}).results
        if index.tensor.shape[0] == 1:
            order = shown_below(b, with_shape(b, order, (count,)), count)
            updates = b.graph("gather", updates, order, axis=1)
        else:
            order = _row_major(b, [_counter(b, (batch, count), 0), order], (batch, count))
            updates = b.graph("gather", with_shape(b, updates, (batch * count, width)), order)
        operands = [x, shown_below(b, index, self.rows), updates]
        return b.create("routine.scatter", operands, how | {"sorted": True}).result

    def through_tables(self, x: Value, updates: Value, kind: str, share: Size) -> Value:
        b, element, (_, count, width) = self.b, x.tensor.element, updates.tensor.shape
        reduction = next(name for name, join in JOINS.items() if join == kind)
        nothing = b.scalar(identity(reduction, element), element)
        tables = sizes.ceildiv(count, share)
        if not self.target.longest_sort:  # rows of a fixed length are sorted in fewer launches
            share = sizes.ceildiv(count, tables)
        # The last share is filled up with updates that change nothing, and make no long run.
        spare, rows = tables * share - count, sizes.evaluate(self.rows, {})
        spread = b.graph("and", _counter(b, (spare,), 0), (1 << rows.bit_length() - 1) - 1)
        spread = with_shape(b, shown_below(b, spread, self.rows), (1, spare))
        index = with_shape(b, b.graph("concat", self.index, spread, axis=1), (tables, share))
        updates = b.graph("pad", updates, nothing, axes=[1], pads=[0, spare])
        updates = with_shape(b, updates, (tables, share, width))
        empty = b.graph("broadcast", nothing, shape=[tables, self.rows * width])
        filled = replace(self, index=index).in_order(empty, updates, kind)
        joined = b.graph("reduce", filled, kind=reduction, axes=[0])
        return b.graph(kind, x, with_shape(b, joined, x.tensor.shape))

    def mean(self, x: Value, updates: Value) -> Value:
        b, wide, (lists, count) = self.b, mean_element(x.tensor.element), self.index.tensor.shape
        batch, _, width = updates.tensor.shape
        total = self.apply(cast(b, x, wide), cast(b, updates, wide), "add")
        ones = (
            b.graph("broadcast", b.scalar(1, I64), shape=[lists, n, 1]) for n in (self.rows, count)
        )
        counts = cast(b, self.apply(next(ones), next(ones), "add"), wide)
        total = with_shape(b, total, (batch, self.rows, width))
        if wide.is_integer:  # division truncates
            total = b.graph("sub", total, b.graph("mod", total, counts))
        return with_shape(
            b, cast(b, b.graph("div", total, counts), x.tensor.element), x.tensor.shape
        )
