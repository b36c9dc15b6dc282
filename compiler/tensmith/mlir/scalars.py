"""Pointwise graph ops in the `arith`, `math` and `complex` dialects.

Those leave undefined what numerics.md defines, such as x / 0 or a float that fits no integer, so
such ops are guarded. Where `math` has a function, it is used, with MLIR's own accuracy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensmith_dialect.errors import CompileError
from tensmith_dialect.ops import definition_of
from tensmith_dialect.types import C64, C128, F32, F64, I1, NARROW, DType

from .writer import Writer, listed, scalar_type

Operand: TypeAlias = "Scalar | float"

_FUNCTIONS = (
    "acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor fma log log1p sin "
    "sinh sqrt tan tanh trunc"
)
_ON_FLOATS = {
    **{name: f"math.{name}" for name in _FUNCTIONS.split()},
    **{name: f"arith.{name}f" for name in ("add", "sub", "mul", "div", "rem", "neg")},
    "abs": "math.absf",
    "pow": "math.powf",
    "round": "math.roundeven",
    "max": "arith.maximumf",
    "min": "arith.minimumf",
    "fmax": "arith.maxnumf",
}
_ON_COMPLEX = {"real": "re", "imag": "im"}


def _operator(name: str, swapped: bool = False, **attributes: str) -> Callable[..., Scalar]:
    return lambda *xs: apply(name, *(xs[::-1] if swapped else xs), **attributes)


@dataclass(frozen=True)
class Scalar:
    """It has the operators that the ops' formulas are written with."""

    w: Writer
    text: str
    element: DType

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__, __neg__ = map(_operator, ("and", "or", "xor", "neg"))
    __lt__, __le__ = _operator("compare", kind="lt"), _operator("compare", kind="le")
    __gt__, __ge__ = _operator("compare", kind="gt"), _operator("compare", kind="ge")
    eq, ne = _operator("compare", kind="eq"), _operator("compare", kind="ne")

    def __invert__(self) -> Scalar:
        return self ^ self.like(self.element.limits[1] if self.element.limits[0] == 0 else -1)

    def __str__(self) -> str:
        return self.text

    def like(self, number: float) -> Scalar:
        return Scalar(self.w, self.w.constant(number, self.element), self.element)

    def op(self, name: str, *others: Scalar, result: DType | None = None) -> Scalar:
        text = f"{name} {listed([self, *others])} : {scalar_type(self.element)}"
        return Scalar(self.w, self.w.value(text), result or self.element)

    def to(self, name: str, element: DType) -> Scalar:
        types = scalar_type(self.element), scalar_type(element)
        text = f"arith.{name} {self} : {types[0]} to {types[1]}"
        return Scalar(self.w, self.text if types[0] == types[1] else self.w.value(text), element)


class _Ops:
    def __getattr__(self, name: str) -> Callable[..., Scalar]:
        return functools.partial(apply, name)


m = _Ops()


def apply(name: str, /, *given: Operand, **attributes: Any) -> Scalar:
    """`graph.<name>`. A number takes the type of the last value."""
    like = next(x for x in reversed(given) if isinstance(x, Scalar))
    x, *others = operands = [x if isinstance(x, Scalar) else like.like(x) for x in given]
    if name == "select":
        text = f"arith.select {listed(operands)} : {scalar_type(others[0].element)}"
        return Scalar(x.w, x.w.value(text), others[0].element)
    if name in ("cast", "bitcast"):
        return _cast(x, attributes["to"]) if name == "cast" else x.to(name, attributes["to"])
    if name == "complex" or x.element.is_complex:
        return _on_complex(name, x, others, attributes)
    if x.element in NARROW:
        wide = apply(name, *(_cast(each, F32) for each in operands), **attributes)
        return _cast(wide, x.element) if wide.element is F32 else wide
    if name in ("max", "min") and len(others) != 1:
        return functools.reduce(_operator(name), operands)
    if name == "compare":
        return x.op(f"{_comparison(attributes['kind'], x.element)},", *others, result=I1)
    if x.element.is_float and name in _ON_FLOATS:
        return x.op(_ON_FLOATS[name], *others)
    rule = (_FLOAT_RULES if x.element.is_float else _INTEGER_RULES).get(name)
    if rule is not None:
        return rule(*operands, **attributes)
    formula: Callable[..., Scalar] | None = definition_of(f"graph.{name}").formula
    if formula is None:
        raise CompileError(f"graph.{name} on {x.element} has no form in MLIR")
    return formula(m, *operands, **attributes)


def _sign(element: DType) -> str:
    return "s" if element.kind == "signed" else "u"


def _comparison(kind: str, element: DType) -> str:
    if element.is_float:
        return f"arith.cmpf {'u' if kind == 'ne' else 'o'}{kind}"
    return f"arith.cmpi {'' if kind in ('eq', 'ne') else _sign(element)}{kind}"


