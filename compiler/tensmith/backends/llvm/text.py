"""LLVM IR as text: its types and constants, and a function's body.

Printing text is some thirty times as fast as `llvmlite.ir`, and has every intrinsic.
"""

from __future__ import annotations

import itertools
import struct
from functools import cache

from tensmith_dialect.errors import CompileError
from tensmith_dialect.types import F32, F64, I1, DType, Type, element_in, lanes_in

_FLOATS = {F32: "float", F64: "double"}  # f16 and bf16 are only bits, until they are converted


@cache
def llvm_type(type: Type) -> str:
    element, lanes = element_in(type), lanes_in(type)
    if element.is_complex:
        raise CompileError(f"no code is generated for {element}")
    name = _FLOATS.get(element) or f"i{element.bits}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def mangled(type: Type) -> str:
    """A type as it stands in an intrinsic's name."""
    element, lanes = element_in(type), lanes_in(type)
    return (
        f"v{lanes}" if lanes > 1 else ""
    ) + f"{'f' if element in _FLOATS else 'i'}{element.bits}"


def scalar_literal(data: bytes, element: DType) -> str:
    bits = int.from_bytes(data, "little", signed=element not in _FLOATS)
    if element is I1:
        return "true" if bits else "false"
    if element is F32:
        # LLVM spells a float as the double of equal value. Converting would change a NaN's bits.
        if bits >> 23 & 0xFF == 0xFF:
            bits = bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
        else:
            (bits,) = struct.unpack("<Q", struct.pack("<d", *struct.unpack("<f", data)))
    return f"0x{bits:016X}" if element in _FLOATS else str(bits)


def bytes_literal(data: bytes) -> str:
    return 'c"' + "".join(f"\\{byte:02X}" for byte in data) + '"'


def splat_literal(scalar: str, type: Type) -> str:
    return scalar if lanes_in(type) == 1 else f"splat ({llvm_type(element_in(type))} {scalar})"


def vector_literal(numbers: list[int] | tuple[int, ...], bits: int) -> str:
    return "<" + ", ".join(f"i{bits} {number}" for number in numbers) + ">"


class Body:
    def __init__(self, declarations: dict[str, None]) -> None:
        self.lines: list[str] = []
        self.declarations = declarations
        self.label = "entry"  # of the basic block that the next line joins
        self._numbers = itertools.count()

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self._numbers)}"

    def line(self, *lines: str) -> None:
        self.lines += lines
        if lines[-1].endswith(":"):
            self.label = lines[-1][:-1]

    def value(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        """The instruction that calls an intrinsic with (type, value) arguments."""
        types = ", ".join(type.partition(" align ")[0] for type, _ in arguments)
        self.declarations[f"declare {result} @{function}({types})"] = None
        return f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
