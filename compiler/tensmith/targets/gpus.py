"""NVIDIA's GPUs, by architecture."""

from __future__ import annotations

from dataclasses import dataclass

from .description import KIB, Target, VectorFile


@dataclass(frozen=True)
class Gpu(Target):
    name: str
    features: str
    subgroup: int = 32

    device = "cuda"
    architecture = "nvptx64"
    triple = "nvptx64-nvidia-cuda"
    vectors = VectorFile(16, 63, masked_loads=True)
    multiprocessors = 108  # an A100's: devices of one architecture differ in this
    filling_threads = 256 * multiprocessors
    # A block for each multiprocessor, or two warps, with a margin for larger devices.
    parallel_tasks, parallel_subgroups = 128, 256
    private_cache_bytes = 256 * KIB  # a multiprocessor's L1
    longest_sort = 2048  # entries of 16 bytes, in 48 KiB of shared memory
    line_bytes = 128
    block_registers, thread_registers = 65536, 255
    has_matrix_units = True

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_"))

    @property
    def copies_asynchronously(self) -> bool:
        return self.capability >= 80

    @property
    def shared_bytes(self) -> int:
        """The most that one block can have, which is about all that its multiprocessor has."""
        return KIB * _SHARED_KIB.get(self.capability, _USUAL_SHARED_KIB)

    @property
    def portable_shared_bytes(self) -> int:
        """What every later device has too, on which the driver may run the same PTX."""
        return min(self.shared_bytes, KIB * _USUAL_SHARED_KIB)


# The lowest PTX version that has the architecture and its matrix instructions.
_PTX_VERSIONS = {
    75: 65,
    80: 70,
    86: 71,
    87: 74,
    89: 78,
    90: 78,
    100: 86,
    103: 88,
    110: 90,
    120: 87,
    121: 88,
}
_USUAL_SHARED_KIB = 99
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
GPUS = {f"sm_{sm}": Gpu(f"sm_{sm}", f"+ptx{ptx}") for sm, ptx in _PTX_VERSIONS.items()}
