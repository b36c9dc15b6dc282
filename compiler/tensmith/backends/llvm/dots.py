"""`loop.dot` and `loop.dot_pairs`, as the target's instruction where it has one that fits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from tensmith.targets import Cpu
from tensmith_dialect.ir import Op
from tensmith_dialect.types import I8, I16, I32, DType, Type, lanes_in, with_lanes

from .text import Body, llvm_type, splat_literal, vector_literal

# x86's older pair of instructions, by the bits of a vector: the feature and the intrinsics.
_PAIRS = {
    128: ("sse4.2", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    256: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    512: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}
_SIGNS = {128: "ssse3.psign.b.128", 256: "avx2.psign.b"}


def native_dot(body: Body, op: Op, operands: Sequence[str], target: Cpu) -> str | None:
    (a, b, sums), lanes, kind = operands, lanes_in(op.result.type), op["a"]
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

    if target.byte_dots == "sdot" and lanes == 4 and kind != "unsigned":
        name = "aarch64.neon.sdot.v4i32.v16i8"
        return call(I32, name, (I32, sums), (I8, as_bytes(a)), (I8, as_bytes(b)))
    if bits in _PAIRS and _PAIRS[bits][0] in target.requires:
        if (
            target.byte_dots == "vnni"
            and kind != "signed"
            and (bits < 512 or "avx512vnni" in target.requires)
        ):
            return call(I32, f"x86.avx512.vpdpbusd.{bits}", (I32, sums), (I32, a), (I32, b))
        if kind != "unsigned":  # a pair of products has to fit in 16 bits
            x, y = as_bytes(a), as_bytes(b)
            if kind == "signed":  # the sign moves from a to b
                x, y = (times_sign(z, x) for z in (x, y))
            pairs = call(I16, f"x86.{_PAIRS[bits][1]}", (I8, x), (I8, y))
            ones = splat_literal("1", with_lanes(I16, 2 * lanes))
            fours = call(I32, f"x86.{_PAIRS[bits][2]}", (I16, pairs), (I16, ones))
            return body.value(f"add {type(I32)} {sums}, {fours}")
    return None


def byte_by_byte(body: Body, op: Op, operands: Sequence[str]) -> str:
    """The instruction that ends it, on any target."""
    (a, b, sums), type, products = operands, op.result.type, []

    def emit(opcode: str, x: str, y: str | int) -> str:
        y = y if isinstance(y, str) else splat_literal(str(y), type)
        return body.value(f"{opcode} {llvm_type(type)} {x}, {y}")

    for shift in (24, 16, 8, 0):
        x = emit("ashr" if op["a"] == "signed" else "lshr", emit("shl", a, shift), 24)
        products.append(emit("mul", x, emit("ashr", emit("shl", b, shift), 24)))
    return f"add {llvm_type(type)} {sums}, {reduce(partial(emit, 'add'), products)}"


def dot_pairs(body: Body, a: str, b: str, type: Type) -> str:
    """In the form that x86 has one instruction for."""
    lanes = lanes_in(type)
    halves, wide, sums = f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>", f"<{lanes} x i32>"
    split = (body.value(f"bitcast {llvm_type(type)} {x} to {halves}") for x in (a, b))
    x, y = (body.value(f"sext {halves} {each} to {wide}") for each in split)
    products = body.value(f"mul {wide} {x}, {y}")
    picks = (vector_literal([*range(first, 2 * lanes, 2)], 32) for first in (0, 1))
    low, high = (
        body.value(f"shufflevector {wide} {products}, {wide} poison, {sums} {at}") for at in picks
    )
    return f"bitcast {sums} {body.value(f'add {sums} {low}, {high}')} to {llvm_type(type)}"
