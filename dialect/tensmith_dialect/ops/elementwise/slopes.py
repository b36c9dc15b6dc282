"""The derivatives of pointwise ops that take more than a line.

A slope is `(m, y, *operands, **attributes) -> dy/dx`, traced like a formula, where y is the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

from tensmith_dialect.backward import Backward, Pullback, Share, conjugate
from tensmith_dialect.ir import Value
from tensmith_dialect.terms import Term, Terms
from tensmith_dialect.types import I1
from tensmith_dialect.views import cast

Slope: TypeAlias = Callable[..., Term]


def slopes(*each: Slope | int) -> Pullback:
    """A pointwise op's derivative, from a slope for each operand. A slope may be the number 1 or
    -1, or give a condition, for 1 where that holds and 0 elsewhere."""

    def share(d: Backward, operands: Sequence[Value], slope: Slope | int) -> Value:
        if isinstance(slope, int):
            return d.cotangent if slope == 1 else d.b.graph("neg", d.cotangent)
        m = Terms(d.b)
        factor = slope(m, m(d.result), *map(m, operands), **d.op.meaning).value
        if factor.tensor.element is I1:
            return d.b.graph("select", factor, d.cotangent, 0)
        return d.times(d.cotangent, conjugate(d.b, factor))

    return lambda d, *operands: [partial(share, d, operands, slope) for slope in each]


def of_select(d: Backward, condition: Value, a: Value, b: Value) -> Sequence[Share]:
    choose = partial(d.b.graph, "select", condition)
    return None, lambda: choose(d.cotangent, 0), lambda: choose(0, d.cotangent)


def of_mul_no_nan(d: Backward, a: Value, b: Value) -> Sequence[Share]:
    """Where a 0 has won over a factor that is not finite, both slopes are 0."""
    m = Terms(d.b)

    def share(own: Term, other: Term) -> Value:
        slope = m.select(own.eq(0) & ~(m.abs(other) < math.inf), 0, other)
        return m.mul_no_nan(d.cotangent, slope).value

    return partial(share, m(a), m(b)), partial(share, m(b), m(a))


def of_cast(d: Backward, x: Value) -> Value:
    to = x.tensor.element
    drops_a_part = d.cotangent.tensor.element.is_complex and not to.is_complex
    return cast(d.b, d.b.graph("real", d.cotangent) if drops_a_part else d.cotangent, to)


def of_bitcast(d: Backward, x: Value) -> Value:
    if (to := d["to"]) is not d.op.operands[0].tensor.element:
        raise d.refusal(f"it reads the bits of one float as another, {to}")
    return d.cotangent


def of_abs(d: Backward, x: Value) -> Value:
    m = Terms(d.b)
    if not x.tensor.element.is_complex:
        return d.times(d.cotangent, m.sign(x).value)
    length = m.select(m(d.result).eq(0), 1, d.result)
    parts = (d.times(d.cotangent, (part / length).value) for part in (m.real(x), m.imag(x)))
    return d.b.graph("complex", *parts)


def of_extreme(d: Backward, *operands: Value) -> Sequence[Share]:
    """Operands that tie have equal shares."""
    m, element = Terms(d.b), d.result.tensor.element
    if len(operands) == 2:  # as in a ReLU, which then needs neither its result nor a division
        (a, b), g = map(m, operands), m(d.cotangent)
        part, (high, low) = m.select(a.eq(b), g * 0.5, g), (a >= b, b >= a)
        order = (high, low) if d.op.name == "graph.max" else (low, high)
        return [m.select(each, part, 0).value for each in order]
    wins = [m(x).eq(m(d.result)) for x in operands]
    count = reduce(m.add, (m.cast(each, to=element) for each in wins))
    part = m(d.cotangent) / m.max(count, 1)
    return [m.select(each, part, 0).value for each in wins]


def is_unclamped(m: Terms, y: Term, x: Term, low: Term, *high: Term) -> Term:
    return (x >= low) & y.eq(x)


def is_at_low(m: Terms, y: Term, x: Term, low: Term, *high: Term) -> Term:
    return (x < low) & y.eq(low)


def is_at_high(m: Terms, y: Term, x: Term, low: Term, high: Term) -> Term:
    return m.max(x, low) > high


def of_divisor(m: Terms, y: Term, a: Term, b: Term, **_: bool) -> Term:
    """y = a - n * b for a whole n. The quotient a / b could round up to the next."""
    return m.round((y - a) / b)


def of_base(m: Terms, y: Term, a: Term, b: Term) -> Term:
    """a^0 is 1 even at a = 0."""
    known = b.value.op
    if known is not None and known.name == "graph.constant" and not b.value.tensor.rank:
        power = float(known["value"].array())
        if power in (2, 3):
            return m.mul(a if power == 2 else a * a, power)
    return m.mul_no_nan(b, m.pow(a, b - 1))


def of_exponent(m: Terms, y: Term, a: Term, b: Term) -> Term:
    """0^b is constant for b > 0."""
    return y * m.log(m.select(a.eq(0), 1, a))


def of_silu(m: Terms, y: Term, x: Term) -> Term:
    gate = m.sigmoid(x)
    return gate + m.mul_no_nan(x, gate * (1 - gate))


def of_gelu(m: Terms, y: Term, x: Term, approximate: str) -> Term:
    x = m.clamp(x, -40, 40)  # from there on the slope is 0 or 1 in f64, and x^3 could overflow
    square = x * x
    if approximate == "tanh":
        scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
        gate = m.sigmoid(x * (scale + scale * cubic * square))
        return gate + x * gate * (1 - gate) * (scale + 3 * scale * cubic * square)
    density = m.exp(square * -0.5) * (1 / math.sqrt(2 * math.pi))
    return 0.5 + 0.5 * m.erf(x * math.sqrt(0.5)) + x * density


def of_asin(m: Terms, y: Term, x: Term) -> Term:
    """1 - x * x would cancel near 1."""
    return m.rsqrt((1 - x) * (1 + x))


def of_asinh(m: Terms, y: Term, x: Term) -> Term:
    """Where x * x overflows, 1 is nothing beside it."""
    size = m.abs(x)
    return m.select(size > 2.0**30, 1 / size, m.rsqrt(x * x + 1))


def over_squared_length(m: Terms, part: Term, a: Term, b: Term) -> Term:
    """part / (a^2 + b^2), with no overflow on the way, and 0 at the origin."""
    scale = m.max(m.abs(a), m.abs(b))
    scale = m.select(scale.eq(0), math.inf, scale)
    a, b = a / scale, b / scale
    return part / scale / m.select((a * a + b * b).eq(0), 1, a * a + b * b) / scale
