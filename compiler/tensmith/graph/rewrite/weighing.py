"""A softmax that weighs a matrix's rows, and the `graph.attend` that does both."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensmith.passes.discardable import RECOMPUTED
from tensmith_dialect.attributes import identity
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.views import BIJECTIONS, permutation
from tensmith_dialect.sizes import Shape
from tensmith_dialect.views import cast, with_shape

from .licensed import Declined, Graph, Rebuilder


class Move(NamedTuple):
    """A reshape, or with an `order` a transpose."""

    before: Shape
    after: Shape
    order: tuple[int, ...] | None

    @staticmethod
    def of(view: Op) -> Move:
        before, after = view.operands[0].tensor.shape, view.result.tensor.shape
        turns = view.name == "graph.transpose"
        return Move(before, after, permutation(view.attributes, len(before)) if turns else None)


Moves = tuple[Move, ...]


def undone(moves: Moves) -> Moves:
    return tuple(
        Move(after, before, order and tuple(map(order.index, range(len(order)))))
        for before, after, order in reversed(moves)
    )


def axis_after(moves: Moves, axis: int) -> int | None:
    """Where they put an axis, if they keep each row along it whole."""
    for before, after, order in moves:
        if not order and (axis != len(before) - 1 or before[-1:] != after[-1:]):
            return None
        axis = order.index(axis) if order else len(after) - 1
    return axis


def moved(b: Rebuilder, x: Value, moves: Moves, by_rows: bool = False) -> Value:
    """`x` broadcasts to their first shape. One that goes `by_rows` has a number for each row."""
    if moves and not by_rows and x.tensor.shape != moves[0].before:
        x = b.graph("broadcast", x, shape=moves[0].before)
    for _, after, order in moves:
        shape = (*after[:-1], 1) if by_rows else after
        x = b.graph("transpose", x, perm=order) if order else with_shape(b, x, shape)
    return x


def behind_views(graph: Graph, value: Value, *also: str) -> tuple[Value, Moves]:
    """What reshapes, transposes and `also` these ops have made it from."""
    moves: Moves = ()
    while op := graph.made_by(value, *BIJECTIONS, *also):
        value, moves = op.operands[0], (*[Move.of(op)][: op.name in BIJECTIONS], *moves)
    return value, moves


def zeroed(graph: Graph, value: Value) -> tuple[Value, Value] | None:
    """(condition, x), if `value` is x with zeros where the condition holds."""
    select = graph.made_by(value, "select")
    if select is None or graph.number_in(select.operands[1]) != 0:
        return None
    condition, _, x = select.operands
    return (condition, x) if x.type == value.type else None


def all_of(b: Rebuilder, masks: Iterable[Value]) -> Value | None:
    both = None
    for mask in masks:
        both = b.graph("and", mask, both) if both else mask
    return both


@dataclass(frozen=True)
class Weighing:
    """matmul(the softmax after its moves, values)."""

    softmax: Op
    moves: Moves
    values: Value
    # Exporters guard against rows that see no key: they zero every NaN, or rows that they choose.
    zeroes_nans: bool = False
    zeroed_rows: Value | None = None

    @staticmethod
    def guarded(
        graph: Graph, softmax: Op, moves: Moves, values: Value, guard: Value | None
    ) -> Weighing | Declined:
        test = graph.made_by(guard, "is_nan") if guard else None
        zeroes_nans = test is not None and test.operands[0] is softmax.result
        if guard and not zeroes_nans and (moves or guard.tensor.shape[-1:] not in ((), (1,))):
            return Declined("a select after the softmax changes single probabilities")
        rank = len(moves[-1].after) if moves else softmax.result.tensor.rank
        if axis_after(moves, softmax["axis"] % softmax.result.tensor.rank) != rank - 1:
            return Declined("the softmax runs along another axis than the one that the matmul sums")
        if min(rank, values.tensor.rank) < 2:
            return Declined("an operand of the matmul is a vector")
        return Weighing(softmax, moves, values, zeroes_nans, None if zeroes_nans else guard)

    @staticmethod
    def of(graph: Graph, matmul: Op, *also: str) -> Weighing | Declined | None:
        weights, moves = behind_views(graph, matmul.operands[0], *also)
        guard, weights = zeroed(graph, weights) or (None, weights)
        if not (softmax := graph.made_by(weights, "softmax")):
            return None
        return Weighing.guarded(graph, softmax, moves, matmul.operands[1], guard)

    def attend(
        self, b: Rebuilder, graph: Graph, values: Value, statistics: bool = False
    ) -> Sequence[Value]:
        """The product with these values, and any statistics."""
        (scores,), masks = self.softmax.operands, []
        while select := graph.made_by(scores, "select"):
            condition, *sides = select.operands
            fills = [graph.number_in(side) == -math.inf for side in sides]
            if not any(fills):
                break
            masks.append(condition if fills[1] else b.graph("not", condition))
            scores = sides[0 if fills[1] else 1]
        if scores.tensor.shape != (shape := self.softmax.result.tensor.shape):
            scores = b.graph("broadcast", scores, shape=shape)
        scores, *mask = (moved(b, x, self.moves) for x in (scores, all_of(b, masks[::-1])) if x)
        operands = [*map(b.current, (scores, cast(b, values, scores.tensor.element), *mask))]
        stated = {"zero_nan_rows": self.zeroes_nans, "statistics": statistics or None}
        y, *rows = b.create("graph.attend", operands, stated).results
        return [b.graph("select", self.zeroed_rows, 0, y) if self.zeroed_rows else y, *rows]


def is_same(x: Value | None, y: Value | None) -> bool:
    """Whether the first is the second, or is that computed again."""
    if x is y or not (x and y and x.op and y.op and RECOMPUTED in x.op.attributes):
        return x is y
    keys = {(op.name, identity(op.meaning), len(op.operands)) for op in (x.op, y.op)}
    return len(keys) == 1 and x.type == y.type and all(map(is_same, x.op.operands, y.op.operands))


def are_turned(x: Value, y: Value) -> bool:
    """Whether one is the other with its last two axes exchanged."""

    def source(value: Value) -> tuple[Value, list[int]]:
        order = [*range(value.tensor.rank)]
        while (op := value.op) and op.name == "graph.transpose":
            inner = permutation(op.attributes, len(order))
            value, order = op.operands[0], [inner[axis] for axis in order]
        return value, order

    (first, order), (second, other) = source(x), source(y)
    return order == [*other[:-2], *other[:-3:-1]] and is_same(first, second)
