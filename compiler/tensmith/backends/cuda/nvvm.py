"""The ops that a GPU's threads run together, its dot product and its atomics, in NVVM's terms.

LLVM aborts on an intrinsic that the architecture lacks, so each is checked here first.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.backends.llvm.text import Body, llvm_type
from tensmith.targets import Gpu
from tensmith.targets.matrix_instructions import instruction_in
from tensmith_dialect.ir import Op
from tensmith_dialect.types import element_in


def exchange(body: Body, op: Op, x: str) -> str:
    def shuffled(word: str) -> str:
        arguments = (("i32", text) for text in ("-1", word, str(op["mask"] % 32), "31"))
        return body.value(body.call("i32", "llvm.nvvm.shfl.sync.bfly.i32", *arguments))

    type, bits = llvm_type(op.result.type), element_in(op.result.type).bits
    if bits < 32:
        word = shuffled(body.value(f"zext {type} {x} to i32"))
        return body.value(f"trunc i32 {word} to {type}")
    words_type = f"<{bits // 32} x i32>"
    words = body.value(f"bitcast {type} {x} to {words_type}")
    for at in range(bits // 32):
        word = shuffled(body.value(f"extractelement {words_type} {words}, i32 {at}"))
        words = body.value(f"insertelement {words_type} {words}, i32 {word}, i32 {at}")
    return body.value(f"bitcast {words_type} {words} to {type}")


def _results(
    body: Body, type: str, count: int, intrinsic: str, *arguments: tuple[str, str]
) -> list[str]:
    if count == 1:
        return [body.value(body.call(type, intrinsic, *arguments))]
    record = "{" + ", ".join([type] * count) + "}"
    value = body.value(body.call(record, intrinsic, *arguments))
    return [body.value(f"extractvalue {record} {value}, {at}") for at in range(count)]


def load_matrices(body: Body, op: Op, row: tuple[str, str]) -> list[str]:
    form = f"x{op['count']}" + ".trans" * op["transposed"]
    intrinsic = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.{form}.b16.p3"
    return _results(body, "i32", op["count"], intrinsic, row)


def mma(body: Body, op: Op, operands: Sequence[str], gpu: Gpu) -> list[str]:
    instruction, format, depth = instruction_in(op, gpu), op["format"], op["depth"]

    def fragment(word: str) -> tuple[str, str]:
        if format == "f16":
            return "<2 x half>", body.value(f"bitcast i32 {word} to <2 x half>")
        if format == "tf32":
            x = body.value(f"bitcast i32 {word} to float")
            word = body.value(body.call("i32", "llvm.nvvm.f2tf32.rna", ("float", x)))
        return "i32", word

    sums, type = len(op.results), llvm_type(instruction.accumulator)
    arguments = [*map(fragment, operands[:-sums]), *((type, x) for x in operands[-sums:])]
    types = {"f16": "f32.f32", "s8.s8": "s8", "u8.u8": "u8"}.get(format, format)
    intrinsic = f"llvm.nvvm.mma.m{instruction.rows}n8k{depth}.row.col.{types}"
    return _results(body, type, sums, intrinsic, *arguments)


def dot(body: Body, op: Op, *words: str) -> str:
    """One lane of `loop.dot`, as `dp4a`."""
    a, b = ("u" if op.attributes.get(side) == "unsigned" else "s" for side in "ab")
    return body.value(body.call("i32", f"llvm.nvvm.idp4a.{a}.{b}", *(("i32", x) for x in words)))


def atomic(body: Body, op: Op, pointer_type: str, pointer: str, x: str) -> str:
    element, kind = element_in(op.result.type), op["kind"]
    how = "u" * (kind != "add" and element.kind == "unsigned") + kind
    operands = f"{pointer_type} {pointer}, i{element.bits} {x}"
    return body.value(f'atomicrmw {how} {operands} syncscope("device") monotonic')
