"""An Executable's symbolic sizes as the numbers of one call, checked against a GPU's limits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

from tensmith_dialect.errors import ResourceError
from tensmith_runtime.executable import Buffer, Executable, Launch
from tensmith_runtime.instructions import evaluated, spelled


@dataclass(frozen=True)
class Call:
    """All that the inputs' sizes give."""

    sizes: Mapping[str, int]
    # By position, the blocks and the sizes of each launch, unless those depend on the run.
    launches: Mapping[int, tuple[int, tuple[int, ...]]]
    output_shapes: Mapping[int, tuple[int, ...]]  # likewise
    workspace_bytes: int
    # The offset and the length of each tensor in the workspace.
    workspace: Mapping[Buffer, tuple[int, int]]


def numbers_of(
    launch: Launch, bound: Mapping[str, int], max_blocks: Callable[[Launch], int]
) -> tuple[int, tuple[int, ...]]:
    """Its blocks and its sizes."""
    if (blocks := evaluated(launch.tasks, bound)) > (most := max_blocks(launch)):
        raise ResourceError(
            f"{launch.kernel} needs {blocks} blocks, and a grid holds {most}{spelled(bound)}",
            launch.location,
        )
    return blocks, tuple(evaluated(size, bound) for size in launch.sizes if blocks > 0)


def resolve(
    executable: Executable, bound: Mapping[str, int], max_blocks: Callable[[Launch], int]
) -> Call:
    number, signature = cache(partial(evaluated, bound=bound)), executable.signature
    types = {
        at: x.type for at, x in enumerate(signature.outputs) if at not in signature.open_outputs
    }
    for type in types.values():
        number(type.bytes)
    launches = {
        position: numbers_of(launch, bound, max_blocks)
        for position, launch in enumerate(executable.launches)
        if executable.is_planned(position, launch.tasks, *launch.sizes)
    }
    return Call(
        bound,
        launches,
        {at: tuple(map(number, type.shape)) for at, type in types.items()},
        number(executable.workspace_bytes),
        {b: (number(b.offset), number(b.bytes)) for b in executable.temporaries},
    )
