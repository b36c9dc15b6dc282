"""The conditions of a `where`, as an i1 in every lane."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, I32, DType

from .indices import Indices, cast


class Masks:
    def __init__(self, indices: Indices) -> None:
        self.indices = indices

    def may_be_constant(self, admitted: Sequence[bool], stored: DType | None) -> bool:
        """Whether a mask that is known may be written out, and need not be computed."""
        return True

    def at_least(self, bound: Var, floors: Sequence[int]) -> Var:
        """For each lane, whether an i32 reaches that lane's floor."""
        return bound >= self.indices.numbers(floors, I32)

    def _holds(self, condition: Size, lanes: int) -> Var:
        first, step = self.indices.line_of(condition) or (condition, 0)
        if lanes > 1 and 0 < (reach := abs(step) * lanes) < 2**30:
            # Clamped to the range in which the lanes can differ, it fits a 32-bit comparison.
            near = self.indices.value(sizes.maximum(sizes.minimum(first, reach), -reach))
            return self.at_least(cast(near, I32), [-step * at for at in range(lanes)])
        return self.indices.value(condition, lanes) >= 0

    def of(self, where: Sequence[Size], lanes: int = 1, stored: DType | None = None) -> Var:
        """Whether no size in `where` is negative. For a store, `stored` is what it writes."""
        fixed = [condition for condition in where if sizes.names(condition) <= {LANE}]
        admitted = [all(sizes.evaluate(c, {LANE: at}) >= 0 for c in fixed) for at in range(lanes)]
        parts = [self._holds(condition, lanes) for condition in where if condition not in fixed]
        if not any(admitted) or (not parts and self.may_be_constant(admitted, stored)):
            return self.indices.numbers(admitted, I1)
        if not all(admitted):
            zero = cast(self.indices.number(0), I32)
            parts.append(self.at_least(zero, [not bit for bit in admitted]))
        return reduce(operator.and_, [x.widened(lanes) for x in parts])
