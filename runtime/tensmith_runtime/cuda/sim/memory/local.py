"""Each thread's own memory."""

from __future__ import annotations

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.lanes import POISON, Access, Lanes

from .layout import Layout


class LocalMemory:
    def __init__(self, lanes: Lanes, layout: Layout) -> None:
        self._layout = layout
        self._data = np.full((lanes.blocks, lanes.threads, layout.size), POISON, np.uint8)

    def _locate(self, lanes: Lanes, access: Access, what: str) -> tuple[Array, Array]:
        elements = self._data.view(access.dtype).reshape(-1, access.count)
        firsts = np.arange(0, len(elements), self._layout.size // access.width)
        index = self._layout.offsets(access, what) // access.width
        return elements, firsts.reshape(lanes.blocks, lanes.threads) + index

    def load(self, lanes: Lanes, access: Access) -> Array:
        elements, index = self._locate(lanes, access, "load")
        values: Array = elements.take(index, axis=0, mode="clip")
        return values

    def store(self, lanes: Lanes, access: Access, values: Array) -> None:
        elements, index = self._locate(lanes, access, "store")
        chosen = ... if access.mask is None else lanes.full(access.mask)
        elements[index[chosen]] = lanes.full(values)[chosen]
