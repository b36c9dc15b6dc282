"""An Executable's symbolic sizes as the numbers of one call, checked against a GPU's limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from tensmith_dialect import sizes
from tensmith_dialect.errors import ResourceError
from tensmith_dialect.sizes import Size
from tensmith_runtime.executable import Buffer, Executable

MAX_BLOCKS = 2**31 - 1  # along a grid's x, on every architecture


@dataclass(frozen=True)
class Call:
    # By position, the blocks and the sizes of each launch that has work to do.
    launches: Mapping[int, tuple[int, tuple[int, ...]]]
    output_shapes: tuple[tuple[int, ...], ...]
    workspace_bytes: int
    # The offset and the length of each tensor in the workspace.
    workspace: Mapping[Buffer, tuple[int, int]]


def resolve(executable: Executable, bound: Mapping[str, int]) -> Call:
    given = ", ".join(f"{name} = {size}" for name, size in bound.items())
    given = given and f" ({given})"

    @cache
    def number(size: Size) -> int:
        if abs(value := sizes.evaluate(size, bound)) >= 2**63:
            raise ResourceError(f"the call's sizes overflow 64 bits{given}")
        return value

    for output in executable.signature.outputs:
        number(output.type.bytes)
    launches = {}
    for position, launch in enumerate(executable.launches):
        if (blocks := number(launch.tasks)) > MAX_BLOCKS:
            raise ResourceError(
                f"{launch.kernel} needs {blocks} blocks, and a grid holds {MAX_BLOCKS}{given}",
                launch.location,
            )
        if blocks > 0:
            launches[position] = blocks, tuple(map(number, launch.sizes))
    return Call(
        launches,
        tuple(tuple(map(number, output.type.shape)) for output in executable.signature.outputs),
        number(executable.workspace_bytes),
        {b: (number(b.offset), number(b.bytes)) for b in executable.temporaries},
    )
