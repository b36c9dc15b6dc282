"""Ops whose data decides a size of their results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith_dialect.ir import Value
from tensmith_dialect.types import I1, I64


def _filling(g: Graph, x: Value) -> bool:
    """Whether it is one number that is not 0, repeated. Old exporters spell a range so."""
    while x.op and x.op.name in ("graph.broadcast", "graph.cast") and x.tensor.count != 1:
        if x.op.name == "graph.cast" and x.tensor.element is not I1:
            return False
        x = x.op.operands[0]
    return x.tensor.count == 1 and bool(g.constant_in(x))


@imports("NonZero")
def _non_zero(g: Graph, n: Node, x: Value) -> Value:
    """Of a scalar, ONNX Runtime gives one row, where NumPy gives none."""
    x = x if x.tensor.rank else g.shaped(x, (1,))
    if x.tensor.rank == 1 and _filling(g, x):
        return g.unsqueeze(g.positions(x.tensor.count), axes=[0])
    if (array := g.constant_in(x)) is not None:
        return g.literal(np.array(np.nonzero(array), np.int64))
    return g.binding("nonzero", x)[0]


@imports("Compress")
def _compress(g: Graph, n: Node, x: Value, condition: Value) -> Value:
    if (mask := g.constant_in(condition)) is None or not x.tensor.is_static:
        return g.binding("compress", x, condition, axis=n["axis"])[0]
    x, axis = (g.shaped(x, (x.tensor.count,)), 0) if n["axis"] is None else (x, n["axis"])
    picked = np.flatnonzero(mask.ravel()[: g.number(x.tensor.shape[axis])])
    return g.gather(x, g.literal(picked), axis=axis)


@imports("Unique")
def _unique(g: Graph, n: Node, x: Value) -> Sequence[Value]:
    return g.binding("unique", x, axis=n["axis"], sorted=bool(n["sorted"]))


@imports("NonMaxSuppression")
def _suppress(g: Graph, n: Node, boxes: Value, scores: Value, *given: Value | None) -> Value:
    limit, overlap, least = (x and g.shaped(x, ()) for x in (*given, *[None] * (3 - len(given))))
    element = scores.tensor.element
    numbers = limit or g.scalar(0, I64), overlap or g.scalar(0, element), *filter(None, [least])
    centered = bool(n["center_point_box"])
    return g.binding("non_max_suppression", boxes, scores, *numbers, center_point_box=centered)[0]
