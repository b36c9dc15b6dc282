"""LLVM IR to assembly, PTX or an object file.

No optimization pipeline runs. The recipes have already vectorized, hoisted and shared what there
is to, and the pipeline would triple the time for the same code.
"""

from __future__ import annotations

import contextlib
import threading
from functools import cache
from typing import Any

from tensmith.targets import Target
from tensmith_runtime.finalizers import interruptible, on_collection


def _internals() -> Any:
    from tensmith_runtime import llvm_internals  # late: it loads LLVM

    return llvm_internals


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm  # late: passes over the graph need no LLVM

    _internals()  # it registers the hooks that make a fork safe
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
        # A context of its own gives all its memory back. It is dropped rather than closed: after an
        # interrupt in llvmlite's `close`, its finalizer would free the context a second time.
        context = [_llvm().create_context()]
        self._held.callback(context.clear)
        self._module = _internals().parse(context[0], ir, layout)

    def run(self, machine: Machine) -> None:
        """Does nothing the second time, or once the job is closed."""
        with self._in_use:
            if not self._buffer and self._module:
                emit = _internals().emit
                self._buffer = emit(machine.handle, self._module, self._assembly, self._held)

    def code(self) -> bytes:
        return bytes(_internals().bytes_of(self._buffer))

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
