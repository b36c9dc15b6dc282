"""A reduction with few results has no rows to share among threads, but it has blocks.

The fixed order reduces each block and then the blocks pairwise. Two reductions in a row spell out
just that, so the bits stay the same: the second has blocks of one element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from tensmith.graph.layout.reach import downstream
from tensmith.options import Options
from tensmith.passes.discardable import ALGORITHM, rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ops.reductions.reduction import PRIMITIVE_KINDS, identity, reduced_axes
from tensmith_dialect.sizes import Size
from tensmith_dialect.views import reshaped, with_shape

# The last block is padded to its full length, however short the tensor turns out to be.
MAX_PADDED_BLOCK = 65536
# A task takes two cache lines of a matrix's columns at least. Very few are better taken as rows.
_STRIP, _FEWEST_COLUMNS = 32, 8
# Where there are several strips, threads gain too little to pad more than this share.
_PADDED_SHARE = 8
# The items of a batch whose size only the call gives.
_BATCH = 16


@define_pass("split-reductions")
def split_reductions(module: Module, options: Options, *, min_length: int = 65536) -> Module:
    """Splits a long reduction with few results in two, so that threads share its blocks."""
    if options.target.multiprocessors:  # `split-rows` does, by the sizes of each call
        return module

    target, images = options.target, cache(lambda: downstream(module.entry, ()))

    def split(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if op["kind"] not in PRIMITIVE_KINDS or op["block"] == 1:
            return None
        (x,), result, block = operands, op.result.tensor, op["block"]
        axes = reduced_axes(op.attributes, x.tensor.rank)
        length, rows = sizes.product(x.tensor.shape[axis] for axis in axes), result.count
        if isinstance(length, int):
            is_long = length >= max(min_length, block + 1)
        else:  # a row of unknown length is usually short, unless it is the whole tensor
            is_long = len(axes) == x.tensor.rank and block <= MAX_PADDED_BLOCK
        in_strips = _has_few_strips(op, length, images, target, min_length)
        if not (
            in_strips or (is_long and isinstance(rows, int) and 0 < rows < target.parallel_tasks)
        ):
            return None
        kept = [axis for axis in range(x.tensor.rank) if axis not in axes]
        order, at = ([*axes, *kept], 0) if in_strips else ([*kept, *axes], 1)
        x = b.graph("transpose", x, perm=order)
        x = reshaped(b, x, 0, len(axes), length) if in_strips else with_shape(b, x, [rows, length])
        blocks = sizes.ceildiv(length, block)
        fill = identity(op["kind"], result.element)
        x = b.graph("pad", x, fill, axes=[at], pads=[0, blocks * block - length])
        x = reshaped(b, x, at, at + 1, blocks, block)
        x = b.graph("reduce", x, kind=op["kind"], axes=[at + 1], keepdims=False, block=block)
        x = b.graph("reduce", x, kind=op["kind"], axes=[at], block=1)
        return b.graph("reshape", x, shape=result.shape)

    return rewrite_generated(module, split, lambda op: op.name == "graph.reduce")


def _has_few_strips(
    op: Op, length: Size, images: Callable[[], set[Value]], target: Target, min_length: int
) -> bool:
    """Whether it sums long columns, as a batch norm does, and too few to occupy the threads."""
    (x,), columns, block = op.operands, op.result.tensor.count, op["block"]
    if ALGORITHM in op.attributes or block > MAX_PADDED_BLOCK:  # a pool skips its padding
        return False
    if (
        not isinstance(columns, int)
        or not _FEWEST_COLUMNS <= columns < _STRIP * target.parallel_tasks
    ):
        return False
    usual = length if isinstance(length, int) else _BATCH * sizes.smallest(length)
    if usual < 2 * block or columns * usual < min_length or x.tensor.rank == MAX_RANK:
        return False
    if columns > _STRIP and -usual % block * _PADDED_SHARE > usual:
        return False
    last = 1 if x.tensor.rank > 2 and x in images() else x.tensor.rank - 1
    return (
        last not in reduced_axes(op.attributes, x.tensor.rank) and x.tensor.shape[last] == columns
    )
