"""The back end for WebGPU."""

from __future__ import annotations

import importlib.resources
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tensmith.backends.artifacts.bundle import Code, write_bundle
from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.backends.backend import Backend, Format
from tensmith.backends.legalize.kernel import Legality
from tensmith.backends.legalize.shared_memory import block_threads, shared_bytes
from tensmith.backends.llvm.backlog import Backlog
from tensmith.backends.registry import source_of
from tensmith.backends.source.text import render
from tensmith.recipes.families import recipes_for
from tensmith.targets.webgpu import WebGpu
from tensmith_dialect.ir import Function, Module
from tensmith_runtime import Executable
from tensmith_runtime.webgpu import interface

from .kernel import WgslPrinter
from .language import WGSL
from .memory import Layout

LOADER = "tensmith.js"


def _render(kernels: Iterable[tuple[str, Function]], target: WebGpu, module: Module) -> str:
    def checked() -> Iterator[tuple[str, Function]]:
        for symbol, kernel in kernels:
            block_threads(kernel, target)
            yield symbol, kernel

    return render(WGSL, checked(), module, WgslPrinter)


def _generate(module: Module, target: Any, backlog: Backlog) -> Callable[[], dict[str, Any]]:
    kernels = {
        symbol: BACKEND.legalized(module.functions[name], target)
        for name, symbol in symbols_of(module).items()
    }
    fields = {
        "code": _render(kernels.items(), target, module).encode(),
        "objects": {x: interface.encoded(Layout(kernels[x], x).bindings) for x in kernels},
    }
    return lambda: fields


def _write_files(program: Executable, folder: Path) -> list[Path]:
    loader = (importlib.resources.files(__package__) / LOADER).read_bytes()
    code = Code(
        {"source": ("kernels.wgsl", program.code), "loader": (LOADER, loader)},
        lambda launch: {
            "bindings": interface.as_data(interface.decoded(program.objects[launch.kernel]))
        },
    )
    return write_bundle(program, code, folder)


_WGSL = Format(
    ".wgsl",
    source_of,
    lambda program, lower, gpu, folder, name: _write_files(program, folder),
    target="webgpu",
)
BACKEND: Backend = Backend(
    recipes=recipes_for("gpu"),
    legality=Legality(lambda op, target: False, WebGpu.index, has_vectors=False),
    render=_render,
    generate=_generate,
    memory=lambda kernel: (0, shared_bytes(kernel)),
    formats={"wgsl": _WGSL},
    default_target=lambda device: "webgpu",
)
