"""Trades a 3x3 convolution's 9 products for each output against 4, or 2.25 with 4x4 tiles.

    conv(x, g)   becomes   winograd(pad(x), G g G^T)

The filters' transform is ordinary graph ops, so it runs once if they are constant. The padding and
the bias are ops of their own too, which fusion puts back into the kernel.
"""

from __future__ import annotations

import numpy as np

from tensmith.targets.matrix_instructions import matrix_instruction
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.convolution import Window
from tensmith_dialect.ops.layers.winograd import Transforms
from tensmith_dialect.types import F32
from tensmith_dialect.views import per_channel

from .licensed import Declined, Graph, Match, Rebuilder, define_rewrite

_SETTING = "winograd"
# With fewer tiles than this, the products wait for the transformed filters to come from memory.
_TILES_PER_FILTER_LOAD = 12
# With fewer channels or filters the transforms take most of the time, and those of the larger
# tile are no cheaper for each output.
_MIN_CHANNELS_OF_LARGE_TILE = 16
# What a symbolic size counts as. It decides bits, so it stays whatever schedules assume.
_TYPICAL_SIZE = 128


def _tile_for(conv: Op) -> int:
    """A function of the shapes alone, and not of the batch: it decides the result's bits."""
    filters, channels, height, width = (
        sizes.evaluate(size, dict.fromkeys(sizes.names(size), _TYPICAL_SIZE))
        for size in (*conv.operands[1].tensor.shape[:2], *conv.result.tensor.shape[2:])
    )

    def products(tile: int) -> int:
        tiles = -(-height // tile) * -(-width // tile)
        return (tile + 2) ** 2 * max(tiles, _TILES_PER_FILTER_LOAD)

    return 2 if min(filters, channels) < _MIN_CHANNELS_OF_LARGE_TILE else min(2, 4, key=products)


def _obstacle(conv: Op, window: Window) -> str | None:
    if (element := conv.result.tensor.element) is not F32:
        return f"it is for f32, not {element}"
    if tuple(window.taps) != (3, 3):
        return f"the filters are {'x'.join(map(str, window.taps))}, not 3x3"
    for name, steps in ("strides", window.strides), ("dilations", window.dilations):
        if tuple(steps) != (1, 1):
            return f"the {name} are {list(steps)}, not 1"
    if conv["group"] != 1:
        return "the channels are in groups, which share no transformed input"
    return None


def _transformed(b: Rebuilder, filters: Value, tile: int) -> Value:
    """G g G^T for every filter g at once: the Kronecker square of G, times the nine taps."""
    (outputs, channels, _, _), matrix = filters.tensor.shape, Transforms.of(tile).filter
    square = b.graph("constant", value=Dense.of(np.kron(matrix, matrix).astype(np.float32)))
    taps = b.graph("transpose", filters, perm=[2, 3, 1, 0])
    taps = b.graph("reshape", taps, shape=[9, channels * outputs], allowzero=True)
    product = b.graph("matmul", square, taps)
    return b.graph("reshape", product, shape=[len(matrix) ** 2, channels, outputs], allowzero=True)


def _convolution(graph: Graph, op: Op) -> Match | Declined | None:
    if op.name != "graph.conv":
        return None
    x, filters, *bias = op.operands
    window = Window.of(op.attributes, x.tensor.shape, filters.tensor.shape)
    if reason := _obstacle(op, window):
        return Declined(reason)
    policy = graph.options.policy
    if matrix_instruction(F32, policy.settings["tensor-cores"], policy.capability).on_tensor_cores:
        return Declined("the direct form runs on tensor cores, which gain more than it saves")
    tile, pads = _tile_for(op), [*window.before, *window.after]

    def build(b: Rebuilder) -> Value:
        padded = x if pads == [0] * 4 else b.graph("pad", x, axes=[2, 3], pads=pads)
        y = b.graph("winograd", padded, _transformed(b, filters, tile), tile=tile)
        for vector in bias:
            y = b.graph("add", y, per_channel(b, vector, 4))
        return y

    return Match(_SETTING, f"a convolution became F({tile}x{tile}, 3x3)", build)


winograd = define_rewrite(
    _SETTING,
    "Turns 3x3 convolutions into `graph.winograd`, which takes fewer products.",
    _convolution,
)
