"""Linear quantization, and products of quantized tensors."""

from __future__ import annotations

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import IMPORTERS, Node, imports
from tensmith.frontend.onnx.types import element_coded
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F32, F64

from .windows import sliding

IMPORTERS.update(
    DynamicQuantizeLinear=lambda g, n, x: g.results("dynamic_quantize_linear", x),
    MatMulInteger=lambda g, n, *inputs: g.matmul_integer(*_with_zero_points(g, *inputs)),
    ConvInteger=lambda g, n, *inputs: g.conv_integer(
        *_with_zero_points(g, *inputs), **sliding(n, "group")
    ),
)


def _with_zero_points(
    g: Graph, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> list[Value]:
    if b_zero:
        return [a, b, a_zero or g.scalar(0, a.tensor.element), b_zero]
    return [a, b, a_zero] if a_zero else [a, b]


@imports("QuantizeLinear", "DequantizeLinear")
def _linear(g: Graph, n: Node, x: Value, *given: Value | None) -> Value:
    name = "quantize_linear" if n.op == "QuantizeLinear" else "dequantize_linear"
    types = {key: element_coded(n[key]) for key in ("output_dtype", "precision") if n[key]}
    # Exporters write one scale for the whole tensor as a vector too.
    whole = not n["block_size"] and given[0] and given[0].tensor.count == 1
    operands = (g.shaped(each, ()) if whole else each for each in given if each)
    return g.graph(name, x, *operands, **n.pick("axis", "block_size"), **types)


def _requantized(g: Graph, sums: Value, factor: Value, scale: Value, zero: Value) -> Value:
    multiplier = g.div(factor, scale)
    wide = F64 if multiplier.tensor.element is F64 else F32
    steps = g.round(g.mul(g.to(sums, wide), g.to(multiplier, wide)))
    return g.to(g.add(steps, g.to(zero, wide)), zero.tensor.element)


@imports("QLinearMatMul")
def _q_linear_matmul(g: Graph, n: Node, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, *output = inputs
    by_row = g.along(a_scale, 0, 2) if a_scale.tensor.rank == 1 < a.tensor.rank else a_scale
    return _requantized(g, g.matmul_integer(a, b, a_zero, b_zero), g.mul(by_row, b_scale), *output)


@imports("QLinearConv")
def _q_linear_conv(g: Graph, n: Node, *inputs: Value) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = g.conv_integer(x, w, x_zero, w_zero, **sliding(n, "group"))
    for vector in filter(None, bias):
        sums = g.add(sums, g.along(vector, 1, x.tensor.rank))
    factor = g.mul(x_scale, g.along(w_scale, 1, x.tensor.rank))
    return _requantized(g, sums, factor, y_scale, y_zero)
