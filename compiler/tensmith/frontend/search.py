"""Binary search in sorted rows."""

from __future__ import annotations

from tensmith_dialect.ir import Value
from tensmith_dialect.types import I64, TensorType
from tensmith_dialect.views import shown_below

from .graph import Graph


def count_below(g: Graph, rows: Value, x: Value, or_equal: bool) -> Value:
    """By bisection, for each element of `x`, how many in its sorted row come before it."""
    length = rows.tensor.shape[-1]
    found = g.filled(0, TensorType(x.tensor.shape, I64))
    if not g.at_least(length, 1, True):
        return found
    bits = length.bit_length() if isinstance(length, int) else 40

    def step(number: Value, count: Value) -> list[Value]:
        more = g.min(g.add(count, g.right_shift(g.size(1 << bits >> 1), number)), g.size(length))
        last = g.gather_elements(rows, shown_below(g, g.sub(more, 1), length), axis=-1)
        return [g.select(g.compare(last, x, kind="gt" if or_equal else "ge"), count, more)]

    return g.repeat(bits, [found], step)[0]
