"""Runs an Executable's WGSL through the shared launcher."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith_dialect.errors import ResourceError
from tensmith_runtime.executable import Executable, Launch
from tensmith_runtime.gpu.memory import Allocation
from tensmith_runtime.gpu.program import GpuProgram
from tensmith_runtime.program import Program

from .device import WebGpuDevice, current_device
from .interface import LARGEST_INDEX, decoded


class WgslKernels:
    def __init__(self, device: WebGpuDevice, executable: Executable) -> None:
        self._device = device
        self._bindings = {name: decoded(text) for name, text in executable.objects.items()}
        module = device.module(executable.code.decode()) if self._bindings else None
        self._pipelines = {
            name: device.pipeline(module, name, [x.writes for x in bindings])
            for name, bindings in self._bindings.items()
        }
        tables = {x.table for bindings in self._bindings.values() for x in bindings if x.table}
        self._tables = {table: Allocation(device, len(table)) for table in tables}
        for table, memory in self._tables.items():
            device.upload(memory.address, np.frombuffer(table, np.uint8))

    def max_blocks(self, launch: Launch) -> int:
        return LARGEST_INDEX - 2**16  # a grid is rounded up to whole rows

    def launch(
        self, launch: Launch, blocks: int, addresses: Sequence[int], sizes: Sequence[int]
    ) -> None:
        device, buffers, copies_back = self._device, [], []
        numbers = [word for size in sizes for word in (size & 0xFFFFFFFF, size >> 32)]
        for binding in self._bindings[launch.kernel]:
            own = [addresses[at] for at in binding.arguments]
            tensors = [*map(device.buffer_at, own or [self._tables[binding.table].address])]
            if len(tensors) == 1:
                buffers += tensors
                continue
            *starts, end = itertools.accumulate((x.size for x in tensors), initial=0)
            buffers.append(shared := self._shared_buffer(launch, len(tensors), end))
            numbers += [start // 4 for start in starts]
            for tensor, start in zip(tensors, starts, strict=True):
                device.copy(tensor, 0, shared, start, tensor.size)
                copies_back += [(shared, start, tensor, 0, tensor.size)] * binding.writes
        device.dispatch(self._pipelines[launch.kernel], buffers, blocks, numbers)
        for copy in copies_back:
            device.copy(*copy)

    def _shared_buffer(self, launch: Launch, tensors: int, size: int) -> Any:
        if size > self._device.largest:
            raise ResourceError(
                f"{launch.kernel} has more tensors than WebGPU has bindings, and the {tensors} "
                f"that share one take {size} bytes, of at most {self._device.largest}",
                launch.location,
            )
        return self._device.buffer(size)


def on_webgpu(executable: Executable, threads: int | None, siblings: Sequence[Program]) -> Program:
    device = current_device()
    return GpuProgram(executable, device, WgslKernels(device, executable), siblings)
