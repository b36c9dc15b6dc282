"""PTX's fundamental types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

WARP = 32
Triple = tuple[int, int, int]  # x, y and z


@dataclass(frozen=True, slots=True)
class Type:
    """`dtype` is how a register of this type is viewed. It is unsigned where NumPy has no match."""

    name: str
    bits: int
    dtype: np.dtype[Any]
    part: Type | None = None  # of a packed pair, the type of each half

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return "f" in self.name

    @property
    def is_signed(self) -> bool:
        return self.name[0] == "s"


def unsigned(bits: int) -> np.dtype[Any]:
    return np.dtype(f"u{bits // 8}")


TYPES = {
    f"{letter}{bits}": Type(f"{letter}{bits}", bits, np.dtype(f"{code}{bits // 8}"))
    for letter, code in zip("busf", "uuif", strict=True)
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
TYPES |= {
    "pred": Type("pred", 1, np.dtype(bool)),
    "bf16": Type("bf16", 16, unsigned(16)),
    "tf32": Type("tf32", 32, unsigned(32)),
}
TYPES |= {
    f"{part.name}x2": Type(f"{part.name}x2", 2 * part.bits, unsigned(2 * part.bits), part)
    for part in (TYPES[name] for name in ("s16", "u16", "f16", "bf16", "f32"))
}
PRED, B32, U32, S32, S64 = (TYPES[name] for name in ("pred", "b32", "u32", "s32", "s64"))

# Sets of types that instructions take.
BITS = ("b16", "b32", "b64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = ("u16", "u32", "u64", *SIGNED)
WORDS = ("u32", "s32", "u64", "s64")
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
STORED = ("b8", "u8", "s8", *BITS, *INTEGERS, "f32", "f64")
