"""The derivatives of reductions and scans."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensmith_dialect import sizes
from tensmith_dialect.backward import Backward, spread, summed
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.movement.index_derivatives import added_at
from tensmith_dialect.ops.movement.view_derivatives import part_of
from tensmith_dialect.terms import Term, Terms
from tensmith_dialect.views import cast, flipped, iota, reshaped, resized, with_shape


def of_reduction(d: Backward, x: Value, axes: Sequence[int]) -> Value:
    b, m, shape, element = d.b, Terms(d.b), x.tensor.shape, x.tensor.element
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    g, y = (m(with_shape(b, each, kept)) for each in (d.cotangent, d.result))
    match d["kind"]:
        case "sum":
            return spread(b, g.value, shape)
        case "mean":
            length = b.graph("size", of=sizes.product(shape[axis] for axis in axes))
            return spread(b, (g / cast(b, length, element)).value, shape)
        case "l2":  # 0 at the origin
            return d.times(g.value, (x / m.select(y.eq(0), 1, y)).value)
        case "prod":
            return d.times(g.value, _other_factors(m, x, axes))
    wins = y.eq(x) | (m.is_nan(x) & m.is_nan(y))
    ties = summed(b, m.cast(wins, to=element).value, axes)
    return m.select(wins, g / m.max(ties, 1), 0).value


def _other_factors(m: Terms, x: Value, axes: Sequence[int]) -> Value:
    """The product of those before each element, times that of those after it. No division, so a
    factor may be 0."""
    shape, rank = x.tensor.shape, x.tensor.rank
    order = [*(axis for axis in range(rank) if axis not in axes), *axes]
    turned = m.b.graph("transpose", x, perm=order)
    length = sizes.product(shape[axis] for axis in axes)
    rows = reshaped(m.b, turned, rank - len(axes), rank, length)
    running = partial(m.scan, rows, kind="prod", axis=-1, exclusive=True)
    others = with_shape(m.b, (running() * running(reverse=True)).value, turned.tensor.shape)
    return m.b.graph("transpose", others, perm=[*map(order.index, range(rank))])


def of_scan(d: Backward, x: Value) -> Value:
    b, axis, block, g = d.b, d["axis"] % x.tensor.rank, d["block"], d.cotangent
    if d["kind"] == "sum" and not d["restart"]:
        return b.graph("scan", g, **d.op.meaning | {"reverse": not d["reverse"]})
    n = x.tensor.shape[axis]
    x, g = (flipped(b, each, axis) if d["reverse"] else each for each in (x, g))
    if d["restart"]:  # each block becomes a row
        count = sizes.ceildiv(n, block)
        x, g = (resized(b, each, axis, count * block) for each in (x, g))
        x, g = (reshaped(b, each, axis, axis + 1, count, block) for each in (x, g))
        share = _of_rows(d, x, g, axis + 1)
        share = resized(b, reshaped(b, share, axis, axis + 2, count * block), axis, n)
    else:
        share = _of_rows(d, x, g, axis)
    return flipped(b, share, axis) if d["reverse"] else share


def _of_rows(d: Backward, x: Value, g: Value, axis: int) -> Value:
    """Of a scan from the start of each row to its end."""
    b, m, kind, shape = d.b, Terms(d.b), d["kind"], x.tensor.shape
    if d["exclusive"]:  # it is the inclusive one, a place later
        g = part_of(b, g, axis, 1, shape[axis])
    if kind == "sum":
        return b.graph("scan", g, kind=kind, axis=axis, reverse=True)
    if kind == "prod":
        return _of_products(d, m(x), g, axis, order=2).value
    leads = m.scan(x, kind=kind, axis=axis).eq(x) | m.is_nan(x)
    latest = m.scan(m.select(leads, iota(b, shape, axis), 0), kind="max", axis=axis)
    return added_at(b, "scatter_elements", x.tensor, latest.value, g, axis=axis)


def _of_products(d: Backward, x: Term, g: Value, axis: int, order: int) -> Term:
    """Before a row's first 0, the sum of g * y from each element on, over that element. From there
    on, that 0 is a factor of a scan in which 1 stands for it. What comes after the 0 therefore gets
    0, but in a form whose own derivatives are right up to this order."""
    m = x.m
    running = partial(m.scan, axis=axis)

    def from_each_on(x: Term) -> Term:
        return running(d.times(g, running(x, kind="prod").value), kind="sum", reverse=True)

    is_zero = x.eq(0)
    is_after = running(is_zero, kind="max", exclusive=True)
    is_first = is_zero & ~is_after
    rest = m.select(is_first, 1, x)
    divided = m(d.times(from_each_on(x).value, (1 / m.select(is_zero, 1, x)).value))
    after = x.like(0)
    if order > 1:
        zero = summed(m.b, m.select(is_first, x, 0).value, [axis])
        after = m.mul_no_nan(zero, _of_products(d, rest, g, axis, order - 1))
    return m.select(is_after, after, m.select(is_first, from_each_on(rest), divided))
