"""Products and convolutions, with their transposes, scales and activations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, Required, declares
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.views import moved

WINDOW = {"auto_pad": "NOTSET", "kernel_shape": list[int], "pads": list[int], "strides": list[int]}
CONVOLUTION = {**WINDOW, "dilations": list[int], "group": 1}
# The activations that a product may take over, and their attributes in order.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}


def channels_first(g: Graph, x: Value, is_last: bool = True) -> Value:
    return moved(g, x, -1, 1) if is_last else x


def channels_last(g: Graph, x: Value, is_last: bool = True) -> Value:
    return moved(g, x, 1, -1) if is_last else x


def _activated(g: Graph, n: Node, x: Value, numbers: Sequence[Any]) -> Value:
    if not (name := n["activation"]):
        return x
    if name == "Clip" and len(numbers) == 2:
        return g.clamp(x, *numbers)
    if name not in _ACTIVATIONS:
        raise CompileError(f"it has no activation '{name}' with the parameters {list(numbers)}")
    return n.standard(name, x, **dict(zip(_ACTIVATIONS[name], numbers, strict=False)))[0]


@declares(
    "FusedMatMul", "TransposeMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0
)
def _fused_matmul(g: Graph, n: Node, a: Value, b: Value) -> Value:
    def turned(x: Value, side: str) -> Value:
        x = moved(g, x, 0, -2) if n[f"transBatch{side}"] and x.tensor.rank > 2 else x
        return moved(g, x, -1, -2) if n[f"trans{side}"] and x.tensor.rank > 1 else x

    y = g.matmul(turned(a, "A"), turned(b, "B"))
    return y if n["alpha"] == 1 else g.mul(y, n["alpha"])


_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}
_PARAMETERS = dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma"), float)


@declares("FusedGemm", **_GEMM, **_PARAMETERS, activation="")
def _fused_gemm(g: Graph, n: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    (y,) = n.standard("Gemm", a, b, c, **n.pick(*_GEMM))
    names = _ACTIVATIONS.get(n["activation"], ())
    return _activated(g, n, y, [n[f"activation_{name}"] for name in names])


@declares("FusedConv", "NhwcFusedConv", **CONVOLUTION, activation="", activation_params=list[float])
def _fused_conv(
    g: Graph, n: Node, x: Value, w: Value, bias: Value | None = None, skip: Value | None = None
) -> Value:
    is_last = n.op != "FusedConv"
    (y,) = n.standard("Conv", channels_first(g, x, is_last), w, bias, **n.pick(*CONVOLUTION))
    y = g.add(y, channels_first(g, skip, is_last)) if skip else y
    return channels_last(g, _activated(g, n, y, n["activation_params"] or ()), is_last)


@declares("NhwcConv", **CONVOLUTION)
def _nhwc_conv(g: Graph, n: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    """Its filters have their channels last too."""
    return _fused_conv(g, n, x, channels_first(g, w), bias)


_POOL = {**WINDOW, "kernel_shape": Required(list[int]), "dilations": list[int], "ceil_mode": 0}


@declares("NhwcMaxPool", **_POOL)
def _nhwc_max_pool(g: Graph, n: Node, x: Value) -> Value:
    return channels_last(g, n.standard("MaxPool", channels_first(g, x), **n.pick(*_POOL))[0])
