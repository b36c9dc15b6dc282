"""The conditions of a `where`, as an i1 in every lane."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, I32, DType, with_lanes

from .indices import Indices
from .scopes import Placed


class Masks:
    def __init__(self, indices: Indices) -> None:
        self.indices, self.scopes = indices, indices.scopes

    def may_be_constant(self, admitted: Sequence[bool], stored: DType | None) -> bool:
        """Whether a mask that is known may be written out, and need not be computed."""
        return True

    def at_least(self, bound: Placed, floors: Sequence[int]) -> Placed:
        """For each lane, whether an i32 reaches that lane's floor."""
        spread = self.indices.spread(bound, len(floors))
        return self._compare(spread, self.indices.numbers(floors, I32))

    def _compare(self, a: Placed, b: Placed) -> Placed:
        type = with_lanes(I1, a.lanes)
        return self.scopes.hoisted("loop.compare", (a, b), type, a.lanes, kind="ge")

    def _holds(self, condition: Size, lanes: int) -> Placed:
        indices = self.indices
        first, step = indices.line_of(condition) or (condition, 0)
        if lanes > 1 and 0 < (reach := abs(step) * lanes) < 2**30:
            # Clamped to the range in which the lanes can differ, it fits a 32-bit comparison.
            near = indices.value(sizes.maximum(sizes.minimum(first, reach), -reach))
            return self.at_least(indices.cast(near, I32), [-step * at for at in range(lanes)])
        index = indices.value(condition, lanes)
        return self._compare(index, Placed(self.scopes.constant(0, index.value.type)))

    def of(self, where: Sequence[Size], lanes: int, stored: DType | None = None) -> Value:
        """Whether no size in `where` is negative. For a store, `stored` is what it writes."""
        indices = self.indices
        fixed = [condition for condition in where if sizes.names(condition) <= {LANE}]
        admitted = [all(sizes.evaluate(c, {LANE: at}) >= 0 for c in fixed) for at in range(lanes)]
        parts = [self._holds(condition, lanes) for condition in where if condition not in fixed]
        if not any(admitted) or (not parts and self.may_be_constant(admitted, stored)):
            return indices.numbers(admitted, I1).value
        if not all(admitted):
            zero = indices.cast(indices.number(0), I32)
            parts.append(self.at_least(zero, [not bit for bit in admitted]))
        return reduce(
            partial(indices.apply, "and"), [indices.spread(x, lanes) for x in parts]
        ).value
