"""A scan of few rows has no rows to share among threads, but it has blocks.

The fixed order joins the reduction of all earlier blocks to a scan inside the block. Three launches
spell out just that, so the bits stay the same: the blocks' totals, a scan of those in blocks of one
element, and the scans inside the blocks.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.discardable import rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ops.reductions.reduction import JOINS
from tensmith_dialect.sizes import Size
from tensmith_dialect.views import flipped, resized, with_shape

# A row is a task. Rows that lie side by side share one, about 32 to each.
_SIDE_BY_SIDE = 32
# A row of unknown length is usually short, unless there are as few as this.
_FEW_OF_UNKNOWN_LENGTH = 16


@define_pass("split-scans")
def split_scans(module: Module, options: Options, *, min_length: int = 65536) -> Module:
    """Splits a long scan of few rows in three, so that threads share its blocks."""
    if options.target.multiprocessors:  # `split-rows` does, by the sizes of each call
        return module

    def split(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if op["restart"] or op["block"] == 1:
            return None
        shape, axis = op.result.tensor.shape, op["axis"] % op.result.tensor.rank
        before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
        teams = sizes.product(before) * sizes.ceildiv(sizes.product(after), _SIDE_BY_SIDE)
        if isinstance(length, int):
            few = options.target.parallel_tasks * (length >= max(min_length, op["block"] + 1))
        else:
            few = _FEW_OF_UNKNOWN_LENGTH
        if not isinstance(teams, int) or not 0 < teams < few:
            return None
        (x,) = operands
        earlier = _earlier_blocks(b, op, x, axis)
        inside = b.graph("scan", x, **op.meaning | {"restart": True})
        return b.graph(JOINS[op["kind"]], earlier, inside)

    return rewrite_generated(module, split, lambda op: op.name == "graph.scan")


def _earlier_blocks(b: Builder, scan: Op, x: Value, axis: int) -> Value:
    """For each element, the reduction of the blocks before its own."""
    shape, kind, block = x.tensor.shape, scan["kind"], scan["block"]
    if len(shape) == MAX_RANK:  # the blocks need an axis
        joined = sizes.product(shape[:axis]), shape[axis], sizes.product(shape[axis + 1 :])
        return with_shape(b, _earlier_blocks(b, scan, with_shape(b, x, joined), 1), shape)
    length, full = shape[axis], shape[axis] // block

    def along(*extents: Size) -> list[Size]:
        return [*shape[:axis], *extents, *shape[axis + 1 :]]

    def in_order(x: Value) -> Value:
        return flipped(b, x, axis) if scan["reverse"] else x

    whole = resized(b, in_order(x), axis, full * block)
    blocks = b.graph("reshape", whole, shape=along(full, block))
    totals = b.graph("reduce", blocks, kind=kind, axes=[axis + 1], block=block)
    # No block follows the partial one, so what stands for its total is never joined.
    totals = resized(b, totals, axis, full + 1)
    y = b.graph("scan", totals, kind=kind, axis=axis, exclusive=True, block=1)
    y = b.graph("broadcast", y, shape=along(full + 1, block))
    y = b.graph("reshape", y, shape=along((full + 1) * block))
    return in_order(resized(b, y, axis, length))
