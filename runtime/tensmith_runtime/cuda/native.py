"""The Driver of a real GPU: NVIDIA's driver API, through cuda-bindings."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensmith_dialect import dlpack
from tensmith_dialect.errors import ResourceError
from tensmith_dialect.types import Array
from tensmith_runtime.gpu import driver as shared
from tensmith_runtime.gpu.streams import Stream

from .libraries import LEGACY_STREAM, library_of

_OLDEST_CAPABILITY = 75
# CUDA 12.0: cuda-bindings finds every function through cuGetProcAddress_v2, which came with it.
_OLDEST_DRIVER = 12000
_LOG_BYTES = 4096
# The driver takes a copy of so much pageable memory at once, and queues the transfer.
_QUEUED_UPLOAD_BYTES = 64 * 1024
_NO_GPU = 'device="cuda-sim" runs the same code without one'
_STICKY = (
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "MISALIGNED_ADDRESS",
    "LAUNCH_FAILED",
    "LAUNCH_TIMEOUT",
    "ASSERT",
)
_MEANINGS = {
    "CUDA_ERROR_NO_DEVICE": f"there is no NVIDIA GPU; {_NO_GPU}",
    "CUDA_ERROR_STUB_LIBRARY": f"there is no NVIDIA driver, only its stub; {_NO_GPU}",
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "the NVIDIA driver is too old for this target",
    **dict.fromkeys(
        (f"CUDA_ERROR_{name}" for name in _STICKY),
        "a kernel has faulted, and this process cannot use CUDA again",
    ),
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA cannot be used in a process forked after its first use",
}


def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise ResourceError(
            'device="cuda" needs cuda-bindings: pip install cuda-bindings'
        ) from error
    return driver


def _why_no_driver() -> str:
    """The bindings cannot reach an old driver, even to ask for its version."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    if not 0 < version.value < _OLDEST_DRIVER:
        return f"there is no NVIDIA driver; {_NO_GPU}"
    return (
        f"the NVIDIA driver is too old: it is for CUDA {version.value // 1000}."
        f"{version.value % 1000 // 10}, and Tensmith needs 12.0 (driver 525) or later"
    )


def _check(api: Any, function: str, code: Any) -> None:
    if code != api.CUresult.CUDA_SUCCESS:
        name = next((known.name for known in api.CUresult if known == code), f"error {code}")
        failure = f"{function} failed with {name}"
        raise ResourceError(f"{_MEANINGS[name]} ({failure})" if name in _MEANINGS else failure)


def _call(api: Any, function: str, *arguments: Any) -> Any:
    """The value that a driver function gives, if any, once its return code is checked."""
    try:
        code, *values = getattr(api, function)(*arguments)
    except (OSError, RuntimeError) as error:  # the bindings look a function up when it is called
        if function == "cuInit":
            raise ResourceError(_why_no_driver()) from error
        raise ResourceError(f"the NVIDIA driver is too old for cuda-bindings: {error}") from error
    _check(api, function, code)
    return values[0] if values else None


@dataclass(frozen=True)
class _Module:
    handle: Any
    kernels: dict[str, Any] = field(default_factory=dict)


class _Thread(threading.local):
    stream: Stream | None = None  # of the call that it is in