def _cast(x: Scalar, to: DType) -> Scalar:
    source = x.element
    if to is source:
        return x
    if to.is_complex:
        parts = (m.real(x), m.imag(x)) if source.is_complex else (x, x.like(0))
        return m.complex(*(_cast(part, to.part) for part in parts))
    if source in NARROW and to is not F32:
        return _cast(_cast(x, F32), to)
    if to is I1:
        return x.ne(0)
    if not source.is_float:
        if to in NARROW:
            return _cast(_cast(x, F64), to)
        widening = f"ext{_sign(source)}i" if to.bits > source.bits else "trunci"
        return x.to(f"{_sign(source)}itofp" if to.is_float else widening, to)
    if to.is_float:
        through = _cast(x, F32) if source is F64 and to in NARROW else x
        return through.to("extf" if to.bits > through.element.bits else "truncf", to)
    low, high = to.limits
    fits = (x > low) & (x < high + 1)
    whole = m.select(fits, x, 0).to(f"fpto{_sign(to)}i", to)
    return m.select(x <= low, whole.like(low), m.select(x >= high + 1, whole.like(high), whole))


def _on_complex(name: str, z: Scalar, others: list[Scalar], attributes: dict[str, Any]) -> Scalar:
    if name == "complex":
        element = {F32: C64, F64: C128}[z.element]
        return Scalar(z.w, z.w.value(f"complex.create {z}, {others[0]} : {element}"), element)
    if name in ("is_nan", "is_inf"):
        return apply(name, m.real(z)) | apply(name, m.imag(z))
    if name == "reciprocal":
        return 1 / z
    if name == "compare":
        return z.op(f"complex.{'eq' if attributes['kind'] == 'eq' else 'neq'}", *others, result=I1)
    result = z.element.part if name in ("real", "imag", "abs") else z.element
    return z.op(f"complex.{_ON_COMPLEX.get(name, name)}", *others, result=result)


def _sigmoid(x: Scalar) -> Scalar:
    small = m.exp(-m.abs(x))
    return m.select(x < 0, small, 1) / (1 + small)


def _gated(x: Scalar, gate: Scalar) -> Scalar:
    return m.select(x.eq(-math.inf), -0.0, x * gate)


def _gelu(x: Scalar, approximate: str) -> Scalar:
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        return _gated(x, _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))
    return _gated(x, 0.5 + 0.5 * m.erf(x * math.sqrt(0.5)))


_FLOAT_RULES: dict[str, Callable[..., Scalar]] = {
    "sigmoid": _sigmoid,
    "silu": lambda x: _gated(x, _sigmoid(x)),
    "softplus": lambda x: m.max(x, 0) + m.log1p(m.exp(-m.abs(x))),
    "gelu": _gelu,
}


def _by_sign(name: str) -> Callable[[Scalar, Scalar], Scalar]:
    return lambda a, b: a.op(f"arith.{name}{_sign(a.element)}i", b)


def _safe_divisor(y: Scalar) -> Scalar:
    return m.select(y.eq(0) | y.eq(-1) if y.element.kind == "signed" else y.eq(0), 1, y)


def _divide(x: Scalar, y: Scalar) -> Scalar:
    quotient = _by_sign("div")(x, _safe_divisor(y))
    if x.element.kind == "signed":
        quotient = m.select(y.eq(-1), -x, quotient)
    return m.select(y.eq(0), 0, quotient)


def _power(x: Scalar, y: Scalar) -> Scalar:
    """Square and multiply. A negative power truncates to 0, except for the bases 1 and -1."""
    w, state = x.w, [x.like(1).text, x.text, y.text]
    for _ in w.loop(w.index(x.element.bits), state, [scalar_type(x.element)] * 3):
        result, base, bits = (Scalar(w, text, x.element) for text in state)
        taken = m.select((bits & 1).ne(0), result * base, result)
        state[:] = map(str, (taken, base * base, bits.op("arith.shrui", x.like(1))))
    power = Scalar(w, state[0], x.element)
    return power if x.element.kind != "signed" else m.select((y < 0) & m.abs(x).ne(1), 0, power)


def _shift(name: str, x: Scalar, count: Scalar) -> Scalar:
    inside = (count >= 0) & (count < x.element.bits)
    shifted = x.op(f"arith.{name}", m.select(inside, count, x.element.bits - 1))
    return shifted if name == "shrsi" else m.select(inside, shifted, 0)


_INTEGER_RULES: dict[str, Callable[..., Scalar]] = {
    **{
        name: lambda a, b, name=name: a.op(f"arith.{name}i", b)
        for name in ("add", "sub", "mul", "and", "or", "xor")
    },
    **{name: _by_sign(name) for name in ("max", "min")},
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda x: x),
    "div": _divide,
    "rem": lambda x, y: _by_sign("rem")(x, _safe_divisor(y)),
    "fma": lambda a, b, c: a * b + c,
    "pow": _power,
    "neg": lambda x: 0 - x,
    "abs": lambda x: m.select(x < 0, -x, x),
    "left_shift": functools.partial(_shift, "shli"),
    "right_shift": lambda x, count: _shift(f"shr{_sign(x.element)}i", x, count),
}
