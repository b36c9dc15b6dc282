"""The back end for WebGPU. Beside its code, each kernel has its bindings as an object."""

from __future__ import annotations

import importlib.resources
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tensmith.backends.artifacts.bundle import Code
from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.backends.from_source import source_backend
from tensmith.backends.legalize.kernel import Legality, legalized
from tensmith.backends.legalize.shared_memory import block_threads
from tensmith.backends.llvm.backlog import Backlog
from tensmith.backends.source.text import render
from tensmith.targets.webgpu import WebGpu
from tensmith_dialect.ir import Function, Module
from tensmith_runtime import Executable
from tensmith_runtime.webgpu import interface

from .kernel import WgslPrinter
from .language import WGSL
from .memory import Layout

_LOADER = "tensmith.js"
_LEGALITY = Legality(lambda op, target: False, has_vectors=False)


def _checked(kernel: Function, target: WebGpu) -> Function:
    block_threads(kernel, target)
    return kernel


def _render(kernels: Iterable[tuple[str, Function]], target: WebGpu, module: Module) -> str:
    checked = ((symbol, _checked(kernel, target)) for symbol, kernel in kernels)
    return render(WGSL, checked, module, WgslPrinter)


def _generate(module: Module, target: Any, backlog: Backlog) -> Callable[[], dict[str, Any]]:
    objects: dict[str, bytes] = {}

    def kernels() -> Iterable[tuple[str, Function]]:
        for name, symbol in symbols_of(module).items():
            kernel = legalized(module.functions[name], _LEGALITY, target)
            objects[symbol] = interface.encoded(Layout(kernel, symbol).bindings)
            yield symbol, kernel

    code = backlog.printed(lambda: _render(kernels(), target, module)).encode()
    return lambda: {"code": code, "objects": objects}


def _with_loader(code: Code, program: Executable) -> Code:
    loader = (importlib.resources.files(__package__) / _LOADER).read_bytes()
    bindings = {name: interface.decoded(text) for name, text in program.objects.items()}
    return Code(
        {**code.files, "loader": (_LOADER, loader)},
        lambda launch: {"bindings": interface.as_data(bindings[launch.kernel])},
    )


BACKEND = replace(
    source_backend("wgsl", lambda target: WGSL, _LEGALITY, lambda device: "webgpu", _with_loader),
    render=_render,
    generate=_generate,
)
