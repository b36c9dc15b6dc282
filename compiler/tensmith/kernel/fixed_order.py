"""The one order in which every target reduces.

A row is cut into blocks. In a block, element k goes to lane k mod 32, each lane is a chain, and a
tree joins lane l with lane l + 16, then + 8, 4, 2 and 1. The blocks are then joined pairwise.
Joining the identity changes no bit, so a short block may skip or pad its missing lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensmith.analysis.kernel import Kernel
from tensmith.loop.builder import LoopBuilder, Var, lane
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.numerics import HALVES, LANES
from tensmith_dialect.ops.reductions.reduction import JOINS, identity
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType

from .point import Point
from .scalar import pointwise

_MAX_LEVELS = 64
# No row is this long, and rounding a length up to it could overflow.
_ENDLESS = 2**62
# A row this short is reduced in registers, with no loop.
UNROLLED_LENGTH = 8
# A row shorter than this would leave most of the 32 lanes empty.
_SHORT_ROW = 12


@dataclass(frozen=True)
class Reduction:
    """A reduction of `length` elements. With `width`, that many rows go side by side."""

    b: LoopBuilder
    kind: str
    element: DType
    length: Size = 0
    block: int = 1
    width: int = 1

    @staticmethod
    def of(b: LoopBuilder, op: Op, length: Size, width: int = 1) -> Reduction:
        return Reduction(b, op["kind"], op.result.tensor.element, length, op["block"], width)

    @property
    def lane(self) -> Size:
        return lane if self.width > 1 else 0

    @property
    def blocks(self) -> Size:
        is_single = self.block >= _ENDLESS or self.b.ranges.nonnegative(self.block - self.length)
        return 1 if is_single else sizes.ceildiv(self.length, self.block)

    def identity(self, lanes: int) -> Var:
        return self.b.constant(identity(self.kind, self.element), self.element, lanes)

    def join(self, total: Var, x: Var) -> Var:
        if self.kind == "fmax":
            return self.b.select(x > total, x, total)
        return pointwise(JOINS[self.kind], [total, x], {})

    def across_lanes(self, x: Var) -> Var:
        """The tree over a vector of 32 lanes."""
        return x.folded(self.join)

    def in_registers(self, elements: Sequence[Var], step: int = 1) -> Var:
        """A short block, with each element in a register of its own. Given every `step`-th element
        of a block, for a power of two, it is the subtree of their lanes."""
        start, count = self.identity(self.width), LANES // step
        # Only "fmax" needs the identity in each lane, to drop a NaN. In a sum it turns -0 into 0,
        # which it does as well at the end.
        lanes = [
            self.join(start, x) if self.kind == "fmax" else x.widened(self.width)
            for x in elements[:count]
        ]
        for k, x in enumerate(elements[count:]):
            lanes[k % count] = self.join(lanes[k % count], x)
        total = self.tree(lanes or [start])
        return self.join(start, total) if self.kind == "sum" else total

    def tree(self, lanes: list[Var]) -> Var:
        """The tree over the first few of 32 lanes, each in a register of its own."""
        for half in HALVES:
            joined = [self.join(x, y) for x, y in zip(lanes, lanes[half:], strict=False)]
            lanes = joined + lanes[len(joined) : half]
        return lanes[0]

    def over_blocks(self, reduce_block: Callable[[Size, Size], Var]) -> Var:
        """Joins `reduce_block(start, count)` of every block, pairwise."""
        return self.with_prefixes(lambda start, count, earlier: reduce_block(start, count))

    def of_blocks(self, total: Callable[[Size], Var]) -> Var:
        """Joins the blocks' totals, which are there already."""
        return replace(self, length=self.blocks, block=1).over_blocks(lambda at, _: total(at))

    def with_prefixes(self, reduce_block: Callable[[Size, Size, Callable[[Var], Var]], Var]) -> Var:
        """`over_blocks`, where a block can also join the subtrees before it to a value."""
        if self.b.ranges.nonnegative(self.block - self.length):
            return reduce_block(0, self.length, lambda x: x)
        return pairwise(
            [self], lambda start, count, earlier: [reduce_block(start, count, *earlier)]
        )[0]

    def serially(self, element_at: Callable[[Size], Var]) -> Var:
        """The whole reduction in one thread, with the 32 lanes kept in memory."""
        b, width = self.b, self.width

        def in_memory(start: Size, count: Size) -> Var:
            if isinstance(count, int) and count <= UNROLLED_LENGTH:
                return self.in_registers([element_at(start + k) for k in range(count)])
            lanes = b.alloc(LANES * width, self.element, "lanes")

            def absorb(slot: Size, x: Var) -> None:
                at = slot * width + self.lane
                b.store(lanes, at, self.join(b.load(lanes, at, width), x))

            for slot in b.range(sizes.minimum(LANES, sizes.maximum(count, 1)), hint="slot"):
                b.store(lanes, slot * width + self.lane, self.identity(width))
            for k in b.range(count, hint="k"):
                absorb(k % LANES, element_at(start + k))
            for half in HALVES:
                for slot in b.range(sizes.minimum(half, count - half), hint="slot"):
                    absorb(slot, b.load(lanes, (slot + half) * width + self.lane, width))
            return b.load(lanes, self.lane, width)

        return self.over_blocks(in_memory)


