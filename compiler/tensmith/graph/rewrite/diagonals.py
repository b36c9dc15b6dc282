"""Recognizes a tensor that is constant along the diagonals of two axes, as a triangular mask is.

It is a step function of d, the first axis's index less the second's. A comparison of two iotas or a
literal starts one, and exact pointwise ops on such functions give others, so every spelling of a
mask comes down to the same few numbers. Axes count from the end, where broadcasting leaves them be.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith.graph.simplify.fold import literal_of
from tensmith.passes.discardable import CAPSULE
from tensmith_dialect.builder import site_of
from tensmith_dialect.definition import Concrete
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.arithmetic import convert
from tensmith_dialect.ops.movement.views import BIJECTIONS, RESHAPES, permutation, slice_strides
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import Array, TensorType

# Masks are a few ops deep. Everything else is given up on as early as this.
_MAX_DEPTH = 12
# The side of a square of 2**58 elements, which is more than a tensor can have.
_MAX_SIDE = 2**29


@dataclass(frozen=True)
class Diagonals:
    axes: tuple[int, ...]  # two, in order, or none for a tensor of one number
    steps: Array  # each d whose value may differ from that of d - 1, in order
    values: Array  # the one before the first step, and the one from each step on

    def at(self, d: Array) -> Array:
        return np.asarray(self.values[np.searchsorted(self.steps, d, "right")])

    def along(self, first: int, second: int) -> Diagonals:
        """The same function of two other axes, in either order."""
        if first < second:
            return Diagonals((first, second), self.steps, self.values)
        return Diagonals((second, first), 1 - self.steps[::-1], self.values[::-1])


@dataclass(frozen=True)
class _Line:
    """The sum of each axis's index times its slope, and an offset."""

    slopes: Mapping[int, int]
    offset: int = 0

    def plus(self, other: _Line, sign: int) -> _Line:
        axes = {*self.slopes, *other.slopes}
        slopes = {
            axis: self.slopes.get(axis, 0) + sign * other.slopes.get(axis, 0) for axis in axes
        }
        return _Line({a: s for a, s in slopes.items() if s}, self.offset + sign * other.offset)

    def fits(self, type: TensorType) -> bool:
        """Whether the type holds every value, with no wrapping and no rounding."""
        if type.element.is_float:
            # Integers are exact up to the first power of two whose successor rounds back to it.
            high = 1
            while convert(np.array(high + 1.0), type.element) != np.array(float(high)):
                high *= 2
            low = -high
        else:
            low, high = type.element.limits
        sides = [side if isinstance(side, int) else _MAX_SIDE for side in type.shape]
        reach = [slope * (sides[axis] - 1) for axis, slope in self.slopes.items()]
        least, most = (self.offset + sum(end(r, 0) for r in reach) for end in (min, max))
        return low <= least and most <= high


def diagonals_of(value: Value, depth: int = 0) -> Diagonals | None:
    op = _producer(value, depth)
    if op is None:
        return None
    if literal := literal_of(value):
        if literal.is_splat:
            return Diagonals((), np.zeros(0, np.int64), literal.elements.reshape(1))
        return _in_literal(literal.array())
    if moved := _moved_axes(op):
        found = diagonals_of(op.operands[0], depth + 1)
        if found is None or not found.axes:
            return found
        return (
            found.along(*map(moved.__getitem__, found.axes)) if {*found.axes} <= {*moved} else None
        )
    if op.name == "graph.compare" and (found := _compared_lines(op, depth)):
        return found
    definition, operands = definition_of(op.name), list[Diagonals]()
    if not (definition.pointwise and definition.exact):
        return None
    for operand in op.operands:
        if (found := diagonals_of(operand, depth + 1)) is None:
            return None
        operands.append(found)
    axes = {found.axes for found in operands} - {()}
    if len(axes) > 1:
        return None
    steps = np.concatenate([found.steps for found in operands])
    return _sampled(next(iter(axes), ()), steps, lambda d: _apply(op, [x.at(d) for x in operands]))


def _producer(value: Value, depth: int) -> Op | None:
    op = value.op
    is_real = value.tensor.element.kind != "complex"
    return op if op and is_real and depth < _MAX_DEPTH and CAPSULE not in op.attributes else None


