"""Ops on single elements."""

from __future__ import annotations

import functools
import math
from typing import Any

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import IMPORTERS, Node, imports
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F64, I1, I64, TensorType

_SAME_NAME = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Exp Expm1 Floor Log Log1p Mul Neg
    Not Or Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Sub Tan Tanh Xor
"""
# The ops that are one graph op: its name, and its attributes.
_DIRECT: dict[str, tuple[str, dict[str, Any]]] = {
    **{op: (op.lower(), {}) for op in _SAME_NAME.split()},
    **{f"Bitwise{op}": (op.lower(), {}) for op in ("And", "Not", "Or", "Xor")},
    "IsNaN": ("is_nan", {}),
    "Where": ("select", {}),
    "Equal": ("compare", {"kind": "eq"}),
    "Greater": ("compare", {"kind": "gt"}),
    "GreaterOrEqual": ("compare", {"kind": "ge"}),
    "Less": ("compare", {"kind": "lt"}),
    "LessOrEqual": ("compare", {"kind": "le"}),
}


@imports(*_DIRECT)
def _direct(g: Graph, n: Node, *inputs: Value) -> Value:
    name, attributes = _DIRECT[n.op]
    return g.graph(name, *inputs, **attributes)


IMPORTERS.update(
    Identity=lambda g, n, x: x,
    Gelu=lambda g, n, x: g.gelu(x, **n.pick("approximate")),
    Mod=lambda g, n, a, b: g.mod(a, b, **n.pick("fmod")),
    Max=lambda g, n, *inputs: functools.reduce(g.max, inputs),
    Min=lambda g, n, *inputs: functools.reduce(g.min, inputs),
    Sum=lambda g, n, *inputs: functools.reduce(g.add, inputs),
    Mean=lambda g, n, *inputs: g.div(functools.reduce(g.add, inputs), len(inputs)),
    Swish=lambda g, n, x: g.silu(x) if n["alpha"] == 1 else None,
)


@imports("Erf")
def _erf(g: Graph, n: Node, x: Value) -> Value:
    element = x.tensor.element
    return g.erf(x) if element.is_float else g.to(g.erf(g.to(x, F64)), element)


@imports("BitShift")
def _bit_shift(g: Graph, n: Node, a: Value, b: Value) -> Value:
    if n["direction"] not in ("LEFT", "RIGHT"):
        raise CompileError("its direction must be LEFT or RIGHT")
    return g.graph(f"{n['direction'].lower()}_shift", a, b)


@imports("Pow")
def _pow(g: Graph, n: Node, base: Value, exponent: Value) -> Value:
    element, other = base.tensor.element, exponent.tensor.element
    known = g.known.get(exponent)
    is_number = known is not None and known.size == 1 and known.ndim <= base.tensor.rank
    if is_number and (power := g.known[exponent].item()) in (1, 2, 3):
        return functools.reduce(g.mul, [base] * int(power))  # well inside pow's bound
    if element is other:
        return g.pow(base, exponent)
    common = F64 if element.is_float or other.is_float else I64
    return g.to(g.pow(g.to(base, common), g.to(exponent, common)), element)


@imports("Clip")
def _clip(
    g: Graph, n: Node, x: Value, low: Value | None = None, high: Value | None = None
) -> Value:
    if n.version < 11:
        return g.clamp(x, n["min"], n["max"])
    if low and high:
        return g.clamp(x, g.shaped(low, ()), g.shaped(high, ()))
    return g.max(x, g.shaped(low, ())) if low else g.min(x, g.shaped(high, ())) if high else x


@imports("IsInf")
def _is_inf(g: Graph, n: Node, x: Value) -> Value:
    if n["detect_negative"] and n["detect_positive"]:
        return g.is_inf(x)
    if n["detect_negative"] or n["detect_positive"]:
        return g.compare(x, math.inf if n["detect_positive"] else -math.inf, kind="eq")
    return g.filled(False, TensorType(x.tensor.shape, I1))
