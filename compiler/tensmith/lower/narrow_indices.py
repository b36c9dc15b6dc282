"""Gives a kernel 32-bit indices on a target where wider ones are slow, and a guard that they fit.

A few kernels have indices far larger than their tensors, such as a resize by an exact ratio. A
guard would refuse their ordinary calls, so they keep 64 bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tensmith.analysis.reach import reach_of
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.definition import Condition
from tensmith_dialect.ir import Function
from tensmith_dialect.ops.loop import at_launch
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I32, BufferType

_LARGE_BITS = 25  # 2^25 f32 are 128 MiB, the longest buffer that every WebGPU device binds


def with_narrow_indices(kernel: Function, target: Target) -> tuple[Function, list[Condition]]:
    if not target.prefers_narrow_indices:
        return kernel, []
    reach, most = reach_of(kernel), I32.limits[1]
    if any(sizes.evaluate(reach, call) > most for call in _large_calls(kernel, reach)):
        return kernel, []
    narrow = replace(kernel, attributes={**kernel.attributes, "loop.narrow_indices": True})
    reason = f"the indices of {kernel.name} must fit in 32 bits on {target.name}"
    return narrow, [Condition(most, "ge", reach, reason)]


def _large_calls(kernel: Function, reach: Size) -> Iterator[dict[str, int]]:
    """Sizes at which its largest tensor is large: with all of them alike, and with each alone."""
    types = (x.type for x in kernel.arguments)
    counts = [at_launch(kernel, x.count) for x in types if isinstance(x, BufferType)]
    least = dict.fromkeys(sizes.names_of([reach, *counts]), 1)
    for growing in [least, *([name] for name in sizes.names(reach))]:
        calls = (least | dict.fromkeys(growing, 1 << n) for n in range(_LARGE_BITS, 0, -1))
        fitting = (
            x for x in calls if all(sizes.evaluate(n, x) <= 1 << _LARGE_BITS for n in counts)
        )
        yield next(fitting, least)
