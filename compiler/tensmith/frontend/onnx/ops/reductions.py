"""Reductions, scans and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.site import normal_axis
from tensmith_dialect.types import F32, F64

from .shapes import axes_of

_KINDS = ("Sum", "Prod", "Max", "Min", "Mean")


def _log_sum_exp(g: Graph, x: Value, **over: Any) -> Value:
    """Shifted by the maximum, unless that is infinite."""
    peak = g.reduce(x, kind="max", **{**over, "keepdims": True})
    peak = g.select(g.compare(g.abs(peak), math.inf, kind="lt"), peak, 0)
    total = g.reduce(g.exp(g.sub(x, peak)), kind="sum", **over)
    return g.add(g.log(total), g.shaped(peak, total.tensor.shape))


# The opsets before 18 have no function bodies for these.
_COMPOSED: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda g, x, **over: g.reduce(g.abs(x), kind="sum", **over),
    "ReduceSumSquare": lambda g, x, **over: g.reduce(g.mul(x, x), kind="sum", **over),
    "ReduceL2": lambda g, x, **over: g.reduce(x, kind="l2", **over),
    "ReduceLogSum": lambda g, x, **over: g.log(g.reduce(x, kind="sum", **over)),
    "ReduceLogSumExp": _log_sum_exp,
}


@imports(*(f"Reduce{kind}" for kind in _KINDS), *_COMPOSED)
def _reduce(g: Graph, n: Node, x: Value, axes: Value | None = None) -> Value:
    over = {"axes": axes_of(g, n, axes), **n.pick("keepdims", "noop_with_empty_axes")}
    if n.op not in _COMPOSED:
        return g.reduce(x, kind=n.op.removeprefix("Reduce").lower(), **over)
    element = x.tensor.element
    if element.is_float:
        wide = F32 if element.bits < 32 else element
    else:
        wide = element if n.op in ("ReduceL1", "ReduceSumSquare") else F64
    return g.to(_COMPOSED[n.op](g, g.to(x, wide), **over), element)


@imports("ArgMax", "ArgMin")
def _arg_extreme(g: Graph, n: Node, x: Value) -> Value:
    more = n.pick("keepdims", "select_last_index")
    return g.reduce(x, kind=n.op.lower(), axes=[n["axis"]], **more)


@imports("CumSum", "CumProd")
def _running(g: Graph, n: Node, x: Value, axis: Value) -> Value:
    kind, (along,) = n.op.removeprefix("Cum").lower(), g.numbers_in(g.shaped(axis, ()))
    return g.scan(x, kind=kind, axis=along, **n.pick("exclusive", "reverse"))


def _hardmax(g: Graph, x: Value, axis: int) -> Value:
    if not g.at_least(x.tensor.shape[axis], 1, True):
        return x
    winner = g.reduce(x, kind="argmax", axes=[axis])
    positions = g.positions(x.tensor.shape[axis], axis, x.tensor.rank)
    return g.to(g.compare(positions, winner, kind="eq"), x.tensor.element)


@imports("Softmax", "LogSoftmax", "Hardmax")
def along_rows(g: Graph, n: Node, x: Value) -> Value:
    """Before opset 13, a row is everything from the axis on."""
    shape, axis = x.tensor.shape, normal_axis(n["axis"], x.tensor.rank)
    rows = x if n.version >= 13 else g.shaped(x, (*shape[:axis], sizes.product(shape[axis:])))
    named = {"Softmax": g.softmax, "LogSoftmax": g.log_softmax}.get(n.op)
    return g.shaped(named(rows, axis=axis) if named else _hardmax(g, rows, axis), shape)
