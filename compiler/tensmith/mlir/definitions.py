"""The ops that have no counterpart upstream, written out by their definitions.

A sort counts what goes before each element, and a transform is a product with its matrix. Both take
n^2 steps: they say what the op means, and are no way to compute it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.discardable import rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops.routines.fourier import (
    is_inverse,
    operand_length,
    scale_power,
    signal_length,
)
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import C128, F64, I64, TensorType
from tensmith_dialect.views import moved, resized


@define_pass("spell-out")
def spell_out(module: Module, options: Options) -> Module:
    """Writes sorts, searches, Fourier transforms and attention as their definitions."""
    return rewrite_generated(module, _definition)


def _definition(b: Builder, op: Op, operands: Sequence[Value]) -> Value | list[Value] | None:
    match op.name, operands:
        case "graph.sort", [x]:
            return _first(b, x, op["axis"], op["descending"], x.tensor.shape[op["axis"]])
        case "graph.top_k", [x]:
            return _first(b, x, op["axis"], op["largest"], op["k"])
        case "graph.neighbor", [points, queries]:
            return _neighbors(b, op, points, queries)
        case "graph.fft" | "graph.rfft" | "graph.irfft", [x]:
            return _transform(b, op, x)
        case "graph.attend", [scores, values, *mask]:
            scores = b.graph("select", mask[0], scores, -math.inf) if mask else scores
            weights = b.graph("softmax", scores, axis=-1)
            if op["zero_nan_rows"]:
                weights = b.graph("select", b.graph("is_nan", weights), 0, weights)
            return b.graph("matmul", weights, values)
    return None


def _iota(b: Builder, shape: Shape, axis: int) -> Value:
    return b.graph("iota", axis=axis, type=TensorType(shape, I64))


def _sum(b: Builder, x: Value) -> Value:
    return b.graph("reduce", x, kind="sum", axes=[-1], keepdims=False)


def _first(b: Builder, x: Value, axis: int, descending: bool, keep: Size) -> list[Value]:
    rows = moved(b, x, axis, -1)
    length = rows.tensor.shape[-1]
    own, other = (b.graph("unsqueeze", rows, axes=[at]) for at in (-1, -2))
    low, high = (own, other) if descending else (other, own)

    def below(p: Value, q: Value) -> Value:
        less = b.graph("compare", p, q, kind="lt")
        if not x.tensor.element.is_float:
            return less
        is_number = b.graph("not", b.graph("is_nan", p))
        return b.graph("or", less, b.graph("and", is_number, b.graph("is_nan", q)))

    earlier = b.graph("compare", _iota(b, (1, length), 1), _iota(b, (length, 1), 0), kind="lt")
    before = b.graph("select", earlier, b.graph("not", below(high, low)), below(low, high))
    rank = b.graph("unsqueeze", _sum(b, b.graph("cast", before, to=I64)), axes=[-2])
    is_there = b.graph("compare", rank, _iota(b, (keep, 1), 0), kind="eq")
    order = _sum(b, b.graph("select", is_there, _iota(b, (length,), 0), 0))
    return [
        moved(b, y, -1, axis) for y in (b.graph("gather_elements", rows, order, axis=-1), order)
    ]


def _neighbors(b: Builder, op: Op, points: Value, queries: Value) -> list[Value]:
    gaps = b.graph("sub", points, b.graph("unsqueeze", queries, axes=[1]))
    distances = b.graph("sqrt", _sum(b, b.graph("mul", gaps, gaps)))
    near = b.graph(
        "compare", distances, math.inf if op["radius"] is None else op["radius"], kind="le"
    )
    distances = b.graph("select", near, distances, math.inf)
    padded = b.graph("pad", distances, math.inf, axes=[1], pads=[0, op["k"]])
    nearest, order = _first(b, padded, -1, False, op["k"])
    found = b.graph("compare", nearest, math.inf, kind="lt")
    counts = [_sum(b, b.graph("cast", found, to=I64))] if op["kind"] == "radius" else []
    return [nearest, b.graph("select", found, order, -1), *counts]


def _transform(b: Builder, op: Op, x: Value) -> Value:
    length = signal_length(op.name, op.attributes, x.tensor.shape)
    taken, given = operand_length(op.name, length), op.result.tensor.shape[op["axis"]]
    rows = b.graph("cast", resized(b, moved(b, x, op["axis"], -1), -1, taken), to=C128)
    j, k, n = _iota(b, (taken, 1), 0), _iota(b, (1, given), 1), b.graph("size", of=length)
    turn = (2 if is_inverse(op.name, op.attributes) else -2) * math.pi
    points = b.graph("cast", n, to=F64)
    steps = b.graph("cast", b.graph("rem", b.graph("mul", j, k), n), to=F64)
    angle = b.graph("div", b.graph("mul", steps, turn), points)
    scale = b.graph("pow", points, -scale_power(op.name, op.attributes))
    if op.name == "graph.irfft":  # every other frequency stands for its mirror image too
        mirrored = b.graph("compare", b.graph("rem", b.graph("add", j, j), n), 0, kind="ne")
        scale = b.graph("select", mirrored, b.graph("mul", scale, 2), scale)
    parts = (b.graph("mul", b.graph(name, angle), scale) for name in ("cos", "sin"))
    y = b.graph("matmul", rows, b.graph("complex", *parts))
    y = b.graph("real", y) if op.name == "graph.irfft" else y
    return moved(b, b.graph("cast", y, to=op.result.tensor.element), -1, op["axis"])
