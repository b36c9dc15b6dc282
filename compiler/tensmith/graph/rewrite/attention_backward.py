"""Attention's backward pass, without a buffer of all the probabilities or of their gradient.

The forward pass keeps each row's maximum and sum. The probabilities come back as
exp(score - maximum) / sum, the sum of p dp along a row becomes that of y dy, and each product that
is left takes its operand `in_tiles`. Where the mask excludes a key, that operand is stated to be 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith_dialect import sizes
from tensmith_dialect.backward import filled, summed, swapped
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.reductions.reduction import reduced_axes
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, NARROW
from tensmith_dialect.views import cast, reshaped, with_shape
from tensmith_dialect.views import moved as moved_axis

from .dropout import result_and_cotangent
from .licensed import Declined, Graph, Match, Rebuilder
from .probabilities import Centre, Flow, flows_in, has_product
from .weighing import Weighing, all_of, are_turned, is_same, moved, undone

SETTING = "online-softmax"
# The exponential of less than this is 0, even in f64.
_UNDERFLOW = -800
# Up to a tile for each head, it is quicker to store the probabilities than to make them thrice.
_TILE = 256 * 256


def recomputed_probabilities(graph: Graph, op: Op) -> Match | Declined | None:
    found = graph.once(_plans).get(op) if op.name in ("graph.matmul", "graph.reduce") else None
    if not isinstance(found, _Plan):
        return found
    if op is found.forward:
        reason = "softmax and matmul became one blocked op, which keeps each row's maximum and sum"
        return Match(SETTING, reason, lambda b: found.result(b, op))
    if op in found.flow.statistics:
        reason = "a logsumexp takes the maximum and the sum that the blocked softmax has found"
        return Match(SETTING, reason, lambda b: found.statistic(b, op))
    reason = "a product of attention's backward pass computes its probabilities again, in tiles"
    return Match(SETTING, reason, lambda b: found.product(b, op))


def _plans(graph: Graph) -> dict[Op, _Plan | Declined]:
    plans = dict[Op, _Plan | Declined]()
    for flow in graph.once(flows_in):
        find = _from_softmax if flow.source.name == "graph.softmax" else _from_logsumexp
        if flow.products and (plan := find(graph, flow)):
            ops = graph.function.ops if flow.statistics else []
            later = (op for op in flow.statistics if ops.index(op) > ops.index(flow.products[0]))
            plans |= dict.fromkeys((*flow.products, *later), plan)
    return plans


def _from_logsumexp(graph: Graph, flow: Flow) -> _Plan | None:
    """A forward pass sums only along the rows, and takes nothing from a second product."""
    first, *made = (x.op for x in flow.matrices if x.op)
    operands = (x for op in made for x in op.operands if x not in flow.matrices)
    is_backward = any(op.name == "graph.transpose" for op in made) or any(
        graph.made_by(x, "sub") and has_product(graph, x) for x in operands
    )
    fits = is_backward and not flow.other_users and has_product(graph, first.result)
    return _Plan(graph, flow, None, None) if fits else None


def _from_softmax(graph: Graph, flow: Flow) -> _Plan | Declined | None:
    weighings = ((op, Weighing.of(graph, op, "cast")) for op in flow.products if op.operands[1:])
    own = {op: x for op, x in weighings if isinstance(x, Weighing) and x.softmax is flow.source}
    first, *later = flow.products
    if not flow.is_backward:
        if later and any(op.name == "graph.reduce" for op in flow.other_users):
            return Declined("the probabilities have another user")
        if flow.other_users or [*own] != [first] or not (later or flow.statistics):
            return None
    if flow.other_users:
        return Declined(
            f"the probabilities or their gradient have another user, a {flow.other_users[0].name}, "
            "as where a bias needs a gradient for each pair of a query and a key"
        )
    if first in own:
        return _Plan(graph, flow, first, own[first])
    if not flow.centres:
        if sizes.limit(sizes.product(flow.source.result.tensor.shape[-2:])) <= _TILE:
            return Declined("the probabilities are few, and are changed first, as by dropout")
        alone = Weighing.guarded(graph, flow.source, (), flow.source.result, None)
        return alone if isinstance(alone, Declined) else _Plan(graph, flow, None, alone)
    # Nothing but the gradient needs the result, so the forward product is gone.
    ops, centres = graph.function.ops, (x.weighing for x in flow.centres.values())
    early = {None, *ops[: ops.index(first)]}
    if found := next((x for x in centres if {x.values.op, _maker(x.zeroed_rows)} <= early), None):
        return _Plan(graph, flow, None, found)
    return Declined("the probabilities are needed before the values that they weigh")


def _maker(value: Value | None) -> Op | None:
    return value.op if value else None


@dataclass(frozen=True, eq=False)
class _Plan:
    graph: Graph
    flow: Flow
    forward: Op | None
    weighing: Weighing | None  # which gives the statistics, unless the graph has its own

    @property
    def weighs_nothing(self) -> bool:
        """Whether `graph.attend` gives only the statistics. The forward product is in tiles."""
        return self.weighing is not None and not (self.forward or self.flow.centres)

    def attended(self, b: Rebuilder) -> Sequence[Value]:
        weighing = self.weighing
        assert weighing is not None

        def build() -> Sequence[Value]:
            if self.weighs_nothing:
                values = _ones_for(b, self.flow.source.result)
            else:
                values = weighing.values if self.forward else swapped(b, weighing.values)
            return weighing.attend(b, self.graph, values, statistics=True)

        return b.shared(self, build)

    def result(self, b: Rebuilder, op: Op) -> Value:
        return cast(b, self.attended(b)[0], op.result.tensor.element)

    def statistics(self, b: Rebuilder) -> list[Value]:
        """As they broadcast along the softmax's rows."""
        back = undone(self.weighing.moves) if self.weighing else ()
        rows = (moved(b, x, back, by_rows=True) for x in self.attended(b)[1:])
        return b.shared((self, "rows"), lambda: [*rows])

    def statistic(self, b: Rebuilder, op: Op) -> Value:
        """The blocked maximum may skip a NaN, which its sum keeps."""
        peak, total = self.statistics(b)
        if op["kind"] == "sum":
            return total
        return b.graph("select", b.graph("is_nan", total), total, peak)

    def again(self, b: Rebuilder, value: Value) -> Value:
        """The value, without the softmax and without a sum along its rows."""
        flow, op = self.flow, value.op
        if not (op and self.weighing and (value in flow.matrices or value in flow.centres)):
            return b.current(value)

        def build() -> Value:
            if op is flow.source:
                scores, (peak, total) = op.operands[0], self.statistics(b)
                weights = b.graph("exp", b.graph("sub", _wide(b, scores), _wide(b, peak)))
                x = b.graph("mul", weights, b.graph("reciprocal", _wide(b, total)))
            elif value in flow.centres:
                x = self.centre(b, flow.centres[value])
            else:
                operands = [self.again(b, x) for x in op.operands]
                x = b.create(op.name, operands, op.meaning, [value.type]).result
            return cast(b, x, value.tensor.element)

        return b.shared((self, value), build)

    def centre(self, b: Rebuilder, centre: Centre) -> Value:
        own, known = centre.weighing, self.weighing
        assert known is not None
        is_alike = replace(own, values=known.values, zeroed_rows=known.zeroed_rows) == known
        is_alike &= is_same(own.zeroed_rows, known.zeroed_rows)
        if own is known or (self.forward and is_alike and are_turned(own.values, known.values)):
            y = self.attended(b)[0]
        else:
            (y,) = own.attend(b, self.graph, swapped(b, own.values))
        return moved(b, _row_dots(b, y, centre.cotangent), undone(own.moves), by_rows=True)

    def mask(self, b: Rebuilder) -> Value | None:
        (scores,) = self.flow.source.operands
        if self.weighing:
            peak = self.statistics(b)[0]
        elif scores.op:
            scores, peak = scores.op.operands
        return b.shared((self, "mask"), lambda: all_of(b, _admitting(b, self.graph, scores, peak)))

    def product(self, b: Rebuilder, op: Op) -> Value:
        """With the tiles on its left."""
        if pair := result_and_cotangent(self.graph, self.flow, op):
            return cast(b, _row_dots(b, *pair), op.result.tensor.element)
        is_right = op.operands[-1] in self.flow.matrices
        old, other = op.operands[-is_right], op.operands[is_right - 1]
        x, moves = self.again(b, old), self.flow.matrices[old]
        # A forward product gives NaN for a row that sees no key, and the mask would hide that.
        if moves is not None and op not in self.flow.forward and (mask := self.mask(b)):
            x = b.graph("select", moved(b, mask, moves), x, 0)
        if op.name == "graph.reduce":
            return _summed_in_tiles(b, op, x)
        if is_right:
            x, other = swapped(b, x), swapped(b, other)
        y = _by_heads(b, x, other, self.side_summed_in(x))
        return swapped(b, y) if is_right else y

    def side_summed_in(self, x: Value) -> Size:
        """The number of the queries, or of the keys."""
        moves = self.weighing.moves if self.weighing else ()
        *_, queries, keys = moves[-1].after if moves else self.flow.source.result.tensor.shape
        return {keys: queries, queries: keys}.get(x.tensor.shape[-2], x.tensor.shape[-1])


