"""WGSL has integers of 32 bits only. A narrower one is the low bits of a `u32`, with zeros above.
One of 64 bits is a `vec2u`, whose `x` is the low word."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tensmith.backends.source.c_family import RELATIONS
from tensmith.backends.source.language import Helper, Spelling
from tensmith_dialect.types import ELEMENTS, DType

INTEGERS = [x for x in ELEMENTS.values() if x.is_integer]
_BITWISE = {"and": "$a & $b", "or": "$a | $b", "xor": "$a ^ $b"}
_WRAPPING = {"add": "$a + $b", "sub": "$a - $b", "mul": "$a * $b", "shl": "$a << $b"}


def literal(number: int, element: DType, signed: bool, bare: bool) -> str:
    bits = number % (1 << element.bits)
    if element.bits == 64:
        low, high = (literal(x, ELEMENTS["ui32"], False, bare) for x in (bits, bits >> 32))
        return f"vec2u({low}, {high})"
    if signed:
        return f"i32({number})" if number == -(2**31) else f"{number}i"
    return f"{bits if bits < 1 << 20 else hex(bits)}u"


def extended(element: DType, name: str = "a") -> str:
    """An operand of up to 32 bits, as an `i32` if its type is signed."""
    if element.kind != "signed":
        return f"${name}"
    return f"$s{name}" if element.bits == 32 else f"extractBits($s{name}, 0u, {element.bits}u)"


def wrapped(element: DType, word: str) -> str:
    """The low bits of a `u32`."""
    return word if element.bits >= 32 else f"({word}) & {(1 << element.bits) - 1:#x}u"


def _in_a_word(element: DType) -> Iterator[tuple[str, Spelling]]:
    a, b = extended(element), extended(element, "b")

    def result(text: str) -> str:
        return wrapped(element, f"u32({text})") if element.kind == "signed" else text

    yield from ((name, wrapped(element, text)) for name, text in _WRAPPING.items())
    yield "shr", result(f"{a} >> $b")
    # A constant divisor of 0 is an error, even in code that never runs.
    yield "div", Helper(f"return {result(f'{a} / {b}')};")
    yield "rem", Helper(f"return {result(f'{a} - {a} / {b} * {b}')};")
    yield from ((name, result(f"{name}({a}, {b})")) for name in ("max", "min"))
    yield from ((f"compare.{kind}", f"{a} {RELATIONS[kind]} {b}") for kind in RELATIONS)
    yield from ((f"compare.{kind}", f"$a {RELATIONS[kind]} $b") for kind in ("eq", "ne"))
    yield "popcount", "countOneBits($a)"


def _in_a_pair(element: DType) -> Iterator[tuple[str, Spelling]]:
    sign = "i" if element.kind == "signed" else "u"
    less = f"less_{sign}64"
    yield from ((name, f"{name}_64($a, $b)") for name in ("add", "sub", "mul"))
    yield from {"shl": "shl_64($a, $b.x)", "shr": f"shr_{sign}64($a, $b.x)"}.items()
    yield "div", f"divide_{sign}64($a, $b)"
    yield "rem", Helper(f"return sub_64($a, mul_64(divide_{sign}64($a, $b), $b));")
    yield "max", Helper(f"return select($a, $b, {less}($a, $b));")
    yield "min", Helper(f"return select($b, $a, {less}($a, $b));")
    yield from {"compare.eq": "all($a == $b)", "compare.ne": "any($a != $b)"}.items()
    yield from {"compare.lt": f"{less}($a, $b)", "compare.ge": f"!{less}($a, $b)"}.items()
    yield from {"compare.gt": f"{less}($b, $a)", "compare.le": f"!{less}($b, $a)"}.items()
    yield "popcount", Helper("return vec2u(countOneBits($a.x) + countOneBits($a.y), 0u);")


def _conversion(old: DType, new: DType) -> str:
    if old.bits == 64:
        return "$a" if new.bits == 64 else wrapped(new, "$a.x")
    is_signed = old.kind == "signed"
    if new.bits == 64:
        return f"widen_i32({extended(old)})" if is_signed else "vec2u($a, 0u)"
    if new.bits < old.bits:
        return wrapped(new, "$a")
    return wrapped(new, f"u32({extended(old)})") if is_signed else "$a"


SPELLINGS: Mapping[str, Spelling] = {
    **{
        f"{name}.{element}": spelling
        for element in INTEGERS
        for name, spelling in (_in_a_pair if element.bits == 64 else _in_a_word)(element)
    },
    **{f"{name}.{of}": text for name, text in _BITWISE.items() for of in ("integer", "bool")},
    "xor.bool": "$a != $b",
    **{f"compare.{kind}.bool": f"u32($a) {sign} u32($b)" for kind, sign in RELATIONS.items()},
    "any.bool": "$a",
    **{f"convert.{old}.{new}": _conversion(old, new) for old in INTEGERS for new in INTEGERS},
    "convert.integer.bool": "$a != 0u",
    "convert.bool.integer": "u32($a)",
    **{f"convert.{long}.bool": "any($a != vec2u())" for long in ("i64", "ui64")},
    **{f"convert.bool.{long}": "vec2u(u32($a), 0u)" for long in ("i64", "ui64")},
}
