"""Opens DLPack capsules, and reads those of host memory. The structures mirror `dlpack.h`."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from .types import BF16, Array, DType

VERSION = (1, 0)
_READ_ONLY, _COPIED = 1, 2
_TYPE_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "bool": 6}
_BFLOAT = 4
_NUMPY_READS_VERSIONS = not np.__version__.startswith("2.0.")


class Tensor(ctypes.Structure):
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
        ("tensor", Tensor),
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


def open_capsule(capsule: Any) -> tuple[Tensor, bool]:
    """Its tensor, in place, and whether writing to that writes to the producer's array."""
    if (name := _name_of(capsule)) == b"dltensor":
        return Tensor.from_address(_pointer_of(capsule, name)), True
    managed = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise BufferError(f"it is in version {managed.major} of DLPack")
    return managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)


def capsule_of(array: Any, **where: Any) -> Any:
    # PyTorch negates some views lazily, and exports them without their sign.
    if callable(is_negated := getattr(array, "is_neg", None)) and is_negated():
        raise BufferError("DLPack would lose its sign: call resolve_neg() first")
    try:
        return array.__dlpack__(max_version=VERSION, **where)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**where)


def from_host(array: Any) -> Array:
    """As `np.from_dlpack`, which knows no bf16 and lets a producer's copy pass for its array."""
    capsule = capsule_of(array) if _NUMPY_READS_VERSIONS else array.__dlpack__()
    tensor, is_writable = open_capsule(capsule)
    if is_bf16 := (tensor.code, tensor.bits, tensor.lanes) == type_of(BF16):
        tensor.code = _TYPE_CODES["unsigned"]
    view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    if not is_writable:
        view.flags.writeable = False
    return view.view(BF16.dtype) if is_bf16 else view
