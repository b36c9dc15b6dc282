"""The kernels that share a product's depth.

The fixed order adds the blocks' chains one after another, so each chain has to be stored until its
turn. To bound that memory, the blocks are taken in rounds of two kernels: one makes the chains side
by side, and one adds them to the totals in order. The product's own kernel keeps the last block,
which alone may be partial, and adds it to the totals on the way to its epilogue. A few chains it
adds itself.

Where a call's sizes do not suit, there are no chains, and that kernel keeps all the depth.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tensmith.analysis.kernel import Kernel
from tensmith.passes.discardable import ALGORITHM
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops.flow import REPEAT, YIELD
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import TensorType

from .copies import Excerpt, new_axis, symbols

_ADDED_IN_EPILOGUE = 16


@dataclass(frozen=True)
class Sharing:
    suits: Size  # 1 for the sizes at which it is split, and else 0
    block: int  # the steps in one
    together: Size  # the blocks in a chain, which may be several where the order is free
    round_bytes: int | None  # of the chains in a round, unless one round takes them all
    in_flight: int = 1  # the chains that are loaded before the first of them is added


@dataclass(frozen=True)
class Chains:
    kernel: Kernel
    operands: Sequence[Value]
    sharing: Sharing

    @property
    def sum(self) -> Op:
        return self.kernel.sums[0]

    @property
    def depth(self) -> Size:
        return self.kernel.count(self.kernel.summed)

    @property
    def before_last(self) -> Size:
        """The blocks."""
        return sizes.maximum(self.depth - 1, 0) // self.sharing.block

    @property
    def most(self) -> Size:
        """The chains that those make."""
        return sizes.ceildiv(self.before_last, self.sharing.together)

    @property
    def count(self) -> Size:
        return self.sharing.suits * self.most

    @property
    def extents(self) -> dict[str, Size]:
        return {axis: self.kernel.extents[axis] for axis in self.kernel.written_axes()}

    @property
    def k(self) -> str:
        """One axis for all those that it sums over."""
        summed = self.kernel.summed
        return summed[0] if len(summed) == 1 else new_axis(self.kernel, "$k")

    def stack(self, count: Size) -> TensorType:
        """So many sums for each cell."""
        return self.sum.result.tensor.with_shape((count, *self.extents.values()))

    def split(self, b: Builder, index: str, into: Sequence[Value]) -> Sequence[Value]:
        """`index` is a name for the number of a round. The result overwrites `into`, if any."""
        room, count = self.sharing.round_bytes, self.count
        fitting = sizes.floordiv(room or 0, sizes.maximum(self.stack(1).bytes, 1))
        rounds = sizes.ceildiv(count, sizes.maximum(fitting, 1)) if room else 1
        if rounds != 1:
            return self._last_block(b, self._in_rounds(b, index, rounds), 1, into)
        chains = self._chains(b, 0, count)
        if isinstance(self.most, int) and self.most <= _ADDED_IN_EPILOGUE:
            return self._last_block(b, chains, self.most, into)
        return self._last_block(b, self._added(b, None, chains, count), 1, into)

    def _in_rounds(self, b: Builder, index: str, rounds: Size) -> Value:
        """The totals. The rounds are equally long, and take no memory unless the sizes suit."""
        even = sizes.ceildiv(self.count, sizes.maximum(rounds, 1))
        length = sizes.minimum(even, self.most)  # which shows that its reads are in bounds
        part, first = Excerpt(self.kernel, self.operands), sizes.symbol(index) * length
        zeros = self._as_totals(b, part, self._nothing(part))
        carried = Value(zeros.type)
        with b.nested() as ops:
            chains = self._chains(b, first, length)
            totals = self._added(b, carried, chains, sizes.minimum(length, self.count - first))
            ops.append(Op(YIELD, [totals], {}, ()))
        stated = {"index": index, "steps": rounds}
        return b.create(REPEAT, [zeros], stated, regions=[Block([carried], ops)]).result

    def _from(self, start: Size, inside: Shape = ()) -> Excerpt:
        at = self.kernel.digits(self.kernel.summed, start + sizes.symbol(self.k))
        return Excerpt(self.kernel, self.operands, at, inside)

    def _product(self, part: Excerpt) -> Value:
        """It keeps its recipe, although its index now looks like a window's."""
        factors = [part.padded(x, 0) for x in self.sum.operands]
        return part.like(self.sum, factors, axes=(self.k,), **{ALGORITHM: self.kernel.family})

    def _chains(self, b: Builder, first: Size, count: Size) -> Value:
        """The last round may have a few to spare, which repeat a chain."""
        axis, length = new_axis(self.kernel, "$block"), self.sharing.together * self.sharing.block
        number = first + sizes.symbol(axis)
        start = (number if first == 0 else sizes.minimum(number, self.most - 1)) * length
        left = self.before_last * self.sharing.block - 1 - start - sizes.symbol(self.k)
        part = self._from(start, (left,) * (self.before_last % self.sharing.together != 0))
        part.store(self._product(part), {axis: count, **self.extents})
        extents = {axis: count, **self.extents, self.k: length}
        return part.build(b, extents, schedule=self.kernel.op["schedule"])[0]

    def _nothing(self, part: Excerpt) -> Value:
        """-0 is the one number that adding leaves everything as it is."""
        element = self.sum.result.tensor.element
        return part.b.scalar(-0.0 if element.is_float else 0, element)

    def _added(self, b: Builder, totals: Value | None, chains: Value, count: Size) -> Value:
        part, cell = Excerpt(self.kernel, self.operands), symbols(self.extents)
        own, each = sizes.symbol(new_axis(self.kernel, "$suits")), self.sharing.in_flight
        nothing = self._nothing(part) if totals is None or each > 1 else None
        start = part.read(totals, (own, *cell)) if totals else nothing
        assert start is not None

        def chain(number: Size) -> Value:
            where = (count - 1 - number,) * (count % each != 0)
            x = part.read(chains, (number, *cell), where)
            return (
                part.b.graph("select", part.holds(*where), x, nothing) if where and nothing else x
            )

        index, total = new_axis(self.kernel, "$block"), Value(start.type)
        with part.b.nested() as ops:
            loaded = [chain(sizes.symbol(index) * each + at) for at in range(each)]
            part.b.create(YIELD, [reduce(partial(part.b.graph, "add"), loaded, total)])
        stated = {"index": index, "steps": sizes.ceildiv(count, each)}
        loop = part.b.create(REPEAT, [start], stated, regions=[Block([total], ops)])
        return self._as_totals(b, part, loop.result)

    def _as_totals(self, b: Builder, part: Excerpt, x: Value) -> Value:
        extents = {new_axis(self.kernel, "$suits"): self.sharing.suits, **self.extents}
        part.store(x, extents)
        return part.build(b, extents)[0]

    def _last_block(
        self, b: Builder, stack: Value, count: int, into: Sequence[Value]
    ) -> Sequence[Value]:
        """The kernel as it was, over what is left. It adds that to so many sums of a stack."""
        op, suits = self.kernel.op, self.sharing.suits
        start = suits * self.before_last * self.sharing.block
        part, where = self._from(start), () if suits == 1 else (suits - 1,)
        chain = self._product(part)
        earlier = [part.read(stack, (at, *symbols(self.extents)), where) for at in range(count)]
        total = reduce(partial(part.b.graph, "add"), [*earlier, chain])
        if where:
            total = part.b.graph("select", part.holds(*where), total, chain)
        part.known[self.sum.result] = total
        part.write(self.kernel.write)
        extents = {**self.extents, self.k: self.depth - start}
        return part.build(
            b, extents, into, **{**op.discardable, **b.discardable}, schedule=op["schedule"]
        )