def _by_heads(b: Rebuilder, x: Value, y: Value, side: Size) -> Value:
    """The gradient of keys that several heads share has a depth that runs through all those heads.
    Taken head by head, it has the same tiles as the other products."""
    heads, rest = sizes.divide(x.tensor.shape[-1], side) if side != 0 else (0, 0)
    if rest != 0 or heads in (0, 1):
        return b.graph("matmul", x, y, in_tiles=True)
    x, y = (
        reshaped(b, z, z.tensor.rank - n, z.tensor.rank - n + 1, heads, side)
        for z, n in ((x, 1), (y, 2))
    )
    each = b.graph("matmul", moved_axis(b, x, -2, -3), y, in_tiles=True)
    return summed(b, each, [-3], keepdims=False)


def _row_dots(b: Rebuilder, y: Value, dy: Value) -> Value:
    y = _wide(b, y)
    return summed(b, b.graph("mul_no_nan", cast(b, dy, y.tensor.element), y), [-1])


def _ones_for(b: Rebuilder, x: Value) -> Value:
    return filled(b, x.tensor.with_shape((x.tensor.shape[-1], 1)), 1)


def _summed_in_tiles(b: Rebuilder, reduce: Op, x: Value) -> Value:
    """A product with ones sums along one side of the tiles, and leaves a vector for each head."""
    last, result = x.tensor.rank - 1, reduce.result.tensor
    *axes, side = sorted(reduced_axes(reduce.attributes, x.tensor.rank))
    x = _wide(b, x if side == last else swapped(b, x))
    lines = b.graph("matmul", x, _ones_for(b, x), in_tiles=True)
    return cast(b, with_shape(b, summed(b, lines, axes), result.shape), result.element)


def _wide(b: Rebuilder, x: Value) -> Value:
    return cast(b, x, F32) if x.tensor.element in NARROW else x


def _admitting(b: Rebuilder, graph: Graph, scores: Value, peak: Value) -> Iterator[Value]:
    """Conditions without which a probability is 0, unless its whole row is NaN."""
    is_last = True  # whether nothing is added after the op
    while op := graph.made_by(scores, "select", "add"):
        *condition, x, y = op.operands
        is_first = graph.number_in(x) is None if condition else has_product(graph, x)
        scores, other = (x, y) if is_first else (y, x)
        if not condition:
            if graph.number_in(other) is None and not has_product(graph, other):
                yield b.graph("compare", other, -math.inf, kind="ne")
            is_last = False
            continue
        if (fill := graph.number_in(other)) is None or not fill < _UNDERFLOW:
            return
        seen = condition[0] if is_first else b.graph("not", condition[0])
        if fill == -math.inf:
            yield seen
        elif is_last:  # a row that sees no key weighs all of them alike
            gap = b.graph("sub", fill, _wide(b, peak))
            yield b.graph("or", seen, b.graph("compare", gap, _UNDERFLOW, kind="gt"))
        if fill != -math.inf:  # it hides what was excluded before
            return
