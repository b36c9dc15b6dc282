"""The `arith`, `math` and `complex` dialects, on scalars and tensors alike.

Their integers have no sign. They are held as signed, and `index` as i64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tensmith.frontend.formulas import (
    angle,
    cube_root,
    floor_quotient,
    logarithm,
    rounded_away,
    skipping_nan,
    with_sign_of,
)
from tensmith.frontend.mlir import bits
from tensmith.frontend.mlir.bits import read_as, unsigned
from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.complex_math import on_any_type
from tensmith.frontend.mlir.nodes import Node
from tensmith.frontend.mlir.translate import IMPORTERS, Translator, formulas, importer
from tensmith_dialect.ir import Value
from tensmith_dialect.types import I1, I8

_INTEGER_TESTS = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_FLOAT_TESTS = ("", "eq", "gt", "ge", "lt", "le", "lt gt", "lt ge")
_OPPOSITES = (6, 5, 4, 3, 2, 1, 7, 0)
_FUNCTIONS = (
    "acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor fma log log1p rsqrt "
    "sin sinh sqrt tan tanh trunc"
)
_ON_COMPLEX = (
    "add sub mul div neg abs conj exp expm1 log log1p sqrt rsqrt sin cos tan tanh pow sign"
)


def _signed(g: Broadcasting, x: Value) -> Value:
    """A true flag is -1."""
    return g.neg(g.to(x, I8)) if x.tensor.element is I1 else x


def _on_integers(signed: bool, formula: Callable[..., Value] | str) -> Callable[..., Value]:
    """A flag is an integer of one bit."""

    def apply(g: Broadcasting, *operands: Value) -> Value:
        if operands[0].tensor.element is not I1:
            return read_as(signed, formula)(g, *operands)
        wide = (_signed(g, x) if signed else g.to(x, I8) for x in operands)
        return g.to(g.and_(read_as(signed, formula)(g, *wide), 1), I1)

    return apply


def ceil_quotient(g: Broadcasting, a: Value, b: Value) -> Value:
    is_inexact = g.compare(g.rem(a, b), 0, kind="ne")
    return g.add(floor_quotient(g, a, b), g.to(is_inexact, a.tensor.element))


_BY_SIGN: dict[str, Callable[..., Value] | str] = {
    **{name: name for name in ("div", "rem", "max", "min")},
    "shr": "right_shift",
    "ceildiv": ceil_quotient,
    "floordiv": floor_quotient,
}
formulas("arith", {f"{name}f": name for name in ("add", "sub", "mul", "div", "rem", "neg")})
formulas("arith", {f"{name}i": name for name in ("and", "or", "xor")})
formulas("arith", {f"{name}i": _on_integers(True, name) for name in ("add", "sub", "mul")})
formulas(
    "arith", {f"{n}{s}i": _on_integers(s == "s", x) for n, x in _BY_SIGN.items() for s in "su"}
)
formulas(
    "arith",
    {
        "shli": _on_integers(True, "left_shift"),
        "maximumf": "max",
        "minimumf": "min",
        "maxnumf": functools.partial(skipping_nan, kind="max"),
        "minnumf": functools.partial(skipping_nan, kind="min"),
        "select": "select",
    },
)
formulas("math", {name: name for name in _FUNCTIONS.split()})
formulas(
    "math",
    {
        **dict.fromkeys(("absf", "absi"), "abs"),
        **dict.fromkeys(("powf", "ipowi"), "pow"),
        "fpowi": lambda g, x, n: g.pow(x, g.to(n, x.tensor.element)),
        "exp2": lambda g, x: g.pow(2, x),
        "log2": functools.partial(logarithm, base=2),
        "log10": functools.partial(logarithm, base=10),
        "roundeven": "round",
        "round": rounded_away,
        "cbrt": cube_root,
        "copysign": with_sign_of,
        "ctpop": bits.ones_in,
        "ctlz": bits.leading_zeros,
        "cttz": bits.trailing_zeros,
        "isnan": "is_nan",
        "isinf": "is_inf",
        "isfinite": lambda g, x: g.compare(g.abs(x), math.inf, kind="lt"),
    },
)
formulas("complex", {name: on_any_type(name) for name in _ON_COMPLEX.split()})
formulas(
    "complex",
    {
        "create": "complex",
        "re": "real",
        "im": "imag",
        "angle": angle,
        "eq": lambda g, a, b: g.compare(a, b, kind="eq"),
        "neq": lambda g, a, b: g.compare(a, b, kind="ne"),
    },
)
IMPORTERS["math.erfc"] = lambda t, n, x: IMPORTERS["chlo.erfc"](t, n, x)


@importer("complex.constant")
def _complex_constant(t: Translator, n: Node) -> Value:
    return t.g.complex(*(t.constant(part, part.type) for part in n["value"]))


@importer("arith.mulsi_extended", "arith.mului_extended")
def _extended_product(t: Translator, n: Node, a: Value, b: Value) -> list[Value]:
    high = bits.high_product if "mulsi" in n.name else bits.high_product_unsigned
    return [t.g.mul(a, b), high(t.g, a, b)]


@importer("arith.addui_extended")
def _extended_sum(t: Translator, n: Node, a: Value, b: Value) -> list[Value]:
    g, total = t.g, t.g.add(a, b)
    return [total, g.compare(unsigned(g, total), unsigned(g, a), kind="lt")]


@importer("arith.cmpi")
def _compare_integers(t: Translator, n: Node, *operands: Value) -> Value:
    test = _INTEGER_TESTS[n["predicate"]]
    read = unsigned if test.startswith("u") else _signed
    return t.g.compare(*(read(t.g, x) for x in operands), kind=test[-2:])


def _compared(g: Broadcasting, a: Value, b: Value, predicate: int) -> Value:
    """Each of the predicates from 8 on is the opposite of an ordered one, and holds for NaN."""
    if predicate > 7:
        return g.not_(_compared(g, a, b, _OPPOSITES[predicate - 8]))
    if not (kinds := _FLOAT_TESTS[predicate].split()):
        return g.spread(g.scalar(0, I1), a.tensor.shape)
    return functools.reduce(g.or_, (g.compare(a, b, kind=kind) for kind in kinds))


importer("arith.cmpf")(lambda t, n, a, b: _compared(t.g, a, b, n["predicate"]))


@importer(
    *(f"arith.{x}" for x in ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "index_cast"))
)
def _convert(t: Translator, n: Node, x: Value) -> Value:
    g, to = t.g, n.type.dtype
    if to is I1 and x.tensor.element.is_integer:
        x = g.and_(x, 1)
    return g.to(_signed(g, x), to)


@importer("arith.extui", "arith.uitofp", "arith.index_castui")
def _convert_unsigned(t: Translator, n: Node, x: Value) -> Value:
    return t.g.to(unsigned(t.g, x), n.type.dtype)


@importer("arith.fptoui")
def _to_unsigned(t: Translator, n: Node, x: Value) -> Value:
    to = n.type.dtype
    return t.g.to(t.g.to(x, to.unsigned), to)


@importer("arith.bitcast", "tensor.bitcast")
def _bitcast(t: Translator, n: Node, x: Value) -> Value:
    return bits.as_bits(t.g, x, n.type.dtype)
