"""How far into a block of keys a mask reaches, from its conditions and without evaluating it."""

from __future__ import annotations

from tensmith.analysis.masks import Support, admitted_range
from tensmith.kernel.cpu.sweep import Span
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.types import I64


def reach(origin: Point, support: Support, rows: Span, keys: Span, run: int) -> Var:
    """The number of runs of keys after which the mask admits nothing, in any of the rows."""
    b = origin.frame.b
    furthest = [b.constant(0, I64)]
    for row in b.range(rows.count, carry=furthest, hint="row"):
        here = origin.at(**{rows.axis: rows.start + row})
        first, second, last = (
            here.at(**{keys.axis: keys.start + k}).names for k in (0, 1, keys.count - 1)
        )
        end = b.constant(0, I64)
        for conditions in support.alternatives:
            start, stop, steady = admitted_range(conditions, first, second, keys.count)
            further = b.apply("max", end, b.index(stop))
            end = b.select(b.holds(*steady, stop - 1 - start), further, end)
        provided = (sizes.substitute(x, at) for x in support.provided for at in (first, last))
        unwrapped = b.holds(*provided)
        furthest[0] = b.apply("max", furthest[0], b.select(unwrapped, end, b.index(keys.count)))
    return (furthest[0] + (run - 1)) / run
