"""Which convolutions read an image that is stored with its padding."""

from __future__ import annotations

from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.layers.convolution import Window, is_padded

# With fewer channels, a tap is less than a vector or two. The image is then stored with its
# padding, so that a whole row of taps is one run of memory.
_FEW_CHANNELS = 16
# A depthwise window at the edge checks each tap, and shares no load with its neighbours. So many
# such taps for each pixel take as long as a launch that copies the image with its padding.
_CHECKS_PER_COPY = 9


def stores_padding(conv: Op, target: Target) -> bool:
    if not is_padded(conv):
        return False
    x, filters = (operand.tensor.shape for operand in conv.operands[:2])
    if conv["group"] == 1:
        return sizes.at_most(x[1], _FEW_CHANNELS - 1)
    window = Window.of(conv.attributes, x, filters)
    inside = 1.0  # the share of the windows that meet no padding
    for size, before, after in zip(x[2:], window.before, window.after, strict=True):
        inside *= max(1 - sizes.limit(before + after) / max(sizes.limit(size), 1), 0)
    checked = (1 - inside) * sizes.limit(sizes.product(window.taps))
    return not target.is_simt and filters[1] == 1 and checked > _CHECKS_PER_COPY
