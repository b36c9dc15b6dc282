"""The back end for x86-64 and AArch64."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tensmith.backends.artifacts.folder import publish
from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.backends.backend import Backend, Format, Lowering
from tensmith.backends.declaration import is_declared
from tensmith.backends.llvm.backlog import Backlog
from tensmith.backends.llvm.codegen import generate
from tensmith.backends.registry import source_of
from tensmith.recipes.families import recipes_for
from tensmith.targets import Cpu, Target
from tensmith_dialect.ir import Module
from tensmith_runtime import Executable
from tensmith_runtime.executable import ENTRY_POINT

from .emitter import CpuEmitter
from .image import header, object_file
from .legality import LEGALITY, scratch_layout


def _generate(module: Module, target: Target, backlog: Backlog) -> Callable[[], dict[str, Any]]:
    """An object file for each kernel, so that threads share the work, and programs the code."""
    started = {
        symbol: backlog.add(partial(source_of, module, target, {name: ENTRY_POINT}), target)
        for name, symbol in symbols_of(module).items()
        if not is_declared(module.functions[name])
    }
    return lambda: {"objects": {symbol: code() for symbol, code in started.items()}}


def _write_image(
    _: Executable, lower: Lowering, target: Target, folder: Path, name: str
) -> list[Path]:
    lowered, executable = lower()
    files = {
        f"{name}.o": [memoryview(object_file(lowered, executable, target, name))],
        f"{name}.h": [memoryview(header(executable, name).encode())],
    }
    return publish(files, folder)


def _write_c(_: Executable, lower: Lowering, target: Cpu, folder: Path, name: str) -> list[Path]:
    from tensmith.backends.c.files import write_files  # late: no JIT needs it

    return write_files(LEGALITY, *lower(), target, folder, name)


BACKEND = Backend(
    recipes=recipes_for("cpu"),
    legality=LEGALITY,
    render=CpuEmitter.render,
    generate=_generate,
    memory=lambda kernel: (scratch_layout(kernel)[1], 0),
    formats={
        "asm": Format(".s", lambda module, cpu: generate(source_of(module, cpu), cpu, True)),
        "llvm": Format(".ll", source_of),
        "obj": Format(files=_write_image),
        "c": Format(files=_write_c),
    },
    default_target=lambda device: None,
    has_objects=True,
)
