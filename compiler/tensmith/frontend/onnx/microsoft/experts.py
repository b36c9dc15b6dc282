"""A mixture of experts. Each token reads only the matrices of the experts that it is routed to."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, declares
from tensmith.frontend.source import Unsupported
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.views import moved, reshaped, resized

from .activations import activated, swish, widened
from .blocks import dequantized, unpacked

_ROUTING = {
    "k": 1,
    "normalize_routing_weights": 0,
    "use_sparse_mixer": 0,
    "activation_type": "relu",
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "swiglu_fusion": 0,
    "swiglu_limit": float,
    "swiglu_limit_after_activation": 0,
}
# From [tokens, k, 1, inputs] and each token's experts to [tokens, k, 1, outputs].
_Layer: TypeAlias = Callable[[Value, Value], Value]


def _linear(g: Graph, w: Value, bias: Value | None, x: Value, experts: Value) -> Value:
    y = g.matmul(x, moved(g, widened(g, g.gather(w, experts)), 2, 3))
    return g.add(y, g.unsqueeze(widened(g, g.gather(bias, experts)), axes=[2])) if bias else y


def _swiglu(g: Graph, n: Node, x: Value, linear: Value | None) -> Value:
    if linear is None:
        step, width = (2, 0) if n["swiglu_fusion"] < 2 else (1, x.tensor.shape[3] // 2)
        ends = [width or x.tensor.shape[3]], [x.tensor.shape[3]]
        x, linear = (
            g.slice(x, axes=[3], starts=[start], ends=end, steps=[step])
            for start, end in zip((0, width or 1), ends, strict=True)
        )
    if (limit := n["swiglu_limit"]) is not None:
        x, linear = g.min(x, limit), g.clamp(linear, -limit, limit)
    return g.mul(swish(g, x, n["activation_alpha"]), g.add(linear, n["activation_beta"]))


def _mixture(
    g: Graph,
    n: Node,
    x: Value,
    logits: Value,
    layers: tuple[_Layer, _Layer, _Layer | None],
    shares: Value | None = None,
) -> Value:
    if n["use_sparse_mixer"] or n["swiglu_limit_after_activation"]:
        raise Unsupported("use_sparse_mixer and swiglu_limit_after_activation are not supported")
    (up, down, side), (*batch, width) = layers, x.tensor.shape
    rows = g.shaped(widened(g, x), (sizes.product(batch), 1, 1, width))
    logits = g.shaped(widened(g, logits), (rows.tensor.shape[0], logits.tensor.shape[-1]))
    _, experts = g.results("top_k", logits, k=n["k"])
    weights = g.gather_elements(
        widened(g, shares) if shares else g.softmax(logits), experts, axis=1
    )
    if n["normalize_routing_weights"]:
        weights = g.div(weights, g.reduce(weights, kind="sum", axes=[1]))
    hidden, linear = up(rows, experts), side(rows, experts) if side else None
    if n["activation_type"] == "swiglu":
        hidden = _swiglu(g, n, hidden, linear)
    elif n["activation_type"] == "gelu":
        hidden = g.gelu(hidden, approximate="tanh")
    else:
        hidden = activated(g, hidden, n["activation_type"], "relu", "silu", "identity")
    if linear and n["activation_type"] != "swiglu":
        hidden = g.mul(hidden, linear)
    terms = g.mul(down(hidden, experts), g.unsqueeze(weights, axes=[2, 3]))
    return g.to(g.shaped(g.reduce(terms, kind="sum", axes=[1]), x.tensor.shape), x.tensor.element)


@declares("MoE", **_ROUTING)
def _moe(
    g: Graph,
    n: Node,
    x: Value,
    logits: Value,
    up: Value,
    up_bias: Value | None,
    down: Value,
    down_bias: Value | None = None,
    side: Value | None = None,
    side_bias: Value | None = None,
) -> Value:
    third = partial(_linear, g, side, side_bias) if side else None
    layers = partial(_linear, g, up, up_bias), partial(_linear, g, down, down_bias), third
    return _mixture(g, n, x, logits, layers)


def _values(g: Graph, data: Value, scales: Value, zeros: Value | None, bits: int) -> Value:
    """There is a scale for each row of each expert, or for each block of a row."""
    codes = unpacked(g, data, bits)
    if zeros:
        zeros = resized(g, unpacked(g, zeros, bits), -1, scales.tensor.shape[-1])
    (experts, rows, depth), blocks = codes.tensor.shape, (*scales.tensor.shape, 1)[2]
    shape = (experts, rows, blocks, 1)
    offsets = g.shaped(zeros, shape) if zeros else 1 << bits - 1
    in_blocks = reshaped(g, codes, 2, 3, blocks, depth // blocks)
    return g.shaped(dequantized(g, in_blocks, g.shaped(scales, shape), offsets), codes.tensor.shape)


@declares(
    "QMoE",
    **_ROUTING,
    **{f"fc{layer}_expert_weight_bits": int for layer in (1, 2, 3)},
    expert_weight_bits=4,
    block_size=int,
    accuracy_level=0,
    quant_type="int",
    weights_prepacked=-1,
)
def _quantized_moe(g: Graph, n: Node, x: Value, logits: Value, *given: Value | None) -> Value:
    """Each layer has weights, scales and a bias. Then come the zero points, and the shares."""
    if n["quant_type"] != "int" or n["weights_prepacked"] == 1 or any(given[13:]):
        raise CompileError("its weights must be integers, and not laid out for a GPU's kernel")
    given = (*given, *[None] * 13)

    def layer(at: int) -> _Layer | None:
        (data, scales, bias), zeros = given[3 * at : 3 * at + 3], given[9 + at]
        bits = n[f"fc{at + 1}_expert_weight_bits"] or n["expert_weight_bits"]
        if not (data and scales):
            return None
        return partial(_linear, g, _values(g, data, scales, zeros, bits), bias)

    if not ((up := layer(0)) and (down := layer(1))):
        raise CompileError("it needs the weights and the scales of two layers")
    return _mixture(g, n, x, logits, (up, down, layer(2)), given[12])
