"""The few calls through which programs reach a GPU, or the simulator of one."""

from __future__ import annotations

import contextlib
import ctypes
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tensmith_dialect.errors import ResourceError
from tensmith_dialect.types import Array
from tensmith_runtime.executable import Launch

from .streams import Library, Stream

# Kernels move 16 bytes at a time, and count on every tensor to start at a multiple of that.
TENSOR_ALIGNMENT = 16


class DeclinedCode(ResourceError):
    """The device's own compiler gives up on correct code. It may take another schedule's."""


def parameter_pointers(arguments: Sequence[int]) -> ctypes.Array[ctypes.c_uint64]:
    """A pointer to each argument, as CUDA and HIP take them, and then the arguments themselves. The
    driver reads each parameter's width from its cell, whose low bytes come first."""
    count = len(arguments)
    cells = (ctypes.c_uint64 * (2 * count))()
    first = ctypes.addressof(cells) + 8 * count
    cells[:] = [*range(first, first + 8 * count, 8), *arguments]
    return cells


class Driver(Protocol):
    """Device memory is addressed by plain integers. Calls and launches take effect in order."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """The address of `size` uninitialized bytes, aligned to 256. `size` may be 0."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, source: Array) -> None:
        """Copies a contiguous array's bytes to the device."""

    @abstractmethod
    def download(self, target: Array, address: int) -> None:
        """Fills a contiguous array from the device, once all earlier launches have ended."""

    @abstractmethod
    def synchronize(self) -> None: ...


class Kernels(Protocol):
    """An Executable's code on a device, until this object is collected."""

    def max_blocks(self, launch: Launch) -> int: ...

    def launch(
        self, launch: Launch, blocks: int, addresses: Sequence[int], sizes: Sequence[int]
    ) -> None:
        """There is an address for each of the launch's buffers, and a number for each size."""


class Device(Driver):
    """The Driver of a real GPU. Arrays stay on it between calls, and its launches can be timed.
    Any other Driver is a simulator, and gives each buffer an allocation of its exact length."""

    ordinal = 0
    # Where its addresses are real ones: DLPack's kinds of the memory that it reads, its own first.
    dlpack_kinds: tuple[int, ...] = ()
    is_software = False  # whether a CPU plays its part
    # Whether tensors that are live together need allocations of their own. In WebGPU a kernel
    # cannot bind one buffer both to read and to write, and a buffer may be as short as 256 MiB.
    lends_apart = False

    @property
    def dlpack_stream(self) -> int | None:
        """DLPack's number of the stream that this thread's work goes to."""
        return None

    @abstractmethod
    def move(self, target: int, source: int, size: int) -> None:
        """Copies bytes from one address to another, in order with the launches."""

    @staticmethod
    def library_of(array: Any) -> Library | None:
        """The one that made the array, if this device can join its streams."""
        return None

    def on(self, stream: Stream | None) -> contextlib.AbstractContextManager[None]:
        """Meanwhile this thread's work goes to that stream, or else to the device's default one."""
        return contextlib.nullcontext()

    def drain(self) -> None:
        """Waits for the work on every stream."""
        self.synchronize()

    def time(self, launches: Sequence[Callable[[], None]]) -> list[float]:
        """Runs the launches, and gives the seconds of each: by the host's clock, unless the
        device has a better one."""
        seconds = []
        self.synchronize()
        for launch in launches:
            start = time.perf_counter()
            launch()
            self.synchronize()
            seconds.append(time.perf_counter() - start)
        return seconds
