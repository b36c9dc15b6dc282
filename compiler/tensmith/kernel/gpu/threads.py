"""What the threads of a block do together.

Three widths are apart. The target's `subgroup` runs in lock step. A cluster is `LANES` neighbouring
threads of a subgroup, one for each lane of the fixed order. A `WARP` holds a tile of a product.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensmith.kernel.fixed_order import HALVES, LANES, Reduction
from tensmith.kernel.recipe import Grid, require
from tensmith.loop.builder import Buffer, LoopBuilder, Var
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import BufferType, DType

WARP = 32


def check_threads(threads: int) -> None:
    require(0 < threads <= 1024 and threads % LANES == 0, "threads is a multiple of 32 up to 1024")


def check_clusters(target: Target) -> None:
    """For a recipe that exchanges values within clusters."""
    rule = f"it needs subgroups of a multiple of {LANES} threads, not {target.subgroup}"
    require(target.subgroup % LANES == 0, rule)


def whole_subgroups(target: Target, threads: int) -> int:
    """At least so many threads, in whole subgroups and whole clusters."""
    unit = max(target.subgroup, LANES)
    return -(-threads // unit) * unit


@dataclass(frozen=True)
class BlockSchedule:
    threads: int = 256

    def __post_init__(self) -> None:
        check_threads(self.threads)


def power_of_two_for(count: int, least: int, most: int) -> int:
    """The least that reaches `count`, within limits."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)


def barrier(b: LoopBuilder) -> None:
    b.effect("barrier", ())


def shared_out(
    b: LoopBuilder, count: Size, member: Size, team: Size, carry: list[Var] | None = None
) -> Iterator[Size]:
    """A loop over one member's share of [0, count)."""
    for step in b.range(sizes.ceildiv(count - member, team), carry=carry, hint="step"):
        yield step * team + member


def own_item(b: LoopBuilder, count: Size, threads: int) -> Iterator[Size]:
    """The one of `count` items that is this thread's, if any. The grid is `grid_for` them."""
    blocks = sizes.ceildiv(count, threads)
    (block,), (thread,) = b.split(TASK, block=blocks), b.split(THREAD, item=threads)
    for _ in b.when(count - 1 - block * threads - thread):
        yield block * threads + thread


def grid_for(count: Size, threads: int) -> Grid:
    return Grid(sizes.ceildiv(count, threads), threads)


def view(b: LoopBuilder, memory: Buffer, count: int, element: DType) -> Buffer:
    return Buffer(b.effect("view", [memory], BufferType(count, element, "shared"))[0].value)


def exchange(x: Var, mask: int) -> Var:
    return x.b.effect("exchange", [x], x.element, mask=mask)[0]


def across_cluster(reduction: Reduction, x: Var, member: Size) -> Var:
    """The tree over a cluster's values, in every thread."""
    b = reduction.b
    for half in HALVES:
        other = exchange(x, half)
        if reduction.kind == "fmax":  # the one join whose operands do not commute, for zeros
            upper = (b.index(member) & half).ne(0)
            x, other = b.select(upper, other, x), b.select(upper, x, other)
        x = reduction.join(x, other)
    return x


def clamped(b: LoopBuilder, hint: str, index: Size, count: Size) -> Size:
    """A thread past the end repeats the last one's work, since all have to reach the barriers."""
    return b.let(hint, sizes.minimum(index, count - 1), 0, count - 1)
