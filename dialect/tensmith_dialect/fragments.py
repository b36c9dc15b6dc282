"""How each matrix instruction spreads its matrices over a subgroup's threads.

Every bit of a row's or a column's number is one bit of the thread's number in the subgroup, or of
the element's number in the thread. `"e0 t0 t1"` lists them from the lowest: thread t then has the
columns 2 (t mod 4) and 2 (t mod 4) + 1. Threads that differ only in an unlisted bit hold copies.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from .types import BF16, F16, F32, I8, I32, UI8, DType

# The formats of a product of bytes, with the types of A and of B.
BYTE_FORMATS = {"s8.s8": (I8, I8), "s8.u8": (I8, UI8), "u8.s8": (UI8, I8), "u8.u8": (UI8, UI8)}
FORMATS = {"f16": (F16, F16), "bf16": (BF16, BF16), "tf32": (F32, F32), "f32": (F32, F32)}
FORMATS |= BYTE_FORMATS
NVIDIA = "mma"


@dataclass(frozen=True)
class Axis:
    bits: tuple[str, ...]

    @property
    def extent(self) -> int:
        return 1 << len(self.bits)

    def masks(self, of: str) -> list[int]:
        """The bits that it takes from the thread, for "t", or from the element, for "e"."""
        return [1 << int(bit[1:]) for bit in self.bits if bit[0] == of]

    def part(self, of: str, number: Any) -> Any:
        """What a thread's or an element's number adds to the index, as a size or an array."""
        own = ((1 << at, 1 << int(bit[1:])) for at, bit in enumerate(self.bits) if bit[0] == of)
        runs: list[tuple[int, int, int]] = []  # of bits that neighbour on both sides
        for weight, mask in own:
            if runs and (weight, mask) == (runs[-1][0] * runs[-1][2], runs[-1][1] * runs[-1][2]):
                runs[-1] = (*runs[-1][:2], 2 * runs[-1][2])
            else:
                runs.append((weight, mask, 2))
        return sum(number // mask % count * weight for weight, mask, count in runs)


class Layout(NamedTuple):
    rows: Axis
    columns: Axis

    @property
    def elements(self) -> int:
        """Of one thread."""
        return 1 << sum(len(axis.masks("e")) for axis in self)


class Fragments(NamedTuple):
    """The columns of `a` and of `b`, which is B's transpose, are the steps of the sum."""

    threads: int
    a: Layout
    b: Layout
    sums: Layout


def _layout(text: str) -> Layout:
    return Layout(*(Axis(tuple(side.split())) for side in text.split("|")))


_HALVES = ("f16", "bf16")
_SUMS, _BYTES = "t2 t3 t4 e1 | e0 t0 t1", "t2 t3 t4 | e0 e1 t0 t1"
_WMMA11, _WMMA12 = "t0 t1 t2 t3 | e0 e1 e2 e3", "t0 t1 t2 t3 | e0 e1 t4 e2"
_MFMA, _APPLE = "t0 t1 t2 t3 | e0 e1 t4 t5", "t1 t2 t4 | e0 t0 t3"
# The unit, its formats, its threads, and then "rows | columns" of A, B's transpose and the sums.
# fmt: off
_TABLE: tuple[tuple[str, Collection[str], int, str, str, str], ...] = (
    # From PTX's manual.
    (NVIDIA, ["f16"], 32, "t2 t3 t4 e1 | e0 t0 t1", "t2 t3 t4 | e0 t0 t1", _SUMS),
    (NVIDIA, _HALVES, 32, "t2 t3 t4 e1 | e0 t0 t1 e2", "t2 t3 t4 | e0 t0 t1 e1", _SUMS),
    (NVIDIA, ["tf32"], 32, "t2 t3 t4 e0 | t0 t1 e1", "t2 t3 t4 | t0 t1 e0", _SUMS),
    (NVIDIA, BYTE_FORMATS, 32, _BYTES, _BYTES, "t2 t3 t4 | e0 t0 t1"),
    (NVIDIA, BYTE_FORMATS, 32, "t2 t3 t4 e2 | e0 e1 t0 t1 e3", "t2 t3 t4 | e0 e1 t0 t1 e2", _SUMS),
    # From AMD's matrix instruction calculator, for RDNA 3, RDNA 4 and CDNA 3.
    ("wmma11", _HALVES, 32, _WMMA11, _WMMA11, "t4 e0 e1 e2 | t0 t1 t2 t3"),
    ("wmma12", _HALVES, 32, _WMMA12, _WMMA12, "e0 e1 e2 t4 | t0 t1 t2 t3"),
    ("mfma", _HALVES, 64, _MFMA, _MFMA, "e0 e1 t4 t5 | t0 t1 t2 t3"),
    # Metal's manual leaves it open. This is the one that Apple's MLX relies on.
    ("simdgroup", (*_HALVES, "f32"), 32, _APPLE, "e0 t0 t3 | t1 t2 t4", _APPLE),
)
# fmt: on
# By unit, format and depth.
FRAGMENTS = {
    (unit, format, _layout(a).columns.extent): Fragments(threads, *map(_layout, (a, b, sums)))
    for unit, formats, threads, a, b, sums in _TABLE
    for format in formats
}
UNITS = tuple(dict.fromkeys(unit for unit, _, _ in FRAGMENTS))


def accumulator_of(format: str) -> DType:
    return I32 if format in BYTE_FORMATS else F32


def words_in(layout: Layout, format: str) -> int:
    """The i32 that a thread's elements of an operand fill."""
    return layout.elements * FORMATS[format][0].bytes // I32.bytes
