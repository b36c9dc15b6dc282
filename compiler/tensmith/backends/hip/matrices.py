"""`loop.mma` as the builtins for WMMA and MFMA, which take a thread's elements as vectors."""

from __future__ import annotations

from tensmith.backends.source.language import Speller
from tensmith.targets import Gpu
from tensmith.targets.matrix_instructions import instruction_in
from tensmith_dialect.ir import Op

# For f16, and for bf16 as shorts.
_BUILTINS = {
    "wmma11": ("wmma_f32_16x16x16_f16_w32", "wmma_f32_16x16x16_bf16_w32"),
    "wmma12": ("wmma_f32_16x16x16_f16_w32_gfx12", "wmma_f32_16x16x16_bf16_w32_gfx12"),
    "mfma": ("mfma_f32_16x16x16f16", "mfma_f32_16x16x16bf16_1k"),
}


def spell_mma(gpu: Gpu, op: Op, speller: Speller) -> str:
    instruction, sums = instruction_in(op, gpu), len(op.results)
    name, words = f"multiply_{instruction.format}", (len(op.operands) - sums) // 2
    is_bf16, flags = instruction.format == "bf16", ", 0, 0, 0" * (instruction.unit == "mfma")
    speller.definitions |= {
        "fragment": f"typedef u32 fragment __attribute__((vector_size({4 * words})));",
        "fragment_sums": f"typedef f32 fragment_sums __attribute__((vector_size({4 * sums})));",
        name: f"""\
static __device__ inline fragment_sums {name}(fragment a, fragment b, fragment_sums sums) {{
    typedef {"short" if is_bf16 else "_Float16"} halves __attribute__((vector_size({4 * words})));
    return __builtin_amdgcn_{_BUILTINS[instruction.unit][is_bf16]}(
        __builtin_bit_cast(halves, a), __builtin_bit_cast(halves, b), sums{flags});
}}""",
    }
    a, b, added = (
        ", ".join(f"$x{at}" for at in range(first, first + count))
        for first, count in ((0, words), (words, words), (2 * words, sums))
    )
    return (
        f"{{\n    const fragment_sums product = {name}(\n"
        f"        fragment{{{a}}},\n        fragment{{{b}}},\n        fragment_sums{{{added}}});\n"
        f"    {' '.join(f'$y{at} = product[{at}];' for at in range(sums))}\n}}"
    )
