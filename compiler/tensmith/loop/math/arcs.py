"""The inverse trigonometric functions."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.loop.builder import Var

from .coefficients import ASIN, ATAN
from .floats import bits_of, format_of, magnitude, polynomial, times_sign
from .trigonometric import HALF_PI


def _odd(x: Var, square: Var, coefficients: Sequence[float]) -> Var:
    return x.b.fma(x * square, polynomial(square, coefficients), x)


def _complement(angle: Var, quarter_turns: int = 1) -> Var:
    """pi/2 - angle, or pi - angle."""
    high, low = format_of(angle).parts(quarter_turns * HALF_PI)
    return (high - angle) + low


def _folded_asin(x: Var) -> tuple[Var, Var]:
    """Whether |x| > 1/2; if so acos |x|, which is 2 asin sqrt((1 - |x|) / 2), and else asin |x|."""
    b, a = x.b, magnitude(x)
    steep = a > 0.5
    square = b.select(steep, b.fma(a, -0.5, 0.5), a * a)
    angle = _odd(b.select(steep, b.apply("sqrt", square), a), square, ASIN[x.element])
    return steep, b.select(steep, angle + angle, angle)


def asin(x: Var) -> Var:
    steep, angle = _folded_asin(x)
    return times_sign(x.b.select(steep, _complement(angle), angle), x)


def acos(x: Var) -> Var:
    steep, angle = _folded_asin(x)
    near_an_end = x.b.select(x < 0, _complement(angle, 2), angle)
    return x.b.select(steep, near_an_end, _complement(times_sign(angle, x)))


def _first_quadrant(y: Var, x: Var) -> Var:
    """The angle of a point with x, y >= 0, from a slope of at most 1."""
    b, steep = x.b, y > x
    slope = b.select(steep, x, y) / b.select(steep, y, x)
    angle = _odd(slope, slope * slope, ATAN[x.element])
    return b.select(steep, _complement(angle), angle)


def atan(x: Var) -> Var:
    return times_sign(_first_quadrant(magnitude(x), x.like(1)), x)


def atan2(y: Var, x: Var) -> Var:
    b, rise, run = x.b, magnitude(y), magnitude(x)
    # Two zeros or two infinities have no quotient.
    diagonal = b.select(rise.eq(0), rise, float(HALF_PI / 2))
    angle = b.select(rise.eq(run), diagonal, _first_quadrant(rise, run))
    return times_sign(b.select(bits_of(x) < 0, _complement(angle, 2), angle), y)
