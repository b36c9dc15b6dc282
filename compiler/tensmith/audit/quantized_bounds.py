"""The bound of a product whose activations are quantized."""

from __future__ import annotations

import numpy as np

from tensmith_dialect.ir import Attributes
from tensmith_dialect.ops.products.quantized import LEAST_PEAK, RUN, weights_in_panels
from tensmith_dialect.types import Array

_UNIT = 2.0**-24
_LARGEST_SCALE = 65504 * 128


def quantized_product(attributes: Attributes, x: Array, *panels: Array) -> tuple[Array, Array]:
    """The allowed error, and the most that an intermediate result can reach.

    An activation moves by half a step, and by four roundings of 127 steps. Then a chain adds a
    term or two for each 16. A group's offset, which a code of 0 shows, cancels in its terms.
    """
    codes, scales = (each.astype(np.uint8) for each in panels)
    weights, offsets = (
        np.abs(weights_in_panels(c, scales, attributes)).T for c in (codes, 0 * codes)
    )
    runs = np.abs(x).reshape(*x.shape[:-1], x.shape[-1] // RUN, RUN)
    steps = (runs.max(-1, initial=LEAST_PEAK) / 127).repeat(RUN, -1)
    reach = (np.abs(x) + steps) @ (weights + 2 * offsets)
    allowed = (0.5 + 4 * 127 * _UNIT) * steps @ weights + (x.shape[-1] / 16 + 4) * _UNIT * reach
    reach = np.maximum(reach, steps.max(-1, keepdims=True, initial=0) * _LARGEST_SCALE)
    return allowed + 2.0**-149, np.where(np.isnan(reach), np.inf, reach)
