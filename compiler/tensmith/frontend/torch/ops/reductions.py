"""Reductions, scans and softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensmith.frontend.graph import Graph
from tensmith.frontend.torch.node import Node, imports, ranked, typed
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F64, I1, UI8


def _axes(x: Value, given: int | Sequence[int] | None) -> list[int]:
    """None of them means all."""
    axes = [given] if isinstance(given, int) else given or range(x.tensor.rank)
    return sorted(axis % x.tensor.rank for axis in axes) if x.tensor.rank else []


def _reduced(g: Graph, x: Value, kind: str, given: Any, keepdims: bool | None = True) -> Value:
    return g.reduce(x, kind=kind, axes=_axes(x, given), keepdims=bool(keepdims))


def _ordered(g: Graph, x: Value) -> Value:
    return g.to(x, UI8) if x.tensor.element is I1 else x


@imports("sum", "mean", "prod", "prims.sum", "prims.prod")
def _accumulated(g: Graph, n: Node, x: Value, *_: Any) -> Value:
    x = typed(g, x, n.element)
    if n.element is I1:
        return _reduced(g, _ordered(g, x), "min" if n.op == "prod" else "max", n["dim"])
    return _reduced(g, x, n.op, n["dims"] or n["dim"], n["keepdim"])


@imports("amax", "amin", "max.default", "min.default")
def _extreme(g: Graph, n: Node, x: Value, *_: Any) -> Value:
    return _reduced(g, _ordered(g, x), n.op[-3:], n["dim"], n["keepdim"])


@imports("argmax", "argmin")
def _place_of_extreme(g: Graph, n: Node, x: Value, *_: Any) -> Value:
    return _reduced(g, _ordered(g, x), f"arg{n.op[-3:]}", n["dim"], n["keepdim"])


@imports("max.dim", "min.dim")
def _extreme_and_place(g: Graph, n: Node, x: Value, *_: Any) -> list[Value]:
    return [_extreme(g, n, x), _place_of_extreme(g, n, x)]


@imports("any")
def _any(g: Graph, n: Node, x: Value, *_: Any) -> Value:
    flags = typed(g, x, I1)
    if n["dim"] == []:
        return flags
    return g.to(_reduced(g, g.to(flags, UI8), "max", n["dim"], n["keepdim"]), I1)


@imports("var.correction", "var_mean.correction", "prims.var")
def _variance(g: Graph, n: Node, x: Value, *_: Any) -> Value | list[Value]:
    x, axes = g.widened(x), _axes(x, n["dims"] or n["dim"])
    centred = g.sub(x, mean := _reduced(g, x, "mean", axes))
    centred = g.abs(centred) if x.tensor.element.is_complex else centred
    total = _reduced(g, g.mul(centred, centred), "sum", axes)
    count = g.to(g.size(sizes.product(x.tensor.shape[axis] for axis in axes)), F64)
    correction = typed(g, 1 if n["correction"] is None else n["correction"], F64)
    variance = g.div(total, g.to(g.max(g.sub(count, correction), 0), total.tensor.element))
    return [variance, mean] if n.op == "var_mean" else variance


@imports("cumsum", "cumprod")
def _running(g: Graph, n: Node, x: Value, axis: int) -> Value:
    x = typed(g, x, n.element)
    return g.scan(x, kind=n.op.removeprefix("cum"), axis=axis) if x.tensor.rank else x


@imports("cummax", "cummin")
def _running_extreme(g: Graph, n: Node, x: Value, axis: int) -> list[Value]:
    """The index is that of the last element which equals the extreme so far."""
    x = _ordered(g, ranked(g, x))
    extreme = g.scan(x, kind=n.op.removeprefix("cum"), axis=axis)
    wins = g.or_(g.compare(x, extreme, kind="eq"), g.compare(x, x, kind="ne"))
    places = g.select(wins, g.positions(x.tensor.shape[axis], axis, x.tensor.rank), 0)
    return [extreme, g.scan(places, kind="max", axis=axis)]


@imports("_softmax", "_log_softmax")
def _softmax(g: Graph, n: Node, x: Value, axis: int, _: Any) -> Value:
    x = g.to(ranked(g, x), n.element)
    return g.graph(n.op.removeprefix("_"), x, axis=axis)
