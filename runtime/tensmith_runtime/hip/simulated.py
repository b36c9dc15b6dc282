"""The device `hip-sim`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from tensmith_runtime.executable import Executable, Launch
from tensmith_runtime.gpu.program import GpuProgram
from tensmith_runtime.gpu.shim.driver import MEMORY
from tensmith_runtime.gpu.shim.library import Library
from tensmith_runtime.gpu.shim.source import Dialect, Parameter, cell
from tensmith_runtime.program import Program

from .architectures import generation_macro, max_blocks


def _arguments(parameters: Sequence[Parameter]) -> Iterator[str]:
    return (f"({x.type}){cell(at)}" for at, x in enumerate(parameters))


def dialect_for(target: str) -> Dialect:
    generation = generation_macro(target)
    return Dialect(
        header=Path(__file__).with_name("shim.h"),
        kernel=r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\))?",
        shared="__shared__",
        arguments=_arguments,
        subgroup=64 if generation == "__GFX9__" else 32,
        shared_bytes=64 * 1024,
        macros=(generation,),
    )


class SimulatedKernels:
    max_blocks = staticmethod(max_blocks)

    def __init__(self, executable: Executable) -> None:
        self._library = Library(executable.code.decode(), dialect_for(executable.target))

    def launch(
        self, launch: Launch, blocks: int, addresses: Sequence[int], sizes: Sequence[int]
    ) -> None:
        arguments, regions = [*addresses, *sizes], MEMORY.regions(addresses)
        self._library.launch(launch.kernel, blocks, launch.threads, arguments, regions)


def on_shim(executable: Executable, threads: int | None, siblings: Sequence[Program]) -> Program:
    return GpuProgram(executable, MEMORY, SimulatedKernels(executable), siblings)
