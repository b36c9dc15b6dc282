"""Activations, alone or with the additions and products beside them."""

from __future__ import annotations

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, declares
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value


def biased(g: Graph, x: Value, bias: Value | None) -> Value:
    return g.add(x, g.to(bias, x.tensor.element)) if bias else x


def swish(g: Graph, x: Value, alpha: float) -> Value:
    return g.silu(x) if alpha == 1 else g.mul(x, g.sigmoid(g.mul(x, alpha)))


def activated(g: Graph, x: Value, name: str, *allowed: str) -> Value:
    """By an activation that an attribute names."""
    if name not in allowed:
        raise CompileError(f"its activation must be one of {', '.join(allowed)}, not '{name}'")
    if name == "gelu":
        return g.gelu(x, approximate="tanh")
    return x if name == "identity" else g.graph("silu" if name == "swish" else name, x)


@declares("Gelu")
def _gelu(g: Graph, n: Node, x: Value) -> Value:
    return g.gelu(x)


@declares("BiasGelu")
def _bias_gelu(g: Graph, n: Node, x: Value, bias: Value) -> Value:
    return g.gelu(g.add(x, bias))


@declares("FastGelu")
def _fast_gelu(g: Graph, n: Node, x: Value, bias: Value | None = None) -> Value:
    return g.gelu(biased(g, x, bias), approximate="tanh")


@declares("GemmFastGelu")
def _gemm_fast_gelu(g: Graph, n: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    return _fast_gelu(g, n, g.matmul(x, w), bias)


@declares("QuickGelu", alpha=1.702)
def _quick_gelu(g: Graph, n: Node, x: Value) -> Value:
    return swish(g, x, n["alpha"])


@declares("BiasSplitGelu")
def _bias_split_gelu(g: Graph, n: Node, x: Value, bias: Value) -> Value:
    if g.number(x.tensor.shape[-1]) % 2:
        raise CompileError(f"it halves the last axis, which is odd in a {x.type}")
    linear, gate = g.results("split", g.add(x, bias), axis=-1, num_outputs=2)
    return g.mul(linear, g.gelu(gate))


@declares("BiasAdd")
def _bias_add(g: Graph, n: Node, x: Value, bias: Value, skip: Value) -> Value:
    return g.add(g.add(x, bias), skip)


@declares("GatedAdd")
def _gated_add(g: Graph, n: Node, x: Value, y: Value, gate: Value) -> Value:
    return g.add(x, g.mul(y, gate))
