"""Which values need a cotangent, and which of those a select may have masked.

Both are questions of reachability in one graph, whose edges lead from each value to those that
depend smoothly on it. A loop's back edge is an edge like any other, so no fixed point is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensmith.analysis.softmax import PRODUCTS, attention_in, softmax_behind
from tensmith_dialect.backward import NoDerivative, has_cotangent
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import definition_of, flow, names_of
from tensmith_dialect.pullback import MASKING, passes_back
from tensmith_dialect.types import INTEGRAL

# A branch is a select too: it sends zeros to what only the other side reads.
_CHOOSING = (*MASKING, flow.IF)
# They may leave some of their operand's elements unread.
_PARTIAL = (*names_of("gather"), "graph.slice", "graph.dynamic_update")
_BITCAST = "graph.bitcast"
_THROUGH_BITS = NoDerivative(
    "it makes a float from the bits of one that varies. To take that for a constant, put a "
    "stop_gradient on either"
)


class _Edge(NamedTuple):
    source: Value
    user: Value
    op: Op


def _edges(op: Op, passes: Callable[[Op], bool] = passes_back) -> Iterator[tuple[Value, Value]]:
    if not op.is_control_flow:
        yield from ((x, y) for x in op.operands for y in op.results if passes(op))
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


def _refuse_bits(
    ops: Sequence[Op], smooth: Sequence[_Edge], wrt: Sequence[Value], y: Value
) -> None:
    """A float that goes through its bits and back may well be smooth, but no rule follows it."""
    if not (backs := [op for op in ops if op.name == _BITCAST and has_cotangent(op.result)]):
        return
    steps = [(x, user) for x, user, _ in smooth]
    for op in ops:
        for pair in _edges(op, lambda op: True):
            if op.name == _BITCAST or all(x.tensor.element.kind in INTEGRAL for x in pair):
                steps.append(pair)
    varying, needed = _reached(wrt, steps), _reached([y], (step[::-1] for step in steps))
    for op in backs:
        if op.result in varying and op.result in needed and not has_cotangent(op.operands[0]):
            raise _THROUGH_BITS.error(op)


class Activity:
    def __init__(self, ops: Sequence[Op], wrt: Sequence[Value], result: Value) -> None:
        inner = Block((), ops).tensor_ops()
        edges = [
            _Edge(x, y, op)
            for op in inner
            for x, y in _edges(op)
            if has_cotangent(x) and has_cotangent(y)
        ]
        _refuse_bits(inner, edges, wrt, result)
        back = [(y, x) for x, y, _ in edges]
        # The values that depend on a variable, and that the result depends on.
        self.active = _reached(wrt, ((x, y) for x, y, _ in edges)) & _reached([result], back)
        selects = [(x, y) for x, y, op in edges if op.name in _CHOOSING and y in self.active]
        self._masked, self._masked_products = set[Value](), set[Value]()
        if not selects:
            return
        whole = ((y, x) for x, y, op in edges if op.name not in (*_CHOOSING, *_PARTIAL))
        used = _reached([result], whole)
        self._masked = _reached((x for x, _ in selects), back) - used
        # To guard a product takes a pass over its cotangent, which attention never stores.
        attention = {x for op in attention_in(inner) for x in op.results}
        attention.update(y for x, y, op in edges if op.name in PRODUCTS and softmax_behind(x))
        others = (x for x, y in selects if y not in attention)
        self._masked_products = _reached(others, back) - used - attention

    def among(self, values: Iterable[Value]) -> list[Value]:
        return [x for x in values if x in self.active]

    def is_masked(self, op: Op, results: Sequence[Value]) -> bool:
        """Whether a result leads to a select, and is not used in full by another way."""
        is_product = definition_of(op.name).form == "contraction"
        return not (self._masked_products if is_product else self._masked).isdisjoint(results)
