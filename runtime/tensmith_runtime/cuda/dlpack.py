"""Reads and writes the DLPack capsules of arrays on a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensmith_dialect.dlpack import capsule_of, mark_as_copy, open_capsule, type_of
from tensmith_dialect.types import BF16, ELEMENTS, DType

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
    """A capsule for a row-major view.

    A consumer may call the deleter from any thread, while an exception is pending, or after Python
    has shut down, so it has to be C. NumPy's is: NumPy exports an array that it never reads, and
    the capsule is then told where the memory really is.
    """
    interface = {
        "version": 3,
        "data": (view.address, False),
        "shape": view.shape,
        "typestr": "<u2" if view.element is BF16 else view.element.dtype.str,
    }
    carrier = np.asarray(SimpleNamespace(__array_interface__=interface, owner=view.owner))
    try:
        capsule = carrier.__dlpack__(max_version=max_version)
    except TypeError:  # NumPy 2.0
        capsule = carrier.__dlpack__()
    tensor, _ = open_capsule(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = type_of(view.element)[0]
    if 0 in view.shape:
        tensor.data = 0
    if is_copy:
        mark_as_copy(capsule)
    return capsule
