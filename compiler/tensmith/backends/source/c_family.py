"""What C, CUDA, HIP and Metal spell alike. Each defines the types `u8` to `u64`, `i8` to `i64`,
`f32` and `f64`, and keeps its compiler from fusing a product with a sum."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensmith_dialect.ir import Op
from tensmith_dialect.ops.legal import as_pointer
from tensmith_dialect.types import ELEMENTS, F32, F64, I1, DType, element_in

from .language import Head, Helper, Speller, Spelling
from .uses import READ_ONLY

TYPES: Mapping[DType, str] = {
    **{x: f"u{x.bits}" for x in ELEMENTS.values() if not x.is_complex},
    I1: "bool",
    F32: "f32",
    F64: "f64",
}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INTEGERS = {
    **{name: f"$a {operator} $b" for name, operator in _OPERATORS.items()},
    "div": "$sa / $sb",
    "rem": "$sa % $sb",
    "shl": "$a << $b",
    "shr": "$sa >> $b",
}
_FUNCTIONS = {"abs": "fabs", "round": "rint", **{x: x for x in ("sqrt", "floor", "ceil", "trunc")}}


TYPEDEFS = """\
typedef signed char i8;  typedef unsigned char u8;
typedef short i16;       typedef unsigned short u16;
typedef int i32;         typedef unsigned int u32;
typedef long long i64;   typedef unsigned long long u64;
typedef float f32;       typedef double f64;"""


def opening(start: str, parameters: Sequence[str]) -> str:
    """A function up to its brace, with a line for each parameter if one is too short."""
    line = f"{start}({', '.join(parameters)}) {{"
    return line if len(line) <= 100 else f"{start}(\n    " + ",\n    ".join(parameters) + ") {"


def grid_head(start: str, head: Head, task: str, thread: str) -> list[str]:
    """Of a GPU's kernel that takes a pointer for each buffer, and then each size."""
    alone = head.function.attributes.get(READ_ONLY, ())
    buffers = (
        f"{'const ' * (not x.is_written)}{x.type} *{'__restrict__ ' * (at in alone)}{x.name}"
        for at, x in enumerate(head.buffers)
    )
    places = (head.task, task), (head.thread, thread)
    parameters = [*buffers, *(f"u64 {name}" for name in head.sizes)]
    return [opening(start, parameters), *(f"const u64 {x} = {place};" for x, place in places if x)]


def integers(long: str) -> Callable[[int, DType, bool, bool], str]:
    """`long` is the suffix of a literal with 64 bits."""

    def integer(number: int, element: DType, signed: bool, bare: bool) -> str:
        if abs(number) < 2**31:
            if (bare and number >= 0) or (signed and (bare or element.bits < 64)):
                return str(number)
            if number < 0 or signed or element.bits < 32:
                return f"({'i' if signed else 'u'}{element.bits}){number}"
        bits = number % (1 << element.bits)
        literal = f"{bits if bits < 1 << 20 else hex(bits)}u{long * (element.bits == 64)}"
        return f"(i{element.bits}){literal}" if signed else literal

    return integer


def real(x: np.floating) -> str:
    if np.isfinite(x):
        return str(x) + "f" * (x.itemsize == 4)
    return f"f{8 * x.itemsize}_with_bits({x.view(f'u{x.itemsize}'):#x}u)"


def definitions(qualifiers: str, bitcast: str = "") -> dict[str, str]:
    """What `real` and the spellings call. `bitcast` gives the bits of x as the type {}, where the
    language can say that."""
    found = {}
    for f, u in ("f32", "u32"), ("f64", "u64"):
        for name, old, new in (f"{f}_with_bits", u, f), (f"bits_of_{f}", f, u):
            union = f"const union {{ {old} given; {new} wanted; }} both = {{x}};"
            body = (
                f"return {bitcast.format(new)};" if bitcast else f"{union}\n    return both.wanted;"
            )
            found[name] = f"{qualifiers} {new} {name}({old} x) {{\n    {body}\n}}"
    return found


def exchanges(qualifiers: str, shuffle: str) -> dict[str, str]:
    """What `EXCHANGES` calls. `shuffle` gives the word x of the thread that `mask` leads to."""
    halves = "(u64)exchange_u32((u32)(x >> 32), mask) << 32 | exchange_u32((u32)x, mask)"
    return {
        f"exchange_{u}": f"{qualifiers} {u} exchange_{u}({u} x, u32 mask) {{\n    return {y};\n}}"
        for u, y in (("u32", shuffle), ("u64", halves))
    }


