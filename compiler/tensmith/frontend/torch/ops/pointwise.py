"""Ops on single elements. Their operands are first cast to the type that PyTorch computes in."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tensmith.frontend import formulas
from tensmith.frontend.graph import Graph
from tensmith.frontend.torch.node import IMPORTERS, Node, Operand, imports, typed
from tensmith_dialect.ir import Value
from tensmith_dialect.types import I1

_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 fmod log log1p maximum minimum mul
    neg reciprocal sigmoid silu sin sinh sqrt tan tanh
"""
_RENAMED = {
    "remainder": "mod",
    "max.other": "max",
    "min.other": "min",
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), "left_shift"),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), "right_shift"),
}


def _computing(formula: Callable[..., Value]) -> Callable[..., Value]:
    return lambda g, n, *operands: formula(g, *(typed(g, x, n.computed) for x in operands))


def _direct(name: str) -> Callable[..., Value]:
    return _computing(lambda g, *operands: g.graph(name, *operands))


IMPORTERS.update({name: _direct(name) for name in _SAME_NAME.split()})
IMPORTERS.update({name: _direct(ours) for name, ours in _RENAMED.items()})
IMPORTERS.update(
    relu=lambda g, n, x: g.relu(x),
    abs=lambda g, n, x: g.abs(x),
    rsqrt=_computing(lambda g, x: g.reciprocal(g.sqrt(x))),
    exp2=_computing(lambda g, x: g.pow(2, x)),
    log2=_computing(functools.partial(formulas.logarithm, base=2)),
    log10=_computing(functools.partial(formulas.logarithm, base=10)),
    fmax=_computing(functools.partial(formulas.skipping_nan, kind="max")),
    fmin=_computing(functools.partial(formulas.skipping_nan, kind="min")),
    floor_divide=_computing(formulas.floor_quotient),
    copysign=_computing(formulas.with_sign_of),
    hypot=_computing(formulas.hypotenuse),
    signbit=lambda g, n, x: formulas.has_sign_bit(g, x),
    gelu=lambda g, n, x: g.gelu(x, approximate=n["approximate"]),
    where=lambda g, n, flag, *sides: g.select(
        g.to(flag, I1), *(typed(g, x, n.element) for x in sides)
    ),
    complex=lambda g, n, real, imaginary: g.complex(real, imaginary),
)


@imports("_conj", "_conj_physical", "conj_physical")
def _conj(g: Graph, n: Node, x: Value) -> Value:
    return formulas.conjugate(g, x)


@imports("floor", "ceil", "trunc", "round.default")
def _rounded(g: Graph, n: Node, x: Value) -> Value:
    return g.graph(n.op, x) if x.tensor.element.is_float else x


@imports("round.decimals")
def _rounded_to_decimals(g: Graph, n: Node, x: Value) -> Value:
    x, power = g.widened(x), 10.0 ** abs(n["decimals"])
    there, back = (g.mul, g.div) if n["decimals"] >= 0 else (g.div, g.mul)
    return back(g.round(there(x, power)), power)


@imports("sign")
def _sign(g: Graph, n: Node, x: Value) -> Value:
    """That of NaN is 0."""
    above, below = (g.to(g.compare(x, 0, kind=kind), n.computed) for kind in ("gt", "lt"))
    return g.sub(above, below)


@imports("isnan", "isinf")
def _is_special(g: Graph, n: Node, x: Value) -> Value:
    is_inexact = x.tensor.element.is_float or x.tensor.element.is_complex
    return g.graph(n.op, x) if is_inexact else g.filled(False, n.type)


@imports("add", "sub")
def _sum(g: Graph, n: Node, a: Operand, b: Operand, *_: Operand) -> Value:
    left, right = (typed(g, x, n.computed) for x in (a, b))
    scaled = right if n["alpha"] == 1 else g.mul(right, typed(g, n["alpha"], n.computed))
    return g.graph(n.op, left, scaled)


@imports("div")
def _div(g: Graph, n: Node, *operands: Operand) -> Value:
    a, b = (typed(g, x, n.computed) for x in operands)
    if n["rounding_mode"] == "floor":
        return formulas.floor_quotient(g, a, b)
    quotient = g.div(a, b)
    return g.trunc(quotient) if n["rounding_mode"] and n.computed.is_float else quotient


@imports("pow")
def _pow(g: Graph, n: Node, base: Operand, exponent: Operand) -> Value:
    """PyTorch has these shortcuts too, and a norm or a GELU is recognized by them."""
    x = typed(g, base, n.computed)
    if exponent in (1, 2, 3, 0.5, -1, -2, -0.5) and isinstance(exponent, int | float):
        size = abs(exponent)
        power = g.sqrt(x) if size == 0.5 else functools.reduce(g.mul, [x] * int(size))
        return power if exponent > 0 else g.reciprocal(power)
    return g.pow(x, typed(g, exponent, n.computed))


@imports("eq", "ne", "lt", "le", "gt", "ge")
def _compare(g: Graph, n: Node, *operands: Operand) -> Value:
    return g.compare(*(typed(g, x, n.promoted(2)) for x in operands), kind=n.op)


@imports(*(f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "xor", "not")))
def _logic(g: Graph, n: Node, *operands: Operand) -> Value:
    return g.graph(n.op, *(typed(g, x, n.element) for x in operands))


@imports("clamp", "hardtanh")
def _clamp(g: Graph, n: Node, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x, *bounds = (typed(g, each, n.computed) for each in (x, low, high) if each is not None)
    return g.graph("max" if high is None else "min" if low is None else "clamp", x, *bounds)


@imports("leaky_relu")
@_computing
def _leaky_relu(g: Graph, x: Value, slope: Value) -> Value:
    return g.select(g.compare(x, 0, kind="gt"), x, g.mul(x, slope))


@imports("elu")
@_computing
def _elu(g: Graph, x: Value, alpha: Value, scale: Value, steepness: Value) -> Value:
    below = g.mul(g.expm1(g.mul(x, steepness)), g.mul(alpha, scale))
    return g.select(g.compare(x, 0, kind="gt"), g.mul(x, scale), below)


@imports("angle")
def _angle(g: Graph, n: Node, x: Value) -> Value:
    if x.tensor.element.is_complex:
        return formulas.angle(g, x)
    x = g.to(x, n.computed)
    return g.select(g.is_nan(x), x, g.mul(g.to(g.compare(x, 0, kind="lt"), n.computed), math.pi))


@imports("polar")
def _polar(g: Graph, n: Node, length: Value, angle: Value) -> Value:
    return g.complex(g.mul(length, g.cos(angle)), g.mul(length, g.sin(angle)))
