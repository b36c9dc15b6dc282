"""Broadcasting of sizes that are 1 only at run time. In the graph dialect only a literal 1 does."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence

from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.views import iota, reshaped

from .contents import Contents


def aligned(g: Contents, operands: Sequence[Value], trailing: int = 0) -> list[Value]:
    """The operands, such that their axes before the `trailing` ones broadcast as NumPy's do. Sizes
    that differ in spelling alone are left to the op, which requires them to be equal."""
    values = list(operands)
    for axis in range(-max(x.tensor.rank for x in values), -trailing):
        along = {at: x.tensor.shape[axis] for at, x in enumerate(values) if x.tensor.rank >= -axis}
        lengths = [*dict.fromkeys(size for size in along.values() if size != 1)]
        if len(lengths) < 2:
            continue
        gaps = (a - b for a, b in itertools.pairwise(lengths))
        if g.is_late(*lengths) and (g.is_wary or any(g.has_failed(gap, bool) for gap in gaps)):
            whole = _common(g, lengths)
            for at in (at for at, size in along.items() if size not in (1, whole)):
                values[at] = _stretched(g, values[at], axis, whole)
            continue
        ones = [size for size in lengths if _is_one(g, size, lengths)]
        for at in (at for at, size in along.items() if size in ones):
            place = values[at].tensor.rank + axis
            values[at] = reshaped(g, values[at], place, place + 1, 1)
    return values


def _is_at_most_one(size: Size) -> bool:
    return bool(Condition(1, "ge", size, "").decide())


def _is_one(g: Contents, size: Size, lengths: Collection[Size]) -> bool:
    """A plain name is not asked about: the variant fixes it, which all its tensors gain from."""
    if _is_at_most_one(size) and not all(map(_is_at_most_one, lengths)):
        return g.at_least(size, 1, True)
    numbers = {each: sizes.substitute(each, g.example) for each in lengths}
    if numbers[size] != 1 or {*numbers.values()} == {1} or str(size) in g.example:
        return False
    return g.equal(size, 1)


def _common(g: Contents, lengths: Sequence[Size]) -> Size:
    def unless_one(a: Size, b: Size) -> Size:
        is_one = sizes.minimum(a, 1) - sizes.minimum(sizes.maximum(a - 1, 0), 1)
        return a + (b - a) * is_one

    fixed = next((size for size in lengths if isinstance(size, int)), None)
    return g.counted(g.size(functools.reduce(unless_one, lengths))) if fixed is None else fixed


def _stretched(g: Contents, x: Value, axis: int, whole: Size) -> Value:
    size = x.tensor.shape[axis]
    g.require(Condition((size - 1) * (size - whole), "eq", 0, f"{size} is neither 1 nor {whole}"))
    return g.graph("gather", x, g.graph("min", iota(g, (whole,), 0), g.size(size - 1)), axis=axis)
