"""A vector along an axis that counts through several, as a batch and its columns do.

Each lane's offset takes a division, and the access is a gather. But unless the runs between two
quotients are shorter than the vector, it meets two of them at most, and each is one masked access.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tensmith.analysis.kernel import Access
from tensmith.loop.builder import LoopBuilder, lane
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Call, Size


@dataclass(frozen=True)
class TwoRuns:
    """The lanes before `cut` take the `first` access, and the others the `second`."""

    first: Access
    second: Access
    cut: Size
    spare: Size  # negative if the vector has lanes in a third run

    @staticmethod
    def of(b: LoopBuilder, access: Access, lanes: int) -> TwoRuns | None:
        if lanes == 1 or b.target.is_simt or sizes.linear_in(access.offset, LANE):
            return None
        access = access.substitute({}, b.ranges.between(LANE, 0, lanes - 1))
        calls = [
            atom
            for size in (access.offset, *access.where)
            for atom in sizes.atoms(size)
            if isinstance(atom, Call) and LANE in atom.names
        ]
        if not calls or not all(_has_long_runs(b, call, lanes) for call in calls):
            return None

        def fixed(size: Size, at: int) -> Size:
            """With the quotients of one lane."""
            return sizes.map_atoms(
                size,
                lambda x: sizes.substitute(sizes.symbol(x), {LANE: at} if x in calls else {}),
            )

        def run_start(call: Call, at: int, later: int) -> Size:
            """The lane at which the run of one lane starts, or so many runs later."""
            quotient = fixed(sizes.symbol(call), at) + later
            return quotient * sizes.maximum(call.right, 1) - (call.left - lane)

        line = sizes.linear_in(fixed(access.offset, 0), LANE)
        if line is None or line[0] != 1 or b.varies(line[1]):
            return None
        calls = sorted(set(calls))
        cut = b.let("cut", functools.reduce(sizes.minimum, (run_start(x, 0, 1) for x in calls)), 1)
        resumes = functools.reduce(sizes.maximum, (run_start(x, lanes - 1, 0) for x in calls))
        first, second = (
            Access(fixed(access.offset, at), (*(fixed(c, at) for c in access.where), own))
            for at, own in ((0, cut - 1 - lane), (lanes - 1, lane - cut))
        )
        is_sure = len(calls) == 1 and isinstance(calls[0].right, int)
        return TwoRuns(first, second, cut, 0 if is_sure else cut - resumes)


def _has_long_runs(b: LoopBuilder, call: Call, lanes: int) -> bool:
    start = call.left - lane
    is_quotient = call.function == "floordiv" and not b.varies(start, call.right)
    return is_quotient and not sizes.at_most(call.right, lanes - 1)
