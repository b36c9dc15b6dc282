"""Sorts, order statistics, and searches in what is sorted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensmith.frontend.graph import Graph
from tensmith.frontend.search import count_below
from tensmith.frontend.source import Unsupported
from tensmith.frontend.torch.node import Node, Operand, imports, ranked, typed
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, TensorType


@imports("sort")
def _sort(g: Graph, n: Node, x: Value, *_: Any) -> Sequence[Value]:
    return g.results("sort", ranked(g, x), axis=n["dim"], descending=n["descending"])


@imports("topk")
def _top_k(g: Graph, n: Node, x: Value, k: Size, axis: int, largest: bool, _: Any) -> Any:
    return g.results("top_k", ranked(g, x), k=k, axis=axis, largest=largest)


@imports("kthvalue")
def _kth_value(g: Graph, n: Node, x: Value, k: Size, axis: int, _: Any) -> list[Value]:
    return [g.part(each, axis, k - 1, k) for each in g.results("sort", ranked(g, x), axis=axis)]


@imports("median", "nanmedian")
def _median(g: Graph, n: Node, x: Value, *_: Any) -> Value | list[Value]:
    """The lower of two. NaN sorts last, and the plain median is the first of those if any."""
    axis = n["dim"] or 0
    x = g.shaped(x, (x.tensor.count,)) if n["dim"] is None else ranked(g, x)
    count = g.reduce(g.to(g.compare(x, x, kind="eq"), I64), kind="sum", axes=[axis])
    at = g.div(g.sub(count, 1), 2)
    if n.op == "median":
        at = g.select(g.compare(count, g.size(x.tensor.shape[axis]), kind="lt"), count, at)
    found = [g.gather_elements(each, at, axis=axis) for each in g.results("sort", x, axis=axis)]
    return found[0] if n["dim"] is None else found


@imports("_unique2", "unique_consecutive")
def _unique(g: Graph, n: Node, x: Value, *_: Any) -> list[Value | None]:
    """The runs of equal elements. Each NaN is one, which `graph.unique` would merge."""
    if n["dim"] is not None:
        raise Unsupported("it compares whole slices")
    x = g.shaped(x, (x.tensor.count,))
    order = places = g.positions(x.tensor.count)
    if n.op == "_unique2":
        x, order = g.results("sort", x)
    differs = g.compare(x, g.gather(x, g.sub(places, 1)), kind="ne")
    starts = g.or_(differs, g.compare(places, 0, kind="eq"))
    (values,) = g.binding("compress", x, starts)
    runs = g.sub(g.scan(g.to(starts, I64), kind="sum"), 1)
    zeros, ones = g.filled(0, TensorType(values.tensor.shape, I64)), g.filled(1, runs.tensor)
    results = g.scatter(runs, order, runs, kind="replace"), g.scatter(zeros, runs, ones, kind="add")
    return [values, *(y if n.wants(at) else None for at, y in enumerate(results, 1))]


@imports("searchsorted")
def _search_sorted(g: Graph, n: Node, rows: Value, x: Operand) -> Value:
    rows, x = (typed(g, each, n.promoted(2)) for each in (rows, x))
    rows = g.gather_elements(rows, n["sorter"], axis=-1) if n["sorter"] else rows
    x = g.shaped(x, (sizes.product(x.tensor.shape),)) if rows.tensor.rank == 1 else x
    return count_below(g, rows, x, n["right"] or n["side"] == "right")
