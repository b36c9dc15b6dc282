"""CUDA C++ that needs no header, so NVRTC and nvcc both take it. It has the PTX's bits whatever
`--fmad` says, since each rounding is an intrinsic that is never fused."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial

from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.backends.legalize.kernel import Legality, legalized
from tensmith.backends.legalize.shared_memory import block_threads, check_parameters
from tensmith.backends.source import c_family
from tensmith.backends.source.language import Head, Helper, Language, Speller, Spelling
from tensmith.backends.source.text import render
from tensmith.targets import Gpu
from tensmith.targets.matrix_instructions import instruction_in
from tensmith_dialect.ir import Module, Op
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.types import element_in

from .nvptx import dynamic_layout, is_native, keeps_registers
from .read_only import with_read_only

_INLINE = "static __device__ __forceinline__"
_SHARED = "(u32)__cvta_generic_to_shared"
_DEFINITIONS = {
    **c_family.definitions(_INLINE),
    "dynamic_shared": "extern __shared__ __align__(16) u8 dynamic_shared[];",
    "tf32": f"""{_INLINE} u32 tf32(u32 x) {{
    u32 rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(f32_with_bits(x)));
    return rounded;
}}""",
}


def _assembly(instruction: str, *constraints: str) -> Helper:
    """One instruction with a result. That and each operand has a constraint."""
    places = ", ".join(f"%{at}" for at in range(len(constraints)))
    given = ", ".join(f'"{x}"($x{at})' for at, x in enumerate(constraints[1:]))
    return Helper(
        f'$T y;\nasm("{instruction} {places};" : "={constraints[0]}"(y) : {given});\nreturn y;'
    )


def _dot(op: Op, speller: Speller) -> Helper:
    a, b = ("u" if op.attributes.get(side) == "unsigned" else "s" for side in "ab")
    return _assembly(f"dp4a.{a}32.{b}32", *"rrrr")


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + at}" for at in range(count)) + "}"


def _load_matrices(op: Op, speller: Speller) -> str:
    count, form = op["count"], f"x{op['count']}" + ".trans" * op["transposed"]
    text = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {_registers(0, count)}, [%{count}];"
    results = ", ".join(f'"=r"($y{at})' for at in range(count))
    return f'asm volatile("{text}"\n    : {results} : "r"({_SHARED}(&$a[$i])) : "memory");'


def _mma(gpu: Gpu, op: Op, speller: Speller) -> str:
    instruction, format, sums = instruction_in(op, gpu), op["format"], len(op.results)
    right = (words := len(op.operands) - sums) // (1 + instruction.rows // 8)
    total, held = ("s32", "r") if instruction.takes_bytes else ("f32", "f")
    types = format if instruction.takes_bytes else f"{format}.{format}"
    groups = (0, sums), (sums, words - right), (sums + words - right, right), (sums + words, sums)
    word = '"r"(tf32($x{}))' if format == "tf32" else '"r"($x{})'
    given = [*map(word.format, range(words)), *(f'"{held}"($x{words + at})' for at in range(sums))]
    results = ", ".join(f'"={held}"($y{at})' for at in range(sums))
    shape = f"m{instruction.rows}n8k$depth"
    return (
        f'asm volatile("mma.sync.aligned.{shape}.row.col.{total}.{types}.{total} "\n'
        f'    "{", ".join(_registers(*group) for group in groups)};"\n'
        f"    : {results}\n    : {', '.join(given)});"
    )


def _exchange(op: Op, speller: Speller) -> str:
    widened = "(u32)" * (element_in(op.result.type).bits < 32)
    return f"{'($T)' * bool(widened)}__shfl_xor_sync(~0u, {widened}$a, {op['mask'] % 32})"


def _allocate_shared(op: Op, speller: Speller) -> str:
    if op.operands:
        return "$T *const $name = ($T *)&dynamic_shared[$a];"
    return "__shared__ __align__(16) $T $name[$count];"


_SPELLINGS: Mapping[str, Spelling] = {
    **c_family.SPELLINGS,
    **c_family.WIDE_ACCESSES,
    **c_family.functions(),
    **{
        f"{name}.{element}": f"__{letter}{name}_rn($operands)"
        for name in ("add", "sub", "mul", "div", "sqrt")
        for element, letter in (("f32", "f"), ("f64", "d"))
    },
    "popcount.integer": "($T)__popc($a)",
    **dict.fromkeys(("popcount.i64", "popcount.ui64"), "($T)__popcll($a)"),
    "convert.i64.i32": "($T)$a",
    "convert.f16.f32": _assembly("cvt.f32.f16", "f", "h"),
    "convert.f32.f16": _assembly("cvt.rn.f16.f32", "h", "f"),
    "convert.f32.bf16": _assembly("cvt.rn.bf16.f32", "h", "f"),
    "exp2": _assembly("ex2.approx.ftz.f32", "f", "f"),
    "dot": _dot,
    "alloc.shared": _allocate_shared,
    "alloc.private": "__align__(16) $T $name[$count];",
    "table": "static __device__ __align__(16) const $T $name[$count] = {$values};",
    "view": "$T *const $name = ($T *)$a;",
    "atomic": c_family.atomic(lambda kind, *_: f"atomic{kind.title()}(($S *)&$a[$i], $sb)"),
    "barrier": "__syncthreads();",
    "exchange": _exchange,
    "load_matrices": _load_matrices,
}
_SINCE_SM_80: Mapping[str, Spelling] = {
    "max.f32": _assembly("max.NaN.f32", *"fff"),
    "min.f32": _assembly("min.NaN.f32", *"fff"),
    "copy_bytes": 'asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"\n'
    f'    :: "r"({_SHARED}(&$b[$j])), "l"(__cvta_generic_to_global(&$a[$i])), "r"($c) : "memory");',
    "commit": 'asm volatile("cp.async.commit_group;" ::: "memory");',
    "wait": 'asm volatile("cp.async.wait_group $pending;" ::: "memory");',
}


def _head(gpu: Gpu, head: Head) -> list[str]:
    check_parameters(head.function)
    bounds = f"{block_threads(head.function, gpu)}{', 1' * keeps_registers(head.function)}"
    opening = f'extern "C" __global__ void __launch_bounds__({bounds}) {head.symbol}'
    return c_family.grid_head(opening, head, "blockIdx.x", "threadIdx.x")


@cache
def language_for(gpu: Gpu) -> Language:
    later = _SINCE_SM_80 if gpu.capability >= 80 else {}
    return Language(
        name=f"CUDA C++ for {gpu.name}",
        prelude=f"// Made by Tensmith for {gpu.name}. Do not compile it with --use_fast_math or "
        f"--ftz=true.\n\n{c_family.TYPEDEFS}",
        types=c_family.TYPES,
        integer=c_family.integers("ll"),
        real=c_family.real,
        head=partial(_head, gpu),
        spellings={**_SPELLINGS, **later, "mma": partial(_mma, gpu)},
        definitions=_DEFINITIONS,
        function=f"{_INLINE} $T $name($parameters) {{",
        vector="struct __align__($bytes) $T { $E at[$lanes]; };",
    )


_LEGALITY = Legality(
    is_native, aligned_bytes=VECTOR_BYTES, scratch=dynamic_layout, has_vectors=False
)


def cuda_source(module: Module, gpu: Gpu) -> str:
    named = symbols_of(module).items()
    kernels = ((symbol, legalized(module.functions[x], _LEGALITY, gpu)) for x, symbol in named)
    return render(language_for(gpu), with_read_only(kernels, module), module)
