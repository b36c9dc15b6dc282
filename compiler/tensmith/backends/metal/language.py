"""The Metal Shading Language, 3.1 or later. Every pointer names its address space."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial

from tensmith.backends.legalize.shared_memory import block_threads, check_parameters
from tensmith.backends.source import c_family, doubles
from tensmith.backends.source.language import Head, Helper, Language, Parameter, Speller, Spelling
from tensmith.targets import Gpu
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.legal import as_pointer
from tensmith_dialect.types import F16, F64, element_in
from tensmith_runtime.metal import slots

from .matrices import MULTIPLY, spell_mma

_INLINE = "static inline"
_ALIGNED = "__attribute__((aligned(16)))"
_PRELUDE = """\
// Made by Tensmith for {name}. Compile it without fast math, which is on by default.

#include <metal_stdlib>
using namespace metal;

#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#endif
#pragma METAL fp contract(off)

typedef char i8;   typedef uchar u8;
typedef short i16; typedef ushort u16;
typedef int i32;   typedef uint u32;
typedef long i64;  typedef ulong u64;
typedef float f32;"""
_SPACES = {"global": "device", "shared": "threadgroup", "private": "thread", "table": "constant"}


def is_native(op: Op, gpu: Gpu) -> bool:
    """Metal keeps the subnormal numbers of a `half` that it converts."""
    if op.name != "loop.convert":
        return False
    return F16 in (element_in(op.operands[0].type), element_in(op.result.type))


def _space(op: Op) -> str:
    return _SPACES[as_pointer(op.operands[0].type).space]


def _read_vector(op: Op, speller: Speller) -> str:
    return f"*({'const ' * (_space(op) != 'constant')}{_space(op)} $T *)&$a[$i]"


def _write_vector(op: Op, speller: Speller) -> str:
    return f"*({_space(op)} {speller.type(op.operands[1].type)} *)&$a[$i] = $b;"


def _atomic(kind: str, space: str, is_signed: bool) -> str:
    cell = f"({_SPACES[space]} atomic_{'int' if is_signed else 'uint'} *)&$a[$i]"
    return f"atomic_fetch_{kind}_explicit({cell}, $sb, memory_order_relaxed)"


_SPELLINGS: Mapping[str, Spelling] = {
    **c_family.SPELLINGS,
    **c_family.WIDE_ACCESSES,
    **c_family.EXCHANGES,
    **c_family.functions(single=""),
    "sqrt.f32": "precise::sqrt($a)",
    "exp2": "precise::exp2($a)",
    "popcount.integer": "($T)popcount((u32)$a)",
    **dict.fromkeys(
        ("popcount.i64", "popcount.ui64"),
        Helper("return popcount((u32)$a) + popcount((u32)($a >> 32));"),
    ),
    "convert.f16.f32": "(f32)as_type<half>((u16)$a)",
    "convert.f32.f16": "as_type<u16>((half)$a)",
    "read.vector": _read_vector,
    "write.vector": _write_vector,
    "alloc.shared": f"threadgroup {_ALIGNED} $T $name[$count];",
    "alloc.private": f"{_ALIGNED} $T $name[$count];",
    "table": f"constant {_ALIGNED} $T $name[$count] = {{$values}};",
    "view": "threadgroup $T *const $name = (threadgroup $T *)$a;",
    **dict.fromkeys(("atomic.i32", "atomic.ui32"), c_family.atomic(_atomic)),
    "barrier": "threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);",
}


def _pointer(x: Parameter) -> str:
    return f"{'const ' * (not x.is_written)}device {x.type} *{x.name}"


def _head(gpu: Gpu, head: Head) -> list[str]:
    check_parameters(head.function)
    bound, further = slots.split(head.buffers)
    parameters = [f"{_pointer(x)} [[buffer({slot})]]" for slot, x in enumerate(bound)]
    members = {x.name: _pointer(x) for x in further} | {x: f"u64 {x}" for x in head.sizes}
    start = [f"{declared} = rest.{name};" for name, declared in members.items()]
    lines = []
    if members:
        lines = [f"struct {head.symbol}_rest {{", *(f"    {x};" for x in members.values()), "};"]
        parameters.append(f"constant {head.symbol}_rest &rest [[buffer({len(bound)})]]")
    places = {
        "threadgroup_position_in_grid": head.task,
        "thread_position_in_threadgroup": head.thread,
    }
    for attribute, name in places.items():
        parameters += [f"uint {name}_x [[{attribute}]]"] * bool(name)
        start += [f"const u64 {name} = {name}_x;"] * bool(name)
    lines.append(f"[[max_total_threads_per_threadgroup({block_threads(head.function, gpu)})]]")
    return ["\n".join([*lines, c_family.opening(f"kernel void {head.symbol}", parameters)]), *start]


@cache
def language_for(gpu: Gpu) -> Language:
    return Language(
        name="Metal",
        prelude=_PRELUDE.format(name=gpu.name),
        types={**c_family.TYPES, F64: "u64"},
        integer=c_family.integers("l"),
        real=lambda x: c_family.real(x) if x.itemsize < 8 else f"{x.view('u8'):#x}ul",
        head=partial(_head, gpu),
        spellings={**_SPELLINGS, **doubles.spellings(gpu), "mma": partial(spell_mma, gpu)},
        definitions={
            **c_family.definitions(_INLINE, "as_type<{}>(x)"),
            **c_family.exchanges(_INLINE, "simd_shuffle_xor(x, (ushort)(mask % 32))"),
            "multiply_8x8": MULTIPLY,
        },
        thread="member",  # `thread` is an address space
        vector="struct alignas($bytes) $T { $E at[$lanes]; };",
    )
