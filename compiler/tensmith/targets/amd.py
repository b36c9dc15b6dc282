"""AMD's GPUs, by architecture. A subgroup is a wave, and shared memory is the LDS."""

from __future__ import annotations

from dataclasses import dataclass

from .description import KIB
from .gpus import Gpu


@dataclass(frozen=True, kw_only=True)
class AmdGpu(Gpu):
    shared_bytes: int = 64 * KIB
    thread_registers: int = 256

    device = "hip"
    architecture = "amdgcn"
    triple = "amdgcn-amd-amdhsa"


# The compute units of a Radeon RX 7900 XTX, an RX 9070 XT and an Instinct MI300X.
_MODELS = (
    AmdGpu(name="gfx1100", multiprocessors=96, matrix_unit="wmma11"),
    AmdGpu(name="gfx1201", multiprocessors=64, matrix_unit="wmma12"),
    AmdGpu(name="gfx942", multiprocessors=304, subgroup=64, matrix_unit="mfma"),
)
AMD_GPUS = {gpu.name: gpu for gpu in _MODELS}
