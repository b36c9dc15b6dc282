"""A source file's kernels, compiled for the host, and the faults that running them can find."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from tensmith_dialect.errors import Error, InputError, ResourceError, did_you_mean
from tensmith_runtime.gpu.memory import release_with

from .build import build, unload
from .source import ENTRY_PREFIX, Dialect, as_cpp

Kind = Literal["out-of-bounds", "misaligned", "race", "divergence"]

MOST_THREADS = 1024
# Between two batches, Python answers Ctrl-C.
_BLOCKS_AT_ONCE = 16
# Unoptimized code compiles fastest, and has each access and each barrier just as the source does.
_KERNEL_FLAGS = ("-O0", "-fsanitize=thread", "-fno-strict-aliasing")
_ONE_LAUNCH = threading.RLock()


class KernelFault(Error):
    """A kernel did something whose result a GPU leaves undefined."""

    def __init__(self, kind: Kind, message: str, kernel: str, block: int, thread: int) -> None:
        super().__init__(f"{kind}: {message} (kernel {kernel}, block {block}, thread {thread})")
        self.kind, self.kernel, self.block, self.thread = kind, kernel, block, thread


class Region(NamedTuple):
    """Memory that a launch may touch."""

    name: str
    start: int
    bytes: int


class _Region(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("start", ctypes.c_uint64), ("bytes", ctypes.c_uint64))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_uint64)),
        ("buffers", ctypes.POINTER(_Region)),
        *((x, ctypes.c_uint) for x in ("buffer_count", "first_block", "blocks", "threads")),
        *((x, ctypes.c_uint) for x in ("subgroup", "shared_bytes", "flushes")),
    )


class _Fault(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char_p),
        ("message", ctypes.c_char * 256),
        *((x, ctypes.c_uint) for x in ("block", "thread")),
    )


@functools.cache
def _scheduler() -> Callable[[object, object], object]:
    return build('#include "scheduler.cpp"\n', ["-O1"]).shim_run


class Library:
    def __init__(self, source: str, dialect: Dialect) -> None:
        text, self.kernels = as_cpp(source, dialect)
        self._dialect, self._run, header = dialect, _scheduler(), dialect.header
        macros = (f"-D{name}" for name in dialect.macros)
        flags = [*_KERNEL_FLAGS, *macros, "-I", str(header.parent), "-include", str(header)]
        self._code = build(text, flags)
        release_with(self, unload, self._code)

    def launch(
        self,
        kernel: str,
        blocks: int,
        threads: int,
        arguments: Sequence[int],
        regions: Sequence[Region],
    ) -> None:
        """It has ended when this returns."""
        if kernel not in self.kernels:
            raise InputError(f"there is no kernel '{kernel}'{did_you_mean(kernel, self.kernels)}")
        if not 0 < threads <= MOST_THREADS:
            raise InputError(f"a block has from 1 to {MOST_THREADS} threads, not {threads}")
        entry = ctypes.cast(self._code[ENTRY_PREFIX + kernel], ctypes.c_void_p)
        cells = (ctypes.c_uint64 * len(arguments))(*arguments)
        named = (_Region(x.name.encode(), x.start, x.bytes) for x in regions)
        buffers = (_Region * len(regions))(*named)
        machine = self._dialect.subgroup, self._dialect.shared_bytes, self._dialect.flushes
        for first in range(0, blocks, _BLOCKS_AT_ONCE):
            count, fault = min(blocks - first, _BLOCKS_AT_ONCE), _Fault()
            launch = _Launch(entry, cells, buffers, len(regions), first, count, threads, *machine)
            with _ONE_LAUNCH:
                self._run(ctypes.byref(launch), ctypes.byref(fault))
            if fault.kind == b"resources":
                raise ResourceError(f"{kernel} cannot run: {fault.message.decode()}")
            if fault.kind:
                kind, message = fault.kind.decode(), fault.message.decode()
                raise KernelFault(kind, message, kernel, fault.block, fault.thread)
