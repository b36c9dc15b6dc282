"""Batch normalization, which TensorFlow and PyTorch/XLA write as one op, by its definition."""

from __future__ import annotations

from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.nodes import Node
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect.ir import Value


def _others(n: Node, x: Value) -> list[int]:
    return [axis for axis in range(x.tensor.rank) if axis != n["feature_index"]]


def _per_feature(g: Broadcasting, n: Node, x: Value, vector: Value) -> Value:
    return g.placed(vector, [n["feature_index"]], x.tensor.shape)


def _reciprocal_deviation(g: Broadcasting, n: Node, variance: Value) -> Value:
    return g.rsqrt(g.add(variance, float(n["epsilon"].array)))


@importer("stablehlo.batch_norm_inference")
def _inference(t: Translator, n: Node, x: Value, *vectors: Value) -> Value:
    g = t.g
    scale, offset, mean, variance = (_per_feature(g, n, x, each) for each in vectors)
    return g.add(g.mul(g.sub(x, mean), g.mul(scale, _reciprocal_deviation(g, n, variance))), offset)


@importer("stablehlo.batch_norm_training")
def _training(t: Translator, n: Node, x: Value, scale: Value, offset: Value) -> list[Value]:
    g, mean = t.g, t.g.reduced(x, "mean", _others(n, x))
    centred = g.sub(x, _per_feature(g, n, x, mean))
    variance = g.reduced(g.mul(centred, centred), "mean", _others(n, x))
    return [_inference(t, n, x, scale, offset, mean, variance), mean, variance]


@importer("stablehlo.batch_norm_grad")
def _gradient(t: Translator, n: Node, x: Value, *operands: Value) -> list[Value]:
    """With y the normalized x: dx = scale / deviation * (dy - mean(dy) - y * mean(dy * y))."""
    g, axes, (*vectors, dy) = t.g, _others(n, x), operands
    scale, mean, variance = (_per_feature(g, n, x, each) for each in vectors)
    factor = _reciprocal_deviation(g, n, variance)
    along = g.mul(dy, y := g.mul(g.sub(x, mean), factor))
    shift, tilt = (_per_feature(g, n, x, g.reduced(each, "mean", axes)) for each in (dy, along))
    dx = g.mul(g.mul(scale, factor), g.sub(g.sub(dy, shift), g.mul(y, tilt)))
    return [dx, g.reduced(along, "sum", axes), g.reduced(dy, "sum", axes)]
