"""C11 for the shared renderer. A kernel is called as `kernel` in fixed/pool.c says."""

from __future__ import annotations

from collections.abc import Mapping

from tensmith.backends.source import c_family
from tensmith.backends.source.language import Head, Language, Speller, Spelling, Term
from tensmith.targets import Cpu
from tensmith_dialect.ir import Op
from tensmith_dialect.types import element_in

from .bodies import listed
from .literals import fixed_text
from .vectors import Vectors

# Scalars take these helpers too, where C has no operator.
_EXPANDED = "dot dot_bf16 dot_halves dot_pairs convert.half.f32 convert.f32.half"
_ON_VECTORS = (
    "add sub mul div rem fma max min neg abs sqrt floor ceil trunc round and or xor shl shr "
    "popcount compare select any convert bitcast splat shuffle pick read write"
)


def _lanes(op: Op, speller: Speller) -> str:
    return listed(speller.integer(x, element_in(op.result.type)) for x in op["values"])


def _pack(op: Op, speller: Speller) -> str:
    return listed(Term(f"$x{at}", x.type) for at, x in enumerate(op.operands))


def _prefetch(op: Op, speller: Speller) -> str:
    return f"PREFETCH(PLACE($a, $i), {int(op['write'])}, {max(4 - op['level'], 1)});"


_SPELLINGS: Mapping[str, Spelling] = {
    **c_family.SPELLINGS,
    **c_family.functions(),
    "alloc": "$T *const $name = (void *)(scratch + $a);",
    "table": "static const $T $name[$count] = {$values};",
    "lanes": _lanes,
    "pack": _pack,
    "prefetch": _prefetch,
    "poll": "",  # nothing stops a call
}


def _head(head: Head) -> list[str]:
    passed = ["void *const *buffers", "const int64_t *sizes", "u64 task", "char *restrict scratch"]
    return [
        c_family.opening(f"static void {head.symbol}", passed),
        *(
            f"{'const ' * (not x.is_written)}{x.type} *const {x.name} = buffers[{at}];"
            for at, x in enumerate(head.buffers)
        ),
        *(f"const u64 {name} = (u64)sizes[{at}];" for at, name in enumerate(head.sizes)),
    ]


def language_for(target: Cpu) -> Language:
    """For one source file."""
    vectors = Vectors(target)
    helped = [*_EXPANDED.split(), *(f"{name}.vector" for name in _ON_VECTORS.split())]
    return Language(
        name="C",
        prelude=f"{c_family.TYPEDEFS}\n\n{fixed_text('vectors.c')}",
        types=c_family.TYPES,
        integer=c_family.integers("ll"),
        real=c_family.real,
        head=_head,
        spellings={
            **_SPELLINGS,
            **dict.fromkeys(helped, vectors.helper),
        },
        definitions=c_family.definitions("INLINE"),
        function="INLINE $T $name($parameters) {",
        procedure="INLINE void $name($parameters) {",
        vector=vectors.definition,
    )
