"""A module's kernels to LLVM IR, and from there to assembly, PTX or an object file.

No optimization pipeline runs. The recipes have already vectorized, hoisted and shared what there
is to, and the pipeline would triple the time for the same code.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from tensmith.targets import Cpu, Target
from tensmith_dialect.ir import Module
from tensmith_runtime.finalizers import interruptible, on_collection

from .artifacts.symbols import symbols_of
from .cpu.emitter import CpuEmitter
from .cuda.nvptx import PtxEmitter


def llvm_ir(module: Module, target: Target, symbols: Mapping[str, str] | None = None) -> str:
    """The kernels that `symbols` names, by default all."""
    emitter, declarations = CpuEmitter if isinstance(target, Cpu) else PtxEmitter, dict[str, None]()
    functions = [
        emitter(module.functions[name], symbol, target, declarations).text()
        for name, symbol in (symbols_of(module) if symbols is None else symbols).items()
    ]
    return "\n".join([f'target triple = "{target.triple}"', *declarations, *functions, ""])


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm  # late: passes over the graph need no LLVM

    import tensmith_runtime.forks  # noqa: F401 (it registers its hooks)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def generator_version() -> str:
    import llvmlite.binding

    return f"llvmlite {llvmlite.__version__}, LLVM {llvmlite.binding.llvm_version_info}"


class Machine:
    """LLVM's code generator for a target. It takes one job at a time."""

    def __init__(self, target: Target) -> None:
        self.handle = (
            _llvm()
            .Target.from_triple(target.triple)
            .create_target_machine(
                cpu=target.name, features=target.features, opt=2, reloc="pic", codemodel="small"
            )
        )
        self.layout = str(self.handle.target_data)
        on_collection(self, vars(self).clear)  # llvmlite's finalizer then runs in there


class Job:
    """One text's way through LLVM. Only `run` takes long, and any thread may call it."""

    def __init__(self, ir: str, layout: str, assembly: bool) -> None:
        self._assembly, self._buffer, self._held = assembly, None, contextlib.ExitStack()
        # An interrupt may come before anybody can close the job, or while a thread still runs it.
        self._release, self._in_use = on_collection(self, self._held.close), threading.Lock()
        # A context of its own gives all its memory back, and deletes its module. That stays a bare
        # pointer: llvmlite's wrapper would delete it again, if an interrupt let it live longer.
        ffi, context = _llvm().ffi, self._held.enter_context(_llvm().create_context())
        with ffi.OutputString() as error:
            self._module = ffi.lib.LLVMPY_ParseAssembly(context, ir.encode(), error)
            if error:
                raise RuntimeError(f"LLVM cannot parse the IR: {error}")
        ffi.lib.LLVMPY_SetDataLayout(self._module, layout.encode())
        with ffi.OutputString() as error:
            if ffi.lib.LLVMPY_VerifyModule(self._module, error):
                raise RuntimeError(str(error))

    def run(self, machine: Machine) -> None:
        """Does nothing the second time, or once the job is closed."""
        with self._in_use:
            if not self._buffer and self._module:
                self._emit(machine)

    def _emit(self, machine: Machine) -> None:
        # llvmlite has one lock for all of LLVM, but LLVM itself needs none between threads that
        # share no context and no machine. So this one call goes to the function under the lock.
        from tensmith_runtime.forks import outside_llvmlites_lock  # late: it loads LLVM

        ffi = _llvm().ffi
        with ffi.OutputString() as error:
            emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
            with outside_llvmlites_lock():
                self._buffer = emit(machine.handle, self._module, int(not self._assembly), error)
            if not self._buffer:
                raise RuntimeError(str(error))
        self._held.callback(ffi.lib.LLVMPY_DisposeMemoryBuffer, self._buffer)

    def code(self) -> bytes:
        lib = _llvm().ffi.lib
        start, size = (
            lib.LLVMPY_GetBufferStart(self._buffer),
            lib.LLVMPY_GetBufferSize(self._buffer),
        )
        return ctypes.string_at(start, size)

    def close(self) -> None:
        with self._in_use:
            self._module = None
            self._release()


@interruptible
def generate(ir: str, target: Target, assembly: bool) -> bytes:
    """Assembly (for a GPU, PTX), or else an object file."""
    machine = Machine(target)
    with contextlib.closing(Job(ir, machine.layout, assembly)) as job:
        job.run(machine)
        return job.code()
