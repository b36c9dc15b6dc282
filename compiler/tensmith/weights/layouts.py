"""Finds the constants that are one weight, only permuted and padded."""

from __future__ import annotations

from tensmith_dialect.ir import Value
from tensmith_dialect.ops.movement.views import RESHAPES, pad_widths, permutation
from tensmith_dialect.views import inverse

from .unpacking import Layout


def layout_of(value: Value) -> Layout | None:
    """None if it is anything but one whole parameter, moved."""
    steps = []
    while (op := value.op) and op.operands and (x := op.operands[0].tensor).is_static:
        if op.name == "graph.transpose":
            steps.append(("transpose", tuple(inverse(permutation(op.attributes, x.rank)))))
        elif op.name in (*RESHAPES, "graph.materialize"):
            steps.append(("reshape", x.concrete_shape()))
        elif op.name == "graph.pad" and all(
            a == 0 <= b for a, b in pad_widths(op.attributes, x.rank)
        ):
            steps.append(("crop", x.concrete_shape()))
        else:
            return None
        value = op.operands[0]
    is_plain = op and op.name == "graph.parameter" and value.tensor.element.block == 1
    return Layout(op["name"], tuple(steps)) if op and is_plain else None
