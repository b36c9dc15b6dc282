"""Writes the DLPack capsules of arrays on a GPU."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensmith_dialect.dlpack import View, type_of
from tensmith_runtime._native import dlpack_capsule


def export(
    view: View, device: tuple[int, int], max_version: tuple[int, int] | None, is_copy: bool = False
) -> Any:
    """A capsule for a row-major view."""
    strides = [math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape))]
    axes = np.array([view.shape, strides], np.int64).tobytes()
    address, type = 0 if 0 in view.shape else view.address, type_of(view.element)
    is_versioned = max_version is not None and max_version[0] >= 1
    return dlpack_capsule(view.owner, address, device, type, axes, is_versioned, is_copy)
