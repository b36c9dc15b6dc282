"""The back end for NVIDIA's GPUs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tensmith.backends.artifacts.bundle import needs_new_host
from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.backends.backend import Backend, Format
from tensmith.backends.legalize.kernel import Legality
from tensmith.backends.legalize.shared_memory import shared_bytes
from tensmith.backends.llvm.backlog import Backlog
from tensmith.backends.llvm.codegen import generate
from tensmith.backends.registry import source_of
from tensmith.recipes.families import recipes_for
from tensmith.targets import Target
from tensmith.targets.nvidia import NVIDIA_GPUS
from tensmith_dialect.ir import Module
from tensmith_dialect.ops.block import VECTOR_BYTES

from .bundle import resources_in, write_bundle, write_source
from .language import cuda_source
from .nvptx import PtxEmitter, is_native


def _generate(module: Module, target: Target, backlog: Backlog) -> Callable[[], dict[str, Any]]:
    kernels = len(symbols_of(module))
    ptx = backlog.add(partial(source_of, module, target), target, kernels, assembly=True)
    return lambda: {"code": ptx()}


def _resources(folder: Path) -> Sequence[Sequence[Any]]:
    rows = (
        (name, used.registers, used.spill_store_bytes, used.stack_bytes, used.shared_bytes)
        for name, used in resources_in(folder).items()
    )
    return [("kernel", ">registers", ">spilled bytes", ">stack bytes", ">shared bytes"), *rows]


def _default_target(device: str) -> str:
    if device == "cuda-sim":
        return "sm_80"
    from tensmith_runtime.cuda.native import current_device

    # The driver compiles PTX for any later device, so the newest that is not above it will do.
    found = current_device().capability
    older = [name for name, gpu in NVIDIA_GPUS.items() if gpu.capability <= found]
    return older[-1] if older else f"sm_{found}"


def _measure(*arguments: Any) -> None:
    from .lint import measure  # late: it loads the simulator

    measure(*arguments)


_CUBIN = Format(
    files=lambda program, lower, gpu, folder, name: write_bundle(program, folder, cubin=True),
    report=_resources,
    needs_new_host=needs_new_host,
)
_PTX = Format(
    ".ptx",
    lambda module, gpu: generate(source_of(module, gpu), gpu, assembly=True),
    lambda program, lower, gpu, folder, name: write_bundle(program, folder),
    needs_new_host=needs_new_host,
    assembled=_CUBIN,
)
_CUDA = Format(
    ".cu",
    cuda_source,
    lambda program, lower, gpu, folder, name: write_source(
        program, cuda_source(lower()[0], gpu), folder
    ),
    target="sm_80",
)
BACKEND = Backend(
    recipes=recipes_for("gpu"),
    legality=Legality(is_native, aligned_bytes=VECTOR_BYTES),
    render=PtxEmitter.render,
    generate=_generate,
    memory=lambda kernel: (0, shared_bytes(kernel)),
    formats={"ptx": _PTX, "asm": _PTX, "llvm": Format(".ll", source_of), "cuda": _CUDA},
    default_target=_default_target,
    measure=_measure,
)