def _sampled(axes: tuple[int, ...], steps: Array, function: Callable[[Array], Array]) -> Diagonals:
    steps = np.unique(steps)
    return Diagonals(axes, steps, function(np.r_[steps.min(initial=0) - 1, steps]))


def _apply(op: Op, operands: Sequence[Array]) -> Array:
    reference = definition_of(op.name).reference
    assert reference is not None
    types = [op.result.tensor.with_shape(operands[0].shape)]
    with np.errstate(all="ignore"):
        return np.asarray(reference(Concrete(op.meaning, types), *operands))


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis in range(-len(shape), 0) if shape[axis] != 1]


def _moved_axes(op: Op) -> dict[int, int]:
    """Where a view puts each axis whose indices it keeps. Nothing for any other op."""
    if op.name not in (*BIJECTIONS, "graph.broadcast", "graph.slice"):
        return {}
    before, after = op.operands[0].tensor.shape, op.result.tensor.shape
    rank = len(after)
    if op.name == "graph.transpose":
        return {old - rank: new - rank for new, old in enumerate(permutation(op.attributes, rank))}
    if op.name in RESHAPES:
        old, new = _long_axes(before), _long_axes(after)
        is_same = [before[axis] for axis in old] == [after[axis] for axis in new]
        return dict(zip(old, new, strict=True)) if is_same else {}
    axes = range(-rank, 0)
    if op.name == "graph.slice":
        strides = slice_strides(site_of(op))
        return {
            a: a for a in axes if (strides[a].start, strides[a].step) == (0, 1) and after[a] != 1
        }
    return {axis: axis for axis in axes}


def _in_literal(array: Array) -> Diagonals | None:
    if len(axes := _long_axes(array.shape)) != 2 or not array.size:
        return None
    matrix = array.squeeze()
    if not (matrix[1, 1:] == matrix[0, :-1]).all() or (matrix[1:, 1:] != matrix[:-1, :-1]).any():
        return None
    rows, columns = matrix.shape
    values = np.concatenate([matrix[0, ::-1], matrix[1:, 0]])
    return Diagonals(tuple(axes), np.arange(2 - columns, rows), values)


def _compared_lines(op: Op, depth: int) -> Diagonals | None:
    left, right = (_line_of(operand, depth + 1) for operand in op.operands)
    if left is None or right is None:
        return None
    line = left.plus(right, -1)
    axes = tuple(sorted(line.slopes))
    if len(axes) != 2 or sum(line.slopes.values()) != 0 or abs(line.offset) > _MAX_SIDE:
        return None
    slope = line.slopes[axes[0]]
    steps = -line.offset // slope + np.arange(2)  # the sign changes around the root
    return _sampled(axes, steps, lambda d: _apply(op, [slope * d + line.offset, 0 * d]))


def _line_of(value: Value, depth: int) -> _Line | None:
    op = _producer(value, depth)
    line = _line_before_rounding(op, depth) if op else None
    return line if line and line.fits(value.tensor) else None


def _line_before_rounding(op: Op, depth: int) -> _Line | None:
    if op.name == "graph.iota":
        rank = op.result.tensor.rank
        axis = op["axis"] % rank - rank
        return _Line({axis: 1} if op.result.tensor.shape[axis] != 1 else {})
    if op.name == "graph.constant":
        numbers, axes = op["value"].elements.reshape(-1), _long_axes(op.result.tensor.shape)
        if not numbers.size or (numbers.size > 1 and len(axes) > 1):
            return None
        first, *rest = numbers.tolist()
        if not float(first).is_integer() or rest != [
            int(first) + n for n in range(1, numbers.size)
        ]:
            return None
        return _Line({axes[0]: 1} if rest else {}, int(first))
    moved = _moved_axes(op)
    if not moved and op.name not in ("graph.add", "graph.sub", "graph.cast"):
        return None
    lines = [line for operand in op.operands if (line := _line_of(operand, depth + 1))]
    if len(lines) < len(op.operands) or (moved and not {*lines[0].slopes} <= {*moved}):
        return None
    if moved:
        return _Line({moved[axis]: s for axis, s in lines[0].slopes.items()}, lines[0].offset)
    return lines[0].plus(lines[1], -1 if op.name == "graph.sub" else 1) if lines[1:] else lines[0]
