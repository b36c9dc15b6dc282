"""Apple's GPUs, by Metal's families. A subgroup is a SIMD-group, and a block a threadgroup."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith_dialect.types import F64

from .description import KIB
from .gpus import Gpu


@dataclass(frozen=True, kw_only=True)
class AppleGpu(Gpu):
    device = "metal"
    architecture = "air64"
    keeps_subnormals = False
    atomic_bits = 32


# The M1's family, whose code every later one runs, with the cores of an M1 Max.
_APPLE7 = AppleGpu(
    name="apple7",
    shared_bytes=32 * KIB,
    multiprocessors=32,
    block_registers=53248,
    thread_registers=128,
    matrix_unit="simdgroup",
    lacks=(F64,),
)
APPLE_GPUS = {_APPLE7.name: _APPLE7}
