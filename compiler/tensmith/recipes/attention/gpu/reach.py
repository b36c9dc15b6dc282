"""Which keys a mask admits for a block of queries, from its conditions alone."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.analysis.masks import admitted_range, support_of
from tensmith.kernel.fixed_order import Reduction
from tensmith.kernel.gpu.threads import across_cluster, clamped, in_lock_step
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var
from tensmith.recipes.attention.online import Attention
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64


@dataclass(frozen=True)
class Reach:
    """No query sees a key outside [start, end), and each sees all in [sure_start, sure_end)."""

    start: Size
    end: Size
    sure_start: Size
    sure_end: Size

    @staticmethod
    def of(origin: Point, attention: Attention, top: Size, rows: int, member: Size) -> Reach:
        """Every cluster works it out for all the block's rows, so all get the same. Without
        subgroups every thread does, since the result decides how many barriers are passed."""
        b, kernel = origin.frame.b, origin.frame.kernel
        length = kernel.extents["$k"]
        if attention.mask is None:
            return Reach(0, length, 0, length)
        support = support_of(kernel, attention.mask, "$k")
        if support.says_nothing:
            return Reach(0, length, 0, 0)
        nothing, everything = [b.index(length), b.index(0)], [b.index(0), b.index(length)]
        joins = [Reduction(b, kind, I64) for kind in ("min", "max", "max", "min")]
        bounds, width = [*nothing, *everything], in_lock_step(b.target)
        for step in b.range(-(-rows // width), carry=bounds, hint="rows"):
            own = top + sizes.minimum(step * width + member % width, rows - 1)
            row = origin.at(m=clamped(b, "row", own, kernel.extents["$m"]))
            runs = [_admitted(row, conditions) for conditions in support.alternatives]
            ends = (row.at(k=k).names for k in (0, length - 1))
            provided = (sizes.substitute(size, at) for at in ends for size in support.provided)
            is_known, seen = b.holds(*provided), nothing
            for start, end in runs:
                both = zip(joins, seen, (start, end), strict=False)
                seen = [b.select(start < end, x.join(old, new), old) for x, old, new in both]
            sure = runs[0] if runs and support.exact else nothing
            found = zip((*seen, *sure), (*everything, *nothing), strict=True)
            news = (b.select(is_known, known, unknown) for known, unknown in found)
            bounds[:] = [x.join(old, new) for x, old, new in zip(joins, bounds, news, strict=True)]
        pairs = zip(joins, bounds, strict=True)
        totals = (across_cluster(x, bound, member) if width > 1 else bound for x, bound in pairs)
        return Reach(*(b.let("key", total, 0, length) for total in totals))


def _admitted(row: Point, conditions: Shape) -> list[Var]:
    b, length = row.frame.b, row.frame.kernel.extents["$k"]
    start, end, steady = admitted_range(conditions, row.at(k=0).names, row.at(k=1).names, length)
    last = b.select(b.holds(*steady), b.index(sizes.maximum(end, 0)), 0)
    return [b.index(sizes.minimum(start, length)), last]
