"""The WebGPU device: its buffers, and the commands that wait to be submitted together."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensmith_dialect.errors import ResourceError
from tensmith_dialect.types import Array
from tensmith_runtime.gpu.addresses import AddressSpace
from tensmith_runtime.gpu.driver import Device

from . import loop_limit
from .adapter import best_adapter, largest_tensor, open_device, reporting
from .interface import MOST_NUMBERS

# A launch's numbers start at a multiple of so many, and a submission has room for this many.
_NUMBERS_ALIGNMENT, _NUMBERS_ROOM = 64, 64 * 256
_MOST_GROUPS = 65535  # along one dimension
_LEAST_BUFFER = 8  # bytes: a binding has room for one element at least
_REMEMBERED_GROUPS = 4096


class _Copy(NamedTuple):
    source: Any
    source_offset: int
    target: Any
    target_offset: int
    size: int


class _Dispatch(NamedTuple):
    pipeline: Any
    tensors: Any  # a bind group
    numbers_offset: int
    groups: int


def _whole_words(size: int) -> int:
    return size + -size % 4


class WebGpuDevice(Device):
    """Each allocation is a buffer of its own, and is only ever addressed from its start."""

    lends_apart = True

    def __init__(self, adapter: Any) -> None:
        self.name, self.largest = adapter.info["device"], largest_tensor(adapter)
        self.is_software = adapter.info["adapter_type"] == "CPU"
        self._watches_loops = loop_limit.may_cut_loops(adapter)
        self._gpu = open_device(adapter, more_bindings=self._watches_loops)
        self._process, self._lock = os.getpid(), threading.RLock()
        self._buffers = AddressSpace[Any]()
        self._commands: list[_Copy | _Dispatch] = []
        self._numbers: list[int] = []
        self._groups: dict[tuple[Any, ...], Any] = {}
        self._status = self.buffer(4)  # of `loop_limit`, and what `synchronize` waits for
        self._uniform = self._gpu.create_buffer(
            size=4 * (_NUMBERS_ROOM + MOST_NUMBERS), usage="UNIFORM|COPY_DST"
        )
        kinds = [{"type": "uniform", "has_dynamic_offset": True}]
        resources = [{"buffer": self._uniform, "size": 4 * MOST_NUMBERS}]
        if self._watches_loops:
            kinds.append({"type": "storage"})
            resources.append({"buffer": self._status})
        self._launch_layout = self._layout(kinds)
        self._launch_group = self._group(self._launch_layout, resources)

    @contextlib.contextmanager
    def _doing(self, action: str) -> Iterator[None]:
        if os.getpid() != self._process:
            raise ResourceError("WebGPU cannot be used in a process forked after its first use")
        with self._lock, reporting(action):
            yield

    # Memory

    def buffer(self, size: int) -> Any:
        if size > self.largest:
            raise ResourceError(
                f"a buffer of {size} bytes is beyond the {self.largest} that WebGPU binds on "
                f"{self.name}"
            )
        with self._doing(f"allocate {size} bytes"):
            size = max(_whole_words(size), _LEAST_BUFFER)
            return self._gpu.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")

    def buffer_at(self, address: int) -> Any:
        return self._buffers[address][0]

    def allocate(self, size: int) -> int:
        return self._buffers.add(self.buffer(size))

    def free(self, address: int) -> None:
        """The memory goes with the last reference, which a waiting command may hold."""
        self._buffers.remove(address)
        self._groups = {}

    def upload(self, address: int, source: Array) -> None:
        data, buffer = source.reshape(-1).view(np.uint8), self.buffer_at(address)
        whole = data.size - data.size % 4
        with self._doing("write to the GPU"):
            self._submit()
            if whole:
                self._gpu.queue.write_buffer(buffer, 0, data[:whole])
            if whole < data.size:
                self._gpu.queue.write_buffer(buffer, whole, data[whole:].tobytes().ljust(4, b"\0"))

    def download(self, target: Array, address: int) -> None:
        if target.nbytes:
            data = self._read(self.buffer_at(address), _whole_words(target.nbytes))
            target.reshape(-1).view(np.uint8)[:] = data[: target.nbytes]

    def _read(self, buffer: Any, size: int) -> Array:
        with self._doing("read from the GPU"):
            self._submit()
            return np.frombuffer(self._gpu.queue.read_buffer(buffer, 0, size), np.uint8)

    def move(self, target: int, source: int, size: int) -> None:
        self.copy(self.buffer_at(source), 0, self.buffer_at(target), 0, _whole_words(size))

    def copy(self, source: Any, start: int, target: Any, to: int, size: int) -> None:
        with self._doing("copy on the GPU"):
            self._commands.append(_Copy(source, start, target, to, size))

    def synchronize(self) -> None:
        with self._doing("wait for the GPU"):
            if self._read(self._status, 4).any():
                self._gpu.queue.write_buffer(self._status, 0, bytes(4))
                raise ResourceError(loop_limit.MESSAGE)

    # Kernels

    def _layout(self, kinds: Sequence[Any]) -> Any:
        entries = [
            {"binding": at, "visibility": "COMPUTE", "buffer": x} for at, x in enumerate(kinds)
        ]
        return self._gpu.create_bind_group_layout(entries=entries)

    def _group(self, layout: Any, resources: Sequence[Any]) -> Any:
        entries = [{"binding": at, "resource": x} for at, x in enumerate(resources)]
        return self._gpu.create_bind_group(layout=layout, entries=entries)

    def module(self, source: str) -> Any:
        with self._doing("compile the program"):
            code = loop_limit.watched(source) if self._watches_loops else source
            return self._gpu.create_shader_module(code=code)

    def pipeline(self, module: Any, kernel: str, writes: Sequence[bool]) -> tuple[Any, Any]:
        """A kernel that is ready to run, and the layout of its bindings."""
        with self._doing(f"compile {kernel}"):
            own = self._layout([{"type": "storage" if x else "read-only-storage"} for x in writes])
            both = self._gpu.create_pipeline_layout(bind_group_layouts=[self._launch_layout, own])
            stage = {"module": module, "entry_point": kernel}
            return self._gpu.create_compute_pipeline(layout=both, compute=stage), own

    def dispatch(
        self, pipeline: tuple[Any, Any], buffers: Sequence[Any], groups: int, numbers: Sequence[int]
    ) -> None:
        (code, layout), numbers = pipeline, [0, groups, *numbers]
        with self._doing("launch a kernel"):
            if (tensors := self._groups.get(key := (layout, *buffers))) is None:
                if len(self._groups) >= _REMEMBERED_GROUPS:
                    self._groups = {}
                tensors = self._groups[key] = self._group(layout, [{"buffer": x} for x in buffers])
            self._commands.append(_Dispatch(code, tensors, 4 * len(self._numbers), groups))
            self._numbers += numbers + [0] * (-len(numbers) % _NUMBERS_ALIGNMENT)
            if len(self._numbers) >= _NUMBERS_ROOM:
                self._submit()

    def _submit(self) -> None:
        commands, numbers, self._commands, self._numbers = self._commands, self._numbers, [], []
        if not commands:
            return
        if numbers:
            self._gpu.queue.write_buffer(self._uniform, 0, np.array(numbers).astype(np.int32))
        encoder, computing = self._gpu.create_command_encoder(), None
        for command in commands:
            if isinstance(command, _Copy):
                if computing:
                    computing.end()
                computing = None
                encoder.copy_buffer_to_buffer(*command)
                continue
            computing = computing or encoder.begin_compute_pass()
            computing.set_pipeline(command.pipeline)
            computing.set_bind_group(0, self._launch_group, [command.numbers_offset])
            computing.set_bind_group(1, command.tensors)
            rows = -(-command.groups // _MOST_GROUPS)  # the kernel leaves out the surplus
            computing.dispatch_workgroups(-(-command.groups // rows), rows)
        if computing:
            computing.end()
        self._gpu.queue.submit([encoder.finish()])


@functools.cache
def current_device() -> WebGpuDevice:
    return WebGpuDevice(best_adapter())
