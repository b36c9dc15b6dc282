"""Dynamic quantization needs its operand's range, which the kernel that stores it can find.

A kernel of rows, such as a norm's, finds each row's extremes as it writes the row, and a small
launch joins them. A product's tiles hold no whole rows, so its result is read once more instead.
"""

from __future__ import annotations

from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.products.linear_quantization import quantized_over

_POINTWISE_STEPS = 4
_ROW_UNIT = 32  # the lanes of a reduction


def follows_rows(value: Value, steps: int = _POINTWISE_STEPS) -> bool:
    """Whether it ends the kernel of an op along its last axis, which holds whole vectors."""
    op, shape = value.op, value.tensor.shape
    if op is None or len(shape) < 2 or shape[-1] % _ROW_UNIT != 0:
        return False
    if (definition := definition_of(op.name)).row_axes:
        return [*definition.row_axes(op)] == [len(shape) - 1]
    whole = (x for x in op.operands if x.tensor.shape == shape)
    return bool(definition.pointwise and steps) and any(follows_rows(x, steps - 1) for x in whole)


def by_rows(b: Builder, op: Op, x: Value) -> list[Value]:
    low, high = (b.graph("reduce", x, kind=kind, axes=[-1]) for kind in ("min", "max"))
    return quantized_over(b, x, low, high)
