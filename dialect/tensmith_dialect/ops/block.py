"""The loop dialect's ops for a GPU block: asynchronous copies and matrix units.

Every thread of a subgroup has to reach `load_matrices` and `mma` together. For the first, one word
of each thread makes a tile of 8 rows of 16 bytes, of which thread t has word t mod 4 of row
t floordiv 4. `fragments.py` has the layouts of the second.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith_dialect.attributes import BOOL, INTEGER, POSITIVE, SIZE, choice
from tensmith_dialect.errors import CompileError
from tensmith_dialect.fragments import FORMATS, FRAGMENTS, NVIDIA, UNITS, accumulator_of, words_in
from tensmith_dialect.site import Site
from tensmith_dialect.types import F32, I32, BufferType, Type

from .kernel import WHERE
from .loop import addressed, expect, op

VECTOR_BYTES = 16


def _buffer_in(space: str, type: Type) -> BufferType:
    if not isinstance(type, BufferType) or type.space != space:
        raise CompileError(f"expected a {space} buffer, not {type}")
    return type


def _infer_view(site: Site) -> Type:
    source, result = (_buffer_in("shared", t) for t in (site.types[0], site.declared_type()))
    room = source.count * source.element.bytes - result.count * result.element.bytes
    expect(isinstance(room, int) and room >= 0, f"a {result} does not fit in a {source}")
    return result


def _infer_copy(site: Site) -> Sequence[Type]:
    source, target = _buffer_in("global", site.types[0]), _buffer_in("shared", site.types[1])
    expect(source.element is target.element, f"it cannot copy {source.element} to {target.element}")
    return []


def _infer_wait(site: Site) -> Sequence[Type]:
    expect(0 <= site["pending"] < 64, "from 0 to 63 groups may stay pending")
    return []


def _infer_load_matrices(site: Site) -> Sequence[Type]:
    expect(addressed(site).space == "shared", f"expected a shared buffer, not {site.types[0]}")
    expect(site["count"] in (1, 2, 4), "it loads 1, 2 or 4 tiles")
    return [I32] * site["count"]


def _infer_mma(site: Site) -> Sequence[Type]:
    unit, format, depth = site["unit"], site["format"], site["depth"]
    if (fragments := FRAGMENTS.get((unit, format, depth))) is None:
        raise CompileError(f"no instruction multiplies {format} {depth} deep on the unit {unit}")
    a, b = (words_in(layout, format) for layout in (fragments.a, fragments.b))
    sums = [accumulator_of(format)] * fragments.sums.elements
    if list(site.types) != [I32] * (a + b) + sums:
        raise CompileError(f"it takes {a} i32 of A, {b} of B, and {len(sums)} {sums[0]} sums")
    return sums


def _infer_exp2(site: Site) -> Type:
    expect(site.types[0] is F32, f"it takes an f32, not {site.types[0]}")
    return F32


# fmt: off
OPS = (
    op("view", "buffer", "The start of a shared buffer's memory, as another type.", _infer_view,
        effects=True),
    op("copy", "source target",
        "Starts to copy 16 aligned bytes from `origin` to `at`. Zeros stand for the elements after "
        "the first `count`, and for all if a size in `where` is negative.",
        _infer_copy, origin=SIZE, at=SIZE, count=SIZE, where=WHERE, effects=True),
    op("commit", "", "Closes a group of the copies that this thread has started.",
        lambda site: [], effects=True),
    op("wait", "", "Waits for this thread's groups of copies, except the `pending` newest.",
        _infer_wait, pending=INTEGER.optional(0), effects=True),
    op("load_matrices", "buffer",
        "Loads tiles, or their transposes as 16-bit elements. Threads 8i to 8i + 7 of the warp say "
        "at which aligned offsets the rows of tile i are.", _infer_load_matrices,
        at=SIZE, count=POSITIVE, transposed=BOOL.optional(False), effects=True),
    op("mma", "fragments*",
        "Adds A times B to sums, on a subgroup's matrix `unit`. It takes a thread's elements of A "
        "and then of B, packed in words, and then its sums, all as the vendor's instruction lays "
        "them out. tf32 operands are f32, which it rounds. Bytes are summed in i32, which wraps.",
        _infer_mma, format=choice(*FORMATS), depth=POSITIVE, unit=choice(*UNITS).optional(NVIDIA),
        effects=True),
    op("exp2", "x", "2^x by the GPU's own approximation, with 0 for a subnormal.", _infer_exp2),
)
# fmt: on
