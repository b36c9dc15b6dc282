"""The lattice of value bounds, and how arithmetic moves them.

An integer's bounds are sizes, so an iota over N lies in [0, N - 1]. A result that is not proved to
fit its type may have wrapped, and gets the type's whole range. A float's bounds are floats, rounded
as the op rounds, and say nothing of NaN: that is a flag of its own. Zeros have no sign here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.ops.arithmetic import convert
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, Array, DType

# Symbolic bounds can double in length with each op.
_MAX_LENGTH = 200
# What these give for any number, and whether an infinity gives NaN.
_IMAGES = {
    "exp": (0, math.inf, False),
    "sigmoid": (0, 1, False),
    "tanh": (-1, 1, False),
    "erf": (-1, 1, False),
    "sin": (-1, 1, True),
    "cos": (-1, 1, True),
}
_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}


@dataclass(frozen=True)
class Interval:
    """Each value lies in [low, high], or is NaN where `nan` allows that."""

    low: Any
    high: Any
    nan: bool = False

    @staticmethod
    def everything(element: DType) -> Interval:
        if element.is_integer or element is I1:
            return Interval(*element.limits)
        return Interval(-math.inf, math.inf, nan=True)

    @staticmethod
    def of(array: Array, element: DType) -> Interval:
        if not array.size or element.kind == "complex":
            return Interval.everything(element)
        if not element.is_float:
            return Interval(int(array.min()), int(array.max()))
        numbers = array[array == array].astype(np.float64)
        low, high = (numbers.min(), numbers.max()) if numbers.size else (0, 0)
        return Interval(float(low), float(high), numbers.size < array.size)

    @property
    def is_finite(self) -> bool:
        return bool(-math.inf < self.low and self.high < math.inf)


class Arithmetic:
    """The transfer functions, under what is known of the sizes."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges

    def at_most(self, a: Any, b: Any) -> bool:
        if isinstance(a, float) or isinstance(b, float):
            return bool(a <= b)
        return self.ranges.nonnegative(b - a)

    def least(self, *ends: Any) -> Any:
        return functools.reduce(lambda a, b: self._ordered(a, b)[0], ends)

    def greatest(self, *ends: Any) -> Any:
        return functools.reduce(lambda a, b: self._ordered(a, b)[1], ends)

    def _ordered(self, a: Any, b: Any) -> tuple[Any, Any]:
        if self.at_most(a, b):
            return a, b
        return (b, a) if self.at_most(b, a) else (sizes.minimum(a, b), sizes.maximum(a, b))

    def join(self, *parts: Interval) -> Interval:
        low, high = self.least(*(p.low for p in parts)), self.greatest(*(p.high for p in parts))
        return Interval(low, high, any(part.nan for part in parts))

    def fitted(self, low: Size, high: Size, element: DType) -> Interval:
        least, most = element.limits
        fits = self.at_most(least, low) and self.at_most(high, most)
        return Interval(low, high) if fits else Interval.everything(element)

    def apply(self, name: str, operands: Sequence[Interval], element: DType) -> Interval:
        """The bounds of a pointwise op whose result, and operands but for a condition, have one
        element type."""
        zero = Interval(0.0, 0.0) if element.is_float else Interval(0, 0)
        nan = any(operand.nan for operand in operands)
        match name, operands:
            case "select", [condition, a, b]:
                found = a if condition.low == 1 else b if condition.high == 0 else self.join(a, b)
            case "max" | "min", _:
                pick = self.greatest if name == "max" else self.least
                lows, highs = zip(*((x.low, x.high) for x in operands), strict=True)
                found = Interval(pick(*lows), pick(*highs), nan)
            case "relu", [x]:
                found = self.apply("max", [x, zero], element)
            case "clamp", [x, low, *high]:
                found = self.apply("min", [self.apply("max", [x, low], element), *high], element)
            case "neg", [x]:
                found = self.apply("sub", [zero, x], element)
            case "abs", [x]:
                low, high = self.greatest(x.low, -x.high, zero.low), self.greatest(-x.low, x.high)
                found = (
                    Interval(low, high, nan)
                    if element.is_float
                    else self.fitted(low, high, element)
                )
            case _ if element.is_float:
                found = self._on_floats(name, operands, element)
            case _:
                found = self._on_integers(name, operands, element)
        return (
            found if len(f"{found.low}{found.high}") < _MAX_LENGTH else Interval.everything(element)
        )

    def _on_integers(self, name: str, operands: Sequence[Interval], element: DType) -> Interval:
        natural = [self.at_most(0, x.low) for x in operands]
        match name, operands:
            case "add", [a, b]:
                return self.fitted(a.low + b.low, a.high + b.high, element)
            case "sub", [a, b]:
                return self.fitted(a.low - b.high, a.high - b.low, element)
            case "mul", [a, b]:
                corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
                return self.fitted(self.least(*corners), self.greatest(*corners), element)
            case "div", [a, b] if natural[0] and self.at_most(1, b.low):
                return Interval(sizes.floordiv(a.low, b.high), sizes.floordiv(a.high, b.low))
            case "rem" | "mod", [a, b] if natural[1]:
                most = self.greatest(b.high - 1, 0)
                if natural[0]:
                    return Interval(0, self.least(a.high, most))
                if name == "rem":
                    return Interval(-most, most)
                return Interval(0, most)
            case "and", _ if any(natural):
                highs = (x.high for x, plain in zip(operands, natural, strict=True) if plain)
                return Interval(0, self.least(*highs))
            case "right_shift", [a, Interval(int(low), int(high))] if all(natural):
                if high < element.bits:
                    return Interval(a.low // 2**high, a.high // 2**low)
        return Interval.everything(element)

    def _on_floats(self, name: str, operands: Sequence[Interval], element: DType) -> Interval:
        nan, finite = any(x.nan for x in operands), all(x.is_finite for x in operands)
        match name, operands:
            case "add", [a, b]:
                ends = [a.low + b.low, a.high + b.high]
            case "sub", [a, b]:
                ends = [a.low - b.high, a.high - b.low]
            case "mul", [a, b]:
                ends = [x * y if x and y else 0.0 for x in (a.low, a.high) for y in (b.low, b.high)]
            case _, [x] if name in _ROUNDINGS:
                ends = list(_ROUNDINGS[name]([x.low, x.high]))
                finite = True  # an infinity stays itself
            case _ if name in _IMAGES:
                low, high, periodic = _IMAGES[name]
                return Interval(float(low), float(high), nan or (periodic and not finite))
            case _:
                return Interval.everything(element)
        if any(map(math.isnan, ends)):
            return Interval.everything(element)
        # Rounding is monotonic. Only an infinity makes NaN of numbers: inf - inf, or 0 * inf.
        return replace(_converted(np.array(ends), element), nan=nan or not finite)

    def cast(self, x: Interval, source: DType, element: DType) -> Interval:
        if element is I1 or source.kind == "complex":
            return Interval.everything(element)
        if source.is_float:
            found = _converted(np.array([x.low, x.high]), element)
            if element.is_float:
                return replace(found, nan=x.nan)
            return self.join(found, Interval(0, 0)) if x.nan else found
        if element.is_integer:
            wider = element.limits[0] <= source.limits[0] and source.limits[1] <= element.limits[1]
            return x if wider else self.fitted(x.low, x.high, element)
        low = x.low if isinstance(x.low, int) else source.limits[0]
        high = x.high if isinstance(x.high, int) else source.limits[1]
        least, most = source.limits
        ends = [min(max(end, least), most) for end in (low, high)]
        return _converted(np.array(ends, source.dtype), element)


def _converted(ends: Array, element: DType) -> Interval:
    with np.errstate(all="ignore"):
        return Interval.of(convert(ends, element), element)
