"""`loop.dot` and `loop.dot_bf16` as the target's instruction where it has one that fits."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.backends.llvm.text import Body, llvm_type, splat_literal
from tensmith.targets import Cpu
from tensmith.targets.dot_instructions import DOT_INSTRUCTIONS
from tensmith_dialect.ir import Op
from tensmith_dialect.types import I8, I16, I32, UI8, DType, lanes_in, with_lanes

# x86's older pair of instructions, by the bits of a vector: the feature and the intrinsics.
_PAIRS = {
    128: ("sse4.2", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    256: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    512: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}
_SIGNS = {128: "ssse3.psign.b.128", 256: "avx2.psign.b"}
_TYPES = {"signed": (I8,), "unsigned": (UI8,), "small": (I8, UI8), None: (I8,)}


def native_instruction(op: Op, target: Cpu) -> str | None:
    bits, is_x86 = 32 * lanes_in(op.result.type), target.architecture == "x86_64"
    if not (bits in _PAIRS and _PAIRS[bits][0] in target.requires if is_x86 else bits == 128):
        return None
    if op.name == "loop.dot_halves":
        return "pmaddubsw" if is_x86 else None
    features = {*target.requires} - ({"avxvnni"} if bits == 512 else set())
    a, b, tiles = op["a"], op.attributes.get("b"), op.attributes.get("tiles", False)
    for each in DOT_INSTRUCTIONS:
        fits = each.left in _TYPES[a] and each.right in _TYPES[b] and (each.rows > 1) == tiles
        if fits and features.intersection(each.features):
            return each.name
    # A pair of products has to fit in 16 bits.
    is_small = (a, b) in (("small", None), ("small", "signed"), ("signed", None))
    return "pmaddubsw" if is_x86 and is_small and not tiles else None


def bf16_intrinsic(op: Op, target: Cpu) -> str | None:
    bits = 32 * lanes_in(op.result.type)
    if op["rounding"] == "nearest":
        fits = "avx512bf16" in target.requires and bits in _PAIRS and not op["tiles"]
        return f"x86.avx512bf16.dpbf16ps.{bits}" if fits else None
    if "bf16" not in target.requires or bits != 128:
        return None
    return "aarch64.neon.bfmmla" if op["tiles"] else "aarch64.neon.bfdot.v4f32.v8bf16"


def native_dot_bf16(body: Body, op: Op, operands: Sequence[str], target: Cpu) -> str:
    (*words, sums), floats = operands, llvm_type(op.result.type)
    old, new = llvm_type(op.operands[0].type), f"<{2 * lanes_in(op.result.type)} x bfloat>"
    pairs = [(new, body.value(f"bitcast {old} {x} to {new}")) for x in words]
    name = f"llvm.{bf16_intrinsic(op, target)}"
    return body.value(body.call(floats, name, (floats, sums), *pairs))


def native_dot(body: Body, op: Op, operands: Sequence[str], target: Cpu) -> str:
    (a, b, sums), lanes = operands, lanes_in(op.result.type)
    bits = 32 * lanes

    def type(element: DType) -> str:
        return llvm_type(with_lanes(element, bits // element.bits))

    def call(result: DType, name: str, *arguments: tuple[DType, str]) -> str:
        typed = ((type(element), x) for element, x in arguments)
        return body.value(body.call(type(result), f"llvm.{name}", *typed))

    def as_bytes(x: str) -> str:
        return body.value(f"bitcast {type(I32)} {x} to {type(I8)}")

    def times_sign(x: str, sign: str) -> str:
        if bits in _SIGNS:
            return call(I8, f"x86.{_SIGNS[bits]}", (I8, x), (I8, sign))
        negative = body.value(f"icmp slt {type(I8)} {sign}, zeroinitializer")
        negated = body.value(f"sub {type(I8)} zeroinitializer, {x}")
        return body.value(f"select <64 x i1> {negative}, {type(I8)} {negated}, {type(I8)} {x}")

    if (name := native_instruction(op, target)) == "vpdpbusd":
        return call(I32, f"x86.avx512.vpdpbusd.{bits}", (I32, sums), (I32, a), (I32, b))
    x, y = as_bytes(a), as_bytes(b)
    if name != "pmaddubsw":
        return call(I32, f"aarch64.neon.{name}.v4i32.v16i8", (I32, sums), (I8, x), (I8, y))
    if op.attributes.get("a") == "signed":  # the sign moves from a to b
        x, y = (times_sign(z, x) for z in (x, y))
    pairs = call(I16, f"x86.{_PAIRS[bits][1]}", (I8, x), (I8, y))
    if op.name == "loop.dot_halves":
        halves = body.value(f"bitcast {type(I32)} {sums} to {type(I16)}")
        total = body.value(f"add {type(I16)} {halves}, {pairs}")
        return body.value(f"bitcast {type(I16)} {total} to {type(I32)}")
    ones = splat_literal("1", with_lanes(I16, 2 * lanes))
    fours = call(I32, f"x86.{_PAIRS[bits][2]}", (I16, pairs), (I16, ones))
    return body.value(f"add {type(I32)} {sums}, {fours}")
