"""Finds the constants that are one weight, only permuted and padded."""

from __future__ import annotations

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.views import RESHAPES, pad_widths, permutation

from .blueprint import Packed, Parameter
from .unpacking import Layout, Move

# A kernel packs on all cores, and turns whole tiles. Up to so many bytes, which stay in a core's
# cache, that saves about as much time as it takes to link, and far less than it takes to compile.
_SMALL = 1 << 20


def layout_of(value: Value) -> Layout | None:
    """None if it is anything but one whole parameter, moved."""
    weight, moves = _unmoved(value)
    return None if weight is None else Layout(weight["name"], moves)


def as_packed(value: Value) -> Packed | None:
    """If it is a small weight, moved. NumPy does that, so it needs no kernel."""
    weight, _ = _unmoved(value)
    if weight is None or not sizes.at_most(value.tensor.bytes, _SMALL):
        return None
    return Packed(as_parameter(weight), value.tensor)


def as_parameter(op: Op) -> Parameter:
    return Parameter(op["name"], op.result.tensor, op.location)


def _unmoved(value: Value) -> tuple[Op | None, tuple[Move, ...]]:
    moves: tuple[Move, ...] = ()
    while (op := value.op) and (move := _move_of(op)):
        value, moves = op.operands[0], (move, *moves)
    is_plain = op and op.name == "graph.parameter" and value.tensor.element.block == 1
    return op if is_plain else None, moves


def _move_of(op: Op) -> Move | None:
    tensors = [value.tensor for value in (*op.operands, *op.results)]
    if len(op.operands) != 1 or len(tensors) != 2 or not all(x.is_static for x in tensors):
        return None
    old, new = (x.concrete_shape() for x in tensors)
    if op.name == "graph.transpose":
        order = tuple(permutation(op.attributes, len(old)))
        return Move("transpose", order, tuple(np.argsort(order).tolist()))
    if op.name in (*RESHAPES, "graph.materialize"):
        return Move("reshape", new, old)
    if op.name == "graph.pad" and op["mode"] == "constant":
        is_after = all(a == 0 <= b for a, b in pad_widths(op.attributes, len(old)))
        return Move("pad", new, old) if is_after else None
    return None
