"""Formulas on the bits of numbers, which StableHLO and the `arith` and `math` dialects share."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensmith_dialect.ir import Value
from tensmith_dialect.types import DType

from .broadcasts import Broadcasting


def as_bits(g: Broadcasting, x: Value, element: DType) -> Value:
    return x if x.tensor.element is element else g.bitcast(x, to=element)


def unsigned(g: Broadcasting, x: Value) -> Value:
    return as_bits(g, x, x.tensor.element.unsigned)


def read_as(signed: bool, formula: Callable[..., Value] | str) -> Callable[..., Value]:
    """A formula or an op that takes its operands' bits as signed or unsigned integers."""

    def apply(g: Broadcasting, *operands: Value) -> Value:
        element = operands[0].tensor.element
        given = (as_bits(g, x, element.signed if signed else element.unsigned) for x in operands)
        y = g.graph(formula, *given) if isinstance(formula, str) else formula(g, *given)
        return as_bits(g, y, element)

    return apply


def _ones_in(g: Broadcasting, x: Value) -> Value:
    """Adds neighbouring fields of 1, 2 and 4 bits, and then all the bytes by one product."""
    bits, full = x.tensor.element.bits, x.tensor.element.limits[1]
    for width in (1, 2, 4):
        mask = full // (2**width + 1)
        x = g.add(g.and_(x, mask), g.and_(g.right_shift(x, width), mask))
    return g.right_shift(g.mul(x, full // 255), bits - 8)


def _leading_zeros(g: Broadcasting, x: Value) -> Value:
    for step in range(x.tensor.element.bits.bit_length() - 1):
        x = g.or_(x, g.right_shift(x, 2**step))
    return _ones_in(g, g.not_(x))


def _high_product(g: Broadcasting, a: Value, b: Value) -> Value:
    half = a.tensor.element.bits // 2
    (a0, a1), (b0, b1) = ((g.and_(x, 2**half - 1), g.right_shift(x, half)) for x in (a, b))
    middle = g.add(g.mul(a1, b0), g.right_shift(g.mul(a0, b0), half))
    other = g.add(g.mul(a0, b1), g.and_(middle, 2**half - 1))
    return g.add(g.mul(a1, b1), g.add(g.right_shift(middle, half), g.right_shift(other, half)))


ones_in, leading_zeros = read_as(False, _ones_in), read_as(False, _leading_zeros)
trailing_zeros = read_as(False, lambda g, x: _ones_in(g, g.and_(g.not_(x), g.sub(x, 1))))
high_product_unsigned = read_as(False, _high_product)


def high_product(g: Broadcasting, a: Value, b: Value) -> Value:
    """The upper half of a product of twice the width."""
    high = high_product_unsigned(g, a, b)
    for x, other in ((a, b), (b, a)) if a.tensor.element.kind == "signed" else ():
        high = g.sub(high, g.select(g.compare(x, 0, kind="lt"), other, 0))
    return high


def in_total_order(g: Broadcasting, x: Value) -> Value:
    """Integers that compare as floats do in IEEE 754's total order, from -NaN to NaN."""
    bits = as_bits(g, x, integer := x.tensor.element.signed)
    return g.xor(bits, g.and_(g.right_shift(bits, integer.bits - 1), integer.limits[1]))


def with_precision(g: Broadcasting, x: Value, exponent_bits: int, fraction_bits: int) -> Value:
    """Rounded to nearest even in a narrower format that has no subnormal numbers. Without a
    fraction it has no NaN either."""
    element, bits = x.tensor.element, unsigned(g, x)
    own, top = element.fraction_bits, 2 ** (element.bits - 1)
    if (lost := own - fraction_bits) > 0:
        bias = g.add(g.and_(g.right_shift(bits, lost), 1), 2 ** (lost - 1) - 1)
        bits = g.and_(g.add(bits, bias), 2 * top - 2**lost)
    if exponent_bits < element.bits - 1 - own:
        infinity, reach = top - 2**own, 2 ** (exponent_bits - 1) - 1
        middle, exponent, sign = infinity >> own + 1, g.and_(bits, infinity), g.and_(bits, top)
        is_huge = g.compare(exponent, middle + reach << own, kind="gt")
        is_tiny = g.compare(exponent, middle - reach << own, kind="le")
        bits = g.select(is_huge, g.or_(sign, infinity), g.select(is_tiny, sign, bits))
    return g.select(g.is_nan(x), x if fraction_bits else math.inf, as_bits(g, bits, element))
