"""Follows what comes of reading memory that nothing has written.

Such a read does no harm as yet: a recipe loads whole vectors, and drops the lanes that it has no
use for. So each lane has a mark, which names the read that it depends on, or else is 0.
A marked lane must not decide a branch or an address, nor end up in a result.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from tensmith_dialect.ir import Op
from tensmith_dialect.types import I1, Array

from .registers import compute

UNWRITTEN = 255  # the mark of memory itself


@dataclass(frozen=True)
class Marked:
    numbers: Array
    marks: Array


Register: TypeAlias = "Array | Marked"


def marked(numbers: Array, marks: Array) -> Register:
    return Marked(*np.broadcast_arrays(numbers, marks)) if marks.any() else numbers


def numbers_of(x: Register) -> Array:
    return x.numbers if isinstance(x, Marked) else x


def marks_of(x: Register) -> Array:
    return x.marks if isinstance(x, Marked) else np.zeros((1, x.shape[1]), np.uint8)


def selected(condition: Array, a: Register, b: Register) -> Register:
    if isinstance(a, Marked) or isinstance(b, Marked):
        return marked(*(np.where(condition, part(a), part(b)) for part in (numbers_of, marks_of)))
    return np.where(condition, a, b)


def computed(op: Op, *operands: Register) -> Register:
    """`compute`, with the marks of the lanes that each lane depends on."""
    numbers = [*map(numbers_of, operands)]
    result = compute(op, *numbers)
    if not any(isinstance(x, Marked) for x in operands):
        return result
    marks, lanes = [*map(marks_of, operands)], result.shape[1]
    match op.name:
        case "loop.shuffle":
            return marked(result, compute(op, *marks))
        case "loop.select":
            return marked(result, np.maximum(marks[0], np.where(numbers[0], *marks[1:])))
        case "loop.and" | "loop.or" if result.dtype == I1.dtype:  # either operand may settle it
            a, b = (
                (x == (op.name == "loop.or")) & (m == 0)
                for x, m in zip(numbers, marks, strict=True)
            )
            return marked(result, np.where(a | b, np.uint8(0), np.maximum(*marks)))
    spread = reduce(np.maximum, marks).repeat(lanes, 1)  # a bitcast may join or split lanes
    return marked(result, spread.reshape(len(spread), lanes, -1).max(2))
