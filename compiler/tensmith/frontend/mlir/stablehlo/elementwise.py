"""The ops that treat each element by itself.

Where the specification leaves a result to the implementation, it is XLA's: an integer over 0 has
all bits set and leaves itself as the remainder, and a float saturates as it becomes an integer.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from tensmith.frontend.formulas import conjugate, cube_root, rounded_away
from tensmith.frontend.mlir import bits
from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.complex_math import compared, on_any_type
from tensmith.frontend.mlir.generic_form import read_generic
from tensmith.frontend.mlir.nodes import Node
from tensmith.frontend.mlir.translate import IMPORTERS, Translator, formulas, importer
from tensmith.frontend.mlir.upstream import decomposition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import I1, UI8, DType

_RENAMED = {
    "subtract": "sub",
    "multiply": "mul",
    "negate": "neg",
    "maximum": "max",
    "minimum": "min",
    "power": "pow",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "logistic": "sigmoid",
    "sine": "sin",
    "cosine": "cos",
    "round_nearest_even": "round",
    "shift_left": "left_shift",
}
_SAME = "add abs atan2 ceil floor complex log sqrt rsqrt tan tanh sign and or xor not"
_CHLO_ON_FLOATS = "acos acosh asin asinh atan atanh cosh sinh erf tan"
_CHLO_DECOMPOSED = (
    "bessel_i1e digamma erfc erf_inv lgamma next_after polygamma zeta is_inf is_pos_inf is_neg_inf"
)
_CHLO_BROADCASTING = (
    "add subtract multiply divide remainder power atan2 maximum minimum complex compare select and "
    "or xor shift_left shift_right_arithmetic shift_right_logical next_after polygamma zeta"
)


def _by_zero(name: str, answer: Callable[[Broadcasting, Value], Value]) -> Callable[..., Value]:
    def apply(g: Broadcasting, a: Value, b: Value) -> Value:
        y = g.graph(name, a, b)
        if not a.tensor.element.is_integer or g.number_in(b):
            return y
        return g.select(g.compare(b, 0, kind="eq"), answer(g, a), y)

    return apply


def _select(g: Broadcasting, flag: Value, a: Value, b: Value) -> Value:
    if (known := g.number_in(flag)) is None or a.type != b.type:
        return g.select(flag, a, b)
    return a if known else b


def _extreme(name: str, neutral: float) -> Callable[..., Value]:
    def apply(g: Broadcasting, a: Value, b: Value) -> Value:
        if a.type == b.type and neutral in (numbers := [g.number_in(a), g.number_in(b)]):
            return (b, a)[numbers.index(neutral)]
        return on_any_type(name)(g, a, b)

    return apply


_maximum, _minimum = _extreme("max", -math.inf), _extreme("min", math.inf)


def _cube_root(g: Broadcasting, x: Value) -> Value:
    if x.tensor.element.is_complex:
        return on_any_type("pow")(g, x, g.scalar(1 / 3, x.tensor.element))
    return cube_root(g, x)


def _imag(g: Broadcasting, x: Value) -> Value:
    return g.imag(x) if x.tensor.element.is_complex else g.filled(0, x.tensor)


formulas("stablehlo", {name: on_any_type(_RENAMED.get(name, name)) for name in _RENAMED})
formulas("stablehlo", {name: on_any_type(name) for name in _SAME.split()})
formulas(
    "stablehlo",
    {
        "divide": _by_zero("div", lambda g, a: g.not_(g.scalar(0, a.tensor.element))),
        "remainder": _by_zero("rem", lambda g, a: a),
        "select": _select,
        "maximum": _maximum,
        "minimum": _minimum,
        "clamp": lambda g, low, x, high: _minimum(g, _maximum(g, x, low), high),
        "cbrt": _cube_root,
        "real": lambda g, x: g.real(x) if x.tensor.element.is_complex else x,
        "imag": _imag,
        "is_finite": lambda g, x: g.compare(g.abs(x), math.inf, kind="lt"),
        "round_nearest_afz": rounded_away,
        "popcnt": bits.ones_in,
        "count_leading_zeros": bits.leading_zeros,
        "shift_right_arithmetic": bits.read_as(True, "right_shift"),
        "shift_right_logical": bits.read_as(False, "right_shift"),
    },
)
formulas(
    "chlo",
    {
        "square": lambda g, x: g.mul(x, x),
        "conj": conjugate,
        "mulhi": bits.high_product,
    },
)


def converted(g: Broadcasting, x: Value, to: DType) -> Value:
    return g.to(g.real(x) if x.tensor.element.is_complex and not to.is_complex else x, to)


@importer("stablehlo.convert", elementwise=True)
def _convert(t: Translator, n: Node, x: Value) -> Value:
    return converted(t.g, x, n.type.dtype)


@importer("stablehlo.compare", elementwise=True)
def _compare(t: Translator, n: Node, a: Value, b: Value) -> Value:
    g, kind = t.g, n.word("comparison_direction").lower()
    if a.tensor.element.is_complex and kind not in ("eq", "ne"):
        return compared(g, a, b, kind)
    return g.compare(ordered(g, n, a), ordered(g, n, b), kind=kind)


def ordered(g: Broadcasting, compare: Node, x: Value) -> Value:
    """What stands for x in a comparison."""
    is_total = compare.word("compare_type", "NOTYPE") == "TOTALORDER"
    return bits.in_total_order(g, x) if is_total and x.tensor.element.is_float else x


@importer("stablehlo.reduce_precision", elementwise=True)
def _reduce_precision(t: Translator, n: Node, x: Value) -> Value:
    return bits.with_precision(t.g, x, n["exponent_bits"], n["mantissa_bits"])


@importer("stablehlo.bitcast_convert", elementwise=True)
def _bitcast_convert(t: Translator, n: Node, x: Value) -> Value:
    """A wider element is a last axis of narrower ones, with the lowest bits first."""
    g, source, to = t.g, x.tensor.element, n.type.dtype
    if source is to:
        return x
    if source.is_complex or to.is_complex:
        raise CompileError("it cannot change complex numbers")
    if source.bits == to.bits:
        return g.bitcast(x, to=to)
    narrow, wide = sorted((source, to), key=lambda element: element.bits)
    word = wide.unsigned
    places = g.to(g.mul(g.positions(wide.bits // narrow.bits), narrow.bits), word)
    if source is narrow:
        parts = g.left_shift(g.to(bits.unsigned(g, x), word), places)
        return bits.as_bits(g, g.reduced(parts, "sum", [x.tensor.rank - 1]), to)
    parts = g.right_shift(g.unsqueeze(bits.unsigned(g, x), axes=[-1]), places)
    if to is I1:
        return g.to(g.and_(g.to(parts, UI8), 1), I1)
    return bits.as_bits(g, g.to(parts, to.unsigned), to)


@importer(*(f"chlo.{x}" for x in f"{_CHLO_ON_FLOATS} {_CHLO_DECOMPOSED}".split()), elementwise=True)
def _special_function(t: Translator, n: Node, *operands: Value) -> Value:
    """One that the graph dialect lacks takes the formula that StableHLO's own library has."""
    name = n.name.removeprefix("chlo.")
    if name in _CHLO_ON_FLOATS.split() and operands[0].tensor.element.is_float:
        return t.g.graph(name, *operands)
    taken = tuple(f"tensor<{x.tensor.element}>" for x in operands)
    (module,) = read_generic(decomposition(n.name, taken, f"tensor<{n.type.dtype}>"), n.name, "")
    (body,) = module.regions[0].nodes[0].regions
    for node in body.walk():
        if node.name not in (*IMPORTERS, "func.return"):
            raise CompileError(f"its formula needs {node.name}, which is not supported")
        node.location = None
    return t.lifted(body, *operands)[0]


@importer(*(f"chlo.broadcast_{name}" for name in _CHLO_BROADCASTING.split()))
def _broadcasting(t: Translator, n: Node, *operands: Value) -> Value:
    """As in NumPy, unless it states which axes the operand of the lower rank has."""
    g, rank, name = t.g, len(n.type.shape), n.name.removeprefix("chlo.broadcast_")

    def ranked(x: Value) -> Value:
        if x.tensor.rank in (0, rank):
            return x
        axes = n.ints("broadcast_dimensions", range(rank - x.tensor.rank, rank))
        own = dict(zip(axes, x.tensor.shape, strict=True))
        return g.placed(x, axes, [own.get(axis, 1) for axis in range(rank)])

    plain = replace(n, name=f"{'chlo' if f'chlo.{name}' in IMPORTERS else 'stablehlo'}.{name}")
    y: Value = IMPORTERS[plain.name](t, plain, *map(ranked, operands))
    return y


@importer("chlo.constant_like", elementwise=True)
def _constant_like(t: Translator, n: Node, x: Value) -> Value:
    return t.g.spread(t.constant(n["value"], n.type), x.tensor.shape)
