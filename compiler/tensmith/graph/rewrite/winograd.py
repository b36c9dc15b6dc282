"""Trades a 3x3 convolution's 9 products for each output against 4, or 2.25 with 4x4 tiles.

    conv(x, g)   becomes   winograd(pad(x), G g G^T)

The filters' transform is ordinary graph ops, so it runs once if they are constant. The padding and
the bias are ops of their own too, which fusion puts back into the kernel.
"""

from __future__ import annotations

import numpy as np

from tensmith.graph.convolution import choose
from tensmith_dialect.attributes import Dense
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.windows import Window
from tensmith_dialect.ops.layers.winograd import Transforms
from tensmith_dialect.views import per_channel

from .licensed import Declined, Graph, Match, Rebuilder, define_rewrite

_SETTING = "winograd"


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
    choice = choose(op, graph.options.target, graph.options.policy, graph.is_scheduled(op))
    if choice.algorithm != "winograd":
        return Declined(choice.reason)
    x, filters, *bias = op.operands
    window = Window.of(op.attributes, x.tensor.shape, filters.tensor.shape)
    tile, pads = choice.tile, [*window.before, *window.after]

    def build(b: Rebuilder) -> Value:
        padded = x if pads == [0] * 4 else b.graph("pad", x, axes=[2, 3], pads=pads)
        y = b.graph("winograd", padded, _transformed(b, filters, tile), tile=tile)
        for vector in bias:
            y = b.graph("add", y, per_channel(b, vector, 4))
        return y

    return Match(_SETTING, choice.reason, build)


winograd = define_rewrite(
    _SETTING,
    "Turns 3x3 convolutions into `graph.winograd`, which takes fewer products.",
    _convolution,
)
