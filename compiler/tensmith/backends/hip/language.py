"""HIP that uses only Clang's builtins, so hipRTC, hipcc and a Clang without ROCm all take it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial

from tensmith.backends.legalize.shared_memory import block_threads, check_parameters
from tensmith.backends.source import c_family
from tensmith.backends.source.language import Head, Helper, Language, Speller, Spelling
from tensmith.targets import Gpu
from tensmith_dialect.ir import Op
from tensmith_dialect.types import F16, element_in
from tensmith_runtime.hip.architectures import generation_macro

from .matrices import spell_mma

_INLINE = "static __device__ inline"
_ALIGNED = "__attribute__((aligned(16)))"
_TASK, _THREAD = "__builtin_amdgcn_workgroup_id_x()", "__builtin_amdgcn_workitem_id_x()"
_PRELUDE = """\
// Made by Tensmith for {name}. Do not compile it with -ffast-math or -ffp-contract=fast.

#if defined(__HIP_DEVICE_COMPILE__) && !defined({generation})
#error "these kernels are for {name} and its generation"
#endif
#if defined(__CLANG_HIP_RUNTIME_WRAPPER_H__) && !defined(__HIPCC_RTC__)  // hipcc
#include <hip/hip_runtime.h>
#elif !defined(__launch_bounds__)  // Clang without ROCm
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#endif
#pragma clang fp contract(off)

"""
_SYNCHRONIZE = f"""{_INLINE} void synchronize() {{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}}"""
# LLVM would fold the conversion into the arithmetic before it. It makes a product a `v_fma_mixlo`
# that adds +0, and so loses the sign of a zero. The empty assembly hides where the value came from.
_TO_HALF = Helper(
    '#ifdef __AMDGCN__\nasm("" : "+v"($a));\n#endif\nreturn __builtin_bit_cast(u16, (_Float16)$a);'
)


def _signs(op: Op) -> list[bool]:
    return [op.attributes.get(side) != "unsigned" for side in "ab"]


def _mixes_signs(gpu: Gpu) -> bool:
    """RDNA's dot product takes each operand's sign as a flag, and CDNA's has two forms."""
    return generation_macro(gpu.name) != "__GFX9__"


def is_native(op: Op, gpu: Gpu) -> bool:
    if op.name == "loop.convert":
        return F16 in (element_in(op.operands[0].type), element_in(op.result.type))
    is_dot = op.name == "loop.dot" and not op.attributes.get("tiles")
    return is_dot and (_mixes_signs(gpu) or len(set(_signs(op))) == 1)


def _dot(gpu: Gpu, op: Op, speller: Speller) -> str:
    if not _mixes_signs(gpu):
        return f"($T)__builtin_amdgcn_{'s' if all(_signs(op)) else 'u'}dot4($a, $b, $c, false)"
    a, b = (str(sign).lower() for sign in _signs(op))
    return f"($T)__builtin_amdgcn_sudot4({a}, $a, {b}, $b, $c, false)"


def _atomic(kind: str, space: str, is_signed: bool) -> str:
    scope = f"__HIP_MEMORY_SCOPE_{'WORKGROUP' if space == 'shared' else 'AGENT'}"
    return f"__hip_atomic_fetch_{kind}(($S *)&$a[$i], $sb, __ATOMIC_RELAXED, {scope})"


_SPELLINGS: Mapping[str, Spelling] = {
    **c_family.SPELLINGS,
    **c_family.WIDE_ACCESSES,
    **c_family.EXCHANGES,
    **c_family.functions("__builtin_"),
    "popcount.integer": "($T)__builtin_popcount($a)",
    **dict.fromkeys(("popcount.i64", "popcount.ui64"), "($T)__builtin_popcountll($a)"),
    "convert.f16.f32": "(f32)__builtin_bit_cast(_Float16, (u16)$a)",
    "convert.f32.f16": _TO_HALF,
    "exp2": "__builtin_amdgcn_exp2f($a)",
    "alloc.shared": f"__shared__ {_ALIGNED} $T $name[$count];",
    "alloc.private": f"{_ALIGNED} $T $name[$count];",
    "table": f"static __device__ {_ALIGNED} const $T $name[$count] = {{$values}};",
    "view": "$T *const $name = ($T *)$a;",
    "atomic": c_family.atomic(_atomic),
    "barrier": "synchronize();",
}


def _head(gpu: Gpu, head: Head) -> list[str]:
    check_parameters(head.function)
    bounds = f"__launch_bounds__({block_threads(head.function, gpu)})"
    return c_family.grid_head(
        f'extern "C" __global__ void {bounds} {head.symbol}', head, _TASK, _THREAD
    )


@cache
def language_for(gpu: Gpu) -> Language:
    source = f"({_THREAD} ^ mask) % {gpu.subgroup}"
    prelude = _PRELUDE.format(name=gpu.name, generation=generation_macro(gpu.name))
    return Language(
        name=f"HIP for {gpu.name}",
        prelude=prelude + c_family.TYPEDEFS,
        types=c_family.TYPES,
        integer=c_family.integers("ll"),
        real=c_family.real,
        head=partial(_head, gpu),
        spellings={**_SPELLINGS, "dot": partial(_dot, gpu), "mma": partial(spell_mma, gpu)},
        definitions={
            **c_family.definitions(_INLINE, "__builtin_bit_cast({}, x)"),
            **c_family.exchanges(_INLINE, f"__builtin_amdgcn_ds_bpermute({source} * 4, x)"),
            "synchronize": _SYNCHRONIZE,
        },
        # The recipes unroll what pays. Clang would go on until attention spills.
        counted_loop="#pragma nounroll\nfor ($T $name = $a; $test; $step) {",
        function=f"{_INLINE} $T $name($parameters) {{",
        vector="struct __attribute__((aligned($bytes), may_alias)) $T { $E at[$lanes]; };",
    )
