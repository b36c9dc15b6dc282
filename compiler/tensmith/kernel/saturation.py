"""Rounding to 8 or 16 bits, as quantization does, in few vector instructions.

    saturate(round(x) + zero)   is   round(clamp(x, least - zero, greatest - zero)) + zero

Adding 1.5 * 2^23 to the clamped x rounds it, and leaves the integer in the sum's last bits. Taking
that number away again gives the integer as a float, so what is quantized and at once dequantized
never leaves f32.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensmith.loop.builder import Var
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.types import F32, I32, DType

_SHIFT = 1.5 * 2**23
_MOST_BITS = 16


def _operands(value: Value, name: str) -> tuple[Value, ...]:
    return tuple(value.op.operands) if value.op and value.op.name == f"graph.{name}" else ()


def _is_within(value: Value, element: DType) -> bool:
    """Whether this float is known to be one of the element's integers."""
    if value.op and value.op.name == "graph.constant":
        number, (least, greatest) = float(value.op["value"].elements[0]), element.limits
        return number.is_integer() and least <= number <= greatest
    return any(x.tensor.element is element for x in _operands(value, "cast"))


@dataclass(frozen=True)
class _Saturated:
    x: Var
    zero: Var
    element: DType

    @staticmethod
    def of(value: Value, known: Mapping[Value, Var]) -> _Saturated | None:
        element, source = value.tensor.element, _operands(value, "cast")
        if not (source and element.is_integer and element.bits <= _MOST_BITS):
            return None
        whole, *zero = _operands(source[0], "add") or source
        steps = _operands(whole, "round")
        if not steps or whole.tensor.element is not F32 or not {*steps, *zero} <= known.keys():
            return None
        if zero and not _is_within(zero[0], element):
            return None
        x = known[steps[0]]
        return _Saturated(x, known[zero[0]] if zero else x.b.constant(0, F32), element)

    def shifted(self) -> Var:
        """NaN has to become 0, which for an unsigned type the first comparison sees to."""
        b, x = self.x.b, self.x
        least, greatest = (limit - self.zero for limit in self.element.limits)
        if self.element.kind == "signed":
            x = b.select(x.eq(x), x, -self.zero)
        x = b.select(x > least, x, least)
        return b.select(x < greatest, x, greatest) + _SHIFT

    def as_integer(self) -> Var:
        steps, zero = (x.bitcast(I32) for x in (self.shifted(), self.zero + _SHIFT))
        return steps.convert(self.element) + zero.convert(self.element)

    def as_float(self, less: Var | float = 0) -> Var:
        return self.shifted() - (_SHIFT - self.zero + less)


def saturating(op: Op, known: Mapping[Value, Var]) -> Var | None:
    """A cast that ends a quantization, one of that to f32, or the subtraction of a zero point from
    the latter. None for any other op."""
    if found := _Saturated.of(op.result, known):
        return found.as_integer()
    floats, *zero = op.operands if op.name == "graph.sub" else [op.result]
    codes = _operands(floats, "cast")
    found = _Saturated.of(codes[0], known) if codes and floats.tensor.element is F32 else None
    if found and all(_is_within(each, found.element) for each in zero):
        return found.as_float(*(known[each] for each in zero))
    return None
