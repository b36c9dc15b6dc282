"""Ops on 8-bit integers. Those that are no product dequantize, compute in f32 and quantize."""

from __future__ import annotations

from dataclasses import replace

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.encodings import Encoded
from tensmith.frontend.onnx.node import IMPORTERS, Node, Required, Results, declares
from tensmith.frontend.onnx.ops.encoded import takes_encoded
from tensmith.frontend.onnx.ops.reductions import along_rows
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F32
from tensmith_dialect.views import moved

from .activations import biased
from .layers import CONVOLUTION, WINDOW, channels_first, channels_last
from .norms import embed_layer_norm


def _values(n: Node, x: Value, scale: Value, zero: Value | None) -> Value:
    return n.standard("DequantizeLinear", x, scale, zero)[0]


def _integers(g: Graph, n: Node, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return n.standard("QuantizeLinear", y, scale, zero or g.scalar(0, like.tensor.element))[0]


@declares("QuantizeLinear", "DequantizeLinear", axis=1)
@takes_encoded
def _linear(
    g: Graph, n: Node, x: Value | Encoded, scale: Value, zero: Value | Encoded | None = None
) -> Results | None:
    """As ONNX's, for models whose opset lacks the types of 16 and 4 bits."""
    return IMPORTERS[n.op](g, n, x, scale, zero)


@declares("QLinearAdd", "QLinearMul")
def _binary(
    g: Graph,
    n: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    operands = _values(n, a, a_scale, a_zero), _values(n, b, b_scale, b_zero)
    return _integers(g, n, g.graph(n.op.removeprefix("QLinear").lower(), *operands), scale, zero, a)


@declares("QLinearSigmoid")
@declares("QLinearLeakyRelu", alpha=0.01)
@declares("QLinearGlobalAveragePool", channels_last=0)
@declares("QLinearReduceMean", axes=Required(list[int]), keepdims=Required(int))
@declares("QLinearSoftmax", axis=-1, opset=Required(int))
@declares(
    "QLinearAveragePool",
    **{**WINDOW, "kernel_shape": Required(list[int])},
    ceil_mode=0,
    count_include_pad=0,
    channels_last=0,
)
def _unary(
    g: Graph,
    n: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    op, attributes = n.op.removeprefix("QLinear"), dict(n.attributes)
    is_last = bool(attributes.pop("channels_last", 0))
    values = _values(n, channels_first(g, x, is_last), x_scale, x_zero)
    if op == "Softmax":
        y = along_rows(g, replace(n, op=op, version=n["opset"]), values)
    elif op == "ReduceMean":
        y = g.reduce(values, kind="mean", axes=n["axes"], keepdims=bool(n["keepdims"]))
    else:
        (y,) = n.standard(op, values, **attributes)
    return channels_last(g, _integers(g, n, y, scale, zero, x), is_last)


@declares("QLinearConcat", axis=Required(int))
def _concat(g: Graph, n: Node, scale: Value, zero: Value, *parts: Value) -> Value:
    if not parts or len(parts) % 3:
        raise CompileError("it needs each tensor with its scale and its zero point")
    values = (_values(n, *parts[at : at + 3]) for at in range(0, len(parts), 3))
    return g.concat(*(_integers(g, n, x, scale, zero, zero) for x in values), axis=n["axis"])


@declares("QLinearWhere")
def _where(g: Graph, n: Node, condition: Value, *operands: Value) -> Value:
    if len(operands) != 8:
        raise CompileError("it needs two tensors, and scales and zero points for them and its own")
    *sides, scale, zero = operands
    y = g.select(condition, _values(n, *sides[:3]), _values(n, *sides[3:]))
    return _integers(g, n, y, scale, zero, zero)


@declares("QLinearConv", **CONVOLUTION, channels_last=0)
def _conv(g: Graph, n: Node, x: Value, *others: Value | None) -> Value:
    x = channels_first(g, x, n["channels_last"])
    (y,) = n.standard("QLinearConv", x, *others, **n.pick(*CONVOLUTION))
    return channels_last(g, y, n["channels_last"])


@declares("QGemm", alpha=1.0, transA=0, transB=0)
def _gemm(
    g: Graph,
    n: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    if (a.tensor.rank, b.tensor.rank) != (2, 2):
        raise CompileError(f"it takes two matrices, not {a.type} and {b.type}")
    a, b = g.transpose(a) if n["transA"] else a, g.transpose(b) if n["transB"] else b
    sums = biased(g, n.standard("MatMulInteger", a, b, a_zero, b_zero)[0], c)
    y = g.mul(g.to(sums, F32), g.mul(g.mul(a_scale, n["alpha"]), b_scale))
    return _integers(g, n, y, scale, zero, a) if scale else y


@declares("MatMulIntegerToFloat")
def product_to_float(
    g: Graph,
    n: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    (sums,) = n.standard("MatMulInteger", a, b, a_zero, b_zero)
    y = g.mul(g.to(sums, F32), g.mul(g.to(a_scale, F32), g.to(b_scale, F32)))
    return g.to(biased(g, y, bias), a_scale.tensor.element)


@declares("DynamicQuantizeMatMul")
def _dynamic_matmul(
    g: Graph,
    n: Node,
    x: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    a, a_scale, a_zero = g.results("dynamic_quantize_linear", x)
    return g.to(
        product_to_float(g, n, a, b, a_scale, b_scale, a_zero, b_zero, bias), x.tensor.element
    )


_LSTM = {
    "activations": list[str],
    "activation_alpha": list[float],
    "activation_beta": list[float],
    "clip": float,
    "direction": "forward",
    "hidden_size": int,
    "input_forget": 0,
}


@declares("DynamicQuantizeLSTM", **_LSTM)
def _dynamic_lstm(
    g: Graph,
    n: Node,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
) -> list[Value]:
    """The weights are dequantized, and the activations are not rounded."""

    def weights(codes: Value, *parameters: Value) -> Value:
        """There is a scale for each direction, or for each of its columns."""
        scale, zero = (g.shaped(each, (*each.tensor.shape, 1, 1)[:3]) for each in parameters)
        return g.mul(g.sub(g.to(moved(g, codes, 1, 2), F32), g.to(zero, F32)), scale)

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return n.standard("LSTM", x, w, r, bias, lengths, h, c, peepholes, results=3, **n.pick(*_LSTM))


@declares("QEmbedLayerNormalization", epsilon=1e-12)
def _embed(
    g: Graph, n: Node, tokens: Value, segments: Value | None, *rest: Value | None
) -> list[Value]:
    if len(rest) != 16:
        raise CompileError("it needs three tables, a scale, a shift and a mask, and ten parameters")
    stored = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    words, places, kinds, scale, shift = (x and s and _values(n, x, s, z) for x, s, z in stored)
    if not (words and places and scale and shift):
        raise CompileError("only the segments and the mask can be left out")
    return embed_layer_norm(g, n, tokens, segments, words, places, kinds, scale, shift, rest[5])
