"""The derivative of a matrix product."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith_dialect import sizes
from tensmith_dialect.backward import Backward, Share, conjugate, swapped, unbroadcast
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape
from tensmith_dialect.views import OpBuilder, reshaped, with_shape


def of_matmul(d: Backward, x: Value, y: Value) -> Sequence[Share]:
    b, g = d.b, d.cotangent
    left, right = conjugate(b, x), conjugate(b, y)
    if y.tensor.rank == 1:
        right, g = (b.graph("unsqueeze", each, axes=[-1]) for each in (right, g))
    if x.tensor.rank == 1:
        left, g = (b.graph("unsqueeze", each, axes=[-2]) for each in (left, g))
    tall, wide = left.tensor.shape, right.tensor.shape

    def turned(factor: Value, lines: Shape) -> Value:
        """Its rows or its columns are those of the cotangent."""
        spared = d.spared(factor, lambda z: unbroadcast(b, with_shape(b, z, g.tensor.shape), lines))
        return swapped(b, spared)

    rows, columns = (*tall[:-1], 1), (*wide[:-2], 1, wide[-1])
    return (
        lambda: with_shape(b, _product(b, g, turned(right, columns), tall), x.tensor.shape),
        lambda: with_shape(b, _product(b, turned(left, rows), g, wide), y.tensor.shape),
    )


def _product(b: OpBuilder, x: Value, y: Value, shape: Shape) -> Value:
    """x times y, summed over the batch axes that `shape` lacks. Those join the depth, so a layer's
    weights get one long product, and not one for each item of the batch."""
    rank = max(x.tensor.rank, y.tensor.rank)
    own = (1,) * (rank - len(shape)) + shape
    wide, tall = ((1,) * (rank - each.tensor.rank) + each.tensor.shape for each in (x, y))
    joined = [axis for axis in range(rank - 2) if own[axis] == 1 != wide[axis]]
    if joined:
        kept = [axis for axis in range(rank - 2) if axis not in joined]
        depth, at = sizes.product(wide[axis] for axis in (*joined, -1)), len(kept)
        x = b.graph("transpose", with_shape(b, x, wide), perm=[*kept, rank - 2, *joined, rank - 1])
        y = b.graph("transpose", with_shape(b, y, tall), perm=[*kept, *joined, rank - 2, rank - 1])
        x, y = reshaped(b, x, at + 1, rank, depth), reshaped(b, y, at, rank - 1, depth)
    return b.graph("mul" if x.tensor.shape[-1] == 1 else "matmul", x, y)
