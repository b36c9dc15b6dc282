"""NVIDIA's GPUs, by architecture."""

from __future__ import annotations

from dataclasses import dataclass

from .description import KIB, Target, VectorFile


@dataclass(frozen=True)
class Gpu(Target):
    name: str
    features: str
    # The most that one block can have, which is about all that its multiprocessor has.
    shared_bytes: int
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
    def portable_shared_bytes(self) -> int:
        """What every later device has too, on which the driver may run the same PTX."""
        return min(self.shared_bytes, 99 * KIB)


# The capability, the lowest PTX version that has it and its matrix instructions, and shared KiB.
_MODELS = (
    (75, 65, 64), (80, 70, 163), (86, 71, 99), (87, 74, 163), (89, 78, 99), (90, 78, 227),
    (100, 86, 227), (103, 88, 227), (110, 90, 227), (120, 87, 99), (121, 88, 99),
)  # fmt: skip
GPUS = {f"sm_{sm}": Gpu(f"sm_{sm}", f"+ptx{ptx}", kib * KIB) for sm, ptx, kib in _MODELS}
