"""Products whose left operands are too large to store, and exist a tile at a time.

Attention's backward is the case in point. Over queries m and keys k, with a batch g:

    s = sum over d of q[m, d] key[k, d]        p  = exp(s - peak[m]) / total[m]
    t = sum over d of dy[m, d] v[k, d]         ds = p (t - centre[m])

    dv[k, n] = sum over m of p dy[m, n]        dk[k, n] = sum over m of ds q[m, n]
    dq[m, n] = sum over k of ds key[k, n]

Nothing here knows those formulas. There are inner products, which give a matrix over (m, k), and
outer ones, which sum a pointwise function of such matrices over m or over k.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensmith.targets.dot_instructions import needs_register_tile
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value

if TYPE_CHECKING:
    from .kernel import Kernel, Values

# A tile's side is a block of the outer sums, so it has to suit a cache and whole register tiles.
_SIDES = (64, 128, 192, 256)


@dataclass(frozen=True)
class Inner:
    op: Op
    depth: str
    by_row: Value  # the factor that does not vary along k
    by_column: Value


@dataclass(frozen=True)
class Outer:
    op: Op
    write: Op
    summed: str  # "m" or "k"
    columns: str
    mask: Value | None  # the left operand is 0 where this is false

    @property
    def kept(self) -> str:
        return "m" if self.summed == "k" else "k"

    @property
    def left(self) -> Value:
        return self.op.operands[0]

    @property
    def right(self) -> Value:
        return self.op.operands[1]


@dataclass(frozen=True)
class TiledProducts:
    kernel: Kernel  # with the axes g, m and k, and one for each product's `depth` or `columns`
    inners: Sequence[Inner]
    outers: Sequence[Outer]

    @staticmethod
    def of(kernel: Kernel, turned: bool = False) -> TiledProducts:
        """The first outer product sums over k, or if they are `turned` over m."""
        products = tiled_products(kernel, turned)
        assert products is not None
        return products

    @property
    def block(self) -> int:
        block: int = self.outers[0].op["block"]
        return block

    @property
    def lefts(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(outer.left for outer in self.outers))

    @property
    def masks(self) -> tuple[Value, ...]:
        """Where none of them holds, all the left operands are 0. None, if that is nowhere known."""
        masks = dict.fromkeys(outer.mask for outer in self.outers)
        return () if None in masks else tuple(filter(None, masks))

    def lies_along(self, axis: str) -> int:
        """How many of the matrices that are read for a tile are contiguous along m, or along k."""
        kernel = self.kernel
        reads = (op for op in kernel.reads(self.lefts) if kernel.depends[op] >= {"$m", "$k"})
        return sum(kernel.stride(op, f"${axis}") == 1 for op in reads)


def tiled_products(kernel: Kernel, turned: bool = False) -> TiledProducts | None:
    outers = [op for op in kernel.sums if op.attributes.get("in_tiles")]
    inners = [op for op in kernel.sums if op not in outers]
    if not (outers and inners and _are_plain(kernel, outers)):
        return None
    writes = {op: write for write in kernel.writes for op in _sums_in(kernel, write.operands[0])}
    factors = (*(x for op in inners for x in op.operands), *(op.operands[1] for op in outers))
    if (
        writes.keys() != {*outers}
        or not len(outers) == len(kernel.writes) == len({*writes.values()})
        or _sums_in(kernel, factors)
        or not _sums_in(kernel, tuple(op.operands[0] for op in outers)).issubset(inners)
    ):
        return None
    summed = [*dict.fromkeys(kernel.over[op][0] for op in outers)]
    plane = frozenset(summed).union(*(kernel.axes_of(op.operands[0]) for op in outers))
    k, m = summed[:1], summed[1:] or _rows(kernel, plane, inners, outers)
    m, k = (k, m) if turned else (m, k)
    groups = {"m": m, "k": k, **{f"d{at}": [*kernel.over[op]] for at, op in enumerate(inners)}}
    found = []
    for at, op in enumerate(outers):
        written, is_across = _written(kernel, writes[op]), [*kernel.over[op]] == k
        if plane.intersection(written) != plane.difference(kernel.over[op]):
            return None
        if not kernel.axes_of(op.operands[1]).isdisjoint(m if is_across else k):
            return None
        columns = f"n{at or ''}"
        groups[columns] = [axis for axis in written if axis not in plane]
        found.append(Outer(op, writes[op], "mk"[is_across], columns, _mask(kernel, op.operands[0])))
    taken = [axis for axes in groups.values() for axis in axes]
    batch = [axis for axis in kernel.extents if axis not in taken]
    pairs = [_factors(kernel, op, m, k) for op in inners]
    if (
        len(summed) > 2
        or len({*taken}) < len(taken)
        or any(axis not in plane and kernel.extents[axis] != 1 for axis in batch)
        or not all(pairs)
    ):
        return None
    scores = [Inner(op, f"d{at}", *pairs[at]) for at, op in enumerate(inners)]
    return TiledProducts(kernel.regroup(g=batch, **groups), scores, found)


def _are_plain(kernel: Kernel, outers: Sequence[Op]) -> bool:
    first = outers[0]
    return (
        not (kernel.has_stores or kernel.has_control_flow or kernel.routine)
        and not any(map(kernel.positions_in, kernel.writes))
        and first.result.tensor.element.is_float
        and all((x.name, x.result.type) == (first.name, first.result.type) for x in kernel.sums)
        and all(len(kernel.over[x]) == 1 and x["block"] == first["block"] for x in outers)
        and not any(needs_register_tile(x["instruction"]) for x in outers)
        and first["block"] in _SIDES
    )


def _sums_in(kernel: Kernel, values: Values) -> set[Op]:
    used = kernel.used_by(values)
    return {op for op in kernel.sums if op.result in used}


def _written(kernel: Kernel, write: Op) -> list[str]:
    names = (name for at in write["at"] for name in sorted(sizes.names(at)))
    return [name for name in dict.fromkeys(names) if name in kernel.extents]


def _factors(kernel: Kernel, op: Op, m: Sequence[str], k: Sequence[str]) -> tuple[Value, ...]:
    """In the order of `Inner`, or none if it is no matrix product over these axes."""
    for x, y in (op.operands, op.operands[::-1]):
        if kernel.axes_of(x).isdisjoint(k) and kernel.axes_of(y).isdisjoint(m):
            return x, y
    return ()


def _rows(
    kernel: Kernel, plane: frozenset[str], inners: Sequence[Op], outers: Sequence[Op]
) -> list[str]:
    """The longest axis that can be the tiles' other side. Heads that share keys could be too."""
    k, shared = kernel.over[outers[0]], {x for op in outers for x in kernel.axes_of(op.operands[1])}
    axes = (axis for axis in reversed([*kernel.extents]) if axis in plane - shared - {*k})
    fitting = [axis for axis in axes if all(_factors(kernel, op, [axis], k) for op in inners)]
    return sorted(fitting, key=lambda axis: -sizes.limit(kernel.extents[axis]))[:1]


def _mask(kernel: Kernel, left: Value) -> Value | None:
    while left.op and left.op.name == "graph.cast":
        left = left.op.operands[0]
    if left.op is None or left.op.name != "graph.select":
        return None
    mask, _, fill = left.op.operands
    is_zero = fill.op and fill.op.name == "graph.constant" and not any(fill.op["value"].data)
    return mask if is_zero and not _sums_in(kernel, mask) else None
