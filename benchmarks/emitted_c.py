"""What `tensmith emit --format c` writes, built as a shared library and called like any program."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tensmith
from tensmith.backends.registry import backend_for
from tensmith.driver import compile_module, lower_again
from tensmith.frontend.specialize import import_variant
from tensmith.frontend.table import open_source
from tensmith.options import Options
from tensmith_dialect.ir import Module
from tensmith_dialect.signature import Tensor
from tensmith_dialect.types import Array
from tensmith_runtime import Executable, Program
from tensmith_runtime.program import contiguous

_free = ctypes.CDLL(None).free
_free.argtypes = [ctypes.c_void_p]


class Error(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int), ("message", ctypes.c_char * 512))


def emit_module(module: Module, options: Options, folder: Path) -> Executable:
    """Writes program.c with its header and weights, and gives the JIT's form of the same."""
    executable, target = compile_module(module, options), options.target
    write = backend_for(target).formats["c"].files
    assert write
    write(executable, lambda: lower_again(module, options, executable), target, folder, "program")
    return executable


def emit(source: Any, folder: Path, target: str | None = None, **options: Any) -> Executable:
    variant = import_variant(open_source(source), Options(machine=target, **options))
    return emit_module(variant.module, variant.options, folder)


def build(folder: Path, command: Sequence[str]) -> Path:
    """Each library has a path of its own, or the loader would take it for an earlier one."""
    library = Path(tempfile.mkdtemp(dir=folder), "program.so")
    files = [str(folder / "program.c"), "-o", str(library), "-lm"]
    done = subprocess.run([*command, "-shared", "-fPIC", *files], capture_output=True, text=True)
    if done.returncode or done.stderr:
        raise RuntimeError(f"{' '.join(command)} says:\n{done.stderr[:4000]}")
    return library


def _members(tensors: Sequence[Tensor], arrays: Sequence[Array | None]) -> Array:
    """Each member of a struct is a pointer and then a shape, so all its words have 64 bits."""
    words = [0] * (not tensors)
    for tensor, x in zip(tensors, arrays, strict=True):
        words += [0] * (1 + tensor.type.rank) if x is None else [x.ctypes.data, *x.shape]
    return np.array(words, np.int64)


class CProgram(Program):
    def __init__(self, executable: Executable, library: Path, threads: int = 0) -> None:
        super().__init__(executable)
        functions, error = ctypes.CDLL(str(library)), Error()
        start, self._run, close = (functions[f"program_{x}"] for x in ("open", "run", "close"))
        start.restype, self._run.argtypes = ctypes.c_void_p, [ctypes.c_void_p] * 4
        weights = bytes(library.parent.with_name("program.weights"))
        self._session = ctypes.c_void_p(start(weights, threads, ctypes.byref(error)))
        if not self._session:
            raise tensmith.ResourceError(error.message.decode())
        weakref.finalize(self, close, self._session)

    def _execute(self, arguments: Sequence[Any], out: Sequence[Any] | None) -> Sequence[Any]:
        inputs, error = self.executable.signature.inputs, Error()
        arrays = [*map(contiguous, inputs, arguments)]
        given = _members(inputs, arrays)
        results = _members(self.outputs, out or [None] * len(self.outputs))
        if self._run(self._session, given.ctypes.data, results.ctypes.data, ctypes.byref(error)):
            raise tensmith.InputError(error.message.decode(errors="replace"))
        return out or [*self._allocated(iter(results.tolist()))]

    def _allocated(self, words: Iterator[int]) -> Iterator[Array | None]:
        for at, output in enumerate(self.outputs):
            address, *shape = (next(words) for _ in range(1 + output.type.rank))
            if at in self.executable.signature.donors:
                yield None  # the caller puts the argument here
                continue
            length = int(np.prod(shape)) * output.dtype.itemsize
            memory = (ctypes.c_char * length).from_address(address)
            weakref.finalize(memory, _free, address)
            yield np.frombuffer(memory, output.dtype).reshape(shape)


def compile_c(source: Any, command: Sequence[str], threads: int = 0, **options: Any) -> CProgram:
    with tempfile.TemporaryDirectory() as folder:
        executable = emit(source, Path(folder), **options)
        return CProgram(executable, build(Path(folder), command), threads)
