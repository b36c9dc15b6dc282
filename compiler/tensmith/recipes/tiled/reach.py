"""Whether the masks admit anything in a rectangle, from their conditions alone."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import or_

from tensmith.analysis.masks import support_of
from tensmith.analysis.tiles import TiledProducts
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1

Ends = tuple[Size, Size]  # the first index and the last


def may_admit(origin: Point, products: TiledProducts, m: Ends, k: Ends) -> Var:
    """A linear condition that fails at all four corners fails everywhere between them."""
    b = origin.frame.b
    supports = [support_of(products.kernel, mask, "$m", "$k") for mask in products.masks]
    if not supports or any(support.says_nothing for support in supports):
        return b.constant(1, I1)
    first, *others = (origin.at(m=i, k=j).names for i, j in ((0, 0), (1, 0), (0, 1)))

    def greatest(condition: Size) -> Size:
        value = sizes.substitute(condition, first)
        slopes = [sizes.evaluate(sizes.substitute(condition, at) - value, {}) for at in others]
        return value + sum(x * ends[x > 0] for x, ends in zip(slopes, (m, k), strict=True))

    def reasons() -> Iterator[Var]:
        for support in supports:
            yield from (b.holds(*map(greatest, each)) for each in support.alternatives)
            yield ~b.holds(*(-greatest(-condition) for condition in support.provided))

    return reduce(or_, reasons())
