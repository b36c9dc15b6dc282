"""The functions of a complex number that the graph dialect has only for real ones."""

from __future__ import annotations

from collections.abc import Callable

from tensmith.frontend.formulas import complex_log
from tensmith_dialect.ir import Value

from .broadcasts import Broadcasting


def _times_i(g: Broadcasting, z: Value) -> Value:
    return g.complex(g.neg(g.imag(z)), g.real(z))


def _over_i(g: Broadcasting, z: Value) -> Value:
    return g.complex(g.imag(z), g.neg(g.real(z)))


def _over(g: Broadcasting, z: Value, x: Value) -> Value:
    return g.complex(g.div(g.real(z), x), g.div(g.imag(z), x))


def _log1p(g: Broadcasting, z: Value) -> Value:
    """Near 0, |1 + z|^2 - 1 is taken without the 1."""
    x, y, far = g.real(z), g.imag(z), complex_log(g, g.add(z, 1))
    near = g.mul(g.log1p(g.fma(x, g.add(x, 2), g.mul(y, y))), 0.5)
    return g.complex(g.select(g.compare(g.abs(z), 0.5, kind="lt"), near, g.real(far)), g.imag(far))


def _expm1(g: Broadcasting, z: Value) -> Value:
    x, y = g.real(z), g.imag(z)
    half = g.sin(g.mul(y, 0.5))
    real = g.sub(g.mul(g.expm1(x), g.cos(y)), g.mul(g.mul(half, half), 2))
    return g.complex(real, g.imag(g.exp(z)))


def _sin(g: Broadcasting, z: Value) -> Value:
    x, y = g.real(z), g.imag(z)
    return g.complex(g.mul(g.sin(x), g.cosh(y)), g.mul(g.cos(x), g.sinh(y)))


def _cos(g: Broadcasting, z: Value) -> Value:
    x, y = g.real(z), g.imag(z)
    return g.complex(g.mul(g.cos(x), g.cosh(y)), g.neg(g.mul(g.sin(x), g.sinh(y))))


def _tanh(g: Broadcasting, z: Value) -> Value:
    """The addition theorem, with sech(x)^2 for 1 - tanh(x)^2 so that nothing cancels."""
    x, u = g.real(z), g.tan(g.imag(z))
    t, sech = g.tanh(x), g.reciprocal(g.cosh(x))
    above = g.complex(g.mul(t, g.fma(u, u, 1)), g.mul(u, g.mul(sech, sech)))
    return _over(g, above, g.fma(g.mul(t, u), g.mul(t, u), 1))


def _pow(g: Broadcasting, z: Value, w: Value) -> Value:
    is_zero = g.and_(g.compare(z, 0, kind="eq"), g.compare(g.real(w), 0, kind="gt"))
    power = g.select(is_zero, 0, g.exp(g.mul(w, complex_log(g, z))))
    return g.select(g.compare(w, 0, kind="eq"), 1, power)


def _atan2(g: Broadcasting, y: Value, x: Value) -> Value:
    radius = g.sqrt(g.add(g.mul(x, x), g.mul(y, y)))
    return _over_i(g, complex_log(g, g.div(g.add(x, _times_i(g, y)), radius)))


def compared(g: Broadcasting, a: Value, b: Value, kind: str) -> Value:
    """By the real parts, and then the imaginary ones."""
    is_tied = g.compare(g.real(a), g.real(b), kind="eq")
    by_real, by_imag = (g.compare(part(a), part(b), kind=kind) for part in (g.real, g.imag))
    return g.select(is_tied, by_imag, by_real)


ON_COMPLEX: dict[str, Callable[..., Value]] = {
    "log": complex_log,
    "log1p": _log1p,
    "expm1": _expm1,
    "sin": _sin,
    "cos": _cos,
    "tanh": _tanh,
    "tan": lambda g, z: _over_i(g, _tanh(g, _times_i(g, z))),
    "pow": _pow,
    "atan2": _atan2,
    "rsqrt": lambda g, z: g.div(1, g.sqrt(z)),
    "sigmoid": lambda g, z: g.div(1, g.add(g.exp(g.neg(z)), 1)),
    "sign": lambda g, z: g.select(g.compare(z, 0, kind="eq"), z, _over(g, z, g.abs(z))),
    "max": lambda g, a, b: g.select(compared(g, a, b, "ge"), a, b),
    "min": lambda g, a, b: g.select(compared(g, a, b, "le"), a, b),
}
_ON_FLAGS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def on_any_type(name: str) -> Callable[..., Value]:
    """A graph op, also for complex numbers and for flags, whose sum is their `or`."""

    def apply(g: Broadcasting, *operands: Value) -> Value:
        kind = operands[0].tensor.element.kind
        if kind == "complex" and name in ON_COMPLEX:
            return ON_COMPLEX[name](g, *operands)
        return g.graph(_ON_FLAGS.get(name, name) if kind == "bool" else name, *operands)

    return apply
