"""An average pool over floats that are bytes less a zero point sums the bytes themselves.

Such sums are exact in f32 as in i16, so no bit changes. The image stays in bytes, and a tap takes a
widening load and an addition.
"""

from __future__ import annotations

import math

from tensmith.graph.simplify.fold import literal_of, made_by
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.pooling import by_frames
from tensmith_dialect.types import F32, I8, I16, UI8
from tensmith_dialect.views import cast

MOST_TAPS = I16.limits[1] // UI8.limits[1]


def bytes_under(pool: Op, image: Value) -> tuple[Value, int] | None:
    """The bytes and the zero point of an average pool's image, if its sums fit into i16."""
    if pool.name != "graph.average_pool" or math.prod(pool["kernel_shape"]) > MOST_TAPS:
        return None
    zero = 0.0
    if (less := made_by(image, "sub")) and (literal := literal_of(less.operands[1])):
        if less.operands[1].tensor.rank:
            return None
        image, zero = less.operands[0], float(literal.elements[0])
    if not (widening := made_by(image, "cast")) or image.tensor.element is not F32:
        return None
    (codes,) = widening.operands
    if codes.tensor.element not in (I8, UI8):
        return None
    least, greatest = codes.tensor.element.limits
    return (codes, int(zero)) if zero.is_integer() and least <= zero <= greatest else None


def in_integers(b: Builder, op: Op, x: Value) -> Value:
    if (found := bytes_under(op, x)) is None:
        return by_frames(b, op, x)
    codes, zero = found
    return by_frames(b, op, cast(b, codes, I16), zero)
