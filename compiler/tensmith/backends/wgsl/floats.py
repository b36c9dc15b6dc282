"""IEEE's f32 in a language that promises much less. `library.wgsl` says how."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensmith.backends.source.c_family import RELATIONS
from tensmith.backends.source.language import Helper, Speller, Spelling
from tensmith_dialect.ir import Op
from tensmith_dialect.types import UI32, UI64, DType

from . import integers


def literal(x: np.floating) -> str:
    """No constant may be infinite, and a compiler may drop a zero's sign or flush a number."""
    bits = int(x.view(f"u{x.itemsize}"))
    if x.itemsize == 8:
        return integers.literal(bits, UI64, False, False)
    is_plain = bits == 0 or 1e-37 < abs(x) < 1e38
    return f"{x!s}f" if is_plain else f"with_bits({bits:#x}u)"


def _comparison(kind: str) -> Helper:
    numbers = "!is_nan($a) & !is_nan($b)" if kind != "ne" else "is_nan($a) | is_nan($b)"
    return Helper(f"return (rank($a) {RELATIONS[kind]} rank($b)) {'&|'[kind == 'ne']} {numbers};")


def _extreme(relation: str, zeros: str) -> Helper:
    """A NaN wins, and -0 is less than 0."""
    return Helper(
        "let x = bitcast<u32>($a);\nlet y = bitcast<u32>($b);\n"
        f"let takes_a = is_nan($a) | (!is_nan($b) & (rank($a) {relation} rank($b)));\n"
        f"return bitcast<f32>(select(select(y, x, takes_a), x {zeros} y, rank($a) == rank($b)));"
    )


def _fma(op: Op, speller: Speller) -> str:
    """A compiler would fold the constants of neighbouring steps of a polynomial together. A matrix
    product has none, and keeps the bare instruction."""
    has_constant = any(x.op is not None and x.op.name == "loop.constant" for x in op.operands)
    return "hidden(fma($a, $b, $c))" if has_constant else "fma($a, $b, $c)"


def _from_integer(old: DType) -> str:
    if old.bits == 64:
        return f"f32_of_{'i' if old.kind == 'signed' else 'u'}64($a)"
    return "f32_of_u32($a)" if old is UI32 else f"f32({integers.extended(old)})"


def _saturated(new: DType) -> Helper:
    """WGSL's own conversion stops at the last integer that an f32 holds."""
    low, high = new.limits
    least, greatest = (integers.literal(x, new, False, False) for x in (low, high))
    inside = "truncated_64($a)" if new.bits == 64 else "u32($a)"
    if new.bits < 64 and low < 0:
        inside = integers.wrapped(new, "u32(i32($a))")
    return Helper(
        f"if is_nan($a) {{ return $T(); }}\n"
        f"if rank($a) >= rank({literal(np.float32(high + 1))}) {{ return {greatest}; }}\n"
        f"if rank($a) <= rank({literal(np.float32(low))}) {{ return {least}; }}\n"
        f"return {inside};"
    )


SPELLINGS: Mapping[str, Spelling] = {
    **{
        f"{name}.f32": Helper(f"return hidden($a) {operator} hidden_apart($b);")
        for name, operator in (("add", "+"), ("sub", "-"), ("mul", "*"))
    },
    "div.f32": "quotient($a, $b)",
    "sqrt.f32": "root($a)",
    "fma.f32": _fma,
    "neg.f32": Helper("return bitcast<f32>(bitcast<u32>($a) ^ 0x80000000u);"),
    "abs.f32": Helper("return bitcast<f32>(magnitude($a));"),
    **{
        f"{name}.f32": Helper(f"return signed_as({name}(hidden($a)), $a);")
        for name in ("floor", "ceil", "trunc", "round")
    },
    "max.f32": _extreme(">", "&"),
    "min.f32": _extreme("<", "|"),
    **{f"compare.{kind}.f32": _comparison(kind) for kind in RELATIONS},
    "convert.f32.bool": "magnitude($a) != 0u",
    "convert.bool.f32": "f32($a)",
    **{f"convert.{old}.f32": _from_integer(old) for old in integers.INTEGERS},
    **{f"convert.f32.{new}": _saturated(new) for new in integers.INTEGERS},
    "bitcast.f32.integer": "bitcast<u32>($a)",
    "bitcast.integer.f32": "bitcast<f32>($a)",
}
