"""Makes PTX callable, on a GPU or on the interpreter. Neither imports what the other needs."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith_runtime.executable import Executable
from tensmith_runtime.program import Program

from .program import CudaProgram


def on_gpu(executable: Executable, threads: int | None, siblings: Sequence[Program]) -> Program:
    from .native import current_device

    return CudaProgram(executable, current_device(), siblings)


def on_simulator(
    executable: Executable, threads: int | None, siblings: Sequence[Program]
) -> Program:
    from .sim import Simulator

    drivers = (other.driver for other in siblings if isinstance(other, CudaProgram))
    return CudaProgram(executable, next(drivers, None) or Simulator(), siblings)
