"""Reads and writes the DLPack capsules of arrays on a GPU."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith_dialect.dlpack import capsule_of, open_capsule, type_of
from tensmith_dialect.types import ELEMENTS, DType
from tensmith_runtime._native import dlpack_capsule

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
_ELEMENTS = {type_of(element): element for element in ELEMENTS.values()}


@dataclass(frozen=True)
class View:
    """Elements in device memory, which stay there for as long as `owner` lives."""

    owner: object
    address: int
    element: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None is row-major
    writable: bool = True


def borrow(array: Any, stream: int) -> View:
    """A view for use on `stream`, which the producer makes wait for its own pending work.

    The capsule is never marked as consumed, so its own destructor gives the memory back.
    """
    capsule = capsule_of(array, stream=stream)
    tensor, is_writable = open_capsule(capsule)
    if (element := _ELEMENTS.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise BufferError(
            f"its elements ({tensor.bits} bits, DLPack code {tensor.code}) are unknown"
        )
    return View(
        capsule,
        tensor.data + tensor.byte_offset,
        element,
        tuple(tensor.shape[: tensor.rank]),
        tuple(tensor.strides[: tensor.rank]) if tensor.strides else None,
        is_writable,
    )


def export(
    view: View, device: tuple[int, int], max_version: tuple[int, int] | None, is_copy: bool = False
) -> Any:
    """A capsule for a row-major view."""
    strides = [math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape))]
    axes = np.array([view.shape, strides], np.int64).tobytes()
    address, type = 0 if 0 in view.shape else view.address, type_of(view.element)
    is_versioned = max_version is not None and max_version[0] >= 1
    return dlpack_capsule(view.owner, address, device, type, axes, is_versioned, is_copy)
