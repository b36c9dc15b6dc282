"""The libraries whose current stream a call joins. DLPack has no way to ask an array for that."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from tensmith_dialect import dlpack
from tensmith_dialect.errors import ResourceError
from tensmith_runtime.gpu.streams import Library, Stream

# The legacy default stream, which PyTorch and CuPy use unless told otherwise, and call 0. The
# driver API (CU_STREAM_LEGACY) and DLPack give it this number.
LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2


def _stream(handle: int, library: Library, owner: object) -> Stream | None:
    return None if handle == _PER_THREAD_STREAM else Stream(handle or LEGACY_STREAM, library, owner)


def _out_of_memory(library: str, size: int) -> ResourceError:
    return ResourceError(f"the GPU is out of memory ({library} has no {size} bytes for a result)")


@dataclass(frozen=True)
class PyTorch:
    module: Any

    def stream(self, ordinal: int) -> Stream | None:
        current = self.module.cuda.current_stream(ordinal)
        return _stream(current.cuda_stream, self, current)

    def allocate(self, ordinal: int, size: int) -> tuple[object, int]:
        try:
            storage = self.module.UntypedStorage(size, device=f"cuda:{ordinal}")
        except self.module.OutOfMemoryError:
            raise _out_of_memory("PyTorch", size) from None
        return storage, storage.data_ptr()


@dataclass(frozen=True)
class CuPy:
    module: Any

    def stream(self, ordinal: int) -> Stream | None:
        current = self.module.cuda.get_current_stream(ordinal)
        return _stream(current.ptr, self, current)

    def allocate(self, ordinal: int, size: int) -> tuple[object, int]:
        try:
            with self.module.cuda.Device(ordinal):
                memory = self.module.cuda.alloc(size)
        except MemoryError:
            raise _out_of_memory("CuPy", size) from None
        return memory, memory.ptr


def library_of(array: Any) -> Library | None:
    """None for managed memory too, which the host may read as soon as the call returns."""
    for name, kind, library in ("torch", "Tensor", PyTorch), ("cupy", "ndarray", CuPy):
        is_its = isinstance(array, getattr(module := sys.modules.get(name), kind, ()))
        if is_its and array.__dlpack_device__()[0] == dlpack.CUDA:
            return library(module)
    return None
