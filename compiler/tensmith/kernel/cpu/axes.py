"""Which axes of a kernel a CPU can take as one."""

from __future__ import annotations

from tensmith.analysis.kernel import Kernel
from tensmith_dialect import sizes


def contiguous_run(kernel: Kernel, axes: list[str]) -> list[str]:
    """The longest run of trailing `axes` that every access steps through as if it were one."""

    def joins(outer: str, inner: str) -> bool:
        for op, access in kernel.accesses.items():
            step = kernel.stride(op, inner)
            if step is None or kernel.stride(op, outer) != step * kernel.extents[inner]:
                return False
            if not sizes.names_of(access.where).isdisjoint((outer, inner)):
                return False
        return True

    run = axes[-1:]
    for axis in reversed(axes[:-1]):
        if not joins(axis, run[0]):
            break
        run.insert(0, axis)
    return run
