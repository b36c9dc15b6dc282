"""Which values are computed again wherever they are needed, because they are too large to store.

The distances between N points are N * N numbers that come from 3 N, and a sum over them leaves N.
Storing them would make memory quadratic, and reading them back takes about as long as computing
them. So such a value runs inside each reduction that needs it, even if it is a reduction itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from tensmith.analysis.index_maps import IndexedValue
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.sizes import Size

from .analysis import ALWAYS_STORED, stays
from .group import Group

# A value of under this many times its sources leaves memory much as it is.
_GROWTH = 4
# How often one kernel may compute the same element, as for the three components of a force.
_MAX_REPEATS = 8
_LARGE = 1 << 32
_STORED_FORMS = ("contraction", "routine")


@lru_cache(maxsize=1024)
def _outgrows(count: Size, others: frozenset[Size]) -> bool:
    """Whether it comes to many times each of the others, as its own sizes grow and no others do."""
    values = dict.fromkeys(sizes.names_of(others), 1) | dict.fromkeys(sizes.names(count), _LARGE)
    own = sizes.evaluate(count, values)
    return all(own >= _GROWTH * sizes.evaluate(other, values) for other in others)


def outsized_values(ops: Sequence[Op], cached_bytes: int) -> set[Value]:
    """Those that outgrow the cache, and every stored tensor that they can be computed from."""
    sources: dict[Value, frozenset[Size]] = {}  # the numbers of elements in those tensors
    for op in ops:
        form = definition_of(op.name).form
        if stays(op) or op.name in (*ALWAYS_STORED, "graph.scan") or form in _STORED_FORMS:
            continue
        if form == "gather" and sources.keys().isdisjoint(op.operands):
            continue  # rows looked up in a table grow with their indices, and no faster
        counts = frozenset(n for x in op.operands for n in sources.get(x, [x.tensor.count]))
        if _outgrows(op.result.tensor.count, counts):
            sources[op.result] = counts
    # The totals of a split reduction's blocks are stored so that threads can share them.
    totals = {op.operands[0] for op in ops if op.name == "graph.reduce" and op["block"] == 1}
    return {x for x in sources.keys() - totals if sizes.limit(x.tensor.bytes) > cached_bytes}


def recomputes(group: Group, element: IndexedValue, loops: frozenset[str]) -> bool:
    """Whether a kernel that asks for an outsized element in these loops would gain by computing it:
    it reduces the value to something far smaller, and needs each element only a few times."""
    if not group.reduced or group.has_scan or group.inner:
        return False
    if group.contraction:  # each column of a product needs all of a row
        if group.contraction.name != "graph.matmul":
            return False
        loops |= group.axes_in(group.root.index)
    repeats = sizes.product(group.extents[axis] for axis in loops - group.axes_in(element.index))
    count, kept = element.value.tensor.count, group.root.value.tensor.count
    return sizes.at_most(repeats, _MAX_REPEATS) and _outgrows(count, frozenset([kept]))
