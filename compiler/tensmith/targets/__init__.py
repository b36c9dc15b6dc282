"""Targets are data: what passes may ask of a machine, and what its back end has to be told."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from tensmith_dialect.errors import CompileError, hint_among

from .cpus import AVX2, AVX512, CPUS, NEON, SSE, Cpu, host_cpu
from .description import Target, VectorFile
from .gpus import Gpu

__all__ = [
    "AVX2", "AVX512", "NEON", "SSE", "TARGETS",
    "Cpu", "Gpu", "Target", "VectorFile", "host_cpu", "target_named",
]  # fmt: skip


@cache
def _all() -> dict[str, Target]:
    from .amd import AMD_GPUS  # late: a warm cache on the CPU needs no GPU
    from .apple import APPLE_GPUS
    from .nvidia import NVIDIA_GPUS
    from .webgpu import WEB_GPUS

    return {**CPUS, **NVIDIA_GPUS, **AMD_GPUS, **APPLE_GPUS, **WEB_GPUS}


if TYPE_CHECKING:
    TARGETS: dict[str, Target]
else:

    def __getattr__(name):
        if name != "TARGETS":
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return _all()


def target_named(name: str | None) -> Target:
    """LLVM aborts the process on a CPU that it does not know, so only listed names get there."""
    if name is None or name in ("host", "native"):
        return host_cpu()
    listed = _all().get(name)
    if listed and not (isinstance(listed, Cpu) and listed.system_triple):
        return listed
    if name == host_cpu().name:  # an Apple CPU may run Linux
        return host_cpu()
    if listed:
        return listed
    if str(name).startswith("sm_"):
        known = ", ".join(x for x in _all() if x.startswith("sm_"))
        raise CompileError(f"unknown GPU architecture '{name}': it must be one of {known}")
    hint = hint_among(str(name), _all(), "known")
    raise CompileError(f"unknown target '{name}'{hint}")
