"""Whether a loop is faster inside its kernel than as the host's loop of launches.

On a GPU it always is: a launch there costs more than any step that fits in a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from tensmith.analysis.cost import op_cycles
from tensmith.passes.discardable import is_node
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops import definition_of
from tensmith_dialect.sizes import Size

from .draft import Draft
from .nest import Nest
from .rows import MAX_UNROLLED
from .terms import Declined, Term

# A launch on a CPU, in scalar instructions of which a core takes three in a cycle.
_LAUNCH = 120
# From this many cache lines on, a row pays for its launches, and a prefetcher follows it.
_LONG_ROW = 16
# A prefetcher follows about as many rows at once. And so many instructions hide a miss.
_FEW_ROWS, _HIDING_CYCLES = 16, 8
_HUGE = 2**30  # keeps a product of two sizes from overflowing
# Entries. Unrolled, a batch of recurrent cells keeps its speed at 8 x 8 and has half at 15 x 15.
_SMALL_MATRIX = 64
# Instructions that unrolling may add. So many take LLVM a few seconds, and dwarf a launch.
_MAX_ADDED = 2000
_IN_VECTORS = "its step is faster in vectors than unrolled into scalars"


def require_small_products(nest: Nest, long: Collection[Size], target: Target) -> None:
    """Unrolling a matrix product gives up its register tile. `long` has the extents that the
    kernels would lay their vectors along. This needs no draft, which would be slow to make."""
    if target.is_simt:
        return
    scalars = 0
    for op in (op for op in nest.ops if op.name == "graph.matmul"):
        shape = (*op.operands[0].tensor.shape[-1:], *(op.result.tensor.shape or (1,)))
        depth, *rows, width = (n if isinstance(n, int) and n not in long else 1 for n in shape)
        scalars += depth * math.prod(rows) * width
        if long and (width >= MAX_UNROLLED or depth * width > _SMALL_MATRIX):
            raise Declined(_IN_VECTORS)
    if not long and scalars > _host_cycles(nest):
        raise Declined(_IN_VECTORS)


def require_vectors(draft: Draft, target: Target) -> None:
    """Unrolling a short axis gives up the vectors that launches would lay along it. A kernel
    without axes has no others, and any kernel has a copy of the code for each element."""
    if target.is_simt:
        return
    if draft.cycles - sum(op_cycles(op) for op in draft.nest.ops if is_node(op)) > _MAX_ADDED:
        raise Declined("its step is too long to be unrolled")
    if not (draft.is_flat or draft.lanes) and draft.cycles > _host_cycles(draft.nest):
        raise Declined(_IN_VECTORS)


def _host_cycles(nest: Nest) -> int:
    """For one step of a lone state."""
    ops = [op for op in nest.ops if is_node(op)]
    sums = sum(definition_of(op.name).form in ("reduction", "contraction") for op in ops)
    return _LAUNCH * (len(nest.carried) + sums) + 3 * sum(map(_vector_cycles, ops))


def _vector_cycles(op: Op) -> int:
    """With a vector along its last axis."""
    shape = op.results[0].tensor.shape[:-1]
    depth = op.operands[0].tensor.shape[-1:] if op.name == "graph.matmul" else ()
    short = (n for n in (*shape, *depth) if isinstance(n, int) and n <= MAX_UNROLLED)
    return op_cycles(op) * math.prod(short)


def streaming(draft: Draft, target: Target) -> Size:
    """A size that is at least 0 where the host's loop is faster. That streams long rows from
    memory one after another, while a kernel would cross them all for each few vectors."""
    rows = [x for x in draft.terms if "at" in x.attributes and _is_row(draft, x)]
    steps = draft.nest.loop.attributes.get("steps")
    has_inner = any(op.is_control_flow for op in draft.nest.parents)
    if target.is_simt or draft.is_flat or draft.leaves_early or has_inner or steps is None:
        return -1
    if not rows or draft.cycles > _HIDING_CYCLES * len(rows):
        return -1
    count = sizes.minimum(sizes.product(draft.lanes.values()), _HUGE)
    length = count * max(x.element.bytes for x in rows)
    total = sizes.minimum(length * len(rows), _HUGE) * sizes.minimum(steps, _HUGE)
    is_long = sizes.minimum(length - _LONG_ROW * target.line_bytes, steps - _FEW_ROWS)
    return sizes.minimum(is_long, total - target.last_level_bytes // 4)


def _is_row(draft: Draft, access: Term) -> bool:
    """Whether all points together take one piece of memory, and another in each step."""
    own = {draft.loop.step, *draft.lanes}
    moving = [names for at in access.attributes["at"] if (names := sizes.names(at) & own)]
    return own <= access.mentions and draft.loop.step not in moving[-1]
