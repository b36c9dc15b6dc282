"""Reads DLPack capsules, and never writes to one. The structures mirror `dlpack.h`."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from .types import BF16, ELEMENTS, Array, DType

VERSION = (1, 0)
_READ_ONLY, _COPIED = 1, 2
_TYPE_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "bool": 6}
_BFLOAT = 4
CPU, CUDA, ROCM, CUDA_MANAGED = 1, 2, 10, 13
_HOST_READS = (CPU, 3, 11, CUDA_MANAGED)  # 3 and 11 are memory that CUDA and ROCm have pinned


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since those of `ctypes.pythonapi` are shared with every other library.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def type_of(element: DType) -> tuple[int, int, int]:
    return _BFLOAT if element is BF16 else _TYPE_CODES[element.kind], 8 * element.bytes, 1


_ELEMENTS = {type_of(element): element for element in ELEMENTS.values()}


@dataclass(frozen=True)
class View:
    """Elements in some device's memory, which stay there for as long as `owner` lives."""

    owner: object
    address: int
    element: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None is row-major
    writable: bool = True


def _open(capsule: Any) -> tuple[_Tensor, bool]:
    """Its tensor, in place, and whether writing to that writes to the producer's array."""
    if (name := _name_of(capsule)) == b"dltensor":
        tensor = _Tensor.from_address(_pointer_of(capsule, name))
        return tensor, tensor.device_type != CPU  # it does not say, and NumPy assumes the worst
    managed = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise BufferError(f"it is in version {managed.major} of DLPack")
    return managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)


def borrow(array: Any, stream: int | None = None) -> View:
    """A view for the host, or for a GPU's `stream`, which the producer makes wait for its work.

    The capsule is never marked as consumed, so its own destructor gives the memory back.
    """
    # PyTorch negates some views lazily, and exports them without their sign.
    if callable(is_negated := getattr(array, "is_neg", None)) and is_negated():
        raise BufferError("DLPack would lose its sign: call resolve_neg() first")
    on_gpu = {} if stream is None else {"stream": stream}
    try:
        capsule = array.__dlpack__(max_version=VERSION, **on_gpu)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(**on_gpu)
    x, is_writable = _open(capsule)
    if not on_gpu and x.device_type not in _HOST_READS:
        raise BufferError(f"it is not in the host's memory (DLPack device {x.device_type})")
    if (element := _ELEMENTS.get((x.code, x.bits, x.lanes))) is None:
        raise BufferError(f"its elements ({x.bits} bits, DLPack code {x.code}) are unknown")
    shape, strides = tuple(x.shape[: x.rank]), tuple(x.strides[: x.rank]) if x.strides else None
    return View(capsule, x.data + x.byte_offset, element, shape, strides, is_writable)


class _HostBytes:
    """A view as NumPy takes it, in elements without a type. The array keeps it alive."""

    def __init__(self, view: View) -> None:
        self.owner, width = view.owner, view.element.bytes
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address, not view.writable),
            "typestr": f"|V{width}",
            "shape": view.shape,
            "strides": view.strides and tuple(width * stride for stride in view.strides),
        }


def from_host(array: Any) -> Array:
    """As `np.from_dlpack`, which knows no bf16 and lets a producer's copy pass for its array."""
    view = borrow(array)
    return np.asarray(_HostBytes(view)).view(view.element.dtype)
