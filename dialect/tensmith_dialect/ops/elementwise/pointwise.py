"""Ops that compute each element from the same element of their broadcast operands.

An op with a `formula` needs nothing else to be compiled: the formula is traced with the code
generator's scalars, and `m` offers every other pointwise op by name.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensmith_dialect.attributes import BOOL, ELEMENT, SIZE, choice
from tensmith_dialect.backward import ZERO
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import BadIndex, CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import ErrorModel, Probe, Promise, by_choice
from tensmith_dialect.ops import arithmetic
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.site import Site
from tensmith_dialect.types import (
    BITS,
    COMPLEX,
    ELEMENTS,
    F32,
    FLOATS,
    I1,
    I8,
    I16,
    I32,
    I64,
    INTEGRAL,
    NARROW,
    NUMBERS,
    ORDERED,
    UI8,
    Array,
    DType,
    Kind,
    TensorType,
)

from . import slopes as slope
from .complex import EXACT, pointwise_op
from .slopes import slopes

EXP_ULPS = RSQRT_ULPS = 2
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _op(
    name: str,
    operands: str,
    kinds: tuple[Kind, ...],
    summary: str,
    compute: Callable[..., Any],
    ulps: float,
    *,
    result: DType | None = None,
    complex_ulps: float = 0,
    aliases: str = "",
    **more: Any,
) -> Definition:
    """Declares a pointwise op. Where `ulps` is not 0, `compute` gets floats as float64. With
    `complex_ulps`, of the result's magnitude, it also takes complex numbers, inexactly."""
    promises = more.pop("promises", [_within(ulps)])
    if result is I1 or "float" not in kinds:
        more["derivative"] = ZERO
    if complex_ulps:
        kinds += COMPLEX
        promises += [Promise("parts", "none", complex_ulps, f"{name}.complex", when=_on_complex)]

    def infer(site: Site) -> TensorType:
        element = site.element(site.tensors, kinds)
        if element.is_complex and site.attributes.get("kind", "eq") not in ("eq", "ne"):
            raise CompileError("complex numbers have no order: compare their abs or their parts")
        element = element.part if name == "abs" else element
        return TensorType(site.broadcast(*(t.shape for t in site.tensors)), result or element)

    def reference(op: Concrete, *arrays: Array) -> Array:
        if (ulps and op.element.is_float) or np.iscomplexobj(arrays[0]):
            arrays = tuple(map(widen, arrays))
        return convert(compute(*arrays, **op.attributes), op.element)

    more |= {"promises": promises, "aliases": tuple(f"graph.{each}" for each in aliases.split())}
    return pointwise_op(name, summary, operands, infer, reference, **more)


def _within(ulps: float, operation: str = "", **selecting: Any) -> Promise:
    return Promise("polynomial" if ulps else "map", "none", ulps, operation, **selecting)


def _on_complex(op: Op) -> bool:
    return op.operands[0].tensor.element.is_complex


def _on_integers(operation: str) -> Promise:
    return _within(0, operation, when=lambda op: op.result.tensor.element.is_integer)


def _gelu_bound(e: ErrorModel) -> Array:
    """It magnifies the rounding of its argument."""
    x = np.minimum(np.maximum(-e.inputs[0], 0), 40)
    return e.in_ulps(x * x + x**3 / 4)


def _function(
    name: str, summary: str, compute: Callable[..., Any], ulps: float, **more: Any
) -> Definition:
    if "slope" in more:
        more["derivative"] = slopes(more.pop("slope"))
    return _op(name, "x", FLOATS, summary, compute, ulps, **more)


