"""The k-d tree of `routine.build_tree`: its shape, and its nodes' boxes.

Each node is sorted along the widest side of its box, with ties by index, and cut in the middle.
So the tree is balanced whatever the points are, and a node's range follows from its number.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import LoopBuilder, Var
from tensmith.recipes.sort.entries import NOWHERE
from tensmith_dialect import sizes
from tensmith_dialect.ops.routines.neighbors import LEAF
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64


def depth_for(b: LoopBuilder, count: Size) -> Var:
    """The level of the leaves, where the root's is 0."""
    depth = [b.index(-1)]
    for again in b.repeat(depth):
        depth[0] += 1
        again(b.index(count - 1) >> depth[0] >= LEAF)
    return depth[0]


def range_of(count: Size, level: Var, number: Var) -> tuple[Size, Size]:
    """The first point and the number of points of the node with this number on its level."""
    b = level.b
    start, end = ((number + side) * b.index(count) >> level for side in (0, 1))
    return b.let("start", start), b.let("points", end - start)


def are_finite(coordinates: Sequence[Var]) -> Var:
    return functools.reduce(operator.and_, (x.b.apply("abs", x) < math.inf for x in coordinates))


def lesser(x: Var, y: Var) -> Var:
    """One instruction, unlike `loop.min`, which cares for NaN and the sign of a zero."""
    return x.b.select(x < y, x, y)


def greater(x: Var, y: Var) -> Var:
    return x.b.select(x > y, x, y)


@dataclass(frozen=True)
class Box:
    """The least and the greatest of each coordinate of some finite points, and their lowest index,
    in that order."""

    parts: list[Var]

    @staticmethod
    def empty(tensors: Tensors, lanes: int = 1) -> Box:
        b, points = tensors.frame.b, tensors.op.operands[0].tensor
        ends = [b.constant(end, points.element, lanes) for end in (math.inf, -math.inf)]
        dimensions, lowest = sizes.evaluate(points.shape[1], {}), b.constant(NOWHERE, I64, lanes)
        return Box([*[ends[0]] * dimensions, *[ends[1]] * dimensions, lowest])

    @property
    def dimensions(self) -> int:
        return len(self.parts) // 2

    def join(self, other: Sequence[Var]) -> None:
        joins = [*[lesser] * self.dimensions, *[greater] * self.dimensions, lesser]
        self.parts[:] = (join(x, y) for join, x, y in zip(joins, self.parts, other, strict=True))

    def include(self, tensors: Tensors, index: Var, tail: Shape = ()) -> None:
        """Grows to hold the points with these indices."""
        b, lanes, at = index.b, index.lanes, index.b.let("point", index)
        point = [tensors.read(0, (at, axis), lanes, tail) for axis in range(self.dimensions)]
        counts = are_finite(point) & b.holds(*tail, lanes=lanes)
        pairs = zip([*point, *point, index], self.parts, strict=True)
        self.join([b.select(counts, new, old) for new, old in pairs])

    def widest(self) -> Size:
        b, dimensions = self.parts[0].b, self.dimensions
        sides = [self.parts[dimensions + axis] - self.parts[axis] for axis in range(dimensions)]
        axis, longest = b.index(0), sides[0]
        for other, side in enumerate(sides[1:], 1):
            axis, longest = b.select(side > longest, other, axis), greater(side, longest)
        return b.let("axis", axis, 0, dimensions - 1)


class TreeBuffers:
    """The results of `routine.build_tree`."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.columns, self.order, self.boxes, self.lowest = map(tensors.buffer, range(4))

    def store_box(self, node: Var, box: Box) -> None:
        b, (*ends, lowest) = node.b, box.parts
        at = b.let("node", node)
        for n, end in enumerate(ends):
            b.store(self.boxes, at * len(ends) + n, end)
        b.store(self.lowest, at, lowest)

    def clear_unused(self, depth: Var) -> None:
        """A tree may be saved among a program's constants, so every byte of it is set."""
        b, (columns, order, _, lowest) = depth.b, (x.tensor for x in self.tensors.op.results)
        dimensions, zero = sizes.evaluate(columns.shape[0], {}), b.constant(0, columns.element)
        blank, used = Box([*[zero] * (2 * dimensions), b.index(0)]), depth.like(2) << depth
        self.store_box(b.index(0), blank)
        for node in b.range(lowest.count, b.let("used", used), hint="unused"):
            self.store_box(b.index(node), blank)
        for axis in b.range(dimensions, hint="axis"):
            for at in b.range(LEAF, hint="beyond"):
                b.store(self.columns, axis * columns.shape[1] + order.count + at, zero)

    def store_coordinates(self, at: Size, index: Var, tail: Shape = ()) -> None:
        b, point = index.b, index.b.let("point", index)
        dimensions, length = self.tensors.op.results[0].tensor.shape
        for axis in b.range(dimensions, hint="axis"):
            coordinate = self.tensors.read(0, (point, axis), index.lanes, tail)
            b.store(self.columns, axis * length + at, coordinate, where=tail)
