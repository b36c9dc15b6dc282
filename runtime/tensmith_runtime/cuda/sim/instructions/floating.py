"""Floating-point arithmetic, rounded to nearest.

f16 and bf16 compute in f32, which has more than twice their precision, so rounding again does no
harm. An approximate instruction gives the rounded true value, which is within its error bound.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.batch import Step
from tensmith_runtime.cuda.sim.decoder import Decoder, Family
from tensmith_runtime.cuda.sim.rounding import (
    fma32,
    fma64,
    fma_to_odd,
    narrow,
    widen,
    without_payload,
)
from tensmith_runtime.cuda.sim.types import HALVES, TYPES, Type, unsigned

from .packed import by_halves

_SCALARS = ("f32", "f64")
_APPROXIMATE: dict[str, Callable[[Array], Array]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def flushed(x: Array, type: Type) -> Array:
    """`x` holds values of `type`, perhaps widened."""
    smallest = {"f16": 2.0**-14, "f64": 2.0**-1022}.get(type.name, 2.0**-126)
    return np.where(np.abs(x) < smallest, x * 0, x)


def saturated(x: Array) -> Array:
    return np.where(x > 0, np.minimum(x, 1), 0)


def _compute(
    d: Decoder, function: Callable[..., Array], type: Type, arity: int, may_saturate: bool = False
) -> Step:
    part, flushes, saturates = type.part or type, d.flag("ftz"), may_saturate and d.flag("sat")

    def adapted(*operands: Array) -> Array:
        values = [widen(x, part) for x in operands]
        exact = function(*(flushed(x, part) if flushes else x for x in values))
        result = narrow(saturated(exact) if saturates else exact, part)
        return narrow(flushed(widen(result, part), part), part) if flushes else result

    is_plain = part.name in _SCALARS and not flushes and not saturates
    chosen = function if is_plain else adapted
    whole = by_halves(lambda *operands: without_payload(chosen(*operands), part), type)
    return d.compute(whole, type, *[type] * arity)


def _mixed(d: Decoder, function: Callable[..., Array], type: Type, arity: int) -> Step | None:
    """From sm_100 on, an f32 sum or FMA may take all but its last operand as f16 or bf16."""
    if type.name != "f32" or d.opcode == "mul" or not (name := d.option("f16", "bf16")):
        return None
    half, saturates = TYPES[name], d.flag("sat")

    def adapted(*operands: Array) -> Array:
        result = function(*(widen(x, half) for x in operands[:-1]), operands[-1])
        return saturated(result) if saturates else result

    return d.compute(adapted, type, *[half] * (arity - 1), type)


def _basic(d: Decoder) -> Step:
    d.flag("rn")
    function = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[d.opcode]
    type = d.type(*_SCALARS, *HALVES, "f32x2")
    return _mixed(d, function, type, 2) or _compute(d, function, type, 2, may_saturate=True)


def _fma(d: Decoder) -> Step:
    d.choice("rn")
    type = d.type(*_SCALARS, *HALVES, "f32x2")
    function = {"f32": fma32, "f64": fma64}.get((type.part or type).name, fma_to_odd)
    return _mixed(d, function, type, 3) or _compute(d, function, type, 3, may_saturate=True)


def _divide(d: Decoder) -> Step:
    is_exact = d.choice("rn", "approx", "full") == "rn"
    return _compute(d, np.divide, d.type(*_SCALARS) if is_exact else d.type("f32"), 2)


def _root(d: Decoder) -> Step:
    d.choice("rn", "approx")
    return _compute(d, np.sqrt if d.opcode == "sqrt" else np.reciprocal, d.type(*_SCALARS), 1)


def _approximate(d: Decoder) -> Step:
    d.choice("approx")
    others = {"rsqrt": ("f64",), "ex2": HALVES, "tanh": HALVES}.get(d.opcode, ())
    function, type = _APPROXIMATE[d.opcode], d.type("f32", *others)
    return _compute(d, lambda x: function(x.astype(np.float64)).astype(x.dtype), type, 1)


def _sign(d: Decoder) -> Step:
    return _compute(d, np.abs if d.opcode == "abs" else np.negative, d.type(*_SCALARS, *HALVES), 1)


def _copy_sign(d: Decoder) -> Step:
    type = d.type(*_SCALARS)
    return d.compute(lambda sign, x: np.copysign(x, sign), type, type, type)


def _extreme(d: Decoder) -> Step:
    """-0 is less than +0. A NaN loses to a number, unless `.NaN` is given."""
    type, is_min = d.type(*_SCALARS, *HALVES), d.opcode == "min"
    keeps_nan = type.name != "f64" and d.flag("NaN")

    def pick(a: Array, b: Array) -> Array:
        bits = unsigned(8 * a.itemsize)
        tie = (np.bitwise_or if is_min else np.bitwise_and)(a.view(bits), b.view(bits))
        takes_a = (a < b if is_min else a > b) | np.isnan(a if keeps_nan else b)
        return np.where(a == b, tie.view(a.dtype), np.where(takes_a, a, b))

    arity = len(d.operands(3, 4) if type.name == "f32" else d.operands(3)) - 1
    return _compute(d, lambda *operands: reduce(pick, operands), type, arity)


FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("add", "sub", "mul"), _basic),
    **dict.fromkeys(("fma", "mad"), _fma),
    **dict.fromkeys(("sqrt", "rcp"), _root),
    **dict.fromkeys(_APPROXIMATE, _approximate),
    **dict.fromkeys(("abs", "neg"), _sign),
    **dict.fromkeys(("min", "max"), _extreme),
    "div": _divide,
    "copysign": _copy_sign,
}
