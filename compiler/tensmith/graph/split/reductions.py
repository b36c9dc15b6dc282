"""A reduction with few results has no rows to share among threads, but it has blocks.

The fixed order reduces each block and then the blocks pairwise. Two reductions in a row spell out
just that, so the bits stay the same: the second has blocks of one element.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.discardable import rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops.reductions.reduction import PRIMITIVE_KINDS, identity, reduced_axes

# The last block is padded to its full length, however short the tensor turns out to be.
_MAX_PADDED_BLOCK = 65536


@define_pass("split-reductions")
def split_reductions(module: Module, options: Options, *, min_length: int = 65536) -> Module:
    """Splits a long reduction with few results in two, so that threads share its blocks."""

    def split(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if op.name != "graph.reduce" or op["kind"] not in PRIMITIVE_KINDS or op["block"] == 1:
            return None
        (x,), result, block = operands, op.result.tensor, op["block"]
        axes = reduced_axes(op.attributes, x.tensor.rank)
        length, rows = sizes.product(x.tensor.shape[axis] for axis in axes), result.count
        if isinstance(length, int):
            is_long = length >= max(min_length, block + 1)
        else:  # a row of unknown length is usually short, unless it is the whole tensor
            is_long = len(axes) == x.tensor.rank and block <= _MAX_PADDED_BLOCK
        if not is_long or not isinstance(rows, int) or not 0 < rows < options.target.parallel_tasks:
            return None
        kept = [axis for axis in range(x.tensor.rank) if axis not in axes]
        x = b.graph("reshape", b.graph("transpose", x, perm=[*kept, *axes]), shape=[rows, length])
        blocks = sizes.ceildiv(length, block)
        fill = identity(op["kind"], result.element)
        x = b.graph("pad", x, fill, axes=[1], pads=[0, blocks * block - length])
        x = b.graph("reshape", x, shape=[rows, blocks, block])
        x = b.graph("reduce", x, kind=op["kind"], axes=[2], keepdims=False, block=block)
        x = b.graph("reduce", x, kind=op["kind"], axes=[1], block=1)
        return b.graph("reshape", x, shape=result.shape)

    return rewrite_generated(module, split)
