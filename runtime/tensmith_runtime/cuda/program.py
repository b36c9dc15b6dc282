"""Runs an Executable's PTX through the shared launcher, on a GPU or on the simulator."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensmith_runtime.executable import Executable, Launch
from tensmith_runtime.gpu.memory import release_with
from tensmith_runtime.gpu.program import GpuProgram
from tensmith_runtime.program import Program

from .driver import PtxDriver, dynamic_part
from .graphs import CudaGraph
from .native import Device, current_device


class PtxKernels:
    def __init__(self, driver: PtxDriver, executable: Executable) -> None:
        self._driver, self.module = driver, driver.load(executable.code.decode())
        release_with(self, driver.unload, self.module)

    def max_blocks(self, launch: Launch) -> int:
        return 2**31 - 1  # along a grid's x, on every architecture

    def launch(
        self, launch: Launch, blocks: int, addresses: Sequence[int], sizes: Sequence[int]
    ) -> None:
        grid, block = (blocks, 1, 1), (launch.threads, 1, 1)
        shared = dynamic_part(launch.shared_bytes)
        self._driver.launch(self.module, launch.kernel, grid, block, [*addresses, *sizes], shared)


class CudaProgram(GpuProgram):
    driver: PtxDriver

    def __init__(
        self, executable: Executable, driver: PtxDriver, siblings: Sequence[Program] = ()
    ) -> None:
        kernels = PtxKernels(driver, executable)
        record = partial(CudaGraph, driver, kernels.module) if isinstance(driver, Device) else None
        super().__init__(executable, driver, kernels, siblings, record)


def on_gpu(executable: Executable, threads: int | None, siblings: Sequence[Program]) -> Program:
    return CudaProgram(executable, current_device(), siblings)


def on_simulator(
    executable: Executable, threads: int | None, siblings: Sequence[Program]
) -> Program:
    from .sim import Simulator  # late: a GPU needs no interpreter

    drivers = (other.driver for other in siblings if isinstance(other, CudaProgram))
    return CudaProgram(executable, next(drivers, None) or Simulator(), siblings)
