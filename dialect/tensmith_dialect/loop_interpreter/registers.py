"""The ops that take scalars and vectors, and touch no memory.

A value is an array with a column for each lane. It has a row for each thread that runs, or one row
that they all share.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tensmith_dialect.ir import Op
from tensmith_dialect.ops import arithmetic
from tensmith_dialect.ops.elementwise.pointwise import COMPARISONS
from tensmith_dialect.ops.loop import tile_words
from tensmith_dialect.types import I1, Array, element_in, lanes_in

from .bf16_dots import dot_bf16


def as_type(x: Array, dtype: type | np.dtype[np.generic]) -> Array:
    """Each row's bytes as other elements."""
    return np.ascontiguousarray(x).view(dtype)


def _dot(a: Array, b: Array, left: type, right: type) -> Array:
    """For each word, the sum of the products of its parts."""
    products = as_type(a, left).astype(np.int32) * as_type(b, right)
    return np.asarray(products.reshape(len(products), a.shape[1], -1).sum(2, np.int32))


def _exp2(x: Array) -> Array:
    y = np.exp2(arithmetic.widen(x)).astype(np.float32)
    return np.where(y < np.finfo(np.float32).tiny, np.float32(0), y)


_PLAIN: Mapping[str, Callable[..., Array]] = {
    "loop.add": np.add,
    "loop.sub": np.subtract,
    "loop.mul": np.multiply,
    "loop.div": arithmetic.divide,
    "loop.rem": arithmetic.remainder,
    "loop.fma": arithmetic.fma,
    "loop.max": arithmetic.maximum,
    "loop.min": arithmetic.minimum,
    "loop.neg": np.negative,
    "loop.abs": np.abs,
    "loop.sqrt": np.sqrt,
    "loop.floor": np.floor,
    "loop.ceil": np.ceil,
    "loop.trunc": np.trunc,
    "loop.round": np.rint,
    "loop.and": np.bitwise_and,
    "loop.or": np.bitwise_or,
    "loop.xor": np.bitwise_xor,
    "loop.shl": np.left_shift,
    "loop.shr": np.right_shift,
    "loop.popcount": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype),
    "loop.select": np.where,
    "loop.any": lambda x: x.any(1, keepdims=True),
    "loop.dot_pairs": lambda a, b: _dot(a, b, np.int16, np.int16),
    "loop.pack": lambda *scalars: np.concatenate(np.broadcast_arrays(*scalars), 1),
    "loop.exp2": _exp2,
    "loop.opaque": lambda x: x,
}


def _bitcast(op: Op, x: Array) -> Array:
    """The lanes of a mask are bits, the first one lowest."""
    old, new = element_in(op.operands[0].type), element_in(op.result.type)
    if old is new:
        return x
    if old is I1:
        x = np.packbits(x, 1, bitorder="little")
    if new is I1:
        return np.unpackbits(as_type(x, np.uint8), 1, bitorder="little").view(np.bool_)
    return as_type(x, new.dtype)


def compute(op: Op, *operands: Array) -> Array:
    if plain := _PLAIN.get(op.name):
        return plain(*operands)
    element, lanes = element_in(op.result.type), lanes_in(op.result.type)
    match op.name, operands:
        case "loop.constant", []:
            return np.full((1, lanes), op["value"].array())
        case "loop.lanes", []:
            return np.array([op["values"]], element.dtype)
        case "loop.compare", [a, b]:
            return np.asarray(COMPARISONS[op["kind"]](a, b))
        case "loop.convert", [x]:
            return arithmetic.convert(x, element)
        case "loop.bitcast", [x]:
            return _bitcast(op, x)
        case "loop.splat", [x]:
            return x.repeat(lanes, 1)
        case "loop.shuffle", [a, b]:
            return np.take(np.concatenate(np.broadcast_arrays(a, b), 1), list(op["lanes"]), 1)
        case "loop.pick", [*vectors]:
            table, positions = np.broadcast_arrays(*vectors)
            starts = np.arange(lanes) // op["run"] * op["run"]
            return np.take_along_axis(table, starts + positions % op["run"], 1)
        case "loop.dot_halves", [*words]:
            a, b, sums = (np.ascontiguousarray(x) for x in np.broadcast_arrays(*words))
            products = a.view(np.int8).astype(np.int16) * b.view(np.int8)
            return (sums.view(np.int16) + products[:, ::2] + products[:, 1::2]).view(np.int32)
        case "loop.dot", [a, b, sums]:
            types = [
                np.uint8 if op.attributes.get(side) == "unsigned" else np.int8 for side in "ab"
            ]
            if not op.attributes.get("tiles", False):
                return np.asarray(sums + _dot(a, b, *types))
            places = (tile_words(lanes, half) for half in range(2))
            return np.asarray(sums + sum(_dot(a[:, x], b[:, y], *types) for x, y in places))
        case "loop.dot_bf16", [a, b, sums]:
            if not op["tiles"]:
                return dot_bf16(a, b, sums, op["rounding"])
            for rows, columns in (tile_words(lanes, half) for half in range(2)):
                sums = dot_bf16(a[:, rows], b[:, columns], sums, op["rounding"])
            return sums
    raise NotImplementedError(op.name)