class Device(shared.Device):
    """One GPU's primary context, which PyTorch and CuPy use too.

    The context is current only during a call, so each thread keeps the one that it had. It is never
    released, since exported results may outlive every program.
    """

    dlpack_kinds = dlpack.CUDA, dlpack.CUDA_MANAGED
    library_of = staticmethod(library_of)

    def __init__(self, api: Any, ordinal: int) -> None:
        self.api, self.ordinal, self._thread = api, ordinal, _Thread()
        self._call = functools.partial(_call, api)
        device = self._call("cuDeviceGet", ordinal)
        major, minor = (
            self._call("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability: int = 10 * major + minor
        if self.capability < _OLDEST_CAPABILITY:
            raise ResourceError(
                f"the GPU is an sm_{self.capability}, and sm_{_OLDEST_CAPABILITY} is the oldest "
                "that Tensmith compiles for"
            )
        self._context = self._call("cuDevicePrimaryCtxRetain", device)

    @property
    def dlpack_stream(self) -> int:
        return self._thread.stream.number if self._thread.stream else LEGACY_STREAM

    @contextlib.contextmanager
    def current(self) -> Iterator[Callable[..., Any]]:
        """Gives a way to call the driver by a function's name."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield self._call
        finally:
            self._call("cuCtxPopCurrent")

    @contextlib.contextmanager
    def on(self, stream: Stream | None) -> Iterator[None]:
        if stream and stream.number != LEGACY_STREAM:
            with self.current() as call:
                if call("cuStreamIsCapturing", stream.number):
                    raise ResourceError(
                        "a call cannot be captured into a CUDA graph, which would outlive its "
                        "workspace: it records graphs of its own"
                    )
        before, self._thread.stream = self._thread.stream, stream
        try:
            yield
        finally:
            self._thread.stream = before

    def load(self, ptx: str) -> _Module:
        target = re.search(r"^\s*\.target\s+sm_(\d+)", ptx, re.MULTILINE)
        if target and int(target[1]) > self.capability:
            raise ResourceError(
                f"the code is for sm_{target[1]}, newer than this GPU (sm_{self.capability})"
            )
        log, option = bytearray(_LOG_BYTES), self.api.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        image = ptx.encode() + b"\0"
        try:
            with self.current():
                return _Module(self._call("cuModuleLoadDataEx", image, 2, options, [log, len(log)]))
        except ResourceError as error:
            said = log.partition(b"\0")[0].decode(errors="replace")
            raise ResourceError(f"{error}\n{said}".strip()) from None

    def unload(self, module: _Module) -> None:
        self.drain()  # its kernels may still be queued
        self.destroy("cuModuleUnload", module.handle)

    def destroy(self, function: str, handle: Any) -> None:
        with self.current():
            self._call(function, handle)

    def drain(self) -> None:
        with self.current():
            self._call("cuCtxSynchronize")

    def allocate(self, size: int) -> int:
        with self.current():
            return int(self._call("cuMemAlloc", max(size, 1)))  # the driver refuses 0

    def free(self, address: int) -> None:
        self.drain()  # a call or another library may still be using it, on any stream
        self.destroy("cuMemFree", address)

    def upload(self, address: int, source: Array) -> None:
        is_queued = self._thread.stream and source.nbytes <= _QUEUED_UPLOAD_BYTES
        source = source.copy() if is_queued else source  # a pinned one would be read later
        self._copy("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes)
        if not is_queued:
            self.synchronize()

    def download(self, target: Array, address: int) -> None:
        self._copy("cuMemcpyDtoHAsync", target.ctypes.data, address, target.nbytes)
        self.synchronize()

    def move(self, target: int, source: int, size: int) -> None:
        self._copy("cuMemcpyDtoDAsync", target, source, size)

    def _copy(self, function: str, target: int, source: int, size: int) -> None:
        """Only the asynchronous copies name their stream: the others follow a global setting."""
        if size:
            with self.current():
                self._call(function, target, source, size, self.dlpack_stream)

    def launch(
        self,
        module: _Module,
        kernel: str,
        grid: tuple[int, int, int],
        block: tuple[int, int, int],
        arguments: Sequence[int],
        dynamic_shared_bytes: int = 0,
    ) -> None:
        pointers = shared.parameter_pointers(arguments)
        with self.current():
            function = self.function(module, kernel, dynamic_shared_bytes)
            shape = (*grid, *block, dynamic_shared_bytes, self.dlpack_stream)
            self._call("cuLaunchKernel", function, *shape, ctypes.addressof(pointers), 0)

    def function(self, module: _Module, kernel: str, dynamic_shared_bytes: int) -> Any:
        """A kernel's handle, while the context is current."""
        if kernel not in module.kernels:
            found = self._call("cuModuleGetFunction", module.handle, kernel.encode())
            if dynamic_shared_bytes:  # beyond 48 KiB in all, a kernel has to ask
                self._allow_shared(found, kernel, dynamic_shared_bytes)
            module.kernels[kernel] = found
        return module.kernels[kernel]

    def _allow_shared(self, function: Any, kernel: str, size: int) -> None:
        limit = self.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        try:
            self._call("cuFuncSetAttribute", function, limit, size)
        except ResourceError as error:  # a later device may have less than the target
            if "INVALID_VALUE" not in error.message:
                raise
            raise ResourceError(
                f"{kernel} needs {size} bytes of shared memory, more than this GPU has: "
                f"compile for sm_{self.capability} ({error.message})"
            ) from None

    def synchronize(self) -> None:
        with self.current():
            self._call("cuStreamSynchronize", self.dlpack_stream)

    def time(self, launches: Sequence[Callable[[], None]]) -> list[float]:
        """Runs the launches, and gives the seconds between the GPU's events around each."""
        with self.current(), contextlib.ExitStack() as held:
            events = []
            for _ in range(len(launches) + 1):
                events.append(self._call("cuEventCreate", 0))
                held.callback(self._call, "cuEventDestroy", events[-1])
            self._call("cuEventRecord", events[0], self.dlpack_stream)
            for launch, event in zip(launches, events[1:], strict=True):
                launch()
                self._call("cuEventRecord", event, self.dlpack_stream)
            self.synchronize()
            return [self._seconds_between(*pair) for pair in itertools.pairwise(events)]

    def _seconds_between(self, start: Any, end: Any) -> float:
        """The bindings' own cuEventElapsedTime is the version that came with CUDA 12.8."""
        address = self._call("cuGetProcAddress", b"cuEventElapsedTime", _OLDEST_DRIVER, 0)
        elapsed = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(int(address))
        milliseconds = ctypes.c_float()
        code = elapsed(ctypes.byref(milliseconds), int(start), int(end))
        _check(self.api, "cuEventElapsedTime", code)
        return milliseconds.value / 1000


_gpu = functools.cache(Device)


def current_device() -> Device:
    """The GPU of the calling thread's current context, or else the first."""
    api = _bindings()
    _call(api, "cuInit", 0)
    has_context = int(_call(api, "cuCtxGetCurrent")) != 0
    return _gpu(api, int(_call(api, "cuCtxGetDevice")) if has_context else 0)
