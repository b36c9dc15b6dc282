"""What a pass may ask of any target. None asks which device it is.

These facts steer speed. No result under the `reproducible` profile depends on them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from tensmith_dialect.types import DType

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class VectorFile:
    """The vector registers of one thread."""

    bytes: int
    registers: int
    masked_loads: bool  # without them, a partial vector takes a branch for each lane

    def lanes(self, element: DType) -> int:
        """Narrow types take f32's lanes, since most arithmetic on them widens them."""
        return self.bytes // max(4, element.part.bytes)


class Target(ABC):
    device: ClassVar[str]
    name: str
    architecture: str
    vectors: VectorFile
    # What a machine must have to run the code, of the features in the runtime's features.c.
    requires: tuple[str, ...] = ()
    features: str  # as LLVM spells them
    # The threads that run in lock step and exchange values in registers: a warp, or a wave.
    subgroup: int = 1
    # It takes so many tasks to occupy a large machine of its kind.
    parallel_tasks: int
    # Where a task is a block of threads: the units that run them, in a large device of its kind.
    multiprocessors: int = 0
    # What one core gets through in a cycle. That decides if a launch is worth waking the others.
    lane_operations_per_cycle: int = 16
    bytes_per_cycle: int = 16
    # A cache fetches whole lines, and its prefetcher stops at the end of a page.
    line_bytes: int = 64
    page_bytes: int = 4 * KIB
    # The least first-level cache among machines of its kind.
    l1_bytes: int = 32 * KIB
    # The cache that all tasks share. What is larger comes from memory in every call.
    last_level_bytes: int = 32 * MIB
    # Whether products read their right operand from packed panels, as wide as a register tile.
    packs_panels: bool = False
    # Whether a product's shape chooses among matrix instructions, and with that its bits.
    has_matrix_units: bool = False
    # The kind of its matrix unit, which has its instructions in `matrix_instructions.py`.
    matrix_unit: str = ""
    # Whether lanes are threads: a check then predicates a load, and a serial loop idles the rest.
    is_simt: bool = False
    # The real types that it cannot compute with, nor with complex numbers made of them.
    lacks: tuple[DType, ...] = ()
    # Whether `loop.fma` is sure to round once. If not, the math splits products that must be exact.
    fuses_products: bool = True
    keeps_subnormals: bool = True  # in its arithmetic on f32
    # Whether indices of 32 bits are worth a guard that they fit.
    prefers_narrow_indices: bool = False
    # Whether it has 64-bit indices, but makes them of 32-bit instructions and divides in software.
    has_slow_indices: bool = False
    atomic_bits: int = 0  # of the widest integers that `loop.atomic` takes

    @property
    @abstractmethod
    def filling_threads(self) -> int:
        """The threads that hide memory's latency on all of a large machine of its kind."""

    @property
    def longest_sort(self) -> int | None:
        """The longest run that a task sorts at once, if its scratch memory sets a limit."""
        return None

    @property
    @abstractmethod
    def private_cache_bytes(self) -> int:
        """The fast memory that a task has to itself."""

    @property
    def triple(self) -> str:
        """LLVM's, if LLVM generates code for it."""
        return ""

    @property
    def capability(self) -> int:
        """The generation of NVIDIA's matrix unit, which a capsule may ask for."""
        return 0

    @property
    def has_float_extremes(self) -> bool:
        """Whether IEEE's maximum, which keeps a NaN and orders the zeros, is quick."""
        return True
