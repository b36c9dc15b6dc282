"""The device `metal-sim`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tensmith_dialect.errors import CompileError
from tensmith_runtime.executable import Executable, Launch
from tensmith_runtime.gpu.program import GpuProgram
from tensmith_runtime.gpu.shim.driver import MEMORY
from tensmith_runtime.gpu.shim.library import Library, Region
from tensmith_runtime.gpu.shim.source import Dialect, Parameter, cell
from tensmith_runtime.program import Program

from . import slots

_SLOTS = 31
_POSITIONS = {
    "threadgroup_position_in_grid": "shim::block_index()",
    "thread_position_in_threadgroup": "shim::thread_index()",
}


def _arguments(parameters: Sequence[Parameter]) -> Iterator[str]:
    """A launch gives the address that is bound to each slot."""
    slot = -1
    for parameter in parameters:
        if parameter.attribute in _POSITIONS:
            yield f"{{{_POSITIONS[parameter.attribute]}}}"
            continue
        if not (stated := re.fullmatch(r"(?:buffer\((\d+)\))?", parameter.attribute)):
            raise CompileError(f"the shim has no [[{parameter.attribute}]]")
        if (slot := int(stated[1] or slot + 1)) >= _SLOTS:
            raise CompileError(
                f"a kernel has {_SLOTS} slots for buffers, and no [[buffer({slot})]]"
            )
        yield f"{'*' * ('&' in parameter.type)}({parameter.type.replace('&', '*')}){cell(slot)}"


# Metal leaves it open whether subnormal numbers are flushed, and Apple's GPUs flush those of f32.
DIALECT = Dialect(
    header=Path(__file__).with_name("metal_stdlib"),
    kernel=r"\bkernel\s+void\b",
    shared="threadgroup",
    arguments=_arguments,
    subgroup=32,
    shared_bytes=32 * 1024,
    flushes=True,
)


class SimulatedKernels:
    max_blocks = staticmethod(slots.max_blocks)

    def __init__(self, executable: Executable) -> None:
        self._library = Library(executable.code.decode(), DIALECT)

    def launch(
        self, launch: Launch, blocks: int, addresses: Sequence[int], sizes: Sequence[int]
    ) -> None:
        bound, further = slots.split(addresses)
        words = np.frombuffer(slots.packed(further, sizes), np.uint64).copy()
        rest = Region("the last slot", words.ctypes.data, words.nbytes)
        regions = [*MEMORY.regions(addresses), rest]
        self._library.launch(launch.kernel, blocks, launch.threads, [*bound, rest.start], regions)


def on_shim(executable: Executable, threads: int | None, siblings: Sequence[Program]) -> Program:
    return GpuProgram(executable, MEMORY, SimulatedKernels(executable), siblings)
