"""All that reaches below llvmlite's documented interface, and so pins its version.

llvmlite has one lock for all of LLVM. LLVM itself needs none between threads that share no context
and no machine, so `emit` goes round it. A fork waits until no other thread is inside LLVM, or the
child would inherit that thread's locks and nobody to release them.

If a release of llvmlite hides that lock elsewhere, every call goes through it. The code is then the
same, but threads take turns in LLVM, and a fork waits only for `emit`.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from llvmlite.binding import ffi

from ._native import call_as_finalizer

_emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory
try:
    _lock, _wrapper, _emit = ffi.lib._lock._lock, type(ffi.lib._lock), _emit._cfn
except AttributeError:
    _lock = threading.RLock()
else:
    # llvmlite takes and releases its lock in two Python methods. Ctrl-C in either would leave it
    # held, and every other thread waiting. The lock's own methods are C, which no handler
    # interrupts. They lack only the callbacks with which a profiler may time the lock.
    _wrapper.__enter__, _wrapper.__exit__ = _lock.__enter__, _lock.__exit__

# These are reentrant, since a signal handler can fork on a thread that holds them.
_entrance = threading.RLock()
_inside: set[threading.RLock] = set()


def parse(context: Any, ir: str, layout: str) -> Any:
    """A verified module, which its context deletes. It stays a bare pointer: llvmlite's wrapper
    would delete it again, if an interrupt let it outlive the context."""
    with ffi.OutputString() as error:
        module = ffi.lib.LLVMPY_ParseAssembly(context, ir.encode(), error)
        if error:
            raise RuntimeError(f"LLVM cannot parse the IR: {error}")
    ffi.lib.LLVMPY_SetDataLayout(module, layout.encode())
    with ffi.OutputString() as error:
        if ffi.lib.LLVMPY_VerifyModule(module, error):
            raise RuntimeError(str(error))
    return module


def emit(machine: Any, module: Any, assembly: bool, held: contextlib.ExitStack) -> Any:
    """A buffer with the module's code, which lives as long as `held`."""
    with ffi.OutputString() as error:
        with outside_llvmlites_lock():
            buffer = _emit(machine, module, int(not assembly), error)
        if not buffer:
            raise RuntimeError(str(error))
    held.callback(ffi.lib.LLVMPY_DisposeMemoryBuffer, buffer)
    return buffer


def bytes_of(buffer: Any) -> bytes:
    start = ffi.lib.LLVMPY_GetBufferStart(buffer)
    return ctypes.string_at(start, ffi.lib.LLVMPY_GetBufferSize(buffer))


@contextlib.contextmanager
def outside_llvmlites_lock() -> Iterator[None]:
    """For a call into LLVM that does not take that lock. A fork waits for its end."""
    with (lock := threading.RLock()):
        try:
            with _entrance:
                _inside.add(lock)
            yield
        finally:
            _inside.discard(lock)


def _hold() -> None:
    _entrance.acquire()
    for lock in list(_inside):
        with lock:
            pass
    _lock.acquire()


def _release() -> None:
    _lock.release()
    _entrance.release()


# Python discards what these hooks raise, as it does a finalizer's.
_before, _after = (partial(call_as_finalizer, hook) for hook in (_hold, _release))
os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