def atomic(call: Callable[[str, str, bool], str]) -> Spelling:
    """`call` gets the kind of join, the memory's space and whether the join is signed."""

    def spell(op: Op, speller: Speller) -> str:
        is_signed = op["kind"] != "add" and element_in(op.result.type).kind == "signed"
        text = call(op["kind"], as_pointer(op.operands[0].type).space, is_signed)
        return f"($T){text}" if is_signed else text.replace("$S", "$T").replace("$sb", "$b")

    return spell


def functions(prefix: str = "", single: str = "f") -> dict[str, str]:
    """The library's correctly rounded functions. `single` ends the names of those for f32."""
    calls = {name: f"{function}{{}}($a)" for name, function in _FUNCTIONS.items()}
    return {
        f"{name}.{element}": prefix + call.format(suffix)
        for name, call in {**calls, "fma": "fma{}($a, $b, $c)"}.items()
        for element, suffix in (("f32", single), ("f64", ""))
    }


def _saturate(op: Op, speller: Speller) -> Helper:
    old, new = element_in(op.operands[0].type), element_in(op.result.type)
    (low, high), edge = new.limits, speller.language.real
    least, greatest = (speller.integer(limit, new).text for limit in (low, high))
    return Helper(
        f"if ($a >= {edge(old.dtype.type(high + 1))}) return {greatest};\n"
        f"if ($a <= {edge(old.dtype.type(low))}) return {least};\n"
        "return $a != $a ? 0 : ($T)($S)$a;"
    )


def _extreme(relation: str, bits: str) -> Helper:
    """A NaN wins, and -0 is less than 0."""
    return Helper(
        "if ($a != $a || $b != $b) return $a != $a ? $a : $b;\n"
        f"if ($a == $b) return ${{T}}_with_bits(bits_of_$T($a) {bits} bits_of_$T($b));\n"
        f"return $a {relation} $b ? $a : $b;"
    )


SPELLINGS: Mapping[str, Spelling] = {
    **{f"{name}.float": f"$a {_OPERATORS[name]} $b" for name in ("add", "sub", "mul", "div")},
    **{f"{name}.integer": text for name, text in _INTEGERS.items()},
    **{f"{name}.signed": f"($T)({_INTEGERS[name]})" for name in ("div", "rem", "shr")},
    # C computes on a narrow integer as an int, whose product or shift may overflow.
    **{
        f"{name}.{element}": f"($T)({'(u32)' * (name in ('mul', 'shl'))}{text})"
        for name, text in _INTEGERS.items()
        for element in ("i8", "ui8", "i16", "ui16")
    },
    "and.bool": "$a && $b",
    "or.bool": "$a || $b",
    "xor.bool": "$a != $b",
    **{
        f"compare.{kind}.{of}": f"$sa {relation} $sb"
        for kind, relation in RELATIONS.items()
        for of in ("float", "integer", "bool")
    },
    "neg.float": "-$a",
    "max.float": _extreme(">", "&"),
    "min.float": _extreme("<", "|"),
    "max.integer": Helper("return $sa > $sb ? $a : $b;"),
    "min.integer": Helper("return $sa < $sb ? $a : $b;"),
    "popcount.integer": Helper(
        "$T count = 0;\nfor (; $a; $a &= ($T)($a - 1)) count++;\nreturn count;"
    ),
    "select": "$a ? $b : $c",
    "any.bool": "$a",
    "opaque": "$a",
    **{f"convert.{old}.bool": "$a != 0" for old in ("float", "integer")},
    **{
        f"convert.{old}.{new}": "($T)$sa"
        for old in ("integer", "bool")
        for new in ("float", "integer")
    },
    "convert.float.float": "($T)$a",
    "convert.float.integer": _saturate,
    "bitcast.float.integer": "bits_of_$A($a)",
    "bitcast.integer.float": "${T}_with_bits($a)",
    "read": "$a[$i]",
    "write": "$a[$i] = $b;",
}

# A GPU's only vectors are those that it moves at once. Its type is a struct with an array `at`.
WIDE_ACCESSES: Mapping[str, Spelling] = {
    "read.vector": "*(const $T *)&$a[$i]",
    "write.vector": lambda op, s: f"*({s.type(op.operands[1].type)} *)&$a[$i] = $b;",
    "shuffle.vector": lambda op, speller: f"$a.at[{op['lanes'][0]}]",
    "pack.vector": "$T{{$operands}}",
}

# For a GPU whose threads exchange only words.
EXCHANGES: Mapping[str, Spelling] = {
    "exchange": "($T)exchange_u32($a, $mask)",
    "exchange.f32": "f32_with_bits(exchange_u32(bits_of_f32($a), $mask))",
    "exchange.f64": "f64_with_bits(exchange_u64(bits_of_f64($a), $mask))",
    **dict.fromkeys(("exchange.i64", "exchange.ui64"), "exchange_u64($a, $mask)"),
}