def _fold(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _whole(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: x if x.dtype.kind in "iu" else function(x)


def _clamp(x: Array, low: Array, high: Array | None = None) -> Array:
    x = arithmetic.maximum(x, low)
    return x if high is None else arithmetic.minimum(x, high)


def _mod(a: Array, b: Array, fmod: bool) -> Array:
    rest = arithmetic.remainder(a, b)
    return rest if fmod else np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _mod_formula(m: Any, a: Any, b: Any, fmod: bool) -> Any:
    rest = m.rem(a, b)
    return rest if fmod else m.select(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _infer_select(site: Site) -> TensorType:
    condition, *values = site.tensors
    if condition.element is not I1:
        raise CompileError(f"its condition must be i1, not {condition.element}")
    return TensorType(site.broadcast(*(t.shape for t in site.tensors)), site.element(values))


def _infer_cast(site: Site) -> TensorType:
    result = TensorType(site.tensors[0].shape, site["to"])
    if site.tensors[0].element.is_complex and not result.element.is_complex:
        raise CompileError("it would drop the imaginary part: take graph.real or graph.abs first")
    for type in (site.tensors[0], result):
        site.element([type], ORDERED + COMPLEX)
    return result


# For each accumulator, the narrower types that a product may read its operands in.
_FACTORS = {F32: NARROW, I32: (I8, UI8, I16)}


def narrow_source(value: Value) -> Value | None:
    """What this f32 or i32 value is a cast of, if that is a narrower number of its kind."""
    op = value.op
    if op is None or op.name != "graph.cast":
        return None
    return op.operands[0] if op.operands[0].tensor.element in _FACTORS.get(op["to"], ()) else None


def _infer_bitcast(site: Site) -> TensorType:
    source = site.element(site.tensors, NUMBERS)
    result = TensorType(site.tensors[0].shape, site["to"])
    if site.element([result], NUMBERS).bits != source.bits:
        raise CompileError(f"{source} and {result.element} differ in width")
    return result


def _infer_check_index(site: Site) -> TensorType:
    site.element(site.tensors, INTEGRAL)
    site.at_least(site["span"], 0, "a span cannot be negative")
    return TensorType(site.tensors[0].shape, I64)


def out_of_range(size: object, span: object) -> str:
    of = "" if span == 1 else f"{span} elements of "
    return f"is out of range for {of}an axis of size {size}"


def checked_index(index: Array, size: int, span: int = 1) -> Array:
    bad = (index < -size) | (index > size - span) | ((index < 0) & (index > -span))
    if bad.any():
        raise BadIndex(f"index {index[bad].flat[0]} {out_of_range(size, span)}")
    wide = index.astype(np.int64)
    return np.where(wide < 0, wide + size, wide)


_TO_EACH = [Probe(["M N"], {"to": element}) for element in ELEMENTS.values()]

# fmt: off
OPS = (
    _op("add", "a b", NUMBERS + COMPLEX, "a + b. Integers wrap.", np.add, 0,
        derivative=slopes(1, 1)),
    _op("sub", "a b", NUMBERS + COMPLEX, "a - b.", np.subtract, 0, aliases="subtract",
        derivative=slopes(1, -1)),
    _op("mul", "a b", NUMBERS, "a * b.", np.multiply, 0, complex_ulps=3, aliases="multiply",
        derivative=slopes(lambda m, y, a, b: b, lambda m, y, a, b: a)),
    _op("mul_no_nan", "a b", FLOATS, "a * b, but 0 if either is 0, though the other be NaN or "
        "infinite.", lambda a, b: np.where((a == 0) | (b == 0), np.zeros_like(a), a * b), 0,
        formula=lambda m, a, b: m.select(a.eq(0) | b.eq(0), a.like(0), a * b),
        derivative=slope.of_mul_no_nan),
    _op("div", "a b", NUMBERS, "a / b. Integer division truncates, and x / 0 is 0.",
        arithmetic.divide, 0, complex_ulps=6, aliases="divide",
        promises=[_within(0, "div.true"), _on_integers("div.truncating")],
        derivative=slopes(lambda m, y, a, b: 1 / b, lambda m, y, a, b: -y / b)),
    _op("rem", "a b", NUMBERS, "The exact remainder, with the sign of a. Integer x rem 0 is 0.",
        arithmetic.remainder, 0, aliases="fmod", derivative=slopes(1, slope.of_divisor)),
    _op("mod", "a b", NUMBERS, "The remainder with the sign of b, or of a under `fmod`.", _mod, 0,
        attributes={"fmod": BOOL.optional(False)}, formula=_mod_formula,
        promises=[*EXACT, _within(0, "rem", attributes={"fmod": True})]),
    _op("fma", "a b c", NUMBERS, "a * b + c, rounded once.", arithmetic.fma, 0,
        derivative=slopes(lambda m, y, a, b, c: b, lambda m, y, a, b, c: a, 1)),
    _op("neg", "x", NUMBERS + COMPLEX, "-x.", np.negative, 0, aliases="negative",
        derivative=slopes(-1)),
    _op("abs", "x", NUMBERS, "The magnitude. The least integer stays itself.", np.abs, 0,
        complex_ulps=2, derivative=slope.of_abs),
    _op("sign", "x", NUMBERS, "-1, 0 or 1. Zeros and NaN stay as they are.",
        lambda x: np.where(x == 0, x, np.sign(x)), 0, derivative=ZERO,
        formula=lambda m, x: m.select(x > 0, x.like(1), m.select(x < 0, -x.like(1), x))),
    _op("max", "a b more*", ORDERED, "The greatest. NaN propagates, and -0 is below +0.",
        _fold(arithmetic.maximum), 0, aliases="maximum", derivative=slope.of_extreme),
    _op("min", "a b more*", ORDERED, "The least. NaN propagates, and -0 is below +0.",
        _fold(arithmetic.minimum), 0, aliases="minimum", derivative=slope.of_extreme),
    _op("clamp", "x low high?", NUMBERS, "min(max(x, low), high).", _clamp, 0, aliases="clip",
        formula=lambda m, x, low, *high: m.min(m.max(x, low), *high),
        derivative=slopes(slope.is_unclamped, slope.is_at_low, slope.is_at_high)),
    _op("relu", "x", NUMBERS, "max(x, 0).", lambda x: arithmetic.maximum(x, np.zeros_like(x)), 0,
        formula=lambda m, x: m.select(x <= 0, x.like(0), x),
        derivative=slopes(lambda m, y, x: y > 0)),  # the next layer keeps y anyway
    _op("floor", "x", NUMBERS, "Rounds down.", _whole(np.floor), 0, derivative=ZERO),
    _op("ceil", "x", NUMBERS, "Rounds up.", _whole(np.ceil), 0, derivative=ZERO),
    _op("trunc", "x", NUMBERS, "Rounds toward zero.", _whole(np.trunc), 0, derivative=ZERO),
    _op("round", "x", NUMBERS, "Rounds to nearest, ties to even.", _whole(np.rint), 0,
        aliases="rint", derivative=ZERO),
    _op("stop_gradient", "x", FLOATS, "x, treated as a constant by `grad`.", np.positive, 0,
        formula=lambda m, x: x, derivative=ZERO),
    _op("sqrt", "x", FLOATS, "The square root, correctly rounded.", np.sqrt, 0, complex_ulps=4,
        derivative=slopes(lambda m, y, x: 0.5 / y)),
    _op("reciprocal", "x", FLOATS, "1 / x.", np.reciprocal, 0, complex_ulps=4,
        formula=lambda m, x: 1 / x, derivative=slopes(lambda m, y, x: -y * y)),
    _op("pow", "a b", NUMBERS, "a to the power b, with C's special cases. Integers wrap.",
        arithmetic.power, 4, aliases="power", derivative=slopes(slope.of_base, slope.of_exponent),
        promises=[_within(4, "pow.real"), _on_integers("pow.integer")]),
    _function("rsqrt", "1 / sqrt(x).", lambda x: 1 / np.sqrt(x), RSQRT_ULPS,
              formula=lambda m, x: 1 / m.sqrt(x), slope=lambda m, y, x: -0.5 * y * y * y),
    _function("exp", "e to the power x.", np.exp, EXP_ULPS, complex_ulps=8,
              slope=lambda m, y, x: y),
    _function("expm1", "exp(x) - 1, accurate near 0.", np.expm1, 4, slope=lambda m, y, x: m.exp(x)),
    _function("log", "The natural logarithm.", np.log, 2, slope=lambda m, y, x: 1 / x),
    _function("log1p", "log(1 + x), accurate near 0.", np.log1p, 4,
              slope=lambda m, y, x: 1 / (1 + x)),
    _function("sin", "The sine.", np.sin, 2, slope=lambda m, y, x: m.cos(x)),
    _function("cos", "The cosine.", np.cos, 2, slope=lambda m, y, x: -m.sin(x)),
    _function("tan", "The tangent.", np.tan, 4, slope=lambda m, y, x: 1 + y * y),
    _function("asin", "The inverse sine.", np.arcsin, 4, aliases="arcsin", slope=slope.of_asin),
    _function("acos", "The inverse cosine.", np.arccos, 4, aliases="arccos",
              slope=lambda m, y, x: -slope.of_asin(m, y, x)),
    _function("atan", "The inverse tangent.", np.arctan, 4, aliases="arctan",
              slope=lambda m, y, x: 1 / (1 + x * x)),
    _op("atan2", "y x", FLOATS, "The angle of the point (x, y).", np.arctan2, 4, aliases="arctan2",
        derivative=slopes(lambda m, _, y, x: slope.over_squared_length(m, x, x, y),
                          lambda m, _, y, x: slope.over_squared_length(m, -y, x, y))),
    _function("sinh", "The hyperbolic sine.", np.sinh, 4, slope=lambda m, y, x: m.cosh(x)),
    _function("cosh", "The hyperbolic cosine.", np.cosh, 4, slope=lambda m, y, x: m.sinh(x)),
    _function("tanh", "The hyperbolic tangent.", np.tanh, 2,
              slope=lambda m, y, x: (1 - y) * (1 + y)),
    _function("asinh", "The inverse hyperbolic sine.", np.arcsinh, 4, aliases="arcsinh",
              slope=slope.of_asinh),
    _function("acosh", "The inverse hyperbolic cosine.", np.arccosh, 4, aliases="arccosh",
              slope=lambda m, y, x: m.rsqrt(x - 1) * m.rsqrt(x + 1)),
    _function("atanh", "The inverse hyperbolic tangent.", np.arctanh, 4, aliases="arctanh",
              slope=lambda m, y, x: 1 / ((1 - x) * (1 + x))),
    _function("erf", "The error function.", lambda x: arithmetic.scalar_function(math.erf, x), 2,
              slope=lambda m, y, x: m.exp(-x * x) * (2 / math.sqrt(math.pi))),
    _function("sigmoid", "1 / (1 + exp(-x)).", arithmetic.sigmoid, 4,
              slope=lambda m, y, x: y * (1 - y)),
    _function("silu", "x * sigmoid(x).", lambda x: arithmetic.gated(x, arithmetic.sigmoid(x)), 4,
              slope=slope.of_silu),
    _function("softplus", "log(1 + exp(x)).", lambda x: np.logaddexp(x, 0), 4,
              slope=lambda m, y, x: m.sigmoid(x)),
    _function("gelu", "x times the normal distribution function, or its tanh approximation.",
              arithmetic.gelu, 8, bound=_gelu_bound, slope=slope.of_gelu,
              promises=by_choice("approximate",
                                 {"none": _within(8, "gelu.erf"), "tanh": _within(8)}),
              attributes={"approximate": choice("none", "tanh").optional("none")}),
    _op("compare", "a b", ORDERED + COMPLEX, "Compares. With a NaN, only `ne` is true.",
        lambda a, b, kind: COMPARISONS[kind](a, b), 0, result=I1,
        attributes={"kind": choice(*COMPARISONS)},
        promises=by_choice("kind", dict.fromkeys(COMPARISONS, _within(0)))),
    _op("is_nan", "x", FLOATS + COMPLEX, "Whether x is NaN.", np.isnan, 0, result=I1,
        aliases="isnan", formula=lambda m, x: x.ne(x)),
    _op("is_inf", "x", FLOATS + COMPLEX, "Whether x is infinite.", np.isinf, 0, result=I1,
        aliases="isinf", formula=lambda m, x: m.abs(x).eq(math.inf)),
    _op("and", "a b", BITS, "Logical or bitwise and.", np.bitwise_and, 0,
        aliases="logical_and bitwise_and"),
    _op("or", "a b", BITS, "Logical or bitwise or.", np.bitwise_or, 0,
        aliases="logical_or bitwise_or"),
    _op("xor", "a b", BITS, "Logical or bitwise exclusive or.", np.bitwise_xor, 0,
        aliases="logical_xor bitwise_xor"),
    _op("not", "x", BITS, "Logical or bitwise not.", np.invert, 0,
        aliases="logical_not bitwise_not", formula=lambda m, x: ~x),
    _op("left_shift", "a b", INTEGRAL, "a << b. A count outside [0, bits) shifts everything out.",
        np.left_shift, 0),
    _op("right_shift", "a b", INTEGRAL, "a >> b, keeping the sign of a signed type.",
        np.right_shift, 0),
    pointwise_op("select", "a where the condition holds, else b.", "condition a b", _infer_select,
                 lambda op, condition, a, b: np.where(condition, a, b), aliases=("graph.where",),
                 literals={0: I1}, promises=EXACT, derivative=slope.of_select,
                 probes=[Probe(["M N", "N", "M 1"], elements={0: I1})]),
    pointwise_op("cast", "Converts. Float to integer truncates and saturates; NaN becomes 0.", "x",
                 _infer_cast, lambda op, x: convert(x, op.element), {"to": ELEMENT},
                 promises=EXACT, probes=_TO_EACH, derivative=slope.of_cast),
    pointwise_op("bitcast", "The same bits, as another type of the same width.", "x",
                 _infer_bitcast, lambda op, x: x.view(op.element.dtype), {"to": ELEMENT},
                 promises=EXACT, probes=_TO_EACH, derivative=slope.of_bitcast),
    pointwise_op("check_index",
                 "Normalizes negative indices. The call fails unless the `span` elements from "
                 "each index lie inside an axis of this `size`.", "index", _infer_check_index,
                 lambda op, index: checked_index(index, op["size"], op["span"]),
                 {"size": SIZE, "span": SIZE.optional(1)}, promises=EXACT, derivative=ZERO,
                 probes=[Probe(["M N"], {"size": 3})]),
)
# fmt: on
