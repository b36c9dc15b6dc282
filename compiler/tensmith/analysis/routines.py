"""Routines: the ops that are no sum over axes, and have an algorithm of their own.

Such an op stays whole inside its kernel, between `kernel.tabulate` and `kernel.element`, and its
name is the kernel's family. This table is all that fusion and the cost model know of it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.routines.fourier import TRANSFORMS
from tensmith_dialect.ops.routines.fourier_factors import transform_family, transform_operations
from tensmith_dialect.sizes import Size


@dataclass(frozen=True)
class Routine:
    operations: Callable[[Op], Size]
    # The operands whose elements it reads about once, so that their producers may fuse into it.
    # It finds each of the others in memory.
    prologues: tuple[int, ...] = ()
    # Whether it writes each element of its results once and never reads it back, and gives all
    # results at an index together. Its consumers may then fuse into it.
    epilogue: bool = False
    # The operand of which its first result is a changed copy. The recipe finds that operand's
    # elements in the result's buffer, which is the operand's own wherever that is dead. It is not
    # among the prologues, and there is no epilogue.
    into: int | None = None
    # Which recipe it needs, where its name does not say.
    family: Callable[[Op], str] = lambda op: op.name.partition(".")[2]


def _multiply_adds(op: Op) -> Size:
    return 2 * op.result.tensor.count * op.operands[0].tensor.shape[-1]


def _sorting(op: Op) -> Size:
    """A network compares each element about 8 times for each doubling of what is kept of a run."""
    kept = sizes.minimum(op["keep"], op["run"])
    doublings = kept.bit_length() if isinstance(kept, int) else sizes.rough_log2(kept)
    return op.operands[0].tensor.count * 8 * doublings


def _measuring(op: Op) -> Size:
    """Three operations for each coordinate of each pair."""
    return 3 * op.operands[0].tensor.count * op.operands[1].tensor.shape[0]


# For a point or a query in a tree of a million: 100 rounds of merges, or 40 boxes and 4 leaves.
_BUILDING, _WALKING = 800, 2000

ROUTINES: Mapping[str, Routine] = {
    "routine.sort_runs": Routine(_sorting, prologues=(0,), epilogue=True),
    "routine.merge_runs": Routine(_sorting, epilogue=True),
    "routine.build_tree": Routine(lambda op: _BUILDING * op.operands[0].tensor.shape[0]),
    "routine.search_tree": Routine(lambda op: _WALKING * op.operands[4].tensor.shape[0], (4,)),
    "routine.search_panels": Routine(_measuring),
    "routine.scatter": Routine(lambda op: op.operands[2].tensor.count, prologues=(1, 2), into=0),
    "graph.quantized_matmul": Routine(_multiply_adds, prologues=(0,), epilogue=True),
    **dict.fromkeys(
        TRANSFORMS,
        Routine(transform_operations, prologues=(0,), epilogue=True, family=transform_family),
    ),
}
