"""Integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.batch import Batch, Step
from tensmith_runtime.cuda.sim.decoder import Decoder, Family
from tensmith_runtime.cuda.sim.types import INTEGERS, S32, SIGNED, TYPES, U32, Type, unsigned

from .packed import by_halves, unpack

_PAIRS = ("s16x2", "u16x2")


def _doubled(type: Type) -> Type:
    return TYPES[f"{type.name[0]}{2 * type.bits}"]


def _high_half(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        wide = np.multiply(a, b, dtype=f"{a.dtype.kind}8")
        upper: Array = (wide >> 8 * a.itemsize).astype(a.dtype)
        return upper
    x, y = a.view(np.uint64), b.view(np.uint64)
    x1, x0, y1, y0 = x >> 32, x & 0xFFFFFFFF, y >> 32, y & 0xFFFFFFFF
    middle = x1 * y0 + (x0 * y0 >> 32)
    high = x1 * y1 + (middle >> 32) + ((x0 * y1 + (middle & 0xFFFFFFFF)) >> 32)
    # A negative operand was read as 2^64 more than it is.
    corrected: Array = high - y * (a < 0) - x * (b < 0)
    return corrected.view(a.dtype)


def _product(d: Decoder) -> tuple[Callable[[Array, Array], Array], Type, Type]:
    """The function, its result's type and its operands'."""
    part = d.choice("lo", "hi", "wide")
    if part != "wide":
        type = d.type(*INTEGERS)
        return np.multiply if part == "lo" else _high_half, type, type
    type = d.type("u16", "u32", "s16", "s32")
    wide = _doubled(type)
    return lambda a, b: np.multiply(a, b, dtype=wide.dtype), wide, type


def _multiply(d: Decoder) -> Step:
    product, result, type = _product(d)
    if d.opcode == "mul":
        return d.compute(product, result, type, type)
    return d.compute(lambda a, b, c: product(a, b) + c, result, type, type, result)


def _add(d: Decoder) -> Step:
    if "cc" in d.modifiers:
        return _add_with_carry(d)
    operation = np.add if d.opcode == "add" else np.subtract
    if d.flag("sat"):

        def saturating(a: Array, b: Array) -> Array:
            exact: Array = operation(a, b, dtype=np.int64)
            return exact.clip(-(2**31), 2**31 - 1).astype(np.int32)

        return d.compute(saturating, d.type("s32"), S32, S32)
    type = d.type(*INTEGERS, *(_PAIRS if d.opcode == "add" else ()))
    return d.compute(by_halves(operation, type), type, type, type)


def _add_with_carry(d: Decoder) -> Step:
    type = TYPES[f"u{d.type('u32', 's32', 'u64', 's64').bits}"]
    destination, left, right = d.operands(3)
    write, first, second = d.target(destination, type), d.source(left, type), d.source(right, type)
    adds, takes, gives = d.opcode.startswith("add"), d.opcode.endswith("c"), d.flag("cc")
    flag = d.frame.slot("carry", 1)

    def step(batch: Batch) -> None:
        a, b, carry = first(batch), second(batch), batch.registers[flag] & takes
        result = a + b + carry if adds else a - b - carry
        if gives:
            smaller, larger = (result, a) if adds else (a, b)
            batch.write(flag, (smaller < larger) | (carry & (smaller == larger)))
        write(batch, result)

    return step


def _divide(d: Decoder) -> Step:
    """PTX leaves the result for a zero divisor open. All ones makes a missing guard show."""
    type, wants_quotient = d.type(*INTEGERS), d.opcode == "div"
    magnitude = unsigned(type.bits)

    def divide(a: Array, b: Array) -> Array:
        quotient = (np.abs(a).view(magnitude) // np.abs(b).view(magnitude)).view(type.dtype)
        if type.is_signed:
            quotient = np.where((a < 0) != (b < 0), -quotient, quotient)
        return np.where(b == 0, ~b, quotient if wants_quotient else a - quotient * b)

    return d.compute(divide, type, type, type)


def _extreme(d: Decoder) -> Step:
    pick = np.minimum if d.opcode == "min" else np.maximum
    if d.flag("relu"):
        type = d.type("s32", "s16x2")
        return d.compute(by_halves(lambda a, b: np.maximum(pick(a, b), 0), type), type, type, type)
    type = d.type(*INTEGERS, *_PAIRS)
    return d.compute(by_halves(pick, type), type, type, type)


def _sign(d: Decoder) -> Step:
    type = d.type(*SIGNED)
    return d.compute(np.abs if d.opcode == "abs" else np.negative, type, type)


def _dot(d: Decoder) -> Step:
    """`dp4a` multiplies four bytes by four, and `dp2a` two halves by two of four bytes."""
    bits = 8 if d.opcode == "dp4a" else 16
    skipped = 2 if bits == 16 and d.choice("lo", "hi") == "hi" else 0
    left, right = (d.type("u32", "s32").name[0] for _ in range(2))
    left_dtype, right_dtype = TYPES[f"{left}{bits}"].dtype, TYPES[f"{right}8"].dtype

    def dot(a: Array, b: Array, total: Array) -> Array:
        for x, y in zip(unpack(a, bits), unpack(b, 8)[skipped:], strict=False):
            total = total + np.multiply(x.view(left_dtype), y.view(right_dtype), dtype=np.int32)
        return total

    return d.compute(dot, S32, U32, U32, S32)


FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("add", "sub"), _add),
    **dict.fromkeys(("addc", "subc"), _add_with_carry),
    **dict.fromkeys(("mul", "mad"), _multiply),
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("abs", "neg"), _sign),
    **dict.fromkeys(("dp4a", "dp2a"), _dot),
}
