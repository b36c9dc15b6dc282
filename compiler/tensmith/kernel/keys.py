"""Integers that stand for floats in a maximum or a minimum.

On x86, IEEE's maximum is a chain of six instructions, and that of integers is one. A float's bits
are in its order once those of a negative one's magnitude are flipped, and the NaNs then lie at both
ends. Adding a constant wraps them all around to the end that wins, and puts the infinity that is
the identity at the other.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.loop.builder import LoopBuilder, Var
from tensmith.loop.math.floats import format_of
from tensmith_dialect.ir import Op
from tensmith_dialect.types import F32, F64, DType


@dataclass(frozen=True)
class Keys:
    """What a reduction joins in place of its terms. These are the terms themselves."""

    element: DType

    @staticmethod
    def of(b: LoopBuilder, reduction: Op) -> Keys:
        terms, sign = reduction.result.tensor.element, {"max": -1, "min": 1}.get(reduction["kind"])
        if not sign or terms not in (F32, F64) or b.target.has_float_extremes:
            return Keys(terms)
        format = format_of(b.constant(0, terms))
        return _Integers(format.signed, terms, sign * format.fraction_mask)

    def encode(self, x: Var) -> Var:
        return x

    def decode(self, key: Var) -> Var:
        return key


@dataclass(frozen=True)
class _Integers(Keys):
    floats: DType
    turn: int

    def _flipped(self, bits: Var) -> Var:
        return bits ^ (bits >> self.element.bits - 1) & self.element.limits[1]

    def encode(self, x: Var) -> Var:
        return self._flipped(x.bitcast(self.element)) + self.turn

    def decode(self, key: Var) -> Var:
        return self._flipped(key - self.turn).bitcast(self.floats)
