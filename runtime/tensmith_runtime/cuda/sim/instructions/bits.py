"""Logic, shifts and bit fields. In NumPy as in PTX, a shift past the width leaves no bit."""

from __future__ import annotations

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.batch import Step
from tensmith_runtime.cuda.sim.decoder import Decoder, Family
from tensmith_runtime.cuda.sim.types import B32, BITS, INTEGERS, U32, WORDS, unsigned

from .packed import pack


def _logic(d: Decoder) -> Step:
    type = d.type("pred", *BITS)
    if d.opcode == "not":
        return d.compute(np.invert, type, type)
    function = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}[d.opcode]
    return d.compute(function, type, type, type)


def _truth_table(d: Decoder) -> Step:
    table = d.number(d.operands(5)[4])

    def look_up(a: Array, b: Array, c: Array, _: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (
                    c if row & 1 else ~c
                )
        return result

    return d.compute(look_up, d.type("b32"), B32, B32, B32, B32)


def _shift(d: Decoder) -> Step:
    type = d.type(*BITS) if d.opcode == "shl" else d.type(*BITS, *INTEGERS)
    shift, bits, dtype = (
        np.left_shift if d.opcode == "shl" else np.right_shift,
        type.bits,
        type.dtype,
    )
    return d.compute(lambda a, n: shift(a, np.minimum(n, bits).astype(dtype)), type, type, U32)


def _limited(count: Array, mode: str) -> Array:
    return np.minimum(count, 32) if mode == "clamp" else count & 31


def _funnel_shift(d: Decoder) -> Step:
    is_left, mode = d.choice("l", "r") == "l", d.choice("clamp", "wrap")

    def shift(low: Array, high: Array, count: Array) -> Array:
        count = _limited(count, mode)
        shifted: Array = pack([low, high]) >> (32 - count if is_left else count)
        return shifted.astype(np.uint32)

    return d.compute(shift, d.type("b32"), B32, B32, U32)


def _ones(count: Array, dtype: np.dtype[np.generic]) -> Array:
    ones: Array = ~np.left_shift(~np.zeros((), dtype), count.astype(dtype))
    return ones


def _field(x: Array, start: Array, length: Array) -> Array:
    """Extended by its last bit if `x` is signed."""
    mask = _ones(length, x.dtype)
    shifted = x >> start.astype(x.dtype)
    last = shifted >> (length - 1).astype(x.dtype) & 1
    is_negative = (x.dtype.kind == "i") & (length > 0) & (last == 1)
    field: Array = np.where(is_negative, shifted | ~mask, shifted & mask)
    return field


def _extract(d: Decoder) -> Step:
    type = d.type(*WORDS)
    return d.compute(lambda x, at, n: _field(x, at & 255, n & 255), type, type, U32, U32)


def _extend(d: Decoder) -> Step:
    mode, type = d.choice("clamp", "wrap"), d.type("u32", "s32")
    return d.compute(lambda x, n: _field(x, np.zeros_like(n), _limited(n, mode)), type, type, U32)


def _insert(d: Decoder) -> Step:
    type = d.type("b32", "b64")

    def insert(field: Array, base: Array, start: Array, length: Array) -> Array:
        mask = _ones(length & 255, type.dtype) << (start & 255)
        merged: Array = base & ~mask | field << (start & 255) & mask
        return merged

    return d.compute(insert, type, type, type, U32, U32)


def _mask(d: Decoder) -> Step:
    mode, type = d.choice("clamp", "wrap"), d.type("b32")
    return d.compute(
        lambda at, n: _ones(_limited(n, mode), type.dtype) << _limited(at, mode), type, U32, U32
    )


def _bit_length(x: Array) -> Array:
    for power in range(6):
        x = x | x >> (1 << power)
    return np.bitwise_count(x).astype(np.uint32)


def _count(d: Decoder) -> Step:
    type = d.type("b32", "b64")
    if d.opcode == "popc":
        return d.compute(lambda x: np.bitwise_count(x).astype(np.uint32), U32, type)
    return d.compute(lambda x: type.bits - _bit_length(x), U32, type)


def _find(d: Decoder) -> Step:
    from_top, type = d.flag("shiftamt"), d.type(*WORDS)

    def find(x: Array) -> Array:
        length = _bit_length(np.where(x < 0, ~x, x).view(unsigned(type.bits)))
        return np.where(from_top & (length > 0), type.bits - length, length - 1)

    return d.compute(find, U32, type)


def _reverse(d: Decoder) -> Step:
    type = d.type("b32", "b64")

    def reverse(x: Array) -> Array:
        for width in (1, 2, 4):
            low = ((1 << type.bits) - 1) // ((1 << width) + 1)
            x = (x & low) << width | x >> width & low
        return x.byteswap()

    return d.compute(reverse, type, type)


# The selectors that each mode of `prmt` stands for, by the low two bits of its third operand.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _permute(d: Decoder) -> Step:
    mode = d.option(*_PERMUTATIONS)

    def permute(low: Array, high: Array, selectors: Array) -> Array:
        if mode:
            selectors = np.array(_PERMUTATIONS[mode], np.uint32)[selectors & 3]
        source, parts = pack([low, high]), []
        for selector in (selectors >> at for at in range(0, 16, 4)):
            byte = (source >> 8 * (selector & 7)).astype(np.int8)
            parts.append(np.where(selector & 8, byte >> 7, byte))
        return pack(parts)

    return d.compute(permute, d.type("b32"), B32, B32, B32)


FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("and", "or", "xor", "not"), _logic),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("popc", "clz"), _count),
    "lop3": _truth_table,
    "shf": _funnel_shift,
    "bfe": _extract,
    "szext": _extend,
    "bfi": _insert,
    "bmsk": _mask,
    "bfind": _find,
    "brev": _reverse,
    "prmt": _permute,
}
