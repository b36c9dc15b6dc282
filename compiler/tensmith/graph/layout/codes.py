"""Finds the constants that a matrix is decoded from: integer codes and their scales, or the stack
of matrices out of which a call picks it.

Those are laid out in place of the matrix, and the decoding stays a prologue of the product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from tensmith.passes.discardable import is_external
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.movement.views import RESHAPES, permutation

_KEEP_AXES = ("graph.slice", "graph.pad", "graph.gather")
# A longer decoding costs more in each call than reading the floats does.
_MOST_OPS = 64


def _axes_before(op: Op, axis: int) -> list[tuple[Value, int]] | None:
    """The operands that vary along an axis of the result, each with its own axis. None if the op
    splits or mixes that axis."""
    shape, x = op.results[0].tensor.shape, op.operands[0]
    if definition_of(op.name).pointwise or op.name == "graph.broadcast":
        aligned = ((each, axis - len(shape) + each.tensor.rank) for each in op.operands)
        return [(each, at) for each, at in aligned if at >= 0 and each.tensor.shape[at] != 1]
    if op.name == "graph.transpose":
        return [(x, permutation(op.attributes, len(shape))[axis])]
    for at, size in enumerate(own := x.tensor.shape):
        is_moved = op.name in RESHAPES and sizes.product(own[:at]) == sizes.product(shape[:axis])
        is_kept = op.name in _KEEP_AXES and (at, len(own)) == (axis, len(shape))
        if size == shape[axis] and (is_moved or is_kept):
            return [(x, at)]
    return None


@dataclass(frozen=True)
class Decoding:
    matrix: Value
    sources: Mapping[Value, int]  # what the columns differ by, each with its axis for them
    steps: Mapping[Value, Op]  # the values in between

    @classmethod
    def of(cls, matrix: Value, compact: Collection[Value]) -> Decoding | None:
        """Back to the compact values, if its columns stay whole on the way."""
        pending = [(matrix, matrix.tensor.rank - 1)]
        sources, steps = dict[Value, int](), dict[Value, Op]()
        while pending:
            value, axis = pending.pop()
            if value in compact:
                sources[value] = axis
            elif value not in steps:
                op = value.op
                if op is None or not op.operands or is_external(op) or len(steps) == _MOST_OPS:
                    return None
                if (before := _axes_before(op, axis)) is None:
                    return None
                steps[value] = op
                pending += before
        return cls(matrix, sources, steps)

    @property
    def has_codes(self) -> bool:
        is_float = self.matrix.tensor.element.is_float
        return is_float and any(x.tensor.element.is_integer for x in self.sources)

    def rebuilt(self, b: Builder, lay_out: Callable[[Value, int], Value]) -> Value:
        @functools.cache
        def again(value: Value) -> Value:
            if (op := self.steps.get(value)) is not None:
                return b.keep(op, [again(x) for x in op.operands], True)[0]
            value, axis = b.current(value), self.sources.get(value)
            return value if axis is None else lay_out(value, axis)

        return again(self.matrix)
