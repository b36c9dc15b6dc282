"""PyTorch's tensors as NumPy arrays and back, in the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tensmith.frontend.source import Unsupported
from tensmith_dialect.types import BF16, ELEMENTS, Array, DType
from tensmith_dialect.views import inverse

Order: TypeAlias = tuple[int, ...] | None  # of a tensor's axes in memory, the slowest first

_ELEMENTS = {getattr(torch, element.numpy_name): element for element in ELEMENTS.values()}


def element_of(dtype: torch.dtype) -> DType:
    if dtype not in _ELEMENTS:
        raise Unsupported(f"there is no element type for {dtype}")
    return _ELEMENTS[dtype]


class _Memory:
    """`Tensor.numpy` would forbid resizing the tensor for good, and count as a write to it."""

    def __init__(self, tensor: torch.Tensor, width: int, is_written: bool) -> None:
        self.owner = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr() if is_written else tensor.const_data_ptr(), not is_written),
            "typestr": f"|V{width}",
            "shape": tuple(tensor.shape),
            "strides": None if tensor.is_contiguous() else (*(n * width for n in tensor.stride()),),
        }


def array_of(tensor: torch.Tensor, is_written: bool = False) -> Array:
    dtype = element_of(tensor.dtype).dtype
    if not tensor.numel():  # it may have no address
        return np.empty(tensor.shape, dtype)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return np.asarray(_Memory(tensor, dtype.itemsize, is_written)).view(dtype)


def tensor_of(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V" and array.dtype == BF16.dtype:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda)


class HostMemory:
    """How a call's tensors pass to a program and back. An array has its axes in `order`."""

    def array(self, tensor: torch.Tensor, order: Order, is_written: bool) -> Any:
        array = array_of(tensor, is_written)
        return array.transpose(order) if order else array

    def tensor(self, array: Any, order: Order, like: torch.Tensor) -> torch.Tensor:
        return tensor_of(array.transpose(inverse(order)) if order else array)

    def write(self, tensor: torch.Tensor, order: Order, given: Any, result: Any) -> None:
        """Makes `result` the tensor's value. The program had it as `given`, to update in place."""
        if result is not given:
            given[...] = result


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the slowest to the fastest, unless that is how they stand."""
    lengths, strides = (_numbers(each) for each in (tensor.shape, tensor.stride()))
    order = sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], lengths[axis] == 1))
    return None if order == sorted(order) or 0 in strides else tuple(order)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a stretch of memory, each with a place of its own."""
    lengths, strides = (_numbers(each) for each in (tensor.shape, tensor.stride()))
    filled = 1
    for stride, length in sorted(zip(strides, lengths, strict=True)):
        if length != 1 and stride != filled:
            return 0 in lengths
        filled *= length
    return True


def _numbers(many: Sequence[Any]) -> list[int]:
    """As in the traced call. A size from data counts as 2, of which nothing is special."""
    return [optimization_hint(size, fallback=2) for size in many]
