"""What an instruction family uses to turn an instruction into a closure, once.

A family takes the modifiers that it models. If any is left over, the instruction is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from tensmith_dialect.errors import CompileError
from tensmith_dialect.types import Array

from .batch import Batch, Step
from .lanes import POISON
from .parser import Address, FloatBits, Instruction, Operand, Scope, Variable, literal_bits
from .types import PRED, S64, TYPES, U32, Type, unsigned

Reader = Callable[[Batch], Array]
Writer = Callable[[Batch, Array], None]

_SPECIAL = {f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"} | {
    "%laneid",
    "%warpid",
    "%dynamic_smem_size",
    *(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
}


def _dtype(bits: int) -> np.dtype[np.generic]:
    return PRED.dtype if bits == 1 else unsigned(bits)


class Frame:
    """A kernel's register file, and what else is learned while its instructions are decoded."""

    def __init__(self, addresses: Mapping[str, int], parameters: Sequence[Variable]) -> None:
        self.addresses, self.parameters = addresses, parameters
        self.initial: list[Array] = []
        self.specials: dict[str, int] = {}
        self.arguments: dict[tuple[int, int, int], int] = {}  # by (position, offset, bytes)
        self.narrowest_shared_access = 16
        self.read: set[int] = set()  # the slots that some instruction has as a source
        self._slots: dict[object, int] = {}
        self._registers: dict[tuple[int, str], tuple[int, int] | None] = {}

    def slot(self, key: object, bits: int, value: int | None = None) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.initial)
            poison = int.from_bytes(bytes([POISON]) * (bits // 8))
            self.initial.append(np.array([[poison if value is None else value]], _dtype(bits)))
        return self._slots[key]

    def register(self, name: str, scope: Scope | None) -> tuple[int, int] | None:
        """The slot and the width in bits."""
        if scope is None:
            return None
        if (key := (id(scope), name)) not in self._registers:
            prefix = name.rstrip("0123456789")
            type, count = scope.ranges.get(prefix, (None, 0))
            if prefix == name or int(name[len(prefix) :]) >= count:
                type = scope.registers.get(name)
            self._registers[key] = (
                (self.slot(key, type.bits), type.bits) if type else self.register(name, scope.outer)
            )
        return self._registers[key]


class Decoder:
    def __init__(self, instruction: Instruction, frame: Frame) -> None:
        self.instruction, self.frame = instruction, frame
        self.opcode, *self.modifiers = instruction.mnemonic.split(".")

    # Modifiers

    def option(self, *names: str) -> str | None:
        for modifier in self.modifiers:
            if modifier in names:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def flag(self, name: str) -> bool:
        return self.option(name) is not None

    def choice(self, *names: str) -> str:
        if (name := self.option(*names)) is None:
            raise self.unknown(f"it takes one of {', '.join(f'.{name}' for name in names)}")
        return name

    def type(self, *names: str) -> Type:
        return TYPES[self.choice(*names)]

    def unknown(self, reason: str = "") -> CompileError:
        message = f"the simulator does not know '{self.instruction.mnemonic}'"
        return CompileError(f"{message}: {reason}" if reason else message)

    # Operands

    def operands(self, *counts: int) -> Sequence[Operand]:
        if len(self.instruction.operands) not in counts:
            expected = " or ".join(map(str, counts))
            raise CompileError(f"'{self.instruction.mnemonic}' takes {expected} operands")
        return self.instruction.operands

    def elements(self, operand: Operand, counts: Collection[int]) -> Sequence[Operand]:
        elements = operand if isinstance(operand, tuple) else (operand,)
        if len(elements) not in counts:
            expected = " or ".join(map(str, counts))
            raise CompileError(f"expected a vector of {expected} elements, not {len(elements)}")
        return elements

    def number(self, operand: Operand) -> int:
        if not isinstance(operand, int):
            raise CompileError(f"'{self.instruction.mnemonic}' needs an integer literal")
        return operand

    def _slot(self, operand: Operand, type: Type) -> tuple[int, int]:
        frame = self.frame
        match operand:
            case str() if register := frame.register(operand, self.instruction.scope):
                frame.read.add(register[0])
                return register
            case str() if operand in _SPECIAL:
                return frame.specials.setdefault(operand, frame.slot(operand, 32)), 32
            case str() if operand in frame.addresses:
                return self._slot(frame.addresses[operand], type)
            case Address(str() as name, offset) if name in frame.addresses:
                return self._slot(frame.addresses[name] + offset, type)
            case int() | float() | FloatBits():
                value = literal_bits(operand, type)
                return frame.slot(("literal", value, type.bits), type.bits, value), type.bits
            case str():
                raise CompileError(f"the simulator knows no register or variable '{operand}'")
        raise CompileError(f"'{self.instruction.mnemonic}' takes no vector or address here")

    def _check_width(self, operand: Operand, bits: int, type: Type, may_be_wider: bool) -> None:
        if bits != type.bits and not (may_be_wider and bits > type.bits > 1):
            raise CompileError(f"{operand} has {bits} bits, and cannot be a .{type.name}")

    def source(self, operand: Operand, type: Type, may_be_wider: bool = False) -> Reader:
        """Loads, stores and conversions may use the low bits of a wider register."""
        if type is PRED and isinstance(operand, str) and operand[0] == "!":
            plain = self.source(operand[1:], PRED)
            return lambda batch: ~plain(batch)
        (slot, bits), dtype = self._slot(operand, type), type.dtype
        self._check_width(operand, bits, type, may_be_wider)
        if bits == type.bits:
            return lambda batch: batch.registers[slot].view(dtype)
        wide, narrow = unsigned(bits), unsigned(type.bits)
        return lambda batch: batch.registers[slot].view(wide).astype(narrow).view(dtype)

    def target(self, operand: Operand, type: Type, may_be_wider: bool = False) -> Writer:
        if operand == "_":
            return lambda batch, value: None
        scope = self.instruction.scope
        if not isinstance(operand, str) or not (register := self.frame.register(operand, scope)):
            raise CompileError(f"the destination {operand} is not a declared register")
        slot, bits = register
        self._check_width(operand, bits, type, may_be_wider)
        if bits == type.bits:
            return lambda batch, value: batch.write(slot, value)
        narrow, wide = type.dtype if type.is_signed else unsigned(type.bits), unsigned(bits)
        return lambda batch, value: batch.write(slot, value.view(narrow).astype(wide))

    def is_read(self, destination: Operand) -> bool:
        """Whether any instruction reads a register. Ask only once all are decoded."""
        register = self.frame.register(str(destination), self.instruction.scope)
        return register is not None and register[0] in self.frame.read

    def address(self, operand: Operand) -> Reader:
        """As 64-bit integers. A 32-bit address wraps before it is widened."""
        if not isinstance(operand, Address):
            raise CompileError(f"'{self.instruction.mnemonic}' needs an address in brackets")
        slot, bits = self._slot(operand.base, S64)
        type = U32 if bits == 32 else S64
        self._check_width(operand.base, bits, type, may_be_wider=False)
        dtype = type.dtype
        offset = np.array(literal_bits(operand.offset, type), unsigned(bits)).view(dtype)
        if bits == 32:
            return lambda batch: (batch.registers[slot].view(dtype) + offset).astype(np.int64)
        return lambda batch: batch.registers[slot].view(dtype) + offset

    def compute(
        self, function: Callable[..., Array], result: Type, *types: Type, may_be_wider: bool = False
    ) -> Step:
        """The step `d = function(a, b, ...)`, which is evaluated for idle threads too."""
        destination, *operands = self.operands(1 + len(types))
        write = self.target(destination, result, may_be_wider)
        readers = [self.source(*typed, may_be_wider) for typed in zip(operands, types, strict=True)]
        match readers:
            case [a]:
                return lambda batch: write(batch, function(a(batch)))
            case [a, b]:
                return lambda batch: write(batch, function(a(batch), b(batch)))
            case [a, b, c]:
                return lambda batch: write(batch, function(a(batch), b(batch), c(batch)))
        return lambda batch: write(batch, function(*(read(batch) for read in readers)))


Family = Callable[[Decoder], Step]
