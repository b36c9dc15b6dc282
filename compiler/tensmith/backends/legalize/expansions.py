"""Ops that a target may have no instruction for, in plain arithmetic with the same results."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from tensmith.loop.builder import Var
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op
from tensmith_dialect.limits import MAX_LANES
from tensmith_dialect.ops.loop import tile_words
from tensmith_dialect.types import BF16, F32, I16, I32, NARROW, UI16, UI32, element_in, with_lanes

from .bf16_dots import dot_bf16

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
# f32's exponent bias less f16's, and the least normal f16, both as an f32's bits.
_REBIAS, _LEAST_NORMAL = 112 << 23, 113 << 23
_HALF = 0x3F000000  # 0.5, whose last place is the least subnormal f16


def has_expansion(op: Op) -> bool:
    if op.name != "loop.convert":
        return op.name in ("loop.dot", "loop.dot_bf16", "loop.dot_halves", "loop.dot_pairs")
    old, new = element_in(op.operands[0].type), element_in(op.result.type)
    if (is_narrow := old in NARROW or new in NARROW) and F32 not in (old, new):
        raise CompileError("f16 and bf16 convert only to and from f32")
    return is_narrow


def expanded(op: Op, operands: Sequence[Var]) -> Var:
    if op.name == "loop.dot_pairs":
        return _dot_pairs(*operands)
    if op.name == "loop.dot_bf16":
        return dot_bf16(op, *operands)
    if op.name == "loop.dot":
        return _dot(op, *operands)
    if op.name == "loop.dot_halves":
        return _dot_halves(*operands)
    (x,), new = operands, element_in(op.result.type)
    if new is F32:
        bits = x.bitcast(UI16).convert(I32)
        return (bits << 16 if x.element is BF16 else _from_f16(bits)).bitcast(F32)
    return (_to_bf16(x) if new is BF16 else _to_f16(x.bitcast(I32)).convert(I16)).bitcast(new)


def _zero_filled(bits: Var, dropped: int) -> Var:
    return (bits.bitcast(UI32) >> dropped).bitcast(I32)


def _rounded(bits: Var, dropped: int) -> Var:
    """Without its last bits, to nearest with ties to even."""
    odd = _zero_filled(bits, dropped) & 1
    return _zero_filled(bits + ((1 << dropped - 1) - 1) + odd, dropped)


def _dot(op: Op, a: Var, b: Var, sums: Var) -> Var:
    def byte(word: Var, shift: int, is_signed: bool) -> Var:
        return word << shift >> 24 if is_signed else _zero_filled(word << shift, 24)

    words = [(a, b)]
    if op.attributes.get("tiles", False):
        places = (tile_words(sums.lanes, half) for half in range(2))
        words = [(a.b.shuffle(a, a, rows), a.b.shuffle(b, b, columns)) for rows, columns in places]
    products = [
        byte(x, at, op["a"] == "signed") * byte(y, at, op.attributes.get("b") != "unsigned")
        for x, y in words
        for at in (24, 16, 8, 0)
    ]
    total: Var = reduce(operator.add, products)
    return sums + total


def _dot_halves(a: Var, b: Var, sums: Var) -> Var:
    products = [(a << at >> 24) * (b << at >> 24) for at in (24, 16, 8, 0)]
    low, high = sums + products[0] + products[1], (sums >> 16) + products[2] + products[3]
    return low & 0xFFFF | high << 16


def _dot_pairs(x: Var, y: Var) -> Var:
    """In the form that x86 has one instruction for."""
    b, halves = x.b, 2 * x.lanes
    x, y = (b.pure("bitcast", [words], with_lanes(I16, halves)).convert(I32) for words in (x, y))
    even, odd = (b.shuffle(x * y, x * y, range(first, halves, 2)) for first in (0, 1))
    return even + odd


def _to_bf16(x: Var) -> Var:
    """It rounds in the high half of each word. One shuffle then gathers those of two registers."""
    b, bits = x.b, x.bitcast(I32)
    rounded = b.select((bits & 1 << 16).eq(0), bits + 0x7FFF, bits + 0x8000)
    words = b.select(x.ne(x), bits | 1 << 22, rounded)
    if x.lanes == 1 or 2 * x.lanes > MAX_LANES:
        return _zero_filled(words, 16).convert(I16)
    halves = b.pure("bitcast", [words], with_lanes(I16, 2 * x.lanes))
    return b.shuffle(halves, halves, range(1, 2 * x.lanes, 2))


def _from_f16(bits: Var) -> Var:
    b, size = bits.b, bits & 0x7FFF
    normal = (size << 13) + _REBIAS
    beyond = b.select(size > 0x7BFF, normal + _REBIAS, normal)
    subnormal = ((size | _HALF).bitcast(F32) - 0.5).bitcast(I32)
    return b.select(size < 0x400, subnormal, beyond) | (bits & 0x8000) << 16


def _to_f16(bits: Var) -> Var:
    b, size = bits.b, bits & _MAGNITUDE
    normal = _rounded(size - _REBIAS, 13)
    subnormal = (size.bitcast(F32) + 0.5).bitcast(I32) - _HALF  # the addition rounds
    finite = b.select(size < _LEAST_NORMAL, subnormal, normal)
    half = b.select(size > _INFINITY, 0x7E00, b.select(finite > 0x7C00, 0x7C00, finite))
    return half | (_zero_filled(bits, 16) & 0x8000)
