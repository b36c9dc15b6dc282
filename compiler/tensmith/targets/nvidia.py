"""NVIDIA's GPUs, by architecture."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith_dialect.fragments import NVIDIA

from .description import KIB
from .gpus import Gpu


@dataclass(frozen=True, kw_only=True)
class NvidiaGpu(Gpu):
    multiprocessors: int = 108  # an A100's
    matrix_unit: str = NVIDIA

    device = "cuda"
    architecture = "nvptx64"
    triple = "nvptx64-nvidia-cuda"
    has_slow_indices = True

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_"))

    @property
    def portable_shared_bytes(self) -> int:
        """The driver may run the same PTX on any later device."""
        return min(self.shared_bytes, 99 * KIB)


def _model(capability: int, ptx: int, shared_kib: int) -> NvidiaGpu:
    return NvidiaGpu(
        name=f"sm_{capability}",
        features=f"+ptx{ptx}",
        shared_bytes=shared_kib * KIB,
        copies_asynchronously=capability >= 80,
    )


# The capability, the lowest PTX version that has it and its matrix instructions, and shared KiB.
_MODELS = (
    (75, 65, 64), (80, 70, 163), (86, 71, 99), (87, 74, 163), (89, 78, 99), (90, 78, 227),
    (100, 86, 227), (103, 88, 227), (110, 90, 227), (120, 87, 99), (121, 88, 99),
)  # fmt: skip
NVIDIA_GPUS = {gpu.name: gpu for gpu in (_model(*row) for row in _MODELS)}
