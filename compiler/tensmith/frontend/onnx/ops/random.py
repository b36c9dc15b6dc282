"""Ops that draw random numbers."""

from __future__ import annotations

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith.frontend.onnx.types import element_coded
from tensmith.frontend.search import count_below
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import F64, I1, DType, TensorType, float_for


def _drawn(g: Graph, n: Node, distribution: str, shape: Shape, element: DType) -> Value:
    stream = None if n["seed"] is None else int(np.float64(n["seed"]).view(np.uint64))
    return g.graph(f"random_{distribution}", g.random_key(stream), shape=shape, to=element)


@imports("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(g: Graph, n: Node, like: Value | None = None) -> Value:
    element = like.tensor.element if like and not n["dtype"] else element_coded(n["dtype"])
    shape = like.tensor.shape if like else tuple(n["shape"])
    if "Normal" in n.op:
        unit, scale, shift = _drawn(g, n, "normal", shape, element), n["scale"], n["mean"]
    else:
        unit, scale, shift = _drawn(g, n, "uniform", shape, element), n["high"] - n["low"], n["low"]
    if (scale, shift) == (1, 0):
        return unit
    return g.to(g.fma(g.to(unit, float_for(element)), scale, shift), element)


@imports("Bernoulli")
def _bernoulli(g: Graph, n: Node, p: Value) -> Value:
    wide = float_for(p.tensor.element)  # a narrow float cannot resolve a probability
    is_one = g.compare(_drawn(g, n, "uniform", p.tensor.shape, wide), g.to(p, wide), kind="lt")
    return g.to(is_one, element_coded(n["dtype"]) if n["dtype"] else p.tensor.element)


@imports("Multinomial")
def _multinomial(g: Graph, n: Node, logits: Value) -> Value:
    """Bisects the running sum of the weights. That is in f64, so that no class is lost in it."""
    if logits.tensor.rank != 2:
        raise CompileError(f"it takes a row of logits for each batch, not a {logits.type}")
    (batch, classes), wide = logits.tensor.shape, g.to(logits, float_for(logits.tensor.element))
    if not g.at_least(classes, 1, True):
        raise CompileError("it needs a class to draw")
    weights = g.exp(g.sub(wide, g.reduce(wide, kind="max", axes=[1])))
    sums = g.scan(g.to(weights, F64), kind="sum", axis=1)
    shape, last = (batch, n["sample_size"]), g.size(classes - 1)
    wanted = g.mul(_drawn(g, n, "uniform", shape, F64), g.part(sums, 1, classes - 1, classes))
    return g.to(g.min(count_below(g, sums, wanted, True), last), element_coded(n["dtype"]))


@imports("Dropout")
def _dropout(
    g: Graph, n: Node, x: Value, ratio: Value | None = None, training: Value | None = None
) -> list[Value]:
    shape, element = x.tensor.shape, x.tensor.element
    if not training or any(v in g.known and not g.numbers_in(v)[0] for v in (training, ratio) if v):
        mask = TensorType(shape, I1 if n.version >= 10 else element)
        return [x, g.filled(1, mask)] if n.wants(1) else [x]
    wide = float_for(element)
    share = g.to(g.shaped(ratio, ()), wide) if ratio else g.scalar(0.5, wide)
    share = g.select(g.shaped(training, ()), share, 0)
    is_kept = g.compare(_drawn(g, n, "uniform", shape, wide), share, kind="ge")
    factor = g.select(is_kept, g.div(1, g.sub(1, share)), 0)
    return [g.to(g.mul(g.to(x, wide), factor), element), is_kept]
