"""Spreads a scatter over threads: by atomics, by a table for each, or by sorting its updates."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensmith.graph.simplify.fold import literal_of, made_by
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.indexing import has_atomic
from tensmith_dialect.ops.movement.positions import counter, row_major, scatter_kind, scatter_rows
from tensmith_dialect.ops.reductions.reduction import JOINS, identity
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I32, I64, TensorType
from tensmith_dialect.views import cast, shown_below, with_shape

# Updates for each private table: a task's share of a call, unless it cannot sort so many at once.
_TABLE_UPDATES = 32768
# Filling and joining a private table is worth it where each row gets this many updates.
_UPDATES_PER_ROW = 8
# Updates need no sort if one thread can take them all in about the time of a launch, or if the
# columns alone give every task a block of threads.
_FEW_UPDATES, _TASK_COLUMNS = 16, 256


def shared_scatter(target: Target, b: Builder, op: Op, *operands: Value) -> Value:
    def apply(b: Builder, x: Value, index: Value, updates: Value, kind: str, rows: Size) -> Value:
        return _RowScatter(b, index, rows, target).apply(x, updates, kind)

    return _one_hot(b, op, *operands) or scatter_rows(b, op, *operands, apply=apply)


def _one_hot(b: Builder, op: Op, x: Value, index: Value, updates: Value) -> Value | None:
    """One update for each row of a constant, as in the gradient of a cross-entropy, is a map. It
    fuses into its readers, and the rows are never stored."""
    kind, shape = scatter_kind(op.attributes), x.tensor.shape
    if op.name != "graph.scatter_elements" or kind not in ("replace", "add"):
        return None
    axis, spread = op["axis"] % len(shape), made_by(x, "graph.broadcast")
    is_filled = literal_of(spread.operands[0] if spread else x) is not None
    is_each_row = (
        index.tensor.shape == updates.tensor.shape == (*shape[:axis], 1, *shape[axis + 1 :])
    )
    if not (is_filled and is_each_row and x.tensor.element.is_float):
        return None
    element = I32 if sizes.at_most(shape[axis], I32.limits[1]) else I64
    index = cast(b, b.graph("check_index", index, size=shape[axis], span=1), element)
    is_hit = b.graph(
        "compare", b.graph("iota", axis=axis, type=TensorType(shape, element)), index, kind="eq"
    )
    return b.graph("select", is_hit, b.graph("add", x, updates) if kind == "add" else updates, x)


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
        widest = self.target.atomic_bits
        if has_atomic(kind, element) and element.bits <= widest and self.needs_sort(updates):
            return self.atomically(x, updates, kind)
        table = self.rows * width * element.bytes
        commutes = kind in ("max", "min") or (kind != "replace" and element.is_integer)
        is_small = isinstance(table, int) and 0 < table <= self.target.private_cache_bytes
        if commutes and batch == 1 and is_small:
            least = _UPDATES_PER_ROW * sizes.evaluate(self.rows, {})
            share = max(self.target.longest_sort or _TABLE_UPDATES, least)
            if not isinstance(count, int) or count > share:
                return self.through_tables(x, updates, kind, share)
        return self.in_order(x, updates, kind)

    def needs_sort(self, updates: Value) -> bool:
        batch, count, width = updates.tensor.shape
        is_wide = sizes.smallest(batch * width) >= self.target.parallel_tasks * _TASK_COLUMNS
        return self.target.is_simt and not is_wide and not sizes.at_most(count, _FEW_UPDATES)

    def atomically(self, x: Value, updates: Value, kind: str) -> Value:
        b, element = self.b, x.tensor.element
        wide = element if element.bits >= I32.bits else F32 if element.is_float else I32
        operands = [cast(b, x, wide), self.index, cast(b, updates, wide)]
        how = {"kind": kind, "rows": self.rows, "atomic": True}
        return cast(b, b.create("routine.scatter", operands, how).result, element)

    def in_order(self, x: Value, updates: Value, kind: str) -> Value:
        """For threads in lock step, a stable sort makes each row's updates one run, in order."""
        b, how = self.b, {"kind": kind, "rows": self.rows}
        batch, count, width = updates.tensor.shape
        if not self.needs_sort(updates):
            return b.create("routine.scatter", [x, self.index, updates], how).result
        index, order = b.create("graph.sort", [self.index], {"axis": 1}).results
        if index.tensor.shape[0] == 1:
            order = shown_below(b, with_shape(b, order, (count,)), count)
            updates = b.graph("gather", updates, order, axis=1)
        else:
            order = row_major(b, [counter(b, (batch, count), 0), order], (batch, count))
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
        spread = b.graph("and", counter(b, (spare,), 0), (1 << rows.bit_length() - 1) - 1)
        spread = with_shape(b, shown_below(b, spread, self.rows), (1, spare))
        index = with_shape(b, b.graph("concat", self.index, spread, axis=1), (tables, share))
        updates = b.graph("pad", updates, nothing, axes=[1], pads=[0, spare])
        updates = with_shape(b, updates, (tables, share, width))
        empty = b.graph("broadcast", nothing, shape=[tables, self.rows * width])
        filled = replace(self, index=index).in_order(empty, updates, kind)
        joined = b.graph("reduce", filled, kind=reduction, axes=[0])
        return b.graph(kind, x, with_shape(b, joined, x.tensor.shape))
