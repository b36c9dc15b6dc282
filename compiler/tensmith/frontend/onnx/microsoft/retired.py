"""Ops that ONNX had as experiments. ONNX Runtime still runs them, for early models."""

from __future__ import annotations

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, Required, declares
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value


@declares("ai.onnx.Affine", alpha=1.0, beta=0.0)
def _affine(g: Graph, n: Node, x: Value) -> Value:
    return g.add(g.mul(x, n["alpha"]), n["beta"])


@declares("ai.onnx.Scale", scale=1.0)
def _scale(g: Graph, n: Node, x: Value) -> Value:
    return g.mul(x, n["scale"])


@declares("ai.onnx.ImageScaler", scale=1.0, bias=Required(list[float]))
def _image_scaler(g: Graph, n: Node, x: Value) -> Value:
    bias = g.literal(np.array(n["bias"], x.tensor.element.dtype))
    return g.add(_scale(g, n, x), g.along(bias, 1, x.tensor.rank))


@declares(
    "ai.onnx.ScaledTanh", "ai.onnx.ParametricSoftplus", alpha=Required(float), beta=Required(float)
)
def _scaled_curve(g: Graph, n: Node, x: Value) -> Value:
    curve = g.tanh if n.op == "ScaledTanh" else g.softplus
    return g.mul(curve(g.mul(x, n["beta"])), n["alpha"])


@declares("ai.onnx.ThresholdedRelu", alpha=1.0)
def _thresholded_relu(g: Graph, n: Node, x: Value) -> list[Value]:
    return n.standard(n.op, x, **n.attributes)


@declares("ai.onnx.MeanVarianceNormalization", across_channels=0, normalize_variance=1)
def _mean_variance(g: Graph, n: Node, x: Value) -> Value:
    axes = [0, *range(1 if n["across_channels"] else 2, x.tensor.rank)]
    if n["normalize_variance"]:
        return n.standard(n.op, x, axes=axes)[0]
    return g.sub(x, g.reduce(x, kind="mean", axes=axes))


@declares("ai.onnx.Crop", border=Required(list[int]), scale=list[int])
def _crop(g: Graph, n: Node, x: Value) -> Value:
    """`scale` is the height and the width that remain."""
    if len(n["border"]) != 4 or x.tensor.rank != 4:
        raise CompileError("it takes images of rank 4, and four borders")
    (left, top, right, bottom), (_, _, height, width) = n["border"], x.tensor.shape
    if n["scale"]:
        bottom, right = height - top - n["scale"][0], width - left - n["scale"][1]
    return g.part(g.part(x, 2, top, height - bottom), 3, left, width - right)


@declares("ai.onnx.DynamicSlice")
def _dynamic_slice(
    g: Graph, n: Node, x: Value, starts: Value, ends: Value, axes: Value | None = None
) -> list[Value]:
    return n.standard("Slice", x, starts, ends, axes)
