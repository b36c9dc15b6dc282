"""What the threads of a block do together.

Three widths are apart. The target's `subgroup` runs in lock step. A cluster is `LANES` neighbouring
threads of a subgroup, one for each lane of the fixed order. A warp holds a tile of a product: it
is a `WARP` of threads, or as many as its matrix instruction takes.

Where no subgroup holds a cluster, values pass through shared memory, and so all the block's threads
take part in each exchange. WGSL then has to prove that they all reach each barrier: the conditions
around one derive from the block's number and the sizes, never from the thread or from memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from tensmith.kernel.fixed_order import Reduction
from tensmith.kernel.gpu.vector_access import unpacked
from tensmith.kernel.recipe import Grid, require
from tensmith.loop.builder import Buffer, LoopBuilder, Var, packed
from tensmith.targets import Gpu, Target
from tensmith_dialect import sizes
from tensmith_dialect.numerics import HALVES, LANES
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I32, UI16, BufferType, DType, with_lanes

WARP = 32


def check_threads(threads: int) -> None:
    require(0 < threads <= 1024 and threads % LANES == 0, "threads is a multiple of 32 up to 1024")


def gpu_of(b: LoopBuilder) -> Gpu:
    """Only a GPU's back end runs these recipes."""
    return cast("Gpu", b.target)


def in_lock_step(target: Target) -> int:
    """So many neighbouring threads exchange values without the others: a cluster, or just one."""
    return 1 if target.subgroup % LANES else LANES


def shared_room(target: Gpu) -> int:
    """The shared bytes that are left for a recipe which exchanges values."""
    return target.shared_bytes - target.most_threads * I32.bytes * (in_lock_step(target) == 1)


def whole_subgroups(target: Target, threads: int) -> int:
    """At least so many threads, in whole subgroups and whole clusters."""
    unit = max(target.subgroup, LANES)
    return -(-threads // unit) * unit


@dataclass(frozen=True)
class BlockSchedule:
    threads: int = 256

    def __post_init__(self) -> None:
        check_threads(self.threads)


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


def _through_memory(x: Var, threads: Sequence[Size]) -> list[Var]:
    """x as each of these threads has it. It goes in words, so one buffer serves all types."""
    b, element = x.b, x.element
    if element.bits < I32.bits:
        narrow = UI16 if element.is_float else element
        words = _through_memory(x.bitcast(narrow).convert(I32), threads)
        return [word.convert(narrow).bitcast(element) for word in words]
    if element.bits > I32.bits:
        halves = unpacked(b.pure("bitcast", [x], with_lanes(I32, 2)))
        pairs = zip(*(_through_memory(half, threads) for half in halves), strict=True)
        return [b.pure("bitcast", [packed(pair)], element) for pair in pairs]
    if _through_memory not in b.known:
        b.known[_through_memory] = b.alloc(gpu_of(b).most_threads, I32, "exchanged", "shared")
    b.store(buffer := b.known[_through_memory], sizes.symbol(THREAD), x.bitcast(I32))
    barrier(b)
    words = [b.load(buffer, thread) for thread in threads]
    barrier(b)
    return [word.bitcast(element) for word in words]


def exchange(x: Var, mask: int) -> Var:
    """x from the thread whose number differs by xor with `mask`, which is a power of two."""
    if in_lock_step(x.b.target) > 1:
        return x.b.effect("exchange", [x], x.element, mask=mask, width=max(2 * mask, LANES))[0]
    thread = sizes.symbol(THREAD)
    return _through_memory(x, [thread + mask * (1 - thread // mask % 2 * 2)])[0]


def across_cluster(reduction: Reduction, x: Var, member: Size) -> Var:
    """The tree over a cluster's values, in every thread."""
    b = reduction.b
    if in_lock_step(b.target) == 1:  # two barriers, where five exchanges would take ten
        first = sizes.symbol(THREAD) // LANES * LANES
        return reduction.tree(_through_memory(x, [first + at for at in range(LANES)]))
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
