"""What the driver of an NVIDIA GPU and the simulator have beyond memory: modules of PTX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from tensmith_runtime.gpu.driver import Driver

# The most shared memory that a kernel can declare.
STATIC_SHARED_BYTES = 48 * 1024


def dynamic_part(shared_bytes: int) -> int:
    """A kernel that needs more shared memory than it can declare gets all of it at the launch."""
    return shared_bytes if shared_bytes > STATIC_SHARED_BYTES else 0


class PtxDriver(Driver, Protocol):
    def load(self, ptx: str) -> Any:
        """A handle for the module's kernels."""

    def unload(self, module: Any) -> None: ...

    def launch(
        self,
        module: Any,
        kernel: str,
        grid: tuple[int, int, int],
        block: tuple[int, int, int],
        arguments: Sequence[int],
        dynamic_shared_bytes: int = 0,
    ) -> None:
        """Each argument is an address or a number, passed at its parameter's width."""
