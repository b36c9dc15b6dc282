"""Pointwise ops on complex numbers, in terms of their parts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensmith.loop.builder import Var
from tensmith.loop.complex import Complex, ComplexVar
from tensmith_dialect.types import F32

from .exponential import exp
from .floats import magnitude
from .rounding import cast
from .trigonometric import cos, sin


def _is_inf(z: Complex) -> Var:
    return magnitude(z.real).eq(math.inf) | magnitude(z.imag).eq(math.inf)


def _rescaled(z: Complex) -> tuple[Complex, Callable[[float], Var]]:
    """z times a power of 4 after which its squares neither overflow nor underflow, and any power
    of that factor."""
    b = z.real.b
    limit, step = (2.0**50, 2.0**90) if z.real.element is F32 else (2.0**480, 2.0**600)
    size = magnitude(z.real) + magnitude(z.imag)

    def factor(power: float) -> Var:
        small = b.select(size < 1 / limit, size.like(step**power), 1)
        return b.select(size > limit, size.like(step**-power), small)

    return z.scaled(factor(1)), factor


def _hypotenuse(z: Complex) -> Var:
    b = z.real.b
    return b.apply("sqrt", b.fma(z.real, z.real, z.imag * z.imag))


def _modulus(z: Complex) -> Var:
    near, factor = _rescaled(z)
    return z.real.b.select(_is_inf(z), math.inf, _hypotenuse(near) * factor(-1))


def _sqrt(z: Complex) -> Complex:
    """The larger part is sqrt((|z| + |real|) / 2), and the other follows without cancellation."""
    b, (near, factor) = z.real.b, _rescaled(z)
    large = b.apply("sqrt", (_hypotenuse(near) + magnitude(near.real)) * 0.5) * factor(-0.5)
    large = b.select(_is_inf(z), math.inf, large)
    small = b.select(large.eq(0), 0, magnitude(z.imag) / (large + large))
    small = b.select(magnitude(z.imag).eq(math.inf), math.inf, small)
    root = Complex(small, large).where(z.real < 0, Complex(large, small))
    return root.conjugate().where((z.imag < 0) | (1 / z.imag < 0), root)


def _divide(x: Complex, y: Complex) -> Complex:
    """Smith's method, which squares nothing. Dividing by 0 divides each part by +0."""
    b, is_flat = x.real.b, magnitude(y.real) >= magnitude(y.imag)
    x, y = (z.where(is_flat, Complex(z.imag, -z.real)) for z in (x, y))
    ratio = y.imag / y.real
    turned = Complex(b.fma(x.imag, ratio, x.real), b.fma(-x.real, ratio, x.imag))
    is_zero = y.real.eq(0) & is_flat
    above, below = x.where(is_zero, turned), b.select(is_zero, 0, b.fma(y.imag, ratio, y.real))
    return Complex(above.real / below, above.imag / below)


def _exp(z: Complex) -> Complex:
    size = exp(z.real)
    return Complex(size * cos(z.imag), size.b.select(z.imag.eq(0), z.imag, size * sin(z.imag)))


def _compare(x: Complex, y: Complex, kind: str) -> Var:
    equal = x.real.eq(y.real) & x.imag.eq(y.imag)
    return equal if kind == "eq" else ~equal


_RULES: Mapping[str, Callable[..., Complex | Var]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _divide,
    "reciprocal": lambda z: _divide(Complex.of(z.real.like(1)), z),
    "abs": _modulus,
    "sqrt": _sqrt,
    "exp": _exp,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "conj": Complex.conjugate,
    "complex": lambda real, imag: Complex(real.real, imag.real),
    "cast": lambda z, to: Complex(cast(z.real, to.part), cast(z.imag, to.part)),
    "compare": _compare,
    "is_nan": lambda z: z.real.ne(z.real) | z.imag.ne(z.imag),
    "is_inf": _is_inf,
}


def complex_pointwise(name: str, operands: Sequence[Var], attributes: Mapping[str, Any]) -> Var:
    result = _RULES[name](*map(Complex.of, operands), **attributes)
    return ComplexVar(result) if isinstance(result, Complex) else result
