"""Where only a call's sizes tell whether a kernel is split, the program has it in both ways.

The whole kernel comes first, and the split ones overwrite its results. Each is launched only at the
sizes that need it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.passes.discardable import NEEDED, NODES, SPLIT, nodes_of
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.sizes import Size

_LONGEST_BITS = 40


def few_and_long(spare: Size, surplus: Size) -> Size:
    """1 where neither is negative, and else 0. The first falls as sizes grow, and the second rises.
    If they share names, as the queries and keys of self-attention do, there may be no such call."""
    falling, rising = sizes.names(spare), sizes.names(surplus)
    least = dict.fromkeys(falling, 1)
    calls = (least | dict.fromkeys(falling & rising, 1 << bits) for bits in range(_LONGEST_BITS))
    possible = any(
        sizes.evaluate(spare, call) >= 0 and sizes.limit(sizes.substitute(surplus, call)) >= 0
        for call in calls
    )
    return sizes.all_hold(spare, surplus) if possible else 0


def marks_for_parts(kernel: Op) -> dict[str, object]:
    """The discardable attributes of the kernels that take its place."""
    needed = {NEEDED: kernel[NEEDED]} if NEEDED in kernel.attributes else {}
    return {NODES: nodes_of(kernel), SPLIT: True, **needed}


def whole_unless(
    b: Builder, kernel: Op, operands: Sequence[Value], suits: Size
) -> Sequence[Value | None]:
    """The results for the split kernels to overwrite, which are the next ops that `b` makes."""
    b.discardable, needed = marks_for_parts(kernel), kernel.attributes.get(NEEDED, 1)
    if suits == 1:
        return [None] * len(kernel.results)
    b.discardable = {**b.discardable, NEEDED: needed * suits}
    return b.keep(kernel, operands, **{SPLIT: True, NEEDED: needed * (1 - suits)})
