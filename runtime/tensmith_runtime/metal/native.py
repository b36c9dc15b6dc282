"""The device `metal`: an Apple GPU, through PyObjC."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith_dialect.errors import ResourceError
from tensmith_dialect.types import Array
from tensmith_runtime.executable import Executable, Launch
from tensmith_runtime.gpu.addresses import AddressSpace
from tensmith_runtime.gpu.driver import TENSOR_ALIGNMENT, DeclinedCode, Device
from tensmith_runtime.gpu.program import GpuProgram
from tensmith_runtime.program import Program

from . import slots
from .failures import THREADGROUP_OVERFLOW, failure

_NO_GPU = 'device="metal-sim" runs the same code without one'
# Metal's own numbers: MTLGPUFamilyApple7, MTLLanguageVersion3_1 (the first with bfloat),
# MTLResourceStorageModeShared, and MTLResourceUsageRead with MTLResourceUsageWrite.
_APPLE7, _LANGUAGE, _SHARED_STORAGE, _READ_AND_WRITE = 1007, 3 << 16 | 1, 0, 3
# The GPU works on one batch of launches while the host encodes the next.
_LAUNCHES_PER_BATCH = 64


class _Pending(threading.local):
    """A thread's work that has not been waited for. Its last command buffer may still be open."""

    def __init__(self) -> None:
        self.commands: list[Any] = []
        self.encoder: Any = None
        self.launches = 0


class MetalDevice(Device):
    """Its buffers are shared with the host, which copies in and out of them itself."""

    def __init__(self, metal: Any, objc: Any) -> None:
        # Outside an application, nothing else frees what Metal's calls return.
        self.metal, self.pool = metal, objc.autorelease_pool
        # The system's default device is the display's. Over ssh, or in a daemon, there may be none.
        if not (devices := metal.MTLCopyAllDevices()):
            raise ResourceError(f"Metal finds no GPU; {_NO_GPU}")
        self.handle = devices[0]  # a Mac with Apple's GPU has no other
        if not self.handle.supportsFamily_(_APPLE7):
            raise ResourceError(f"Tensmith needs an M1 or later, and this is {self.handle.name()}")
        self.buffers = AddressSpace[Any]()
        self._queue, self._pending = self.handle.newCommandQueue(), _Pending()

    def allocate(self, size: int) -> int:
        length = size + TENSOR_ALIGNMENT  # an empty tensor is bound too, and not at the very end
        if length > (most := self.handle.maxBufferLength()):
            raise ResourceError(f"a Metal buffer holds {most} bytes, not {size}")
        if (buffer := self.handle.newBufferWithLength_options_(length, _SHARED_STORAGE)) is None:
            raise ResourceError(f"the GPU has no memory for {size} bytes")
        return self.buffers.add(buffer)

    def free(self, address: int) -> None:
        self.buffers.remove(address)  # a command buffer keeps those that it uses

    def _bytes_at(self, address: int, length: int) -> Array:
        self.synchronize()
        buffer, offset = self.buffers[address]
        return np.frombuffer(buffer.contents().as_buffer(buffer.length()), np.uint8, length, offset)

    def upload(self, address: int, source: Array) -> None:
        self._bytes_at(address, source.nbytes)[:] = source.reshape(-1).view(np.uint8)

    def download(self, target: Array, address: int) -> None:
        target.reshape(-1).view(np.uint8)[:] = self._bytes_at(address, target.nbytes)

    def move(self, target: int, source: int, size: int) -> None:
        self._bytes_at(target, size)[:] = self._bytes_at(source, size)

    def encoder(self) -> Any:
        """For one more launch. It runs its launches in order."""
        pending = self._pending
        if pending.launches == _LAUNCHES_PER_BATCH:
            self._commit()
        if pending.encoder is None:
            commands = self._queue.commandBuffer()
            pending.encoder = commands.computeCommandEncoder()
            pending.commands.append(commands)
        pending.launches += 1
        return pending.encoder

    def _commit(self) -> None:
        pending = self._pending
        encoder, pending.encoder, pending.launches = pending.encoder, None, 0
        if encoder is not None:
            encoder.endEncoding()
            pending.commands[-1].commit()

    def synchronize(self) -> None:
        with self.pool():
            self._commit()
            committed, self._pending.commands = self._pending.commands, []
            for commands in committed:
                commands.waitUntilCompleted()
            for error in (x.error() for x in committed):
                if error is not None:
                    raise ResourceError(f"the GPU failed: {error.localizedDescription()}")


class MetalKernels:
    max_blocks = staticmethod(slots.max_blocks)

    def __init__(self, gpu: MetalDevice, executable: Executable) -> None:
        self._gpu, threads = gpu, {x.kernel: x.threads for x in executable.launches}
        with gpu.pool():
            library = self._library(executable.code.decode())
            self._pipelines = {x: self._pipeline(library, x, threads[x]) for x in threads}

    def _library(self, source: str) -> Any:
        options = self._gpu.metal.MTLCompileOptions.alloc().init()
        options.setLanguageVersion_(_LANGUAGE)
        options.setFastMathEnabled_(False)
        library, error = self._gpu.handle.newLibraryWithSource_options_error_(source, options, None)
        if library is None:  # beside a library, an error is only warnings
            raise failure("the kernels", error.localizedDescription())
        return library

    def _pipeline(self, library: Any, kernel: str, threads: int) -> Any:
        if (function := library.newFunctionWithName_(kernel)) is None:
            raise ResourceError(f"the code has no kernel {kernel}")
        create = self._gpu.handle.newComputePipelineStateWithFunction_error_
        pipeline, error = create(function, None)
        if pipeline is None:
            raise failure(kernel, error.localizedDescription())
        if (most := pipeline.maxTotalThreadsPerThreadgroup()) < threads:
            raise DeclinedCode(
                f"Metal cannot run {kernel} ({THREADGROUP_OVERFLOW}): it has {threads} threads, "
                f"and its registers leave room for {most}"
            )
        return pipeline

    def launch(
        self, launch: Launch, blocks: int, addresses: Sequence[int], sizes: Sequence[int]
    ) -> None:
        gpu = self._gpu
        bound, further = slots.split([gpu.buffers[address] for address in addresses])
        with gpu.pool():
            encoder = gpu.encoder()
            encoder.setComputePipelineState_(self._pipelines[launch.kernel])
            for slot, (buffer, offset) in enumerate(bound):
                encoder.setBuffer_offset_atIndex_(buffer, offset, slot)
            for buffer, _ in further:
                encoder.useResource_usage_(buffer, _READ_AND_WRITE)
            if rest := slots.packed([x.gpuAddress() + offset for x, offset in further], sizes):
                encoder.setBytes_length_atIndex_(rest, len(rest), len(bound))
            grid, block = (gpu.metal.MTLSize(x, 1, 1) for x in (blocks, launch.threads))
            encoder.dispatchThreadgroups_threadsPerThreadgroup_(grid, block)


_gpu = functools.cache(MetalDevice)


def current_device() -> MetalDevice:
    try:
        import Metal
        import objc
    except ImportError as error:
        lacks = "PyObjC: pip install pyobjc-framework-Metal"
        lacks = lacks if sys.platform == "darwin" else f"a Mac's GPU; {_NO_GPU}"
        raise ResourceError(f'device="metal" needs {lacks}') from error
    return _gpu(Metal, objc)


def on_gpu(executable: Executable, threads: int | None, siblings: Sequence[Program]) -> Program:
    gpu = current_device()
    return GpuProgram(executable, gpu, MetalKernels(gpu, executable), siblings)
