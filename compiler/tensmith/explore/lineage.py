"""Which nodes a pass has made of which.

A rewrite numbers its new ops afresh. They have the location of the op that they replace, and stand
where it stood. What only that op needed, such as the softmax before a product, goes with it.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from tensmith.graph.simplify.redundancy import repeat_key
from tensmith.passes.discardable import nodes_of
from tensmith_dialect.ir import Function, Op, Value


def ancestors(before: Function, after: Function) -> dict[int, list[int]]:
    """For each node that only `after` has, those of `before` that have become it."""
    old, new = ({x for op in side.ops for x in nodes_of(op)} for side in (before, after))
    if new <= old:
        return {}
    gone, made = _others(before, old & new), _others(after, old & new)
    absorbed = {op for position, ops in gone.items() if position not in made for op in ops}
    found: dict[int, list[int]] = {}
    for position, ops in made.items():
        replaced = gone.get(position, [])
        # Calls of one function may have no kept node between them, and each is rewritten alike.
        is_even = bool(replaced) and len(ops) % len(replaced) == 0
        for at, op in enumerate(ops):
            parts = [replaced[at * len(replaced) // len(ops)]] if is_even else [*replaced]
            for part in parts:  # it grows
                makers = dict.fromkeys(x.op for x in part.operands if x.op)
                parts += [x for x in makers if x in absorbed and x not in parts]
            found |= {node: [x for y in parts for x in nodes_of(y)] for node in nodes_of(op)}
    return found


def twins(before: Function, after: Function) -> dict[int, int]:
    """For each node that is gone, the kept one before it that gives the same results, if any."""
    old, new = ({x for op in side.ops for x in nodes_of(op)} for side in (before, after))
    firsts, same = dict[Hashable, Op](), dict[Value, Value]()
    kept, found = dict[Op, int](), dict[int, int]()  # by the first of its repeats, and by node
    for op in () if old <= new else (op for op in before.ops if not op.regions):
        first = firsts.setdefault(repeat_key(op, [same.get(x, x) for x in op.operands]), op)
        same.update(zip(op.results, first.results, strict=True))
        if own := [node for node in nodes_of(op) if node in new]:
            kept[first] = own[-1]
        elif first in kept:
            found |= dict.fromkeys(nodes_of(op), kept[first])
    return found


def _others(function: Function, kept: Collection[int]) -> dict[object, list[Op]]:
    """The ops with none of the kept nodes, by their location and the last kept node before them."""
    others, last = dict[object, list[Op]](), None
    for op in function.ops:
        if own := [node for node in nodes_of(op) if node in kept]:
            last = own[-1]
        elif nodes_of(op):
            others.setdefault((op.location, last), []).append(op)
    return others
