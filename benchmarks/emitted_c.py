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
from tensmith.driver import compile_module, lower_module
from tensmith.frontend.specialize import import_variant
from tensmith.frontend.table import open_source
from tensmith.options import Options
from tensmith_dialect.signature import Tensor
from tensmith_dialect.types import Array
from tensmith_runtime import Executable, Program
from tensmith_runtime.program import contiguous

_free = ctypes.CDLL(None).free
_free.argtypes = [ctypes.c_void_p]


class Error(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int), ("message", ctypes.c_char * 512))


def emit(
    source: Any, folder: Path, name: str = "program", target: str | None = None, **options: Any
) -> Executable:
    """Gives the same program as the JIT compiled it."""
    variant = import_variant(open_source(source), Options(machine=target, **options))
    module, chosen = variant.module, variant.options
    executable, write = (
        compile_module(module, chosen),
        backend_for(chosen.target).formats["c"].files,
    )
    assert write
    write(executable, lambda: lower_module(module, chosen), chosen.target, folder, name)
    return executable


def build(folder: Path, command: Sequence[str], name: str = "program") -> Path:
    library = folder / f"{name}.so"
    files = [str(folder / f"{name}.c"), "-o", str(library), "-lm"]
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
        start, self._run, close = (
            functions[f"{library.stem}_{x}"] for x in ("open", "run", "close")
        )
        start.restype, self._run.argtypes = ctypes.c_void_p, [ctypes.c_void_p] * 4
        weights = bytes(library.with_suffix(".weights"))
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
        return out or [*self._owned(iter(results.tolist()))]

    def _owned(self, words: Iterator[int]) -> Iterator[Array | None]:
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
