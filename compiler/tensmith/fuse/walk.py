"""The order in which fusion visits ops: from the results, and each op after all of its users.

When a kernel is full, everything that it still asks for is stored by a kernel of its own. Walking a
sum of many terms in the order of the text could meet all the additions first, and leave every term
outside. So pointwise ops and views are visited as soon as their users have been, short branches
first, and a full kernel is cut where it is narrow. The other ops keep the order of the text, which
decides which of two reductions joins a kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tensmith_dialect.ir import Op
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.movement.views import VIEWS

from .analysis import stays


def _makers(op: Op) -> list[Op]:
    return [*dict.fromkeys(operand.op for operand in op.operands if operand.op)]


def from_results(ops: Sequence[Op]) -> Iterator[Op]:
    heights: dict[Op, int] = {}  # of the ops that move: the longest chain of such that ends there
    for op in ops:
        if not stays(op) and (op.name in VIEWS or definition_of(op.name).pointwise):
            heights[op] = 1 + max((heights.get(maker, 0) for maker in _makers(op)), default=0)
    users = Counter(maker for op in ops for maker in _makers(op))
    stack = [op for op in ops if op not in heights or not users[op]]
    while stack:
        yield (op := stack.pop())
        users.subtract(makers := _makers(op))
        ready = (maker for maker in makers if maker in heights and not users[maker])
        stack += sorted(ready, key=heights.__getitem__, reverse=True)
