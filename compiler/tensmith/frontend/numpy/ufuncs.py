"""Elementwise ufuncs. NumPy resolves the types, and a formula of graph ops gives the value."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensmith.frontend import formulas

from .arrays import RULES, Traced, Unsupported, asarray, op, written
from .conversion import check_broadcast
from .numbers import is_weak
from .tracer import current, refusal

_COMPARISONS = {np.equal: "eq", np.not_equal: "ne", np.less: "lt", np.less_equal: "le"}
_COMPARISONS |= {np.greater: "gt", np.greater_equal: "ge"}
# Up to here, repeated products are as accurate as graph.pow.
_MULTIPLIED = 4


def _by_kind(usual: Any, **special: Any) -> Callable[..., Any]:
    """A formula or an op's name, with others for some of NumPy's kinds: b, i, u, f and c."""

    def compute(*operands: Traced) -> Any:
        kind = operands[0].dtype.kind
        formula = next((x for kinds, x in special.items() if kind in kinds), usual)
        return op(formula, *operands) if isinstance(formula, str) else formula(*operands)

    return compute


def _same(x: Any) -> Any:
    return x.__copy__()


def _never(x: Any) -> Any:
    return np.zeros_like(x, bool)[()]


def _shared(formula: Callable[..., Any], **named: Any) -> Callable[..., Any]:
    return lambda *operands: Traced(formula(current(), *(x.value for x in operands), **named))


_copysign = _shared(formulas.with_sign_of)


def _with_zero_signed(x: Any, sign: Any) -> Any:
    return op("select", x == 0, _shared(formulas.with_slope_of)(_copysign(x, sign), x), x)


def _parts(x: Any) -> Any:
    return _with_zero_signed(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)


def _power(a: Any, b: Any) -> Any:
    known = current().known.get(b.value)
    exponent = known.item() if known is not None and known.dtype != object and not b.ndim else None
    if exponent is not None and a.dtype.kind in "iu" and exponent < 0:
        raise refusal("integers to negative integer powers are not allowed")
    if exponent in range(1, _MULTIPLIED + 1):
        times = int(exponent.real)  # type: ignore[union-attr]
        return _same(a) if times == 1 else a ** (times - times // 2) * a ** (times // 2)
    if exponent in (0.5, -1):
        return op("sqrt" if exponent == 0.5 else "reciprocal", a)
    if a.dtype.kind == "c":
        return op("select", a == 0, asarray(b == 0, a.dtype), np.exp(b * np.log(a)))
    return op("pow", a, b)


def _logaddexp(a: Any, b: Any, unit: float = 1) -> Any:
    """Without `maximum` and `abs`, whose kinks would spoil its second derivative at a = b."""
    high, low = op("select", a > b, a, b), op("select", a > b, b, a)
    gap = op("select", (a == b) & np.isinf(a), 0, low - high)
    return high + np.log1p(np.exp(gap * unit)) / unit


def _logarithm(x: Any, base: int) -> Any:
    return asarray(_shared(formulas.logarithm, base=base)(asarray(x, np.float64)), x.dtype)


def _logical(name: str) -> Callable[..., Any]:
    return lambda *operands: op(name, *(asarray(x, bool) for x in operands))


_OPS = """subtract divide negative fmod sqrt exp expm1 log1p sin cos tan arcsin arccos arctan
arctan2 sinh cosh tanh arcsinh arccosh arctanh rint bitwise_and bitwise_or bitwise_xor left_shift
right_shift maximum minimum"""
FORMULAS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): partial(op, name) for name in _OPS.split()},
    **{ufunc: partial(op, "compare", kind=kind) for ufunc, kind in _COMPARISONS.items()},
    **{getattr(np, name): _by_kind(name, b=_same) for name in ("floor", "ceil", "trunc")},
    **{getattr(np, f"logical_{name}"): _logical(name) for name in ("and", "or", "xor", "not")},
    np.add: _by_kind("add", b="or"),
    np.multiply: _by_kind("mul", b="and"),
    np.floor_divide: _by_kind(_shared(formulas.floor_quotient), u="div"),
    np.remainder: _by_kind("mod", f=lambda a, b: _with_zero_signed(op("mod", a, b), b)),
    np.divmod: lambda a, b: (a // b, a % b),
    np.modf: _parts,
    np.power: _power,
    np.float_power: _power,
    np.positive: _same,
    np.absolute: _by_kind("abs", b=_same),
    np.fabs: partial(op, "abs"),
    np.sign: _by_kind("sign", c=lambda z: op("select", z == 0, z, z / abs(z))),
    np.signbit: _shared(formulas.has_sign_bit),
    np.copysign: _copysign,
    np.heaviside: lambda x, half: op("select", x == 0, half, np.maximum(np.sign(x), 0)),
    np.square: lambda x: x * x,
    np.reciprocal: _by_kind("reciprocal", iu=lambda x: op("div", 1, x)),
    np.cbrt: _shared(formulas.cube_root),
    np.hypot: _shared(formulas.hypotenuse),
    np.exp2: lambda x: 2**x,
    np.log: _by_kind("log", c=_shared(formulas.complex_log)),
    np.log2: _by_kind(partial(_logarithm, base=2), c=lambda z: np.log(z) / math.log(2)),
    np.log10: _by_kind(partial(_logarithm, base=10), c=lambda z: np.log(z) / math.log(10)),
    np.logaddexp: _logaddexp,
    np.logaddexp2: partial(_logaddexp, unit=math.log(2)),
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
    np.fmax: _shared(formulas.skipping_nan, kind="max"),
    np.fmin: _shared(formulas.skipping_nan, kind="min"),
    np.invert: partial(op, "not"),
    np.conjugate: _by_kind(_same, c="conj"),
    np.isnan: _by_kind(_never, fc="is_nan"),
    np.isinf: _by_kind(_never, fc="is_inf"),
    np.isfinite: lambda x: ~(np.isnan(x) | np.isinf(x)),
}


def loop_types(ufunc: Any, inputs: Any, dtype: Any = None, casting: str = "same_kind") -> Any:
    """The types of the operands in the loop that NumPy would choose, and then of its results."""
    given = [x.__class__ if is_weak(x) else x.dtype for x in inputs]
    given = [np.dtype(x) if x is bool or all(map(is_weak, inputs)) else x for x in given]
    fixed = {"signature": (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout} if dtype else {}
    try:
        return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), casting=casting, **fixed)
    except TypeError as error:
        raise refusal(str(error)) from None


def _compared(ufunc: Any, a: Any, b: Any) -> Any:
    """Integers compare by value, even if no type holds both."""
    for at, (x, other) in enumerate(((a, b), (b, a))):
        if type(x) is int:
            low, high = asarray(other).type.element.limits
            if not low <= x <= high:
                return np.full_like(asarray(other), ufunc(*[(x, low), (low, x)][at]), bool)[()]
    a, b = (asarray(x, asarray(y).dtype if type(x) is int else None) for x, y in ((a, b), (b, a)))
    if (common := np.promote_types(a.dtype, b.dtype)).kind != "f":
        return FORMULAS[ufunc](asarray(a, common), asarray(b, common))
    is_negative, verdict = (a < 0, ufunc(-1, 0)) if a.dtype.kind == "i" else (b < 0, ufunc(0, -1))
    unsigned = FORMULAS[ufunc](asarray(a, np.uint64), asarray(b, np.uint64))
    return op("select", is_negative, bool(verdict), unsigned)


def _call(
    ufunc: Any,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Any:
    if ufunc in (np.equal, np.not_equal) and any(x is None or type(x) is str for x in inputs):
        raise Unsupported(" with an operand that is no number")
    inputs = tuple(x if is_weak(x) else asarray(x) for x in inputs)
    check_broadcast(*(x for x in inputs if isinstance(x, Traced)))
    types = loop_types(ufunc, inputs, dtype, casting)
    if ufunc in _COMPARISONS and all(each.kind in "iu" for each in types[:2]):
        result = _compared(ufunc, *(asarray(x, "i8") if _is_flag(x) else x for x in inputs))
    else:
        result = FORMULAS[ufunc](*map(asarray, inputs, types))
    if ufunc.nout == 1:
        return written(out, result, casting, where)
    return tuple(map(partial(written, casting=casting, where=where), out or [None] * 2, result))


def _is_flag(x: Any) -> bool:
    return type(x) is bool or (isinstance(x, Traced) and x.dtype == bool)


def _outer(ufunc: Any, a: Any, b: Any, **named: Any) -> Any:
    a, b = asarray(a), asarray(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **named)


for _ufunc in FORMULAS:
    RULES[_ufunc] = partial(_call, _ufunc)
    RULES[_ufunc.outer] = partial(_outer, _ufunc)
