"""Gives a kernel 32-bit indices on a target where wider ones are slow, and a guard that they fit.

Where no buffer can be larger, the guard refuses a call. Elsewhere it is a test in the kernel, which
has a version with 64 bits beside the other.

A few kernels have indices far larger than their tensors, such as a resize by an exact ratio. A
guard would refuse their ordinary calls, so they keep 64 bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tensmith.analysis.reach import reach_of
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Block, Function, fresh_name
from tensmith_dialect.ops.loop import at_launch
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I32, BufferType

from .reciprocals import passing, room_in, with_reciprocals

_LARGE_BITS = 25  # 2^25 f32 are 128 MiB, the longest buffer that every WebGPU device binds
# A thread with more ops has its index arithmetic outside its loops, or lost among the rest.
_FEW_OPS = 512


def with_narrow_indices(kernel: Function, target: Target) -> tuple[Function, list[Condition]]:
    if target.has_slow_indices:
        return with_reciprocals(_narrow_where_it_fits(kernel)), []
    if not target.prefers_narrow_indices or not _usually_fits(kernel, reach := reach_of(kernel)):
        return kernel, []
    narrow = replace(kernel, attributes={**kernel.attributes, "loop.narrow_indices": True})
    reason = f"the indices of {kernel.name} must fit in 32 bits on {target.name}"
    return narrow, [Condition(I32.limits[1], "ge", reach, reason)]


def _narrow_where_it_fits(kernel: Function) -> Function:
    if _ops_run(kernel.body) > _FEW_OPS or not room_in(kernel):
        return kernel
    if not _usually_fits(kernel, reach := reach_of(kernel, of_any_buffer=True)):
        return kernel
    if isinstance(slack := I32.limits[1] - reach, int):
        return replace(kernel, attributes={**kernel.attributes, "loop.narrow_if": slack})
    name = fresh_name("slack", kernel.attributes["loop.sizes"])
    return passing(kernel, {name: slack}, {"loop.narrow_if": sizes.symbol(name)})


def _ops_run(block: Block) -> float:
    """By one thread, if it took both sides of each branch."""
    total: float = len(block.ops)
    for op in (op for op in block.ops if op.regions):
        steps = op["stop"] - op["start"] if op.name == "loop.for" else 1
        if op.name == "loop.repeat" or not isinstance(steps, int):
            return math.inf
        total += max(steps, 1) * sum(map(_ops_run, op.regions))
    return total


def _usually_fits(kernel: Function, reach: Size) -> bool:
    return all(sizes.evaluate(reach, x) <= I32.limits[1] for x in _large_calls(kernel, reach))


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
