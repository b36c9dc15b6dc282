"""Ops that read or write where indices say, and those that find indices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensmith.frontend.graph import Graph
from tensmith.frontend.search import count_below
from tensmith.frontend.source import Unsupported
from tensmith.frontend.torch.node import Node, Operand, imports, ranked, typed
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.reductions.reduction import identity
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, I64, UI8
from tensmith_dialect.views import inverse, reshaped

_REDUCTIONS: dict[str | None, str] = {
    "add": "add",
    "sum": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
    "mean": "mean",
    None: "none",
}


def _from_start(g: Graph, index: Value, length: Size) -> Value:
    """Only subscripts count from the end. Any other negative index is moved out of range."""
    index = g.to(index, I64)
    return g.select(g.compare(index, 0, kind="lt"), g.sub(index, g.size(length)), index)


@imports("embedding")
def _embedding(g: Graph, n: Node, table: Value, index: Value, *_: Any) -> Value:
    return _index_select(g, n, table, 0, index)


@imports("index_select")
def _index_select(g: Graph, n: Node, x: Value, axis: int, index: Value) -> Value:
    x = ranked(g, x)
    return g.gather(x, _from_start(g, index, x.tensor.shape[axis]), axis=axis)


@imports("gather")
def _gather(g: Graph, n: Node, x: Value, axis: int, index: Value) -> Value:
    if index.tensor.count == 0:
        return g.filled(0, n.type)
    x = ranked(g, x)
    index = _from_start(g, ranked(g, index), x.tensor.shape[axis])
    return g.gather_elements(x, index, axis=axis)


@imports("scatter", "scatter_add", "scatter_reduce")
def _scatter(
    g: Graph, n: Node, x: Value, axis: int, index: Value, given: Operand, *_: Any
) -> Value:
    if index.tensor.count == 0:
        return x
    x, kind = ranked(g, x), "add" if n.op == "scatter_add" else _REDUCTIONS[n["reduce"]]
    element = n.element if kind == "none" else n.computed
    x, updates = g.to(x, element), typed(g, given, element)
    index = _from_start(g, ranked(g, index), x.tensor.shape[axis])
    shape = index.tensor.shape
    if updates.tensor.rank:
        updates = g.slice(updates, starts=[0] * len(shape), ends=shape)
    updates = g.broadcast(updates, shape=shape)

    def scattered(into: Value, what: Value | float, kind: str) -> Value:
        what = what if isinstance(what, Value) else g.filled(what, into.tensor.with_shape(shape))
        return g.scatter_elements(into, index, what, axis=axis, reduction=kind)

    if n["include_self"] is not False:
        return scattered(x, updates, kind)
    if kind != "mean":
        neutral = identity({"add": "sum", "mul": "prod"}.get(kind, kind), element)
        return scattered(scattered(x, neutral, "none"), updates, kind)
    total = scattered(scattered(x, 0, "none"), updates, "add")
    count = g.max(scattered(g.filled(0, x.tensor), 1, "add"), 1)
    return g.div(total if element.is_float else g.sub(total, g.mod(total, count)), count)


class _Subscript(NamedTuple):
    """`x[indices]` is `places` along `axis` of `merged`, in which the indexed axes are one."""

    merged: Value
    places: Value
    axis: int
    order: list[int]  # of the axes before they were merged


def _subscript(g: Graph, x: Value, indices: Sequence[Value | None]) -> _Subscript:
    """NumPy's rule: the indices' axes come first, unless they stand together."""
    spread: list[Value | None] = []
    for index in indices:
        if index is not None and index.tensor.element in (I1, UI8):
            (found,) = g.binding("nonzero", index)
            spread += [g.gather(found, axis) for axis in range(index.tensor.rank)]
        else:
            spread.append(index)
    given = {axis: g.to(index, I64) for axis, index in enumerate(spread) if index is not None}
    axes, shape = [*given], x.tensor.shape
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order = [axis for axis in range(len(shape)) if axis not in given]
    order[at:at] = axes
    if len(axes) == 1:
        return _Subscript(x, given[at], at, order)
    checked = [(g.check_index(given[axis], size=shape[axis]), shape[axis]) for axis in axes]
    flat = functools.reduce(
        lambda outer, inner: g.add(g.mul(outer, g.size(inner[1])), inner[0]),
        checked[1:],
        checked[0][0],
    )
    length = sizes.product(shape[axis] for axis in axes)
    merged = reshaped(g, g.transpose(x, perm=order), at, at + len(axes), length)
    return _Subscript(merged, flat, at, order)


@imports("index.Tensor", "_unsafe_index")
def _index(g: Graph, n: Node, x: Value, indices: Sequence[Value | None]) -> Value:
    merged, index, axis, _ = _subscript(g, x, indices)
    return g.gather(merged, index, axis=axis)


@imports("index_put", "_unsafe_index_put")
def _index_put(
    g: Graph, n: Node, x: Value, indices: Sequence[Value | None], given: Value, adds: bool
) -> Value:
    element = n.computed if adds else n.element
    x, given, mask = g.to(x, element), g.to(given, element), indices[-1]
    is_one_mask = mask and mask.tensor.element is I1 and not any(indices[:-1])
    if mask and is_one_mask and given.tensor.count == 1:  # then no size depends on the data
        after = x.tensor.rank - mask.tensor.rank - len(indices) + 1
        given = g.shaped(given, ())
        mask = g.shaped(mask, (*mask.tensor.shape, *[1] * after))
        return g.select(mask, g.add(x, given) if adds else given, x)
    merged, index, axis, order = _subscript(g, x, indices)
    around = merged.tensor.shape
    shape = (*around[:axis], *index.tensor.shape, *around[axis + 1 :])
    given = g.shaped(given, given.tensor.shape[max(given.tensor.rank - len(shape), 0) :])
    updates = g.broadcast(given, shape=shape)
    merged = g.scatter(merged, index, updates, kind="add" if adds else "replace", axis=axis)
    return g.transpose(g.shaped(merged, [n.shape[axis] for axis in order]), perm=inverse(order))


@imports("masked_scatter")
def _masked_scatter(g: Graph, n: Node, x: Value, mask: Value, source: Value) -> Value:
    if source.tensor.count == 0:
        return g.broadcast(x, shape=n.shape)
    flags = g.shaped(g.broadcast(mask, shape=n.shape), (n.type.count,))
    places = g.select(flags, g.scan(g.to(flags, I64), kind="sum", exclusive=True), 0)
    taken = g.gather(g.shaped(source, (source.tensor.count,)), places)
    return g.select(mask, g.shaped(taken, n.shape), x)


@imports("nonzero")
def _nonzero(g: Graph, n: Node, x: Value) -> Value:
    (found,) = g.binding("nonzero", typed(g, ranked(g, x), I1))
    return g.part(g.transpose(found), 1, 0, x.tensor.rank)


@imports("masked_select")
def _masked_select(g: Graph, n: Node, x: Value, mask: Value) -> Value:
    x = g.select(mask, x, x)  # each broadcasts against the other
    flags = g.shaped(g.broadcast(mask, shape=x.tensor.shape), (x.tensor.count,))
    return g.binding("compress", g.shaped(x, (x.tensor.count,)), flags)[0]


@imports("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(g: Graph, n: Node, table: Value, index: Value, starts: Value, *_: Any) -> Any:
    if any(n.wants(at) for at in (1, 2, 3)):
        raise Unsupported("it has no gradient")
    kind, bags = ("add", "add", "max")[n["mode"]], n.shape[0]
    rows = g.widened(_index_select(g, n, table, 0, index))
    rows = g.mul(rows, g.along(g.widened(w), 0, 2)) if (w := n["per_sample_weights"]) else rows
    # What belongs to no bag goes to one more, which is dropped.
    bag = g.sub(count_below(g, g.to(starts, I64), g.positions(index.tensor.count), True), 1)
    bag = g.select(g.compare(index, n["padding_idx"], kind="eq"), g.size(bags), bag)
    neutral = identity("max" if kind == "max" else "sum", rows.tensor.element)
    joined = g.filled(neutral, rows.tensor.with_shape((bags + 1, n.shape[1])))
    joined = g.scatter(joined, bag, rows, kind=kind)
    ones = g.filled(1, rows.tensor.with_shape((index.tensor.count, 1)))
    counts = g.scatter(g.filled(0, rows.tensor.with_shape((bags + 1, 1))), bag, ones, kind="add")
    joined = g.div(joined, counts) if n["mode"] == 1 else joined
    return [g.part(g.select(g.compare(counts, 0, kind="eq"), 0, joined), 0, 0, bags)]
