"""Ops that a target may have no instruction for, in plain arithmetic with the same results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.types import (
    BF16,
    F32,
    I1,
    I16,
    I32,
    NARROW,
    UI16,
    UI32,
    DType,
    element_in,
    lanes_in,
    with_lanes,
)

from .scopes import Scopes

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
# f32's exponent bias less f16's, and the least normal f16, both as an f32's bits.
_REBIAS, _LEAST_NORMAL = 112 << 23, 113 << 23
_HALF = 0x3F000000  # 0.5, whose last place is the least subnormal f16


class _Words:
    """Ops on `count` lanes. A number as an operand is an i32 in every lane."""

    def __init__(self, scopes: Scopes, count: int) -> None:
        self.scopes, self.count = scopes, count

    def __call__(self, name: str, *operands: Value | int, to: DType = I32, **more: object) -> Value:
        words, type = with_lanes(I32, self.count), with_lanes(to, self.count)
        values = [self.scopes.constant(x, words) if isinstance(x, int) else x for x in operands]
        return self.scopes.add(f"loop.{name}", values, type, **more).result

    def compare(self, kind: str, a: Value, b: int) -> Value:
        return self("compare", a, b, to=I1, kind=kind)

    def select(self, condition: Value, a: Value | int, b: Value | int) -> Value:
        return self("select", condition, a, b)

    def as_type(self, element: DType, name: str, a: Value, b: int) -> Value:
        bits = self.scopes.constant(b, with_lanes(element, self.count))
        return self("bitcast", self(name, self("bitcast", a, to=element), bits, to=element))

    def zero_filled(self, bits: Value, dropped: int) -> Value:
        return self.as_type(UI32, "shr", bits, dropped)

    def rounded(self, bits: Value, dropped: int) -> Value:
        """Without its last bits, to nearest with ties to even."""
        odd = self("and", self.zero_filled(bits, dropped), 1)
        nearest = self("add", self("add", bits, (1 << dropped - 1) - 1), odd)
        return self.zero_filled(nearest, dropped)


def expanded(
    scopes: Scopes, op: Op, operands: Sequence[Value], is_native: Callable[[Op], bool]
) -> Value | None:
    """The result of a conversion or a dot product, unless the op can stay as it is."""
    old, new = element_in(op.operands[0].type), element_in(op.result.type)
    m = _Words(scopes, lanes_in(op.result.type))
    if op.name == "loop.dot_pairs":
        return _dot_pairs(m, operands)
    if op.name == "loop.dot":
        return None if is_native(op) else _dot(m, *operands, is_signed=op["a"] == "signed")
    if old not in NARROW and new not in NARROW:
        return None
    if F32 not in (old, new):
        raise CompileError("f16 and bf16 convert only to and from f32")
    if is_native(op):
        return None
    if new is F32:
        bits = m("convert", m("bitcast", operands[0], to=UI16))
        return m("bitcast", m("shl", bits, 16) if old is BF16 else _from_f16(m, bits), to=F32)
    bits = (_to_bf16 if new is BF16 else _to_f16)(m, m("bitcast", operands[0]))
    return m("bitcast", m("convert", bits, to=I16), to=new)


def _dot(m: _Words, a: Value, b: Value, sums: Value, *, is_signed: bool) -> Value:
    def byte(word: Value, shift: int, is_signed: bool) -> Value:
        top = m("shl", word, shift)
        return m("shr", top, 24) if is_signed else m.zero_filled(top, 24)

    products = [m("mul", byte(a, at, is_signed), byte(b, at, True)) for at in (24, 16, 8, 0)]
    return m("add", sums, reduce(partial(m, "add"), products))


def _dot_pairs(m: _Words, operands: Sequence[Value]) -> Value:
    """In the form that x86 has one instruction for."""
    halves = _Words(m.scopes, 2 * m.count)
    products = halves("mul", *(halves("convert", halves("bitcast", x, to=I16)) for x in operands))
    picks = (tuple(range(first, halves.count, 2)) for first in (0, 1))
    return m("add", *(m("shuffle", products, products, lanes=lanes) for lanes in picks))


def _to_bf16(m: _Words, bits: Value) -> Value:
    is_nan = m.compare("gt", m("and", bits, _MAGNITUDE), _INFINITY)
    return m.select(is_nan, m("or", m.zero_filled(bits, 16), 0x40), m.rounded(bits, 16))


def _from_f16(m: _Words, bits: Value) -> Value:
    size = m("and", bits, 0x7FFF)
    normal = m("add", m("shl", size, 13), _REBIAS)
    beyond = m.select(m.compare("gt", size, 0x7BFF), m("add", normal, _REBIAS), normal)
    subnormal = m.as_type(F32, "sub", m("or", size, _HALF), _HALF)
    size = m.select(m.compare("lt", size, 0x400), subnormal, beyond)
    return m("or", size, m("shl", m("and", bits, 0x8000), 16))


def _to_f16(m: _Words, bits: Value) -> Value:
    size = m("and", bits, _MAGNITUDE)
    normal = m.rounded(m("sub", size, _REBIAS), 13)
    subnormal = m("sub", m.as_type(F32, "add", size, _HALF), _HALF)  # the addition rounds
    finite = m.select(m.compare("lt", size, _LEAST_NORMAL), subnormal, normal)
    half = m.select(m.compare("gt", finite, 0x7C00), 0x7C00, finite)
    half = m.select(m.compare("gt", size, _INFINITY), 0x7E00, half)
    return m("or", half, m("and", m.zero_filled(bits, 16), 0x8000))
