"""Special functions. Their formulas cancel some digits, so they are computed in f64."""

from __future__ import annotations

import functools
import math

from tensmith.frontend.formulas import with_sign_of, with_slope_of
from tensmith.frontend.graph import Graph
from tensmith.frontend.torch.node import Node, imports
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F64

# From the first on, this many levels of the continued fraction give erfc. From the last, it is 0.
_TAIL, _LEVELS, _VANISHED = 2.5, 14, 28
_WINITZKI, _HALLEY_STEPS = 0.147, 3
# B(2k) / (2k (2k - 1)), which are enough from `_SHIFT` on.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_SHIFT = 8


def _complement(g: Graph, x: Value) -> Value:
    """1 - erf(x), and where that cancels, the even part of Laplace's continued fraction."""
    far = g.min(x, _VANISHED)
    divisor = square = g.mul(far, far)
    for k in range(_LEVELS, 0, -1):
        divisor = g.sub(square, g.div(k * (k - 0.5), g.add(divisor, 2 * k + 0.5)))
    divisor = g.mul(g.add(divisor, 0.5), math.sqrt(math.pi))
    tail = g.mul(g.exp(g.neg(square)), g.div(far, divisor))
    return g.select(g.compare(x, _TAIL, kind="ge"), tail, g.sub(1, g.erf(x)))


@imports("erfc")
def _erfc(g: Graph, n: Node, x: Value) -> Value:
    return _complement(g, g.to(x, F64))


@imports("erfinv")
def _erfinv(g: Graph, n: Node, given: Value) -> Value:
    """Winitzki's estimate has three digits, and Halley's method gives the rest."""
    y = g.abs(given := g.to(given, F64))
    log = g.log1p(g.neg(g.mul(y, y)))
    middle, spread = g.fma(log, 0.5, 2 / (math.pi * _WINITZKI)), g.div(log, -_WINITZKI)
    x = g.sqrt(g.div(spread, g.add(g.sqrt(g.fma(middle, middle, spread)), middle)))
    is_small = g.compare(y, 0.5, kind="lt")
    for _ in range(_HALLEY_STEPS):
        error = g.select(is_small, g.sub(g.erf(x), y), g.sub(g.sub(1, y), _complement(g, x)))
        newton = g.mul(error, g.mul(g.exp(g.mul(x, x)), math.sqrt(math.pi) / 2))
        x = g.sub(x, g.div(newton, g.fma(x, newton, 1)))
    x = with_sign_of(g, g.select(g.compare(y, 1, kind="eq"), math.inf, x), given)
    # The magnitude has a kink at 0, and the tangent has none.
    return g.select(g.compare(y, 0, kind="eq"), g.mul(given, math.sqrt(math.pi) / 2), x)


@imports("lgamma")
def _lgamma(g: Graph, n: Node, x: Value) -> Value:
    """Stirling's series. A small argument is shifted up, and a negative one is reflected."""
    a = g.abs(x := g.to(x, F64))
    is_small = g.compare(a, _SHIFT, kind="lt")
    z = g.select(is_small, g.add(a, _SHIFT), a)
    skipped = functools.reduce(g.mul, (g.add(a, k) for k in range(_SHIFT)))
    series, ratio = g.scalar(0, F64), g.reciprocal(g.mul(z, z))
    for coefficient in reversed(_STIRLING):
        series = g.fma(series, ratio, coefficient)
    rest = g.add(g.div(series, z), (math.log(2 * math.pi) - 1) / 2)
    y = g.fma(g.sub(z, 0.5), g.sub(g.log(z), 1), rest)
    y = g.sub(y, g.log(g.select(is_small, skipped, 1)))
    is_root = g.or_(*(g.compare(a, root, kind="eq") for root in (1, 2)))
    y = g.select(is_root, with_slope_of(g, g.scalar(0, F64), y), y)
    sine = g.abs(g.sin(g.mul(g.sub(a, g.round(a)), math.pi)))
    reflected = g.sub(g.sub(math.log(math.pi), g.add(g.log(a), g.log(sine))), y)
    return g.select(g.is_inf(x), math.inf, g.select(g.compare(x, 0, kind="lt"), reflected, y))
