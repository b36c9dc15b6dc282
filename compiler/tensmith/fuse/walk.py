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
from itertools import chain

from tensmith_dialect.ir import Op
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.movement.views import VIEWS

from .analysis import stays


def from_results(ops: Sequence[Op]) -> Iterator[Op]:
    makers = {op: {x.op: None for x in op.operands if x.op} for op in ops}
    heights: dict[Op, int] = {}  # of the ops that move: the longest chain of such that ends there
    for op in ops:
        if not stays(op) and (op.name in VIEWS or definition_of(op.name).pointwise):
            heights[op] = 1 + max([0, *(heights.get(maker, 0) for maker in makers[op])])
    users = Counter(chain.from_iterable(makers.values()))
    stack = [op for op in ops if op not in heights or not users[op]]
    while stack:
        yield (op := stack.pop())
        ready = []
        for maker in makers[op]:
            users[maker] -= 1
            if maker in heights and not users[maker]:
                ready.append(maker)
        stack += sorted(ready, key=heights.__getitem__, reverse=True)
