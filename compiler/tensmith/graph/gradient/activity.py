"""Which values need a cotangent, and which of those a select may have masked.

Both are questions of reachability in one graph, whose edges lead from each value to those that
depend smoothly on it. A loop's back edge is an edge like any other, so no fixed point is needed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensmith_dialect.backward import has_cotangent
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow, names_of
from tensmith_dialect.pullback import MASKING, passes_back

# They may leave some of their operand's elements unread.
_PARTIAL = (*names_of("gather"), "graph.slice", "graph.dynamic_update")


class _Edge(NamedTuple):
    source: Value
    user: Value
    op: str


def _edges(op: Op) -> Iterator[tuple[Value, Value]]:
    if not op.is_control_flow:
        yield from ((x, y) for x in op.operands for y in op.results if passes_back(op))
        return
    is_loop = op.name in flow.LOOPS
    for given in [end.operands for end in flow.yields_of(op)] + [flow.initial_of(op)] * is_loop:
        yield from zip(given, op.results, strict=True)
        yield from zip(given, flow.carried_by(op), strict=True) if is_loop else ()


def _reached(starts: Iterable[Value], steps: Iterable[tuple[Value, Value]]) -> set[Value]:
    following: dict[Value, list[Value]] = {}
    for here, there in steps:
        following.setdefault(here, []).append(there)
    found = set(pending := [*starts])
    while pending:
        new = {*following.get(pending.pop(), ())} - found
        found |= new
        pending += new
    return found


class Activity:
    def __init__(self, ops: Sequence[Op], wrt: Sequence[Value], result: Value) -> None:
        edges = [
            _Edge(x, y, op.name)
            for op in Block((), ops).tensor_ops()
            for x, y in _edges(op)
            if has_cotangent(x) and has_cotangent(y)
        ]
        back = [(edge.user, edge.source) for edge in edges]
        # The values that depend on a variable, and that the result depends on.
        self.active = _reached(wrt, ((x, y) for y, x in back)) & _reached([result], back)
        chosen = (x for x, y, op in edges if op in MASKING and y in self.active)
        whole = ((y, x) for x, y, op in edges if op not in (*MASKING, *_PARTIAL))
        # Those that lead to a select, and that the result does not use in full by another way.
        self.masked = _reached(chosen, back) - _reached([result], whole)

    def among(self, values: Iterable[Value]) -> list[Value]:
        return [x for x in values if x in self.active]
