"""The instructions that GNU C's vector operators cannot ask for, each under the compiler's macro
that says the machine has it. Every one has the bits of the portable spelling beside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from tensmith_dialect.ir import Op
from tensmith_dialect.ops.legal import as_pointer
from tensmith_dialect.types import F16, F32, F64, element_in, lanes_in

from .bodies import GNU

# The macro, and an expression in the operands a, b and c. For a write, statements.
Choice: TypeAlias = tuple[str, str]

_AVX512 = "HAS_AVX512"
_LEVELS = {128: "__SSE4_1__", 256: "__AVX2__", 512: _AVX512}
_ROUNDINGS = {"round": (8, "n"), "floor": (9, "m"), "ceil": (10, "p"), "trunc": (11, "")}


def _mm(bits: int) -> str:
    return f"_mm{bits}".removesuffix("128")


def _x86_arithmetic(op: Op, name: str, bits: int) -> Iterator[Choice]:
    old, new = element_in(op.operands[0].type), element_in(op.result.type)
    mm, level, suffix = _mm(bits), _LEVELS[bits], "pd" if new is F64 else "ps"
    if name == "fma":
        yield level if bits == 512 else "__FMA__", f"{mm}_fmadd_{suffix}(a, b, c)"
    elif name == "sqrt":
        yield level, f"{mm}_sqrt_{suffix}(a)"
    elif name in _ROUNDINGS:
        yield level, f"{mm}_round{'scale' * (bits == 512)}_{suffix}(a, {_ROUNDINGS[name][0]})"
    elif name == "pick" and op["run"] == 16:
        yield level, f"{mm}_shuffle_epi8((__m{bits}i)a, (__m{bits}i)b)"
    elif name == "pick" and op["run"] == bits // 8:
        yield f"{_AVX512} __AVX512VBMI__", f"{mm}_permutexvar_epi8((__m{bits}i)b, (__m{bits}i)a)"
    elif name == "convert" and F16 in (old, new) and bits > 128:
        given = f"cvtph_ps((__m{bits // 2}i)a)" if old is F16 else "cvtps_ph(a, 0)"
        yield level if bits == 512 else "__F16C__", f"{mm}_{given}"


def _x86_dots(op: Op, name: str, bits: int) -> Iterator[Choice]:
    mm, level, words = _mm(bits), _LEVELS[bits], f"(__m{bits}i)"
    a, b, c = (f"{words}{x}" for x in "abc")
    left, right = op.attributes.get("a"), op.attributes.get("b")
    if op.attributes.get("tiles") or right == "unsigned":
        return
    if name == "dot_pairs":
        yield level, f"{mm}_madd_epi16({a}, {b})"
    elif name == "dot_halves":
        yield level, f"{mm}_add_epi16({c}, {mm}_maddubs_epi16({a}, {b}))"
    elif name == "dot_bf16" and op["rounding"] == "nearest":
        yield f"{_AVX512} __AVX512BF16__", f"{mm}_dpbf16_ps(c, (__m{bits}bh)a, (__m{bits}bh)b)"
    elif name == "dot" and (left != "signed" or right is None):
        if left == "signed":  # the sign moves from a to b, which is not -128
            negated = f"{mm}_mask_sub_epi8({b}, {mm}_movepi8_mask({a}), {mm}_setzero_si512(), {b})"
            a, b = f"{mm}_abs_epi8({a})", negated if bits == 512 else f"{mm}_sign_epi8({b}, {a})"
        yield f"{_AVX512} __AVX512VNNI__", f"{mm}_dpbusd_epi32({c}, {a}, {b})"
        if bits < 512:
            yield "__AVXVNNI__", f"{mm}_dpbusd_avx_epi32({c}, {a}, {b})"
        if left != "unsigned":  # a pair of products has to fit in 16 bits
            fours = f"{mm}_madd_epi16({mm}_maddubs_epi16({a}, {b}), {mm}_set1_epi16(1))"
            yield level, f"{mm}_add_epi32({c}, {fours})"


def _x86_masked(op: Op) -> Iterator[Choice]:
    type, mask = (op.result.type, "b") if op.results else (op.operands[1].type, "c")
    width, lanes = element_in(type).bits, lanes_in(type)
    if (bits := width * lanes) not in _LEVELS or 32 * lanes not in _LEVELS:
        return
    mm, mask, x = _mm(bits), f"(__m{32 * lanes}i){mask}", f"(__m{bits}i)b"
    flags = f"{_mm(32 * lanes)}_movepi32_mask({mask})"
    if op.results:
        yield _AVX512, f"{mm}_maskz_loadu_epi{width}({flags}, PLACE(a, i))"
    else:
        # Or what makes the value may be folded into the store: by gcc 12 a vextract, which faults
        # on lanes that are off, and by LLVM 22 a truncation, which may store a lane too wide.
        hidden = '__asm__("" : "+v"(b));'
        yield _AVX512, f"{hidden}\n{mm}_mask_storeu_epi{width}(PLACE(a, i), {flags}, {x});"
    if bits < 512 and width >= 32:
        mask = mask if width == 32 else f"{mm}_cvtepi32_epi64({mask})"
        load, store = (
            f"{mm}_mask{way}_epi{width}(PLACE(a, i), {mask}" for way in ("load", "store")
        )
        yield "__AVX2__", f"{load})" if op.results else f"{store}, {x});"


def _x86(op: Op, name: str, bits: int) -> Iterator[Choice]:
    if name in ("read", "write"):
        if as_pointer(op.operands[0].type).lanes == 1:
            yield from _x86_masked(op)
    elif name == "any" and (bits := 32 * lanes_in(op.operands[0].type)) in _LEVELS:
        flags = "movepi32_mask((__m512i)a)" if bits == 512 else f"movemask_ps((__m{bits})a)"
        yield _LEVELS[bits], f"({_mm(bits)}_{flags} != 0)"
    elif bits in _LEVELS:
        yield from (_x86_dots if name.startswith("dot") else _x86_arithmetic)(op, name, bits)


def _arm_dots(op: Op, name: str) -> Iterator[Choice]:
    way = "mmla" if op.attributes.get("tiles") else "dot"
    left, right = op.attributes.get("a"), op.attributes.get("b") or "signed"
    if name == "dot_bf16" and op["rounding"] == "odd":
        macro = "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC"
        yield macro, f"vbf{way}q_f32(c, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b))"
    elif name == "dot" and (left, right) != ("signed", "unsigned"):
        x, y = ("u" * (side == "unsigned") for side in (right if left == "small" else left, right))
        is_old = x == y and way == "dot"
        function = f"v{'us' * (x != y)}{way}q_{y or 's'}32"
        call = f"{function}(({y}int32x4_t)c, ({x}int8x16_t)a, ({y}int8x16_t)b)"
        yield "__ARM_FEATURE_DOTPROD" if is_old else "__ARM_FEATURE_MATMUL_INT8", call


def _arm(op: Op, name: str, bits: int) -> Iterator[Choice]:
    if not op.results or not op.operands:
        return
    old, new, macro = element_in(op.operands[0].type), element_in(op.result.type), "__aarch64__"
    if name == "any" and lanes_in(op.operands[0].type) == 4:
        yield macro, "(vmaxvq_u32((uint32x4_t)a) != 0)"
    elif bits != 128:
        return
    elif name == "fma":
        yield macro, f"vfmaq_{new}(c, a, b)"
    elif name == "sqrt" or (name in ("max", "min") and new.is_float):
        yield macro, f"v{name}q_{new}({'a' if name == 'sqrt' else 'a, b'})"
    elif name in _ROUNDINGS:
        yield macro, f"vrnd{_ROUNDINGS[name][1]}q_{new}(a)"
    elif name == "pick" and op["run"] == 16:
        yield macro, "vqtbl1q_u8(a, b)"
    elif name == "convert" and {old, new} == {F16, F32}:
        yield macro, f"vcvt_{new}_{old}({'(float16x4_t)' * (old is F16)}a)"
    else:
        yield from ((f"{macro} {x}", call) for x, call in _arm_dots(op, name))


def intrinsics(op: Op) -> Iterator[tuple[str, str]]:
    """For an op on single registers: conditions of `#if` with their statements, the best first."""
    types = [x.type for x in (*op.operands[op.name in ("loop.read", "loop.write") :], *op.results)]
    bits = max(lanes_in(type) * element_in(type).bits for type in types)
    name = op.name.removeprefix("loop.")
    for macros, text in (*_x86(op, name, bits), *_arm(op, name, bits)):
        condition = " && ".join([GNU, *(f"defined({x})" for x in macros.split())])
        yield condition, f"return ($T){text};" if op.results else text
