"""Functions of single elements that several front ends have, and the graph dialect does not."""

from __future__ import annotations

import math

from tensmith_dialect.ir import Value
from tensmith_dialect.types import I1, DType

from .graph import Graph


def stopped(g: Graph, x: Value) -> Value:
    """`stop_gradient`, of any type."""
    if x.tensor.element.is_complex:
        return g.complex(g.stop_gradient(g.real(x)), g.stop_gradient(g.imag(x)))
    return g.stop_gradient(x) if x.tensor.element.is_float else x


def converted(g: Graph, x: Value, to: DType) -> Value:
    """NumPy's cast. A complex number becomes its real part, or as a flag whether it is not 0."""
    if x.tensor.element.is_complex and not to.is_complex:
        x = g.compare(x, 0, kind="ne") if to is I1 else g.real(x)
    return g.to(x, to)


def conjugate(g: Graph, x: Value) -> Value:
    """Of any type."""
    return g.conj(x) if x.tensor.element.is_complex else x


def angle(g: Graph, z: Value) -> Value:
    return g.atan2(g.imag(z), g.real(z))


def complex_log(g: Graph, z: Value) -> Value:
    return g.complex(g.log(g.abs(z)), angle(g, z))


def with_slope_of(g: Graph, x: Value, smooth: Value) -> Value:
    """x, with the derivatives of `smooth`, which must be finite. A special case that mends a
    formula's last bits is a constant, and would give a gradient of 0 just there."""
    return g.sub(g.stop_gradient(x), g.sub(g.stop_gradient(smooth), smooth))


def has_sign_bit(g: Graph, x: Value) -> Value:
    element = x.tensor.element
    bits = g.bitcast(x, to=element.signed) if element.is_float else x
    return g.compare(bits, 0, kind="lt")


def with_sign_of(g: Graph, x: Value, sign: Value) -> Value:
    """A NaN takes the sign too, on its bits. A number does not, since bits have no derivative."""
    element = x.tensor.element
    word, top = element.unsigned, 2 ** (element.bits - 1)
    size, signed = (g.bitcast(each, to=word) for each in (x, sign))
    joined = g.bitcast(g.or_(g.and_(size, top - 1), g.and_(signed, top)), to=element)
    is_opposite = g.compare(g.xor(size, signed), top, kind="ge")
    return g.select(g.is_nan(x), g.stop_gradient(joined), g.select(is_opposite, g.neg(x), x))


def skipping_nan(g: Graph, a: Value, b: Value, kind: str) -> Value:
    """The "max" or the "min", which is NaN only if both are."""
    extreme = g.graph(kind, a, b)
    if not a.tensor.element.is_float:
        return extreme
    return g.select(g.is_nan(a), b, g.select(g.is_nan(b), a, extreme))


def rounded_away(g: Graph, x: Value) -> Value:
    """To the nearest integer, with ties away from zero, as C's round."""
    whole = g.trunc(x)
    is_far = g.compare(g.abs(g.sub(x, whole)), 0.5, kind="ge")
    return g.select(is_far, g.add(whole, g.sign(x)), whole)


def floor_quotient(g: Graph, a: Value, b: Value) -> Value:
    """From the exact remainder, as Python does: 1 // 0.1 is 9."""
    element, rest, quotient = a.tensor.element, g.rem(a, b), g.div(a, b)
    signs_differ = g.xor(g.compare(rest, 0, kind="lt"), g.compare(b, 0, kind="lt"))
    excess = g.to(g.and_(g.compare(rest, 0, kind="ne"), signs_differ), element)
    if not element.is_float:
        return g.sub(quotient, excess)
    whole = g.sub(g.round(g.div(g.sub(a, rest), b)), excess)
    whole = g.select(g.compare(whole, 0, kind="eq"), with_sign_of(g, whole, quotient), whole)
    return g.select(g.compare(b, 0, kind="eq"), quotient, whole)


def hypotenuse(g: Graph, a: Value, b: Value) -> Value:
    return g.to(g.abs(g.complex(g.widened(a), g.widened(b))), a.tensor.element)


def logarithm(g: Graph, given: Value, base: int) -> Value:
    """Exact at the powers of its base, so that it can be rounded down."""
    x = g.widened(given)
    whole = g.round(rough := g.div(g.log(x), math.log(base)))
    is_power = g.compare(g.pow(base, whole), x, kind="eq")
    is_off = g.and_(is_power, g.compare(whole, rough, kind="ne"))
    return g.to(g.select(is_off, with_slope_of(g, whole, rough), rough), given.tensor.element)


def cube_root(g: Graph, given: Value) -> Value:
    """1/3 is rounded, and a step of Newton's method makes up for that."""
    x = g.widened(given)
    root = with_sign_of(g, g.pow(g.abs(x), 1 / 3), x)
    step = g.div(g.sub(g.div(g.div(x, root), root), root), 3)
    return g.to(g.select(g.is_nan(step), root, g.add(root, step)), given.tensor.element)
