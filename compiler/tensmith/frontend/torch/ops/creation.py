"""Ops that make a tensor from numbers, or draw one."""

from __future__ import annotations

from typing import Any

from tensmith.frontend.graph import Graph
from tensmith.frontend.source import Unsupported
from tensmith.frontend.torch.node import Node, Operand, imports, typed
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F64, I64, float_for


@imports("empty", "empty_like", "empty_permuted", "empty_strided", "_efficientzerotensor")
def _empty(g: Graph, n: Node, *_: Any) -> Value:
    return g.filled(0, n.type)


@imports("full", "full_like", "scalar_tensor", "fill")
def _full(g: Graph, n: Node, *arguments: Any) -> Value:
    return g.broadcast(typed(g, arguments[-1], n.element), shape=n.shape)


@imports("arange.start_step")
def _arange(g: Graph, n: Node, start: Operand, end: Operand, step: Operand) -> Value:
    return _progression(g, n, start, step)


@imports("prims.iota")
def _iota(g: Graph, n: Node, length: Any) -> Value:
    return _progression(g, n, g.size(n["start"]), g.size(n["step"]))


def _progression(g: Graph, n: Node, start: Operand, step: Operand) -> Value:
    element = F64 if n.element.is_float else I64
    numbers = g.to(g.positions(n.shape[0]), element)
    numbers = numbers if step == 1 else g.mul(numbers, typed(g, step, element))
    return numbers if start == 0 else g.add(numbers, typed(g, start, element))


def _key(g: Graph, n: Node) -> Value:
    if n["generator"] is not None:
        raise Unsupported("it cannot draw from a generator of its own")
    return g.random_key()


@imports("rand", "rand_like", "randn", "randn_like")
def _random(g: Graph, n: Node, _: Any) -> Value:
    distribution = "random_normal" if n.op.startswith("randn") else "random_uniform"
    return g.graph(distribution, _key(g, n), shape=n.shape, to=n.element)


@imports("uniform")
def _uniform(g: Graph, n: Node, x: Value, low: float, high: float) -> Value:
    return g.fma(g.random_uniform(_key(g, n), shape=n.shape, to=n.computed), high - low, low)


@imports("normal_functional")
def _normal(g: Graph, n: Node, x: Value, mean: float, deviation: float) -> Value:
    return g.fma(g.random_normal(_key(g, n), shape=n.shape, to=n.computed), deviation, mean)


@imports("bernoulli")
def _bernoulli(g: Graph, n: Node, x: Value, p: Operand | None = None) -> Value:
    element = float_for(n.element)  # a narrow float cannot resolve a probability
    drawn = g.random_uniform(_key(g, n), shape=n.shape, to=element)
    return g.compare(drawn, typed(g, x if p is None else p, element), kind="lt")


@imports("randint", "randint_like.default", "randint_like.low_dtype")
def _randint(g: Graph, n: Node, *_: Any) -> Value:
    return g.random_integer(_key(g, n), g.size(n["low"] or 0), g.size(n["high"]), shape=n.shape)


@imports("randperm")
def _randperm(g: Graph, n: Node, _: Any) -> Value:
    return g.results("sort", g.random_uniform(_key(g, n), shape=n.shape, to=F64))[1]
