"""Finds the constants that are one weight, only permuted and padded."""

from __future__ import annotations

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.views import RESHAPES, pad_widths, permutation
from tensmith_dialect.views import inverse

from .blueprint import Packed, Parameter
from .unpacking import Layout, Move

# A kernel packs on all cores, and turns whole tiles. Up to so many bytes, which stay in a core's
# cache, that saves about as much time as it takes to link, and far less than it takes to compile.
_SMALL = 1 << 20
# NumPy starts a loop for each row, so a row costs at least as much as so many bytes. Weights that
# are interleaved for a dot instruction have rows of four.
_LEAST_ROW = 64


def traced(value: Value) -> tuple[Layout | None, Packed | None]:
    """Its layout, unless it is anything but one whole parameter, moved. If it is small too, it
    needs no kernel, since NumPy packs it."""
    type, moves = value.tensor, list[Move]()
    while (op := value.op) and (move := _move_of(op)):
        value, moves = op.operands[0], [move, *moves]
    if not (op and op.name == "graph.parameter" and value.tensor.element.block == 1):
        return None, None
    cost = sizes.maximum(type.bytes, _LEAST_ROW * sizes.product(type.shape[:-1]))
    packed = Packed(as_parameter(op), type) if sizes.at_most(cost, _SMALL) else None
    return Layout(op["name"], tuple(moves)), packed


def as_parameter(op: Op) -> Parameter:
    return Parameter(op["name"], op.result.tensor, op.location)


def _move_of(op: Op) -> Move | None:
    tensors = [value.tensor for value in (*op.operands, *op.results)]
    if len(op.operands) != 1 or len(tensors) != 2 or not all(x.is_static for x in tensors):
        return None
    old, new = (x.concrete_shape() for x in tensors)
    if op.name == "graph.transpose":
        order = tuple(permutation(op.attributes, len(old)))
        return Move("transpose", order, tuple(inverse(order)))
    if op.name in (*RESHAPES, "graph.materialize"):
        return Move("reshape", new, old)
    if op.name == "graph.pad" and op["mode"] == "constant":
        is_after = all(a == 0 <= b for a, b in pad_widths(op.attributes, len(old)))
        return Move("pad", new, old) if is_after else None
    return None
