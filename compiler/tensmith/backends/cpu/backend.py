"""The back end for x86-64 and AArch64."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tensmith.backends.artifacts.folder import publish
from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.backends.backend import Backend, Format
from tensmith.backends.llvm.backlog import Backlog
from tensmith.backends.llvm.codegen import generate
from tensmith.backends.registry import source_of
from tensmith.kernel.recipe import Grid
from tensmith.recipes.attention.cpu import recipe as attention
from tensmith.recipes.contraction.cpu import recipe as contraction
from tensmith.recipes.direct import cpu as direct
from tensmith.recipes.fft import cpu as fft
from tensmith.recipes.fft.planned import cpu as planned_fft
from tensmith.recipes.map import cpu as maps
from tensmith.recipes.neighbors import cpu as neighbors
from tensmith.recipes.quantized import cpu as quantized
from tensmith.recipes.reduction.cpu import recipe as reduction
from tensmith.recipes.scan import cpu as scan
from tensmith.recipes.scatter import cpu as scatter
from tensmith.recipes.sort import cpu as sort
from tensmith.recipes.winograd import cpu as winograd
from tensmith.targets import Target
from tensmith_dialect.ir import Module
from tensmith_runtime import Executable
from tensmith_runtime.executable import ENTRY_POINT

from .emitter import CpuEmitter
from .image import header, object_file
from .legality import legality, scratch_layout


def _generate(module: Module, target: Target, backlog: Backlog) -> Callable[[], dict[str, Any]]:
    """An object file for each kernel, so that threads share the work, and programs the code."""
    started = {
        symbol: backlog.add(partial(source_of, module, target, {name: ENTRY_POINT}), target)
        for name, symbol in symbols_of(module).items()
    }
    return lambda: {"objects": {symbol: code() for symbol, code in started.items()}}


def _write_image(
    executable: Executable, lower: Callable[[], Module], target: Target, folder: Path, name: str
) -> list[Path]:
    files = {
        f"{name}.o": [memoryview(object_file(lower(), executable, target, name))],
        f"{name}.h": [memoryview(header(executable, name).encode())],
    }
    return publish(files, folder)


BACKEND = Backend(
    recipes={
        "map": maps.RECIPE,
        "reduction": reduction.RECIPE,
        "scan": scan.RECIPE,
        "contraction": contraction.RECIPE,
        "direct": direct.RECIPE,
        "attention": attention.RECIPE,
        "winograd": winograd.RECIPE,
        "quantized_matmul": quantized.RECIPE,
        "scatter": scatter.RECIPE,
        "sort_runs": sort.SORT_RUNS,
        "merge_runs": sort.MERGE_RUNS,
        "build_tree": neighbors.BUILD_TREE,
        "search_tree": neighbors.SEARCH_TREE,
        "search_panels": neighbors.SEARCH_PANELS,
        "fft": fft.RECIPE,
        "planned_fft": planned_fft.RECIPE,
    },
    empty_grid=Grid(0),
    legality=legality,
    render=CpuEmitter.render,
    generate=_generate,
    memory=lambda kernel: (scratch_layout(kernel)[1], 0),
    formats={
        "asm": Format(".s", lambda module, cpu: generate(source_of(module, cpu), cpu, True)),
        "llvm": Format(".ll", source_of),
        "obj": Format(files=_write_image),
    },
    default_target=lambda device: None,
)
