"""Arrays that lie on a GPU: a caller's, borrowed for one call, and the results of such a call."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith_dialect import dlpack
from tensmith_dialect.errors import InputError
from tensmith_dialect.types import Array, DType
from tensmith_runtime._native import dlpack_capsule

from .driver import Device
from .memory import Allocation, release_with
from .streams import Stream


class DeviceArray:
    """`torch.from_dlpack` and `cupy.from_dlpack` take it without a copy. `numpy()` makes one."""

    def __init__(self, gpu: Device, view: dlpack.View, stream: Stream | None = None) -> None:
        """Work on it may be pending on `stream`, in whose order its memory is used again."""
        self._gpu, self.view, self.stream = gpu, view, stream

    @staticmethod
    def empty(
        gpu: Device, element: DType, shape: tuple[int, ...], stream: Stream | None = None
    ) -> DeviceArray:
        """On a caller's stream it comes from the caller's pool, since the driver would wait."""
        size = math.prod(shape) * element.bytes
        if stream:
            owner, address = stream.library.allocate(gpu.ordinal, size)
        else:
            address = (owner := Allocation(gpu, size)).address
        return DeviceArray(gpu, dlpack.View(owner, address, element, shape), stream)

    def wait(self) -> None:
        """Returns once the call that computes it has ended."""
        if self.stream:
            with self._gpu.on(self.stream):
                self._gpu.synchronize()

    def __repr__(self) -> str:
        return f"<tensmith.DeviceArray {self.dtype} {self.shape} on GPU {self._gpu.ordinal}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.view.element.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.view.element.bytes

    @property
    def is_dense(self) -> bool:
        """Whether it is row-major, with its elements aligned."""
        view = self.view
        in_order = view.strides is None or all(
            extent == 1 or stride == math.prod(view.shape[axis + 1 :])
            for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True))
        )
        return self.nbytes == 0 or (in_order and view.address % view.element.bytes == 0)

    def overlaps(self, other: DeviceArray) -> bool:
        (a, a_end), (b, b_end) = self.bounds(), other.bounds()
        return max(a, b) < min(a_end, b_end)

    def bounds(self) -> tuple[int, int]:
        view, width = self.view, self.view.element.bytes
        if view.strides is None or self.nbytes == 0:
            return view.address, view.address + self.nbytes
        reach = [
            (n - 1) * stride * width for n, stride in zip(view.shape, view.strides, strict=True)
        ]
        below, above = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
        return view.address + below, view.address + above + width

    def numpy(self) -> Array:
        """A row-major copy in host memory."""
        view, (start, end) = self.view, self.bounds()
        span = np.empty(end - start, np.uint8)
        with self._gpu.on(self.stream):
            self._gpu.download(span, start)
        if view.strides is None or self.nbytes == 0:
            return span.view(self.dtype).reshape(view.shape)
        strides = [stride * view.element.bytes for stride in view.strides]
        return np.ndarray(view.shape, self.dtype, span, view.address - start, strides).copy()

    def copy_to(self, address: int) -> None:
        """Copies a dense array's bytes to another place on its GPU."""
        self._gpu.move(address, self.view.address, self.nbytes)

    def fill_from(self, address: int) -> None:
        self._gpu.move(self.view.address, address, self.nbytes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU reaches NumPy only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __int__(self) -> int:
        return int(self.numpy())

    def __dlpack_device__(self) -> tuple[int, int]:
        if not self._gpu.dlpack_kinds:
            raise BufferError("this device's memory cannot be exported: numpy() gives a copy")
        return self._gpu.dlpack_kinds[0], self._gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """On the stream that computes it nobody waits. For any other the host does."""
        here, element = self.__dlpack_device__(), self.view.element
        if dl_device == (dlpack.CPU, 0) and copy is not False:
            host = self.numpy()
            view = dlpack.View(host, host.ctypes.data, element, self.shape)
            return export(view, dl_device, max_version, is_copy=True)
        if dl_device not in (None, here):
            raise BufferError("a result is exported where it lies, or as a copy on the CPU")
        if copy:
            other = DeviceArray.empty(self._gpu, element, self.shape)
            with self._gpu.on(self.stream):
                self.copy_to(other.view.address)
                self._gpu.synchronize()
            return export(other.view, here, max_version, is_copy=True)
        # To DLPack no stream means the default one.
        if self.stream is None or self.stream.number == (stream or self._gpu.dlpack_stream):
            return export(self.view, here, max_version)
        self.wait()
        return export(replace(self.view, owner=_Lent(self._gpu, self.view)), here, max_version)


class _Lent:
    """Memory that is in use on another stream than its pool knows of. It goes back once all work
    has ended."""

    def __init__(self, gpu: Device, view: dlpack.View) -> None:
        release_with(self, lambda _: gpu.drain(), view.owner)


def export(
    view: dlpack.View,
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
    is_copy: bool = False,
) -> Any:
    """A capsule for a row-major view."""
    strides = [math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape))]
    axes = np.array([view.shape, strides], np.int64).tobytes()
    address, type = 0 if 0 in view.shape else view.address, dlpack.type_of(view.element)
    is_versioned = max_version is not None and max_version[0] >= 1
    return dlpack_capsule(view.owner, address, device, type, axes, is_versioned, is_copy)


def callers_stream(gpu: Device, values: Iterable[Any]) -> Stream | None:
    """The current one of the first library that made any of these."""
    for value in values:
        if isinstance(value, DeviceArray):
            library = value.stream and value.stream.library
        else:
            library = gpu.library_of(value)
        if library:
            return library.stream(gpu.ordinal)
    return None


def device_array(
    gpu: Device | None, value: Any, role: str, stream: Stream | None
) -> DeviceArray | None:
    """`value` where it lies, ready for the call's stream. None if that is not on a GPU, or the
    program has none."""
    if isinstance(value, DeviceArray) and value._gpu is gpu:
        if value.stream != stream:
            value.wait()
        return value
    if gpu is None or isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    try:
        kind, ordinal = value.__dlpack_device__()
        if kind not in gpu.dlpack_kinds:
            return None
        if kind == gpu.dlpack_kinds[0] and ordinal != gpu.ordinal:
            raise InputError(f"{role} is on GPU {ordinal}, and the program on GPU {gpu.ordinal}")
        is_in_order = stream and gpu.library_of(value) == stream.library
        view = dlpack.borrow(value, gpu.dlpack_stream)
        return DeviceArray(gpu, view, stream if is_in_order else None)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{role} cannot be read: {error}") from error
