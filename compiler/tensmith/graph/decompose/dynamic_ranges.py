"""Dynamic quantization needs its operand's range, which the kernel that stores it can find.

A kernel of rows, such as a norm's, finds each row's extremes as it writes the row. A product's task
holds no whole rows, so it finds those of each run of columns. A small launch then joins them.

The range includes 0. So its ends are the floats whose bits are the greatest as unsigned and as
signed integers, which takes one instruction each. A NaN is beyond the infinity of its sign.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensmith.targets import Target
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.products.linear_quantization import quantized_over
from tensmith_dialect.types import F32, I32, UI32
from tensmith_dialect.views import reshaped

# A bias, two scales and a GELU that is spelled out.
_POINTWISE_STEPS = 10
# Whole register tiles, and few enough columns to leave several tasks. The first is a usual block.
_RUNS = (192, 128, 64)
# Rows of such lengths repay a join of their lanes, and are many where the tensor is large.
_LONG_ROWS = range(128, 16384 + 1)
# The rows' extremes are few beside the tensor, so one task joins them, as one block.
_UNSPLIT = 2**62


def in_range_of_bits(target: Target, b: Builder, op: Op, x: Value) -> list[Value]:
    parts, run = x, _run_of(x, target)
    by_rows = run or _follows(x, _ends_rows) or _has_long_rows(x)
    if run:
        rank, length = x.tensor.rank, x.tensor.shape[-1]
        parts = reshaped(b, x, rank - 1, rank, length // run, run)

    def extreme(bits: Value) -> Value:
        greatest = partial(b.graph, "reduce", kind="max", keepdims=False)
        bits = greatest(greatest(bits, axes=[-1]), block=_UNSPLIT) if by_rows else greatest(bits)
        return b.graph("bitcast", bits, to=F32)

    low, high = (extreme(b.graph("bitcast", parts, to=element)) for element in (UI32, I32))
    return quantized_over(b, x, low, high)


def _has_long_rows(x: Value) -> bool:
    shape = x.tensor.shape
    return len(shape) > 1 and isinstance(shape[-1], int) and shape[-1] in _LONG_ROWS


def _run_of(x: Value, target: Target) -> int | None:
    """How many of a product's columns share their extremes."""
    if target.is_simt or x.tensor.rank == MAX_RANK or _follows(x, _ends_rows):
        return None
    length = x.tensor.shape[-1] if _follows(x, _is_product) else None
    return next((n for n in _RUNS if isinstance(length, int) and length % n == 0), None)


def _follows(value: Value, is_source: Callable[[Op], bool]) -> bool:
    """Whether a few pointwise ops lead to this matrix from such an op."""
    shape, values = value.tensor.shape, {value}
    for _ in range(_POINTWISE_STEPS + 1 if len(shape) > 1 else 0):
        ops = [x.op for x in values if x.op and x.tensor.shape == shape]
        if any(map(is_source, ops)):
            return True
        values = {x for op in ops if definition_of(op.name).pointwise for x in op.operands}
    return False


def _ends_rows(op: Op) -> bool:
    """Whether it runs along its last axis, which holds whole vectors."""
    row_axes, shape = definition_of(op.name).row_axes, op.results[0].tensor.shape
    return bool(row_axes and [*row_axes(op)] == [len(shape) - 1] and shape[-1] % LANES == 0)


def _is_product(op: Op) -> bool:
    return op.name in ("graph.matmul", "graph.matmul_integer")
