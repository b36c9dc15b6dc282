"""`loop.mma` on `simdgroup_matrix`, of which each thread has two elements."""

from __future__ import annotations

from tensmith.backends.source.language import Speller
from tensmith.targets import Gpu
from tensmith.targets.matrix_instructions import instruction_in
from tensmith_dialect.ir import Op

MULTIPLY = """\
template <typename T> static inline float2 multiply_8x8(vec<T, 2> a, vec<T, 2> b, float2 sums) {
    simdgroup_matrix<T, 8, 8> x, y;
    simdgroup_matrix<float, 8, 8> z;
    x.thread_elements()[0] = a[0], x.thread_elements()[1] = a[1];
    y.thread_elements()[0] = b[0], y.thread_elements()[1] = b[1];
    z.thread_elements()[0] = sums[0], z.thread_elements()[1] = sums[1];
    simdgroup_multiply_accumulate(z, x, y, z);
    return float2{z.thread_elements()[0], z.thread_elements()[1]};
}"""
_OPERANDS = {
    "f16": "<half>(as_type<half2>((u32)$x0), as_type<half2>((u32)$x1), float2{$x2, $x3})",
    "bf16": "<bfloat>(as_type<bfloat2>((u32)$x0), as_type<bfloat2>((u32)$x1), float2{$x2, $x3})",
    "f32": "<float>(as_type<float2>(uint2{$x0, $x1}), as_type<float2>(uint2{$x2, $x3}), "
    "float2{$x4, $x5})",
}


def spell_mma(gpu: Gpu, op: Op, speller: Speller) -> str:
    call = f"multiply_8x8{_OPERANDS[instruction_in(op, gpu).format]}"
    return f"{{\n    const float2 product = {call};\n    $y0 = product[0], $y1 = product[1];\n}}"
