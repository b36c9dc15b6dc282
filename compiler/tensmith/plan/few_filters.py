"""The convolutions that are no matrix products worth the name."""

from __future__ import annotations

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op

# A group with fewer filters would leave most of a tile empty, so it is summed directly.
FEW_FILTERS = 4


def has_few_filters(op: Op) -> bool:
    """Such a convolution takes no matrix instruction, since a direct sum could not use it."""
    if op.name not in ("graph.conv", "graph.conv_transpose"):
        return False
    shape, groups = op.operands[1].tensor.shape, op["group"]
    count = shape[0] // groups if op.name == "graph.conv" else shape[1]
    return sizes.at_most(count, FEW_FILTERS - 1 if groups > 1 else 1)
