"""Reductions. A region that is no sum, product or extreme runs as a loop in a kernel."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.kernels import Kernel
from tensmith.frontend.mlir.nodes import Node, Region
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.reductions.reduction import JOINS, identity
from tensmith_dialect.sizes import Shape

from .elementwise import converted
from .regions import is_elementwise, join_of, spellings
from .shapes import is_iota

KINDS = {join: kind for kind, join in JOINS.items()}
# How JAX finds the first extreme a and its index i, given another b at j. A NaN wins.
_FIRST_EXTREME = re.compile(
    r"select\((?P<wins>or\((?P<kind>GT|LT)\(a,b\),NE\(a,a\)\)),a,b\) "
    r"select\(or\((?P=wins),and\(EQ\(a,b\),LT\(i,j\)\)\),i,j\)"
)


def promoted(g: Broadcasting, region: Region, operands: Sequence[Value]) -> list[Value]:
    """A region may take wider types than its op's operands have."""
    pairs = zip(operands, region.arguments, strict=False)
    return [converted(g, x, argument.type.dtype) for x, argument in pairs]


def with_start(g: Broadcasting, y: Value, join: str, start: Value) -> Value:
    is_neutral = g.number_in(start) == identity(KINDS[join], y.tensor.element)
    return y if is_neutral else g.graph(join, start, y)


def reduced(
    t: Translator, region: Region, xs: Sequence[Value], starts: Sequence[Value], axes: Sequence[int]
) -> list[Value]:
    g = t.g
    if join := join_of(region):
        return [with_start(g, g.reduced(xs[0], KINDS[join], axes), join, starts[0])]
    if found := _first_extreme(t, region, xs, starts, axes):
        return found
    k, shape = Kernel(t), xs[0].tensor.shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    place = k.axes([shape[axis] for axis in kept])

    def step(inner: Shape, *totals: Value) -> list[Value]:
        index = dict(zip([*kept, *axes], [*place, *inner], strict=True))
        at = [index[axis] for axis in range(len(shape))]
        return k.run(region, *totals, *(k.read(g.fitted(x, shape), at) for x in xs))

    totals = k.folded([shape[axis] for axis in axes], [k.read(x, ()) for x in starts], step)
    return k.written(totals, [place] * len(totals))


def _first_extreme(
    t: Translator,
    region: Region,
    xs: Sequence[Value],
    starts: Sequence[Value],
    axes: Sequence[int],
) -> list[Value] | None:
    g = t.g
    if len(xs) != 2 or len(axes) != 1 or not is_iota(g, xs[1], axes[0]):
        return None
    spelled = spellings(t, region, dict(zip(region.arguments, "aibj", strict=True)))
    if not (
        found := _FIRST_EXTREME.fullmatch(" ".join(spelled.get(x, "") for x in region.results))
    ):
        return None
    x, kind = xs[0], "max" if found["kind"] == "GT" else "min"
    is_neutral = [*map(g.number_in, starts)] == [identity(kind, x.tensor.element), 0]
    if (
        not is_neutral
        or x.tensor.element.is_complex
        or not g.at_least(x.tensor.shape[axes[0]], 1, True)
    ):
        return None
    return [g.reduced(x, kind, axes), g.to(g.reduced(x, f"arg{kind}", axes), xs[1].tensor.element)]


@importer("stablehlo.reduce")
def _reduce(t: Translator, n: Node, *operands: Value) -> list[Value]:
    (region,), count = n.regions, len(n.results)
    xs, starts = (promoted(t.g, region, x) for x in (operands[:count], operands[count:]))
    return reduced(t, region, xs, starts, sorted(n.ints("dimensions")))


@importer("stablehlo.map")
def _map(t: Translator, n: Node, *operands: Value) -> list[Value]:
    (region,), shape = n.regions, operands[0].tensor.shape
    if is_elementwise(region):
        return [t.g.spread(y, shape) for y in t.lifted(region, *operands)]
    place = (k := Kernel(t)).axes(shape)
    return k.written(
        k.run(region, *(k.read(t.g.fitted(x, shape), place) for x in operands)), [place]
    )
