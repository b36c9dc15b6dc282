"""A product of quantized integers for a target that multiplies two pairs of i16 at once."""

from __future__ import annotations

from tensmith.analysis.index_maps import PAIRS
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.products.linear_quantization import zero_points
from tensmith_dialect.types import I32
from tensmith_dialect.views import cast, resized


def in_pairs(b: Builder, op: Op, *operands: Value) -> Value:
    factors = zip(operands, zero_points(b, op, *operands), (-1, -2), strict=False)
    return b.create(PAIRS, [_paired(b, *factor) for factor in factors]).result


def _paired(b: Builder, x: Value, zero: Value, axis: int) -> Value:
    """The summed axis's first half goes beside its second, so that both are read in order."""
    depth = x.tensor.shape[axis]
    half = sizes.ceildiv(depth, 2)
    parts = resized(b, x, axis, half), b.graph("pad", x, axes=[axis], pads=[-half, 0])
    low, high = (b.graph("sub", cast(b, part, I32), zero) for part in parts)
    high = b.graph("left_shift", resized(b, high, axis, half), 16)
    return b.graph("or", b.graph("and", low, 0xFFFF), high)
