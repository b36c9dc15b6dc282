"""Reads and writes strings, numbers and dense literals, keeping every bit."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from tensmith_dialect.attributes import Dense
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ops.arithmetic import convert
from tensmith_dialect.types import I1, Array, DType, TensorType

_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_ESCAPES = {b"n": b"\n", b"t": b"\t", b'"': b'"', b"\\": b"\\"}
_INTEGER = re.compile(r"([-+]?)(?:0x([0-9A-Fa-f]+)|([0-9]+))")
_FLOAT = re.compile(r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|inf|nan)")
_COMMENT = re.compile(r"//.*")
_ITEM = re.compile(r"[\[\]]|[^\s,\[\]()]+")
# Longer literals print as one hex string, which is shorter and reads back faster.
_LISTED_ELEMENTS = 100


def parse_string(token: str) -> str:
    def unescape(match: re.Match[bytes]) -> bytes:
        if len(match[1]) == 2:
            return bytes.fromhex(match[1].decode())
        if match[1] not in _ESCAPES:
            raise CompileError(f"unknown escape in the string {token}")
        return _ESCAPES[match[1]]

    try:
        return _ESCAPE.sub(unescape, token[1:-1].encode()).decode()
    except UnicodeError:
        raise CompileError(f"the string {token} is not UTF-8") from None


def print_string(text: str) -> str:
    plain = (c if c.isprintable() and c not in '"\\' else _escaped(c) for c in text)
    return '"' + "".join(plain) + '"'


def _escaped(character: str) -> str:
    return "".join(f"\\{byte:02X}" for byte in character.encode(errors="replace"))


def _parse_integer(text: str) -> int | None:
    if text in ("true", "false"):
        return int(text == "true")
    if not (integer := _INTEGER.fullmatch(text)):
        return None
    # Python refuses thousands of digits, and forty already overflow every type.
    sign, is_hex, digits = integer[1], integer[2] is not None, integer[2] or integer[3]
    return int(sign + (digits.lstrip("0")[:40] or "0"), 16 if is_hex else 10)


def parse_count(text: str) -> int:
    """The number of results in `%name:2`."""
    count = _parse_integer(text)
    if count is None or not 0 < count < 2**63:
        raise CompileError(f"'{text}' is not a number of results")
    return count


def parse_scalar(text: str, element: DType, signless: bool = False) -> bytes:
    """One element's bytes. With `signless`, an i8 can also be written as 128 to 255, as in MLIR."""
    if element.is_complex:  # a real number
        return parse_scalar(text, element.part) + bytes(element.part.bytes)
    integer, is_hex = _parse_integer(text), text.startswith("0x")
    if element.is_float and _FLOAT.fullmatch(text):
        with np.errstate(all="ignore"):
            return convert(np.array(float(text)), element).tobytes()
    if integer is None or (element.is_float and not is_hex):
        raise CompileError(f"'{text}' is not a number of type {element}")
    low, high = element.limits
    if not low <= integer <= ((1 << element.bits) - 1 if is_hex or signless else high):
        raise CompileError(f"{text} does not fit in {element}")
    return integer.to_bytes(element.bytes, "little", signed=integer < 0)


def parse_number(text: str, element: DType | None) -> bool | int | float:
    """An attribute's number, with the type after its colon if it has one."""
    if element is not None and element.is_complex:
        raise CompileError(f"an attribute cannot be a {element}")
    if element is not None:
        number: bool | int | float = np.frombuffer(
            parse_scalar(text, element), element.dtype
        ).item()
        return number
    if text in ("true", "false"):
        return text == "true"
    integer = _parse_integer(text)
    if integer is not None and not -(2**63) <= integer < 2**63:
        raise CompileError(f"{text} does not fit in i64")
    return float(text) if integer is None else integer


def _parse_hex(text: str, type: TensorType, count: int) -> bytes:
    try:
        data = bytes.fromhex(text.strip('"').removeprefix("0x"))
    except ValueError:
        raise CompileError("a dense string must be hex digits in pairs, after 0x") from None
    if type.element is I1:
        bits = np.frombuffer(data, np.uint8)
        packed = len(data) == (count + 7) // 8 != count
        data = (
            np.unpackbits(bits, count=count, bitorder="little") if packed else bits != 0
        ).tobytes()
    if len(data) not in (type.element.bytes, count * type.element.bytes):
        raise CompileError(f"{len(data)} bytes do not fill a {type}")
    return data


def _nested_items(items: Sequence[str], shape: Sequence[int], width: int) -> list[str] | None:
    """The numbers of a nested list, if its brackets have this shape."""
    numbers, counts = [], [0]
    wanted = [*shape[:-1], shape[-1] * width] if shape else []
    for item in items:
        if item == "]":
            if len(counts) == 1 or counts.pop() != wanted[len(counts) - 1]:
                return None
            continue
        counts[-1] += 1
        if (item == "[") == (len(counts) > len(shape)):
            return None
        if item == "[":
            counts.append(0)
        else:
            numbers.append(item)
    return numbers if counts == [1] else None


def parse_dense(token: str, type: TensorType) -> Dense:
    if type.element.kind == "quantized":
        raise CompileError("a quantized tensor has no literal: make it a parameter or an argument")
    text, shape = token.removeprefix("dense<")[:-1].strip(), type.concrete_shape()
    count = math.prod(shape)
    if text.startswith('"'):
        data = _parse_hex(text, type, count)
    else:
        part, width = type.element.part, 2 if type.element.is_complex else 1
        items = _ITEM.findall(_COMMENT.sub("", text))
        is_flat = "[" not in items and (len(items) == width or (not items and count == 0))
        numbers = items if is_flat else _nested_items(items, shape, width)
        if numbers is None or len(numbers) % width:
            raise CompileError(f"the literal does not have the shape of a {type}")
        data = b"".join(parse_scalar(number, part, signless=True) for number in numbers)
    if len(data) == type.element.bytes:
        return Dense(type, data if count else b"")
    return Dense(type, Dense.of(np.frombuffer(data, type.element.dtype)).data)


def print_scalar(number: Array, element: DType) -> str:
    """The shortest decimal that reads back to the same bits, or else the bits in hex."""
    if element.is_complex:
        part = element.part
        return f"({print_scalar(number.real, part)},{print_scalar(number.imag, part)})"
    if not element.is_float:
        return str(number.item()).lower()
    digits, _, exponent = str(number[()]).partition("e")
    text = digits + ("" if "." in digits else ".0") + (f"e{exponent}" if exponent else "")
    if (
        text[-1].isdigit()
        and digits[-1].isdigit()
        and parse_scalar(text, element) == number.tobytes()
    ):
        return text
    return "0x" + number.tobytes()[::-1].hex().upper()


def _print_nested(array: Array, element: DType) -> str:
    if array.ndim == 0:
        return print_scalar(array, element)
    return "[" + ", ".join(_print_nested(array[i, ...], element) for i in range(len(array))) + "]"


def print_dense(literal: Dense) -> str:
    element = literal.type.element
    if not literal.data:
        return "dense<>"
    if literal.is_splat:
        return f"dense<{print_scalar(literal.elements.reshape(()), element)}>"
    # MLIR's versions disagree on how i1 packs into hex.
    if len(literal.elements) > _LISTED_ELEMENTS and element is not I1:
        return f'dense<"0x{literal.data.hex().upper()}">'
    return f"dense<{_print_nested(literal.array(), element)}>"
