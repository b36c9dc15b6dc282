"""Two forms of one kernel, between which its sizes choose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensmith.kernel.recipe import Grid
from tensmith.loop.builder import LoopBuilder
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size


def either(
    b: LoopBuilder, where: Sequence[Size], lower: Callable[[], Grid], otherwise: Callable[[], Grid]
) -> Grid:
    """`lower` if no size in `where` is negative. If only the call tells, there is code for both."""
    if any(isinstance(size, int) and size < 0 for size in where):
        return otherwise()
    first, *rest = (lower() if holds else otherwise() for holds in b.branch(b.holds(*where)))
    if not rest:
        return first
    holds = sizes.product(sizes.minimum(sizes.maximum(size + 1, 0), 1) for size in where)
    return replace(rest[0], tasks=sizes.maximum(holds * first.tasks, (1 - holds) * rest[0].tasks))
