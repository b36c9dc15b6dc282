"""Runs CPU code with guard pages around all that the runtime would pack together: each tensor of
the workspace, each constant, and each buffer in a task's scratch.

Memory starts out as NaN, and tasks run in a random order, so neither can be relied on.
"""

import ctypes
from contextlib import contextmanager
from random import Random
from unittest import mock

import numpy as np

from tensmith.backends.cpu.legality import scratch_layout
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import WORKERS
from tensmith_runtime import Program
from tensmith_runtime.instructions import Buffer, Walk
from tensmith_runtime.linker import link
from tests.support.afresh import compiling_afresh
from tests.support.guard_pages import GUARD, guarded, mapped

# Scratch buffer n lies in stretch n, of which a guard takes the end. One more guard precedes all.
_STRETCH = 32 << 20
_ROOM = _STRETCH - GUARD
_SPOILED = 64 << 10  # bytes of a scratch buffer
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_POLL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


@contextmanager
def fenced_scratch(at_end):
    """Kernels that are compiled meanwhile have each scratch buffer at one end of its stretch."""

    def layout(function):
        offsets = {}
        for at, op in enumerate(scratch_layout(function)[0]):
            length = op.result.type.count * op.result.type.element.bytes
            offsets[op] = at * _STRETCH + (_ROOM - length if at_end else 0)
        return offsets, len(offsets) * _STRETCH

    with (
        compiling_afresh(),
        mock.patch("tensmith.backends.cpu.legality.scratch_layout", layout),
        mock.patch("tensmith.backends.cpu.backend.scratch_layout", layout),
    ):
        yield


class FencedProgram(Program):
    """Of an executable that was compiled under `fenced_scratch`, with the same `at_end`."""

    def __init__(self, executable, threads, at_end):
        super().__init__(executable)
        self._library, self._threads, self._at_end = link(executable), threads, at_end
        self._constants = [guarded(array, at_end) for array in executable.constants]
        longest = max((launch.scratch_bytes for launch in executable.launches), default=0)
        self._scratch = mapped(GUARD + longest, range(0, GUARD + longest, _STRETCH))[GUARD:]
        self.scratch_address = self._scratch.ctypes.data

    def is_stopped(self):
        """What a kernel's long loops ask."""
        return False

    def _spoiled(self, length):
        return guarded(np.full(length, 0xFF, np.uint8), self._at_end)

    def _execute(self, arguments, out):
        executable, status = self.executable, guarded(np.zeros(1, np.int32), self._at_end)
        arguments = [np.require(x, requirements="C") for x in arguments]
        bound = {**executable.signature.bind(arguments), WORKERS: self._threads}
        late = executable.signature.open_outputs
        if out is None:
            shapes = (
                () if at in late else x.type.concrete_shape(bound)
                for at, x in enumerate(self.outputs)
            )
            out = [np.empty(shape, x.dtype) for shape, x in zip(shapes, self.outputs, strict=True)]
        given = {"input": arguments, "output": out, "constant": self._constants, "status": [status]}
        arrays = {x: self._spoiled(sizes.evaluate(x.bytes, bound)) for x in executable.temporaries}
        arrays |= {x: given[x.kind][x.index] for x in executable.buffers if x.kind in given}
        addresses, heap = {buffer: array.ctypes.data for buffer, array in arrays.items()}, {}

        def read(address, length):
            return int.from_bytes(ctypes.string_at(address, length), "little", signed=True)

        def allocate(address, length):
            heap.pop(address, None)
            block = self._spoiled(length)
            heap[block.ctypes.data] = block
            return block.ctypes.data

        walk = Walk(bound, addresses, read, allocate, executable.signature.pinned)
        for at in walk.launches(executable.host_program):
            self._launch(executable.launches[at], addresses, bound)
            if status[0]:
                raise executable.failure(int(status[0]))
        for at in late:
            type = self.outputs[at].type
            data = ctypes.string_at(
                addresses[Buffer("output", at)], sizes.evaluate(type.bytes, bound)
            )
            out[at] = np.frombuffer(data, type.element.dtype).reshape(type.concrete_shape(bound))
        return out

    def _launch(self, launch, addresses, bound):
        kernel = _KERNEL(self._library.addresses[launch.kernel])
        buffers = np.array([addresses[buffer] for buffer in launch.buffers], np.uint64)
        passed = [sizes.evaluate(size, bound) for size in launch.sizes]
        poll = _POLL(lambda context: self.is_stopped())
        given = np.array([0, ctypes.cast(poll, ctypes.c_void_p).value, *passed], np.int64)[2:]
        for stretch in range(0, launch.scratch_bytes, _STRETCH):
            start = stretch + (_ROOM - _SPOILED if self._at_end else 0)
            self._scratch[start : start + _SPOILED] = 0xFF
        tasks = list(range(sizes.evaluate(launch.tasks, bound)))
        if sizes.evaluate(launch.cycles, bound):  # or else it keeps to one thread
            Random(len(tasks)).shuffle(tasks)
        tables = buffers.ctypes.data, given.ctypes.data
        for task in tasks:
            kernel(*tables, task, self.scratch_address)
