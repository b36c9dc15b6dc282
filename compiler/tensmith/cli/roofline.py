"""The cost model's figures for a launch, as `plan` and `bench` show them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensmith.targets import host_cpu
from tensmith.tune.peaks import Peaks, machine_peaks
from tensmith_dialect import sizes
from tensmith_dialect.text.size_syntax import parse_size
from tensmith_dialect.types import ELEMENTS
from tensmith_runtime.threads import thread_count

from .job import Job


def peaks_for(job: Job) -> Peaks | None:
    """Only code for this very machine has peaks to be held against."""
    is_here = job.options.target == host_cpu()
    return machine_peaks(thread_count(job.threads)) if is_here else None


def with_roofline(
    launch: Mapping[str, Any], bound: Mapping[str, int], peaks: Peaks | None
) -> dict[str, Any]:
    """A launch of the plan at these sizes. What they leave open stays an expression, or None."""
    figures = {**launch, "intensity": None, "roofline_seconds": None, "bound_by": None}
    for key in ("operations", "bytes"):
        if launch[key] is not None:
            size = sizes.substitute(parse_size(str(launch[key])), bound)
            figures[key] = size if isinstance(size, int) else str(size)
    operations, moved = figures["operations"], figures["bytes"]
    if isinstance(operations, int) and isinstance(moved, int) and moved:
        figures["intensity"] = operations / moved
        if peaks is not None:
            times = {
                "memory": peaks.memory_seconds(moved),
                "arithmetic": peaks.arithmetic_seconds(operations, ELEMENTS[launch["element"]]),
            }
            figures["bound_by"], figures["roofline_seconds"] = max(
                times.items(), key=lambda x: x[1]
            )
    return figures


def shown(figure: float | None, scale: float = 1) -> str:
    return "" if figure is None else f"{figure * scale:.1f}"
