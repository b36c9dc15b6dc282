"""Expands the layers whose parts need a layout, or run once on constants.

So this comes before `channels-last` and `hoist-constants`, where `decompose` comes after them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensmith.graph.rewrite.batch_norm import batch_norm_factor
from tensmith.options import Options
from tensmith.passes.discardable import rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops.layers.convolution import Window
from tensmith_dialect.views import per_channel

from .einsum import einsum
from .linear_quantization import dequantize, dynamic_quantize, integer_product, quantize
from .resize import resize
from .rotary import rope
from .transposed import transposed_convolution
from .windows import bare_convolution, is_padded

# With fewer channels, a tap is less than a vector or two. The image is then stored with its
# padding, so that a whole row of taps is one run of memory.
_FEW_CHANNELS = 16
# A depthwise window at the edge checks each tap, and shares no load with its neighbours. So many
# such taps for each pixel take as long as a launch that copies the image with its padding.
_CHECKS_PER_COPY = 9


@define_pass("expand-layers")
def expand_layers(module: Module, options: Options) -> Module:
    """Expands batch norm, global pools, transposed convolutions, rope, einsum, resize and so on."""
    return rewrite_generated(module, functools.partial(_expand, options.target))


def _expand(
    target: Target, b: Builder, op: Op, operands: Sequence[Value]
) -> Value | list[Value] | None:
    match op.name, operands:
        case "graph.rope", [x, position]:
            return rope(b, op, x, position)
        case "graph.batch_norm", [x, scale, bias, mean, variance]:
            factor = batch_norm_factor(b, scale, variance, op["epsilon"])
            for name, vector in ("sub", mean), ("mul", factor), ("add", bias):
                x = b.graph(name, x, per_channel(b, vector, x.tensor.rank))
            return x
        case "graph.global_max_pool" | "graph.global_average_pool", [x]:
            kind = "max" if op.name == "graph.global_max_pool" else "mean"
            return b.graph("reduce", x, kind=kind, axes=[*range(2, x.tensor.rank)])
        case "graph.einsum", _:
            return einsum(b, op, operands)
        case "graph.resize", [x]:
            return resize(b, op, x)
        case "graph.quantize_linear", [x, *parameters]:
            return quantize(b, op, x, parameters)
        case "graph.dequantize_linear", [x, *parameters]:
            return dequantize(b, op, x, parameters)
        case "graph.dynamic_quantize_linear", [x]:
            return dynamic_quantize(b, x)
        case "graph.matmul_integer" | "graph.conv_integer", _:
            return integer_product(b, op, operands, target)
        case "graph.conv_transpose", [x, filters, *bias]:
            y = transposed_convolution(b, op, x, filters)
            return b.graph("add", y, per_channel(b, bias[0], y.tensor.rank)) if bias else y
        case "graph.conv", [x, filters, *bias] if is_padded(op) and _stores_padding(op, target):
            return bare_convolution(b, op, x, filters, bias)
    return None


def _stores_padding(conv: Op, target: Target) -> bool:
    x, filters = (operand.tensor.shape for operand in conv.operands[:2])
    if conv["group"] == 1:
        return sizes.at_most(x[1], _FEW_CHANNELS - 1)
    window = Window.of(conv.attributes, x, filters)
    inside = 1.0  # the share of the windows that meet no padding
    for size, before, after in zip(x[2:], window.before, window.after, strict=True):
        inside *= max(1 - sizes.limit(before + after) / max(sizes.limit(size), 1), 0)
    checked = (1 - inside) * sizes.limit(sizes.product(window.taps))
    return not target.is_simt and filters[1] == 1 and checked > _CHECKS_PER_COPY
