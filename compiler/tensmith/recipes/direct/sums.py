"""Short sums with no matrix in them, such as a depthwise convolution or a pool.

Every operand changes along the result's contiguous axis, so there is no element to broadcast across
a register tile and nothing to pack. The operands are read in place, tap by tap.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.fixed_order import Reduction
from tensmith.kernel.point import Frame, Point
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.sizes import Size

# Terms of a chain that stand in the code one after another: a 5 x 5 window.
_UNROLLED_TERMS = 25


def with_taps(frame: Frame, **groups: Sequence[str]) -> Frame:
    """`regroup`, where each summed axis stays one of its own."""
    taps = {f"tap{at}": [axis] for at, axis in enumerate(frame.kernel.summed)}
    return frame.regroup(**groups, **taps)


def is_unrolled(kernel: Kernel) -> bool:
    return sizes.at_most(kernel.count(kernel.summed), _UNROLLED_TERMS)


def write_directly(points: Sequence[Point]) -> None:
    """Sums and stores the points side by side. Neighbouring windows then share their loads."""
    kernel = points[0].frame.kernel
    (op,) = kernel.sums
    taps = {
        axis.removeprefix("$"): sizes.evaluate(kernel.extents[axis], {}) for axis in kernel.summed
    }
    sums = _chains(op, points, taps) if op.name == "kernel.contract" else _trees(op, points, taps)
    for point, total in zip(points, sums, strict=True):
        point.values[op.result] = total
        point.write()


def _chains(op: Op, points: Sequence[Point], taps: dict[str, int]) -> list[Var]:
    b, (left, right) = points[0].frame.b, op.operands
    sums = [b.constant(0, left.tensor.element, point.lanes) for point in points]

    def extend(tap: dict[str, Size]) -> None:
        if not (rest := [axis for axis in taps if axis not in tap]):
            for at, point in enumerate(points):
                here = point.at(**tap)
                sums[at] = here.frame.multiply_add(here[left], here[right], sums[at])
            return
        count, unrolled = taps[rest[0]], math.prod(map(taps.__getitem__, rest)) <= _UNROLLED_TERMS
        for step in range(count) if unrolled else b.range(count, carry=sums, hint="tap"):
            extend(tap | {rest[0]: step})

    extend({})
    return sums


def _trees(op: Op, points: Sequence[Point], taps: dict[str, int]) -> list[Var]:
    every = [
        dict(zip(taps, at, strict=True)) for at in itertools.product(*map(range, taps.values()))
    ]
    reduction = Reduction.of(points[0].frame.b, op, len(every), points[0].lanes)
    return [
        reduction.in_registers([point.at(**tap)[op.operands[0]] for tap in every])
        for point in points
    ]
