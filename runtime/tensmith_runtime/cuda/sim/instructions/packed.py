"""Registers that hold several narrow values, the first in the lowest bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.types import Type, unsigned


def unpack(x: Array, bits: int) -> list[Array]:
    whole = x.view(unsigned(8 * x.itemsize))
    return [(whole >> at).astype(unsigned(bits)) for at in range(0, 8 * x.itemsize, bits)]


def pack(parts: Sequence[Array]) -> Array:
    bits = 8 * parts[0].itemsize
    whole = np.zeros((), unsigned(bits * len(parts)))
    for at, part in enumerate(parts):
        whole = whole | part.view(unsigned(bits)).astype(whole.dtype) << at * bits
    return whole


def by_halves(function: Callable[..., Array], type: Type) -> Callable[..., Array]:
    """`function` on each half if `type` is a pair, and otherwise itself."""
    if (part := type.part) is None:
        return function

    def paired(*operands: Array) -> Array:
        halves = zip(*(unpack(x, part.bits) for x in operands), strict=True)
        return pack([function(*(x.view(part.dtype) for x in half)) for half in halves])

    return paired
