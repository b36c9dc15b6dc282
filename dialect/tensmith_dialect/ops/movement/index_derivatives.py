"""The derivatives of gathers and scatters, each of which is made of the other."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.backward import Backward, Share, filled, spread
from tensmith_dialect.ir import Value
from tensmith_dialect.terms import Term, Terms
from tensmith_dialect.types import I64, TensorType
from tensmith_dialect.views import OpBuilder, cast, iota, with_shape

from .positions import counter, scatter_kind


def scattered(b: OpBuilder, name: str, kind: str, *operands: Value, **where: Any) -> Value:
    if name == "scatter":
        return b.graph(name, *operands, kind=kind, **where)
    return b.graph(name, *operands, reduction="none" if kind == "replace" else kind, **where)


def added_at(
    b: OpBuilder, name: str, type: TensorType, index: Value, terms: Value, **where: Any
) -> Value:
    """Zeros of this type, with the terms added by the scatter of this name."""
    if not type.element.is_complex:
        return scattered(b, name, "add", filled(b, type), index, terms, **where)
    real = TensorType(type.shape, type.element.part)
    parts = (added_at(b, name, real, index, b.graph(x, terms), **where) for x in ("real", "imag"))
    return b.graph("complex", *parts)


def of_gather(d: Backward, x: Value, index: Value) -> Value:
    name = d.op.name.replace("graph.gather", "scatter")
    if name != "scatter_nd":
        return added_at(d.b, name, x.tensor, index, d.cotangent, axis=d["axis"])
    if d["batch_dims"]:  # the batch's indices go in front of each tuple
        column = (*index.tensor.shape[:-1], 1)
        batch = (spread(d.b, counter(d.b, column, at), column) for at in range(d["batch_dims"]))
        index = d.b.graph("concat", *batch, cast(d.b, index, I64), axis=-1)
    return added_at(d.b, name, x.tensor, index, d.cotangent)


def of_scatter(d: Backward, x: Value, index: Value, updates: Value) -> Sequence[Share]:
    b, m, g = d.b, Terms(d.b), d.cotangent
    name, kind = d.op.name.removeprefix("graph."), scatter_kind(d.op.attributes)
    where = {} if name == "scatter_nd" else {"axis": d["axis"]}

    def put(kind: str, table: Term, new: Term) -> Term:
        return m(scattered(b, name, kind, table.value, index, new.value, **where))

    def take(table: Term) -> Term:
        return m.apply(name.replace("scatter", "gather"), table, index, **where)

    def count(*conditions: Term) -> Term:
        return put("add", *(m.cast(each, to=g.tensor.element) for each in conditions))

    def of_last_writers() -> Value:
        shape = updates.tensor.shape
        numbers = m(with_shape(b, iota(b, (sizes.product(shape),), 0), shape))
        last = put("replace", m(filled(b, TensorType(x.tensor.shape, I64))), numbers)
        return m.select(take(last).eq(numbers), take(m(g)), 0).value

    old, new = m(x), m(updates)
    match kind:
        case "add":
            return g, None, lambda: take(m(g)).value
        case "replace":
            return put(kind, m(g), m(filled(b, updates.tensor))).value, None, of_last_writers
        case "mean":
            each = g / put("add", *(m(filled(b, y.tensor, 1)) for y in (x, updates)))
            return each.value, None, take(each).value
        case "max" | "min":  # equal shares
            stays, wins = old.eq(m(d.result)), new.eq(take(m(d.result)))
            each = g / m.max(count(stays, wins), 1)
            return m.select(stays, each, 0).value, None, m.select(wins, take(each), 0).value
    cell = (
        put("mul", *(m.select(y.eq(0), 1, y) for y in (old, new))),
        count(old.eq(0), new.eq(0)),
        put("add", *(m.select(y.eq(0), y, 0) for y in (old, new))),
    )
    return (
        lambda: d.times(g, _other_factors(m, old, *cell)),
        None,
        lambda: d.times(take(m(g)).value, _other_factors(m, new, *map(take, cell))),
    )


def _other_factors(m: Terms, own: Term, product: Term, zeros: Term, of_zeros: Term) -> Value:
    """From the product of the factors that are not 0, how many are 0, and the sum of those. That
    sum is 0, but it has the derivative that a second derivative needs."""
    is_zero = own.eq(0)
    others = m.select(is_zero, zeros - 1, zeros)
    rest = m.select(others.eq(1), of_zeros - m.select(is_zero, own, 0), 0)
    return (product / m.select(is_zero, 1, own) * m.select(others.eq(0), 1, rest)).value


def of_dynamic_slice(d: Backward, x: Value, *offsets: Value) -> Value:
    along = {"axis": d["axis"], "axes": d["axes"]}
    return d.b.graph("dynamic_update", filled(d.b, x.tensor), d.cotangent, *offsets, **along)


def of_dynamic_update(d: Backward, x: Value, update: Value, *offsets: Value) -> Sequence[Share]:
    axes, graph = d["axes"] or [d["axis"]], d.b.graph
    spans = [update.tensor.shape[axis] for axis in axes]
    return (
        lambda: graph(
            "dynamic_update", d.cotangent, filled(d.b, update.tensor), *offsets, axes=axes
        ),
        partial(graph, "dynamic_slice", d.cotangent, *offsets, axes=axes, sizes=spans),
    )
