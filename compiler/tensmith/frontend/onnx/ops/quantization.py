"""Linear quantization, and products of quantized tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.encodings import Encoded, decoded, encoded, encoding_of
from tensmith.frontend.onnx.node import IMPORTERS, Node, imports
from tensmith.frontend.onnx.types import ENCODING_OF_CODE, Encoding, element_coded
from tensmith.frontend.source import Unsupported
from tensmith_dialect.attributes import Dense
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.products.linear_quantization import spread
from tensmith_dialect.types import F32, I8, QUANTIZED, UI8, TensorType, float_for

from .encoded import takes_encoded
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
        return [a, b, a_zero or g.scalar(0, a.tensor.element), _shown_alike(g, b_zero)]
    return [a, b, a_zero] if a_zero else [a, b]


def _shown_alike(g: Graph, zero: Value) -> Value:
    """Stored zero points that are all the same become a literal, so that a product can see it."""
    if zero.op and zero.op.name == "graph.parameter" and zero.tensor.rank == 1:
        numbers = np.unique(g.weights[zero.op["name"]])
        if len(numbers) == 1:
            return g.graph("constant", value=Dense(zero.tensor, numbers.tobytes()))
    return zero


def _parameters(g: Graph, n: Node, *given: Value | Encoded | None) -> list[Value]:
    """The scale and the zero point. Exporters write one for the whole tensor as a vector too."""
    found = [decoded(g, each) for each in given if each]
    found[1:] = (_shown_alike(g, zero) for zero in found[1:])
    whole = not n["block_size"] and found[0].tensor.count == 1
    return [g.shaped(each, ()) for each in found] if whole else found


def _spread(g: Graph, n: Node, x: Value, parameters: Sequence[Value]) -> list[Value]:
    """For the small floats, which the dialect's ops lack. One of those still checks the shapes."""
    shape, axis, block = x.tensor.shape, n["axis"], n["block_size"] or 0
    for each in parameters:
        g.quantize_linear(x, each, axis=axis, block_size=block)
    return [spread(g, each, shape, axis, block) for each in parameters]


def _check_zero(zero: Value | Encoded | None, encoding: Encoding | None) -> None:
    if zero and encoding_of(zero) != encoding:
        raise CompileError("its zero point must have the type of the quantized tensor")


@imports("QuantizeLinear")
@takes_encoded
def _quantize(
    g: Graph,
    n: Node,
    x: Value | Encoded,
    scale: Value | Encoded,
    zero: Value | Encoded | None = None,
) -> Value | Encoded:
    x, code, parameters = decoded(g, x), n["output_dtype"], _parameters(g, n, scale, zero)
    encoding = ENCODING_OF_CODE.get(code) if code else encoding_of(zero)
    _check_zero(zero, encoding)
    precision = element_coded(n["precision"]) if n["precision"] else None
    stated = {**n.pick("axis", "block_size"), "precision": precision}
    if encoding is None:
        element = element_coded(code) if code else None
        return g.quantize_linear(x, *parameters, output_dtype=element, **stated)
    if encoding.kind != "float":
        byte = I8 if encoding.kind == "signed" else UI8
        steps = g.quantize_linear(x, *parameters, output_dtype=byte, **stated)
        return encoded(g, g.clamp(steps, *encoding.limits), encoding)
    divisor, *offset = _spread(g, n, x, parameters)
    precision = precision or divisor.tensor.element
    steps = g.div(g.to(x, precision), g.to(divisor, precision))
    if offset and encoding.bits < 8:  # an 8-bit float's has to be 0
        steps = g.add(g.to(steps, F32), *offset)
    return encoded(g, steps, encoding, n["saturate"] != 0)


@imports("DequantizeLinear")
@takes_encoded
def _dequantize(
    g: Graph,
    n: Node,
    x: Value | Encoded,
    scale: Value | Encoded,
    zero: Value | Encoded | None = None,
) -> Value:
    _check_zero(zero, encoding := encoding_of(x))
    x, parameters = decoded(g, x), _parameters(g, n, scale, zero)
    if encoding and encoding.bits < 8:  # as the codes are, so that no product stores the floats
        parameters = [*map(g.materialize, parameters)]
    element = element_coded(n["output_dtype"]) if n["output_dtype"] else None
    if encoding is None or encoding.kind != "float":
        return g.dequantize_linear(
            x, *parameters, output_dtype=element, **n.pick("axis", "block_size")
        )
    factor, *offset = _spread(g, n, x, parameters)
    product = g.mul(g.sub(x, *offset) if offset else x, g.to(factor, F32))
    return g.to(product, element or factor.tensor.element)


@imports("DequantizePacked")
def _dequantize_packed(g: Graph, n: Node, x: Value) -> Value:
    known = {f"gguf:{name}": element for name, element in QUANTIZED.items()}
    if n["format"] not in known:
        raise Unsupported(f"of its formats, only {', '.join(known)} are supported")
    type = TensorType(tuple(n["shape"]), known[n["format"]])
    if not type.rank or type.shape[-1] % type.element.block:
        raise CompileError(f"its rows must be whole blocks of {type.element.block}")
    blocks, to = g.shaped(x, type.stored.shape), element_coded(n["output_dtype"])
    return g.dequantize(blocks, format=n["format"].removeprefix("gguf:"), to=to)


def _requantized(g: Graph, sums: Value, factor: Value, scale: Value, zero: Value) -> Value:
    multiplier = g.div(factor, scale)
    wide = float_for(multiplier.tensor.element)
    steps = g.round(g.mul(g.to(sums, wide), g.to(multiplier, wide)))
    return g.to(g.add(steps, g.to(zero, wide)), zero.tensor.element)


@imports("QLinearMatMul")
def _q_linear_matmul(g: Graph, n: Node, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, *output = inputs
    by_row = g.along(a_scale, 0, 2) if a_scale.tensor.rank == 1 < a.tensor.rank else a_scale
    sums = g.matmul_integer(*_with_zero_points(g, a, b, a_zero, b_zero))
    return _requantized(g, sums, g.mul(by_row, b_scale), *output)


@imports("QLinearConv")
def _q_linear_conv(g: Graph, n: Node, *inputs: Value) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = g.conv_integer(*_with_zero_points(g, x, w, x_zero, w_zero), **sliding(n, "group"))
    for vector in filter(None, bias):
        sums = g.add(sums, g.along(vector, 1, x.tensor.rank))
    factor = g.mul(x_scale, g.along(w_scale, 1, x.tensor.rank))
    return _requantized(g, sums, factor, y_scale, y_zero)
