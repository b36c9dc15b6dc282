"""Conversions between f32 and the 16-bit floats, which are i16 to LLVM.

For a target without the instruction, LLVM would call a helper that the process lacks. So those are
spelled out in integer arithmetic, with the same results.
"""

from __future__ import annotations

from tensmith_dialect.errors import CompileError
from tensmith_dialect.types import BF16, F32, I1, I16, I32, DType, Type, element_in, lanes_in

from .text import Body

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
# f32's exponent bias less f16's, and the least normal f16, both as an f32's bits.
_REBIAS, _LEAST_NORMAL = 112 << 23, 113 << 23
_HALF = 0x3F000000  # 0.5, whose last place is the least subnormal f16


class _Lanes:
    """Instructions on `count` lanes. A number as an operand is an i32 in every lane."""

    def __init__(self, body: Body, count: int) -> None:
        self.body, self.count = body, count

    def type(self, scalar: str | DType) -> str:
        name = "float" if scalar is F32 else str(scalar)
        return name if self.count == 1 else f"<{self.count} x {name}>"

    def text(self, x: str | int) -> str:
        return str(x) if isinstance(x, str) or self.count == 1 else f"splat (i32 {x})"

    def __call__(self, opcode: str, a: str | int, b: str | int) -> str:
        return self.body.value(f"{opcode} {self.type(I32)} {self.text(a)}, {self.text(b)}")

    def cast(self, opcode: str, x: str | int, source: str | DType, to: str | DType) -> str:
        return self.body.value(f"{opcode} {self.type(source)} {self.text(x)} to {self.type(to)}")

    def select(self, condition: str, a: str | int, b: str | int) -> str:
        arms = ", ".join(f"{self.type(I32)} {self.text(x)}" for x in (a, b))
        return self.body.value(f"select {self.type(I1)} {condition}, {arms}")

    def as_floats(self, opcode: str, a: str, b: int) -> str:
        x, y = (self.cast("bitcast", bits, I32, F32) for bits in (a, b))
        return self.cast(
            "bitcast", self.body.value(f"{opcode} {self.type(F32)} {x}, {y}"), F32, I32
        )

    def rounded(self, bits: str, dropped: int) -> str:
        """Without its last bits, to nearest with ties to even."""
        odd = self("and", self("lshr", bits, dropped), 1)
        return self("lshr", self("add", self("add", bits, (1 << dropped - 1) - 1), odd), dropped)


def convert_narrow(body: Body, x: str, source: Type, result: Type, has_f16: bool) -> str:
    """`x` as the result's type. `has_f16` says whether the target converts f16 itself."""
    old, new, m = element_in(source), element_in(result), _Lanes(body, lanes_in(source))
    if F32 not in (old, new):
        raise CompileError("f16 and bf16 convert only to and from f32")
    if has_f16 and BF16 not in (old, new):
        if new is F32:
            return m.cast("fpext", m.cast("bitcast", x, I16, "half"), "half", F32)
        return m.cast("bitcast", m.cast("fptrunc", x, F32, "half"), "half", I16)
    if new is F32:
        bits = m.cast("zext", x, I16, I32)
        bits = m("shl", bits, 16) if old is BF16 else _from_f16(m, bits)
        return m.cast("bitcast", bits, I32, F32)
    bits = m.cast("bitcast", x, F32, I32)
    return m.cast("trunc", _to_bf16(m, bits) if new is BF16 else _to_f16(m, bits), I32, I16)


def _to_bf16(m: _Lanes, bits: str) -> str:
    is_nan = m("icmp sgt", m("and", bits, _MAGNITUDE), _INFINITY)
    return m.select(is_nan, m("or", m("lshr", bits, 16), 0x40), m.rounded(bits, 16))


def _from_f16(m: _Lanes, bits: str) -> str:
    size = m("and", bits, 0x7FFF)
    normal = m("add", m("shl", size, 13), _REBIAS)
    beyond = m.select(m("icmp sgt", size, 0x7BFF), m("add", normal, _REBIAS), normal)
    subnormal = m.as_floats("fsub", m("or", size, _HALF), _HALF)
    size = m.select(m("icmp slt", size, 0x400), subnormal, beyond)
    return m("or", size, m("shl", m("and", bits, 0x8000), 16))


def _to_f16(m: _Lanes, bits: str) -> str:
    size = m("and", bits, _MAGNITUDE)
    normal = m.rounded(m("sub", size, _REBIAS), 13)
    subnormal = m("sub", m.as_floats("fadd", size, _HALF), _HALF)  # the addition rounds
    finite = m.select(m("icmp slt", size, _LEAST_NORMAL), subnormal, normal)
    half = m.select(m("icmp sgt", finite, 0x7C00), 0x7C00, finite)
    half = m.select(m("icmp sgt", size, _INFINITY), 0x7E00, half)
    return m("or", half, m("and", m("lshr", bits, 16), 0x8000))
