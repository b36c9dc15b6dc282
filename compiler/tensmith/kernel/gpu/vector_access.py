"""The vectors of 16 bytes that a thread moves at once."""

from __future__ import annotations

from collections.abc import Iterable

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.recipe import require
from tensmith.loop.builder import Var, lane
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Shape, Size

# With more arithmetic for each element, its width no longer decides a kernel's speed: a
# multiprocessor issues about 100 instructions in the time that 8 bytes take to come from memory.
_MEMORY_BOUND_CYCLES = 100
# More lanes would only repeat the code, for one-byte elements.
_MOST_LANES = 8


def check_access_lanes(lanes: int) -> None:
    require(lanes in (1, 2, 4, 8, 16), "lanes is 1, 2, 4, 8 or 16")


def unpacked(x: Var) -> list[Var]:
    return [x.b.shuffle(x, x, [at]) for at in range(x.lanes)] if x.lanes > 1 else [x]


def tail_of(first: Size, lanes: int, count: Size) -> Shape:
    """The condition on a vector's lanes, unless every vector is whole."""
    return () if count % lanes == 0 else (count - 1 - first - lane,)


def cycles_of(ops: Iterable[Op]) -> int:
    return sum(op_cycles(op) for op in ops if definition_of(op.name).pointwise)


def is_vectorizable(kernel: Kernel, op: Op, axis: str, lanes: int) -> bool:
    """Whether an aligned run along `axis` is one element, or a vector that may well be aligned."""
    if any(axis in kernel.depends[need] for need in kernel.positions_in(op)):
        return False
    run = {axis: lanes * sizes.symbol(axis) + lane}
    access = kernel.accesses[op].substitute(run, kernel.ranges.below(LANE, lanes))
    offset, *conditions = (sizes.linear_in(size, LANE) for size in (access.offset, *access.where))
    if offset is None or None in conditions or offset[0] not in (0, 1, -1):
        return False
    start = offset[1] - (lanes - 1) * (offset[0] == -1)
    # A size may decide. But with a shift, as in a stencil, only at sizes that misalign the rest.
    is_shifted = sizes.constant_term(start) % lanes != 0
    is_open = not is_shifted and any(name[0] != "$" for name in sizes.names(start % lanes))
    return offset[0] == 0 or start % lanes == 0 or is_open


def access_lanes(kernel: Kernel, axis: str, ops: Iterable[Op] = ()) -> int:
    """The neighbours along `axis` that one thread had better take, for these ops or for all."""
    lanes = min(VECTOR_BYTES // kernel.widest.bytes, _MOST_LANES)
    moving = [op for op in ops or kernel.ops if axis in kernel.depends[op]]
    accesses = (op for op in moving if op.name in ("kernel.read", "kernel.write"))
    if cycles_of(moving) > _MEMORY_BOUND_CYCLES:
        return 1
    return lanes if all(is_vectorizable(kernel, op, axis, lanes) for op in accesses) else 1
