"""The device `hip`: an AMD GPU, through the HIP runtime."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_float, c_int, c_size_t, c_uint, c_void_p

from tensmith_dialect import dlpack
from tensmith_dialect.errors import ResourceError
from tensmith_dialect.types import Array
from tensmith_runtime.executable import Executable, Launch
from tensmith_runtime.gpu.driver import Device, parameter_pointers
from tensmith_runtime.gpu.memory import release_with
from tensmith_runtime.gpu.program import GpuProgram
from tensmith_runtime.program import Program

from .architectures import max_blocks, target_of
from .libraries import Api, code_object, runtime

_TO_DEVICE, _TO_HOST, _WITHIN_DEVICE = 1, 2, 3
_STREAM = None  # the default one, which PyTorch uses unless told otherwise
_PROPERTIES_BYTES = 8192  # several times those of a hipDeviceProp_t


class HipDevice(Device):
    """It is the calling thread's current device only during a call."""

    dlpack_kinds = (dlpack.ROCM,)

    def __init__(self, call: Api, ordinal: int) -> None:
        self.call, self.ordinal = call, ordinal
        # The name is searched for, so that nothing depends on the struct's layout.
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        call("hipGetDevicePropertiesR0600", properties, ordinal)
        names = re.findall(rb"gfx[0-9a-f]+", properties.raw)
        self.architecture: str = names[-1].decode() if names else "GPU of no known architecture"
        if (target := target_of(self.architecture)) is None:
            raise ResourceError(
                f"this is a {self.architecture}, and Tensmith compiles for RDNA 3, RDNA 4, gfx942 "
                "and gfx950"
            )
        self.target = target

    @property
    def dlpack_stream(self) -> int:
        return 0

    @contextlib.contextmanager
    def current(self) -> Iterator[Api]:
        before = self.call.result(c_int, "hipGetDevice")
        self.call("hipSetDevice", self.ordinal)
        try:
            yield self.call
        finally:
            self.call("hipSetDevice", before.value)

    def allocate(self, size: int) -> int:
        with self.current() as call:
            return int(call.result(c_void_p, "hipMalloc", c_size_t(max(size, 1))).value)

    def free(self, address: int) -> None:
        with self.current() as call:
            call("hipFree", c_void_p(address))  # it waits for all streams

    def upload(self, address: int, source: Array) -> None:
        self._copy(address, source.ctypes.data, source.nbytes, _TO_DEVICE)

    def download(self, target: Array, address: int) -> None:
        self._copy(target.ctypes.data, address, target.nbytes, _TO_HOST)

    def move(self, target: int, source: int, size: int) -> None:
        self._copy(target, source, size, _WITHIN_DEVICE)

    def _copy(self, target: int, source: int, size: int, kind: int) -> None:
        with self.current() as call:
            if size:
                call("hipMemcpy", c_void_p(target), c_void_p(source), c_size_t(size), kind)
            call("hipStreamSynchronize", _STREAM)

    def synchronize(self) -> None:
        with self.current() as call:
            call("hipStreamSynchronize", _STREAM)

    def unload(self, module: c_void_p) -> None:
        with self.current() as call:
            call("hipModuleUnload", module)

    def time(self, launches: Sequence[Callable[[], None]]) -> list[float]:
        """By the GPU's events around each."""
        with self.current() as call, contextlib.ExitStack() as held:
            events = []
            for _ in range(len(launches) + 1):
                events.append(call.result(c_void_p, "hipEventCreate"))
                held.callback(call, "hipEventDestroy", events[-1])
            call("hipEventRecord", events[0], _STREAM)
            for launch, event in zip(launches, events[1:], strict=True):
                launch()
                call("hipEventRecord", event, _STREAM)
            self.synchronize()
            pairs = itertools.pairwise(events)
            return [call.result(c_float, "hipEventElapsedTime", *x).value / 1000 for x in pairs]


class HipKernels:
    max_blocks = staticmethod(max_blocks)

    def __init__(self, gpu: HipDevice, executable: Executable) -> None:
        if executable.target != gpu.target:
            raise ResourceError(
                f"the code is for {executable.target}, and this GPU is a {gpu.architecture}: "
                f"compile for {gpu.target}"
            )
        self._gpu, self._functions = gpu, dict[str, c_void_p]()
        if not executable.launches:
            return
        # It is held, since the runtime may keep using it.
        self._image = code_object(executable.code, gpu.architecture)
        with gpu.current() as call:
            module = call.result(c_void_p, "hipModuleLoadData", self._image)
            release_with(self, gpu.unload, module)
            for name in {launch.kernel for launch in executable.launches}:
                found = call.result(c_void_p, "hipModuleGetFunction", module, name.encode())
                self._functions[name] = found

    def launch(
        self, launch: Launch, blocks: int, addresses: Sequence[int], sizes: Sequence[int]
    ) -> None:
        function, shape = self._functions[launch.kernel], (blocks, 1, 1, launch.threads, 1, 1, 0)
        parameters = parameter_pointers([*addresses, *sizes])
        with self._gpu.current() as call:
            call("hipModuleLaunchKernel", function, *map(c_uint, shape), _STREAM, parameters, None)


_gpu = functools.cache(HipDevice)


def current_device() -> HipDevice:
    """The calling thread's, which at first is the first."""
    call = runtime()
    call.result(c_int, "hipGetDeviceCount")  # this is the call that says when there is none
    return _gpu(call, call.result(c_int, "hipGetDevice").value)


def on_gpu(executable: Executable, threads: int | None, siblings: Sequence[Program]) -> Program:
    gpu = current_device()
    return GpuProgram(executable, gpu, HipKernels(gpu, executable), siblings)
