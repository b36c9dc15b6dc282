"""LLVM IR as text: its types and constants, and a function body that is built in nested scopes.

Printing text is some thirty times as fast as `llvmlite.ir`, and has every intrinsic.
"""

from __future__ import annotations

import itertools
import struct
from dataclasses import dataclass, field
from functools import cache

from tensmith_dialect.types import F32, F64, I1, I8, DType, Type, element_in, lanes_in, with_lanes

_FLOATS = {F32: "float", F64: "double"}  # f16 and bf16 are only bits, until they are converted


@cache
def llvm_type(type: Type) -> str:
    element, lanes = element_in(type), lanes_in(type)
    name = _FLOATS.get(element) or f"i{element.bits}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def mangled(type: Type) -> str:
    """A type as it stands in an intrinsic's name."""
    element, lanes = element_in(type), lanes_in(type)
    return (
        f"v{lanes}" if lanes > 1 else ""
    ) + f"{'f' if element in _FLOATS else 'i'}{element.bits}"


def in_memory(type: Type) -> Type:
    return with_lanes(I8, lanes_in(type)) if element_in(type) is I1 else type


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


@dataclass
class Scope:
    floor: int  # index arithmetic moves no further out than this scope
    lines: list[str] = field(default_factory=list)
    known: dict[object, str] = field(default_factory=dict)


class Body:
    """A scope's lines join its parent's when it closes. Until then, a line that is added to an
    outer scope comes before the loops that are open, which is how index arithmetic is hoisted."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self.scopes = [Scope(0)]
        self.declarations = declarations
        self._numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def value(self, instruction: str) -> str:
        name = f"%{self.fresh()}"
        self.scopes[-1].lines.append(f"{name} = {instruction}")
        return name

    def hoisted(self, depth: int, instruction: str) -> str:
        """The result of an instruction that cannot trap and whose operands exist at `depth`."""
        for scope in self.scopes:
            if instruction in scope.known:
                return scope.known[instruction]
        scope = self.scopes[max(depth, self.scopes[-1].floor)]
        scope.known[instruction] = name = f"%{self.fresh()}"
        scope.lines.append(f"{name} = {instruction}")
        return name

    def call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        """The instruction that calls an intrinsic with (type, value) arguments."""
        types = ", ".join(type.partition(" align ")[0] for type, _ in arguments)
        self.declarations[f"declare {result} @{function}({types})"] = None
        return f"call {result} @{function}({', '.join(map(' '.join, arguments))})"

    def open(self, is_branch: bool) -> None:
        self.scopes.append(Scope(len(self.scopes) if is_branch else self.scopes[-1].floor))

    def close(self) -> list[str]:
        return self.scopes.pop().lines

    def extend(self, *lines: str) -> None:
        self.scopes[-1].lines += lines
