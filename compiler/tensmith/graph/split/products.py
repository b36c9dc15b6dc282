"""A product with a small result has few tiles to share among threads, but its depth has blocks.

The fixed order adds the blocks' chains one after another, so each chain has to be stored until its
turn. To bound that memory, the blocks are taken in rounds of two kernels: one makes the chains side
by side, and one adds them to the totals in order. The product's own kernel keeps the last block,
which alone may be partial, and adds it to the totals on the way to its epilogue.

Where a call's sizes do not suit, there are no rounds, and that kernel keeps all the depth.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensmith.analysis.fingerprints import fingerprint
from tensmith.analysis.kernel import Kernel
from tensmith.options import Options
from tensmith.passes.discardable import ALGORITHM, NODES, SPLIT, nodes_of, scheduled_nodes
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith.targets.dot_instructions import BF16_DOTS
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Block, Module, Op, Value, fresh_name
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ops.flow import REPEAT, YIELD, run_time_names
from tensmith_dialect.ops.kernel import WRITE
from tensmith_dialect.pins import pins_in
from tensmith_dialect.signature import Signature
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import TensorType

from .copies import copy_at

# A task with a shorter side spends as long on fetching its operands as on multiplying them.
_SIDE = 32
# Against so few vectors a matrix is bound by memory, and a prefetcher follows so many of its rows.
_FEW, _STREAMS = 4, 16
# The chains of a round stay in the caches until they are added.
_ROUND_BYTES = 2 << 20
# Integers come to the same sum in any order, so a task takes several blocks and stores less.
_INTEGER_BLOCKS = 4


@define_pass("split-products")
def split_products(module: Module, options: Options, *, min_depth: int = 16384) -> Module:
    """Shares the depth of a long product with a small result among threads, block by block."""
    entry = module.entry
    scheduled = scheduled_nodes(entry)

    def split(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if not _is_long_product(op, min_depth) or not scheduled.isdisjoint(nodes_of(op)):
            return None
        if fingerprint(op, options.target) in options.tuned:  # it was tuned whole
            return None
        kernel = Kernel.of(op)
        if kernel.family != "contraction" or len(kernel.extents) > MAX_RANK:
            return None
        product = _Product(kernel, operands, _suits(kernel, options.target, min_depth))
        if product.blocks == 0:
            return None
        taken = (Signature.of(entry).derivations, pins_in(entry), run_time_names(entry))
        b.discardable = {NODES: nodes_of(op), SPLIT: True}
        return product.last_block(b, product.totals(b, fresh_name("round", *taken)))

    return module.with_functions(rewrite(entry, split))


def _is_long_product(op: Op, min_depth: int) -> bool:
    """A stated schedule is for the whole product, and tensor cores have an order of their own."""
    if op.name != "kernel.compute" or SPLIT in op.attributes or op["schedule"] is not None:
        return False
    extents = dict(zip(op["axes"], op["extents"], strict=True))
    return any(
        x.name == "kernel.contract"
        and len(x["axes"]) == 1
        and (x["instruction"] is None or (x["instruction"] in BF16_DOTS and x["block"] % 2 == 0))
        and sizes.limit(extents[x["axes"][0]]) >= min_depth
        for x in op.regions[0].ops
    )


def _suits(kernel: Kernel, target: Target, min_depth: int) -> Size:
    """1 for the sizes at which it is to be split, and else 0."""
    (k,), operands = kernel.summed, kernel.sums[0].operands
    a, b = (kernel.axes_of(x) - {k} for x in operands)
    sides, depth = (kernel.count(a - b), kernel.count(b - a)), kernel.extents[k]
    batches = kernel.count({*kernel.written_axes()} - (a ^ b))
    tiles = batches * sizes.product(sizes.ceildiv(side, _SIDE) for side in sides)
    spare = target.parallel_tasks - 1 - tiles
    # A depth that grows only with the result, as attention's keys do, is short where that is small.
    longest = sizes.limit(sizes.substitute(depth, dict.fromkeys(sizes.names(tiles), 1)))
    if tiles == 0 or sizes.smallest(spare) < 0 or longest < min_depth:
        return 0
    along = [any(kernel.stride(read, k) == 1 for read in kernel.reads(x)) for x in operands]
    # Where all sizes are open, it seldom repays twice the compile time. A sum over rows does, as in
    # X^T X or a weight's gradient: those are samples, and usually many.
    if not isinstance(depth, int) and sizes.limit(spare) < 0 and any(along):
        return 0
    room = sizes.minimum(spare, depth - min_depth)
    # Blocks would cut the long runs in which a matrix streams from memory past a few vectors.
    for is_along, own, other in zip(along, sides, reversed(sides), strict=True):
        if is_along and sizes.smallest(other) <= _FEW and sizes.limit(own) > _STREAMS:
            room = sizes.minimum(room, sizes.maximum(_STREAMS - own, other - _FEW - 1))
            if sizes.smallest(own) > _STREAMS and sizes.at_most(other, _FEW):
                return 0
    return sizes.minimum(sizes.maximum(room + 1, 0), 1)


@dataclass(frozen=True)
class _Product:
    kernel: Kernel
    operands: Sequence[Value]
    suits: Size  # 1 for the sizes at which it is split, and else 0

    @property
    def sum(self) -> Op:
        return self.kernel.sums[0]

    @property
    def block(self) -> int:
        block: int = self.sum["block"]
        if stated := BF16_DOTS.get(self.sum["instruction"]):
            return stated.chain(block)
        return block if self.sum.result.tensor.element.is_float else block * _INTEGER_BLOCKS

    @property
    def before_last(self) -> Size:
        return sizes.maximum(self.kernel.count(self.kernel.summed) - 1, 0) // self.block

    @property
    def blocks(self) -> Size:
        """Those that the rounds take."""
        return self.suits * self.before_last

    @property
    def extents(self) -> dict[str, Size]:
        return {axis: self.kernel.extents[axis] for axis in self.kernel.written_axes()}

    @property
    def cell(self) -> Shape:
        return tuple(map(sizes.symbol, self.extents))

    def axis(self, stem: str) -> str:
        return fresh_name(stem, {*self.kernel.extents, *self.kernel.positions})

    def stack(self, count: Size) -> TensorType:
        """So many sums for each cell."""
        return self.sum.result.tensor.with_shape((count, *self.extents.values()))

    def totals(self, b: Builder, index: str) -> Value:
        """Of all the rounds, which are equally long. They take no memory unless the sizes suit."""
        fitting = sizes.floordiv(_ROUND_BYTES, sizes.maximum(self.stack(1).bytes, 1))
        rounds = sizes.ceildiv(self.blocks, sizes.maximum(fitting, 1))
        even = sizes.ceildiv(self.blocks, sizes.maximum(rounds, 1))
        length = sizes.minimum(even, self.before_last)  # which shows that its reads are in bounds

        def after(number: Size, totals: Value) -> Value:
            chains = self._chains(b, number * length, length)
            count = sizes.minimum(length, self.blocks - number * length)
            return self._added(b, totals, chains, count)

        zeros, carried = self._zeros(b), Value(self.stack(self.suits))
        if rounds == 1:
            return after(0, zeros)
        with b.nested() as ops:
            ops.append(Op(YIELD, [after(sizes.symbol(index), carried)], {}, ()))
        stated = {"index": index, "steps": rounds}
        return b.create(REPEAT, [zeros], stated, regions=[Block([carried], ops)]).result

    def _chains(self, b: Builder, first: Size, count: Size) -> Value:
        """The last round may have a few to spare, which repeat a block."""
        kernel, inner, (k,) = self.kernel, Builder(), self.kernel.summed
        axis, ops = self.axis("$block"), [*kernel.cone(tuple(self.sum.operands)), self.sum]
        number = first + sizes.symbol(axis)
        number = number if first == 0 else sizes.minimum(number, self.before_last - 1)
        used = {x for op in ops for x in op.operands}
        given = {x: y for x, y in zip(kernel.inputs, self.operands, strict=True) if x in used}
        values = {x: Value(x.type) for x in given}
        arguments = [*values.values()]
        for op in ops:
            # Its index looks like a window's, which would go to the direct recipe.
            inner.discardable = {ALGORITHM: "contraction"} if op is self.sum else {}
            copy_at(inner, op, values, {k: number * self.block + sizes.symbol(k)})
        inner.discardable = {}
        inner.create(WRITE, [values[self.sum.result]], {"at": (sizes.symbol(axis), *self.cell)})
        extents = {axis: count, **self.extents, k: self.block}
        return _compute(b, [*given.values()], extents, self.stack(count), arguments, inner)

    def _zeros(self, b: Builder) -> Value:
        """-0 is the one number that adding leaves everything as it is."""
        inner, element = Builder(), self.sum.result.tensor.element
        zero = inner.scalar(-0.0 if element.is_float else 0, element)
        return self._as_totals(b, [], [], inner, zero)

    def _added(self, b: Builder, totals: Value, chains: Value, count: Size) -> Value:
        inner, arguments = Builder(), [Value(totals.type), Value(chains.type)]
        own = (sizes.symbol(self.axis("$suits")), *self.cell)
        start = inner.create("kernel.read", arguments[:1], {"at": own}).result
        index, total = self.axis("$block"), Value(start.type)
        with inner.nested() as ops:
            at = (sizes.symbol(index), *self.cell)
            chain = inner.create("kernel.read", arguments[1:], {"at": at}).result
            inner.create(YIELD, [inner.graph("add", total, chain)])
        stated = {"index": index, "steps": count}
        loop = inner.create(REPEAT, [start], stated, regions=[Block([total], ops)])
        return self._as_totals(b, [totals, chains], arguments, inner, loop.result)

    def _as_totals(
        self, b: Builder, operands: list[Value], arguments: list[Value], inner: Builder, x: Value
    ) -> Value:
        axis = self.axis("$suits")
        inner.create(WRITE, [x], {"at": (sizes.symbol(axis), *self.cell)})
        extents = {axis: self.suits, **self.extents}
        return _compute(b, operands, extents, self.stack(self.suits), arguments, inner)

    def last_block(self, b: Builder, totals: Value) -> Sequence[Value]:
        """The kernel as it was, over what the rounds have left."""
        kernel, inner, (k,) = self.kernel, Builder(), self.kernel.summed
        values, start = {x: Value(x.type) for x in kernel.inputs}, self.blocks * self.block
        arguments = [*values.values(), Value(totals.type)]
        where = () if self.suits == 1 else (self.suits - 1,)
        for op in kernel.ops:
            copy_at(inner, op, values, {k: start + sizes.symbol(k)})
            if op is self.sum:
                place, chain = {"at": (0, *self.cell), "where": where}, values[op.result]
                earlier = inner.create("kernel.read", arguments[-1:], place).result
                total = inner.graph("add", earlier, chain)
                if where:
                    is_split = inner.create("kernel.holds", (), {"where": where}).result
                    total = inner.graph("select", is_split, total, chain)
                values[op.result] = total
        extents = {**kernel.extents, k: kernel.extents[k] - start}
        stated = {**kernel.op.attributes, "extents": tuple(extents.values())}
        types, body = [x.type for x in kernel.op.results], Block(arguments, inner.ops)
        return b.create("kernel.compute", [*self.operands, totals], stated, types, [body]).results


def _compute(
    b: Builder,
    operands: Sequence[Value],
    extents: Mapping[str, Size],
    type: TensorType,
    arguments: Sequence[Value],
    inner: Builder,
) -> Value:
    stated = {"axes": tuple(extents), "extents": tuple(extents.values())}
    body = Block(arguments, inner.ops)
    return b.create("kernel.compute", operands, stated, [type], [body]).result