def pairwise(
    reductions: Sequence[Reduction],
    reduce_block: Callable[[Size, Size, Sequence[Callable[[Var], Var]]], Sequence[Var]],
) -> list[Var]:
    """Joins the blocks of reductions that have one length and one block, and take them together.

    Finished subtrees wait on a stack, like the digits of a binary counter: after n blocks it
    holds one for each set bit of n.
    """
    b, block, length = reductions[0].b, reductions[0].block, reductions[0].length
    stacks = [b.alloc(_MAX_LEVELS * x.width, x.element, "subtrees") for x in reductions]
    blocks, each = b.let("blocks", sizes.ceildiv(length, block)), range(len(reductions))

    def height(count: Size) -> Size:
        return b.let("height", b.apply("popcount", b.index(count)), 0, _MAX_LEVELS)

    def pop_into(at: int, total: Var, top: Size, bottom: Size) -> Var:
        carry, x = [total], reductions[at]
        for popped in b.range(top - bottom, carry=carry, hint="pop"):
            subtree = b.load(stacks[at], (top - 1 - popped) * x.width + x.lane, x.width)
            carry[0] = x.join(subtree, carry[0])
        return carry[0]

    last = [x.identity(x.width) for x in reductions]
    for number in b.range(blocks, carry=last, hint="block"):
        count = sizes.minimum(block, length - block * number)
        if isinstance(length, int) and length % block == 0:
            count = block
        earlier = [partial(pop_into, at, top=height(number), bottom=0) for at in each]
        totals = reduce_block(block * number, b.let("count", count, 1, block), earlier)
        slot = height(number + 1) - 1
        for at, x in enumerate(reductions):
            last[at] = pop_into(at, totals[at], height(number), slot)
            b.store(stacks[at], slot * x.width + x.lane, last[at])
    return [pop_into(at, last[at], height(blocks) - 1, 0) for at in each]


def compute_serially(row: Point) -> None:
    """Every reduction over the axis `$k`, and then the result, for a row in each lane."""
    b, kernel = row.frame.b, row.frame.kernel
    length = kernel.extents["$k"]

    def reduce(op: Op) -> Var:
        return Reduction.of(b, op, length, row.lanes).serially(
            lambda k: row.at(k=k)[op.operands[0]]
        )

    for op in kernel.sums:
        row.values[op.result] = reduce(op)
    for k in b.range(length if kernel.writes_summed_axes else 1, hint="k"):
        row.at(k=k).write()
    write_totals(row)


def write_totals(row: Point) -> None:
    """The results with one element for each row, in a kernel that also writes whole rows."""
    for write in row.frame.kernel.row_writes:
        row.at(k=0).write(write)


def prefers_across_rows(kernel: Kernel, lanes: int) -> bool:
    """Whether neighbouring lanes had better take neighbouring rows than one row's elements."""
    rows = kernel.row_axes()
    if not rows or not kernel.summed:
        return False
    inner = [op for op in kernel.accesses if not kernel.depends[op].isdisjoint(kernel.summed)]

    def strided(axis: str) -> int:
        return sum(not kernel.is_dense(op, axis, lanes) for op in inner)

    is_short = sizes.at_most(kernel.count(kernel.summed), _SHORT_ROW - 1)
    return is_short or strided(rows[-1]) < strided(kernel.summed[-1])
