"""The elements of a tensor of indices, as an expression of their own index.

Exporters spell a strided view or the assignment to a slice as a gather or a scatter, with indices
that they build from ranges. The expression shows that, and then no index has to be stored or read.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from tensmith.passes.discardable import is_external
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.limits import MAX_NESTING
from tensmith_dialect.ops.movement.views import VIEWS, broadcast_index
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, Array

from .index_maps import pieces, view_source

_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    f"graph.{name}": getattr(operator, name) for name in ("add", "sub", "mul")
}


def varies(size: Size) -> bool:
    """Whether it differs from one element to the next."""
    return any(name[0] == "$" for name in sizes.names(size))


def formula_of(
    value: Value,
    index: Shape,
    ranges: Ranges,
    weight: Callable[[Value], Array | None] = lambda _: None,
    terms: int = MAX_NESTING,
) -> Size | None:
    """What `value[index]` equals modulo 2^64, if sizes and constants alone give it in so many
    `terms`. `weight` gives a parameter's elements, if they may be relied on."""
    while (op := value.op) and value.tensor.element is I64 and not is_external(op) and terms:
        index = tuple(map(ranges.simplify, index))
        match op.name:
            case "graph.iota":
                return index[int(op["axis"])]
            case "graph.size":
                size: Size = op["of"]
                return size
            case "graph.constant":
                return _progression(op["value"].array(), index)
            case "graph.parameter":
                return None if (array := weight(value)) is None else _progression(array, index)
            case name if name in _ARITHMETIC:
                a, b = (
                    formula_of(
                        x, broadcast_index(index, x.tensor.shape), ranges, weight, terms // 2
                    )
                    for x in op.operands
                )
                if a is None or b is None or (name == "graph.mul" and varies(a) and varies(b)):
                    return None
                return _ARITHMETIC[name](a, b)
            case "graph.concat":
                sources = pieces(op, index)
            case name if name in VIEWS:
                sources = [view_source(op, index)]
            case _:
                return None
        source = next((x for x in sources if all(map(ranges.nonnegative, x.where))), None)
        if source is None:
            return None
        value, index, _ = source
    return None


def _progression(array: Array, index: Shape) -> Size | None:
    """For an array that changes by a constant step along each axis whose index is not a number."""
    part = (slice(at, at + 1) if isinstance(at, int) else slice(None) for at in index)
    array = array[(*part, ...)]
    if not array.size:
        return None
    terms: list[Size] = [int(array.flat[0])]
    for axis, at in enumerate(index):
        if (steps := np.diff(array, axis=axis)).size:
            if (steps != steps.flat[0]).any():
                return None
            terms.append(int(steps.flat[0]) * at)
    return sizes.total(terms)
