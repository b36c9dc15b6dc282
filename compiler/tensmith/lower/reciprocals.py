"""Passes a kernel the reciprocal of each size that its indices divide by."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tensmith.backends.legalize.reciprocals import invariant_divisors
from tensmith_dialect import sizes
from tensmith_dialect.ir import Function, fresh_name
from tensmith_dialect.limits import MAX_GPU_PARAMETERS
from tensmith_dialect.ops.loop import at_launch
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64


def with_reciprocals(kernel: Function) -> Function:
    """As many as there are parameters left for. Any other division stays one."""
    named: dict[str, Size] = {}
    for divisor in [*dict.fromkeys(invariant_divisors(kernel).values())][: room_in(kernel)]:
        named[fresh_name("reciprocal", kernel.attributes["loop.sizes"], named)] = divisor
    if not named:
        return kernel
    values = {
        name: sizes.floordiv(I64.limits[1], at_launch(kernel, x)) for name, x in named.items()
    }
    return passing(kernel, values, {"loop.reciprocals": named})


def room_in(kernel: Function) -> int:
    """For further parameters."""
    taken = len(kernel.arguments) + len(kernel.attributes.get("loop.sizes", ()))
    return max(MAX_GPU_PARAMETERS - taken, 0)


def passing(kernel: Function, values: Mapping[str, Size], uses: Mapping[str, object]) -> Function:
    """With more sizes that the host computes, and the attributes that say what they are for."""
    stated = kernel.attributes
    more = {
        "loop.sizes": (*stated.get("loop.sizes", ()), *values),
        "loop.derived": {**stated.get("loop.derived", {}), **values},
    }
    return replace(kernel, attributes={**stated, **more, **uses})
