"""Any GPU behind WebGPU. A block is a workgroup."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith_dialect.types import F64

from .description import KIB
from .gpus import Gpu


@dataclass(frozen=True, kw_only=True)
class WebGpu(Gpu):
    device = "wgsl"
    architecture = "wgsl"
    fuses_products = keeps_subnormals = False
    prefers_narrow_indices = True
    atomic_bits = 32


# The default limits, which every adapter has. Its size is that of a laptop's GPU.
_DEFAULT = WebGpu(
    name="webgpu",
    shared_bytes=16 * KIB,
    most_threads=256,
    subgroup=1,
    multiprocessors=16,
    thread_registers=128,
    lacks=(F64,),
)
WEB_GPUS = {_DEFAULT.name: _DEFAULT}
