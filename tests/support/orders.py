"""The fixed orders of summation, in NumPy and with every rounding."""

import numpy as np

from tensmith_dialect.ops.arithmetic import fma


def _reduce_block(block, join):
    lanes = np.full((*block.shape[:-1], 32), join.identity, block.dtype)
    for start in range(0, block.shape[-1], 32):
        step = block[..., start : start + 32]
        lanes[..., : step.shape[-1]] = join(lanes[..., : step.shape[-1]], step)
    for half in (16, 8, 4, 2, 1):
        lanes = join(lanes[..., :half], lanes[..., half:])
    return lanes[..., 0]


def reduce_in_order(x, axes, join=np.add, block=4096):
    """Blocks of the row-major elements as 32 chains and a tree, and then the blocks pairwise."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = int(np.prod([x.shape[axis] for axis in axes]))
    rows = x.transpose(*kept, *axes).reshape([*(x.shape[axis] for axis in kept), length])
    parts = [_reduce_block(rows[..., at : at + block], join) for at in range(0, length or 1, block)]
    while len(parts) > 1:
        paired = list(map(join, parts[::2], parts[1::2]))
        parts = paired + parts[2 * len(paired) :]
    return np.asarray(parts[0])


def scan_in_order(x, join=np.add, exclusive=False, block=4096):
    """Along the last axis: the earlier blocks, a chain of the block's earlier tiles, and Sklansky's
    network in the tile of 32."""
    y, nothing = np.empty_like(x), np.full((*x.shape[:-1], 1), join.identity, x.dtype)
    for start in range(0, x.shape[-1], block):
        blocks, tiles = reduce_in_order(x[..., :start], [x.ndim - 1], join, block), nothing
        for first in range(start, min(start + block, x.shape[-1]), 32):
            where = np.s_[..., first : min(first + 32, start + block)]
            tile = x[where].copy()
            for d in (1, 2, 4, 8, 16):
                upper = np.flatnonzero(np.arange(tile.shape[-1]) & d)
                tile[..., upper] = join(tile[..., upper // d * d - 1], tile[..., upper])
            inside = np.concatenate([nothing, tile[..., :-1]], -1) if exclusive else tile
            y[where] = join(blocks[..., None], join(tiles, inside))
            tiles = join(tiles, tile[..., -1:])
    return y


def matmul_in_order(a, b, block=256):
    """A chain of FMAs in each block of k, and the blocks in order. A vector b makes a reduction."""
    if b.ndim == 1:
        return reduce_in_order(a * b, [a.ndim - 1])
    shape = np.matmul(a, b).shape
    a = np.atleast_2d(a)
    total = zeros = np.zeros_like(np.matmul(a, b))
    for start in range(0, a.shape[-1], block):
        chain = zeros
        for k in range(start, min(start + block, a.shape[-1])):
            chain = fma(a[..., k : k + 1], b[..., k : k + 1, :], chain).astype(a.dtype)
        total = total + chain if start else chain
    return total.reshape(shape)
