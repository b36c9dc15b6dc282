"""What all GPUs have. Each vendor's file derives its own from this, and lists them."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensmith_dialect.types import DType

from .description import KIB, Target, VectorFile

# A sort keeps entries of up to so many bytes in shared memory, and gains nothing from more of them.
_ENTRY_BYTES, _MOST_ENTRIES = 16, 2048
SECTOR_BYTES = 32  # global memory is fetched in these


@dataclass(frozen=True, kw_only=True)
class Gpu(Target):
    name: str
    shared_bytes: int  # the most that one block can have
    multiprocessors: int = field()  # devices of one architecture differ in this
    subgroup: int = 32  # 1 where threads can exchange values only through memory
    most_threads: int = 1024  # in one block
    block_registers: int = 65536
    thread_registers: int = 255
    copies_asynchronously: bool = False  # from global to shared memory
    matrix_unit: str = ""
    lacks: tuple[DType, ...] = ()
    features: str = ""

    vectors = VectorFile(16, 63, masked_loads=True)
    # A block for each multiprocessor, with a margin for larger devices.
    parallel_tasks = 128
    private_cache_bytes = 256 * KIB  # a multiprocessor's L1
    line_bytes = 128
    atomic_bits = 64
    is_simt = has_matrix_units = True

    @property
    def filling_threads(self) -> int:
        return 256 * self.multiprocessors

    @property
    def longest_sort(self) -> int:
        return min(1 << (self.shared_bytes // _ENTRY_BYTES).bit_length() - 1, _MOST_ENTRIES)

    @property
    def portable_shared_bytes(self) -> int:
        """What every device has that may run the same code."""
        return self.shared_bytes
