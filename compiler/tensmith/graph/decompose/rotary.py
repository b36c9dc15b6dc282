"""graph.rope as x * cos + partner(x) * sin, with tables that every layer at a position shares.

The first element of a pair turns by the negative angle, which gives the sine its sign. Angles and
their sines are computed in f64: in f32 an angle at position 100,000 is off by 0.004.
"""

from __future__ import annotations

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.rotary import frequencies, pairing, position_shape, rotated_width
from tensmith_dialect.types import F64, I32, TensorType
from tensmith_dialect.views import reshaped, resized


def rope(b: Builder, op: Op, x: Value, position: Value) -> Value:
    type, width = x.tensor, rotated_width(op.attributes, x.tensor.shape)
    if type.count == 0:
        return x
    pairs = resized(b, x, -1, width)
    tables = _tables(b, op, type, position, width)
    spread = position_shape(op.attributes, type.rank, tables[0].tensor.shape[:-1])
    cosines, sines = (b.graph("reshape", t, shape=(*spread[:-1], width)) for t in tables)
    partners = _partners(b, pairs, width, op["pairs"])
    turned = b.graph("add", b.graph("mul", pairs, cosines), b.graph("mul", partners, sines))
    if width == type.shape[-1]:
        return turned
    return b.graph("concat", turned, b.graph("pad", x, axes=[-1], pads=[-width, 0]), axis=-1)


def _tables(b: Builder, op: Op, type: TensorType, position: Value, width: int) -> list[Value]:
    rates, (first, second) = np.empty(width), pairing(op.attributes, width)
    rates[second] = frequencies(op.attributes, width)
    rates[first] = -rates[second]
    length = type.shape[op["axis"]]

    def build() -> list[Value]:
        steps = b.graph("cast", position, to=F64)
        if not position.tensor.rank:
            steps = b.graph("add", steps, b.graph("iota", type=TensorType((length,), F64)))
        steps = b.graph("unsqueeze", steps, axes=[-1])
        rate = b.graph("constant", value=Dense.of(rates))
        return [
            b.graph("materialize", b.graph("cast", wave, to=type.element))
            for wave in (b.graph(name, b.graph("mul", steps, rate)) for name in ("cos", "sin"))
        ]

    return b.shared((position, length, type.element, Dense.of(rates)), build)


def _partners(b: Builder, x: Value, width: int, pairs: str) -> Value:
    """In each element's place the other one of its pair. Both forms read runs of memory."""
    if pairs == "half":
        rank = x.tensor.rank
        halves = reshaped(b, x, 0, rank, sizes.product(x.tensor.shape[:-1]), 2, width // 2)
        swapped = b.graph("slice", halves, axes=[1], starts=[1], ends=[-3], steps=[-1])
        return reshaped(b, swapped, 0, 3, *x.tensor.shape)
    ahead, behind = (b.graph("pad", x, axes=[-1], pads=[-step, step]) for step in (1, -1))
    parity = b.graph("and", b.graph("iota", type=TensorType((width,), I32)), 1)
    return b.graph("select", b.graph("compare", parity, 0, kind="eq"), ahead, behind)
