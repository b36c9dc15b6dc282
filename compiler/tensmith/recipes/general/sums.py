"""Reductions and contractions with their totals in registers, in the fixed order.

The order's 32 lanes are taken one after the other, as the tree meets them: each of its five levels
is a loop of two steps, or a branch. A short row then skips the lanes that it lacks, and no total
is in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from tensmith.kernel.cpu.sweep import vectors
from tensmith.kernel.cpu.tasks import block_of_sum
from tensmith.kernel.fixed_order import UNROLLED_LENGTH, Reduction, pairwise
from tensmith.kernel.gpu.threads import across_cluster, shared_out
from tensmith.loop.builder import LoopBuilder, Var, lane
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.numerics import LANES
from tensmith_dialect.sizes import Size

from .nest import Index
from .walk import Instance, Walk


def party(walk: Walk, op: Op, index: Index) -> Hashable:
    """What sums have in common that can share a loop."""
    return op.name, walk.frame.kernel.over[op], op["block"], walk.width(op, index)


def run(walk: Walk, instances: Sequence[Instance]) -> list[list[Var]]:
    op, index = instances[0]
    length = walk.frame.kernel.count(walk.frame.kernel.over[op])
    sums = _Sums(walk, instances, length, op["block"], walk.width(op, index))
    return [[total] for total in (sums.reduced() if "kind" in op.attributes else sums.contracted())]


@dataclass(frozen=True)
class _Sums:
    walk: Walk
    instances: Sequence[Instance]
    length: Size
    block: int
    width: int

    @property
    def b(self) -> LoopBuilder:
        return self.walk.b

    def terms(self, k: Size, operand: int = 0, walk: Walk | None = None) -> list[Var]:
        walk, kernel = walk or self.walk.inside(), self.walk.frame.kernel
        at = kernel.digits(kernel.over[self.instances[0][0]], k)
        return walk.evaluate((op.operands[operand], {**x, **at}) for op, x in self.instances)

    @property
    def is_unrolled(self) -> bool:
        return all(self.walk.nest.is_unrolled(op) for op, _ in self.instances)

    # Contractions

    def contracted(self) -> list[Var]:
        """The blocks are added to -0, which changes no bit."""
        b, elements = self.b, [op.result.tensor.element for op, _ in self.instances]
        b.multiplies_in("scalar")
        if b.ranges.nonnegative(self.block - self.length):
            return self.chains(0, self.length)
        totals = [b.constant(-0.0, element, self.width) for element in elements]
        blocks = sizes.maximum(sizes.ceildiv(self.length, self.block), 1)
        for number in b.range(blocks, carry=totals, hint="block"):
            count = block_of_sum(b, "count", self.length, self.block, number)
            chains = self.chains(number * self.block, count)
            totals[:] = [total + chain for total, chain in zip(totals, chains, strict=True)]
        return totals

    def chains(self, start: Size, count: Size) -> list[Var]:
        b, ops = self.b, [op for op, _ in self.instances]
        totals = [b.constant(0, op.result.tensor.element, self.width) for op in ops]
        is_unrolled = self.is_unrolled and isinstance(count, int)
        for k in (
            range(sizes.limit(count)) if is_unrolled else b.range(count, carry=totals, hint="k")
        ):
            walk = self.walk.inside()
            factors = zip(*(self.terms(start + k, side, walk) for side in (0, 1)), strict=True)
            totals[:] = [
                total + b.apply("dot_pairs", x, y) if op["pairs"] else b.fma(x, y, total)
                for op, (x, y), total in zip(ops, factors, totals, strict=True)
            ]
        return totals

    # Reductions

    @property
    def reductions(self) -> list[Reduction]:
        return [Reduction.of(self.b, op, self.length, self.width) for op, _ in self.instances]

    def identities(self, lanes: int | None = None) -> list[Var]:
        return [reduction.identity(lanes or self.width) for reduction in self.reductions]

    def join(self, totals: Sequence[Var], terms: Sequence[Var]) -> list[Var]:
        return [*map(Reduction.join, self.reductions, totals, terms)]

    @property
    def may_unroll(self) -> bool:
        return all(self.walk.nest.may_unroll(op) for op, _ in self.instances)

    def reduced(self) -> list[Var]:
        """A length that only the call gives may be short, and has code for that as well."""
        b, most, totals = self.b, min(UNROLLED_LENGTH, self.block), list[Var]()
        if not self.may_unroll:
            return self.in_loops()
        if sizes.at_most(self.longest, most):
            return self.unrolled(most)
        for is_short in b.branch(b.holds(most - self.length), totals):
            totals[:] = self.unrolled(most) if is_short else self.in_loops()
        return totals

    def unrolled(self, most: int) -> list[Var]:
        """Joining the identity once, at the root, has the effect of joining it to each term. It
        does not for `fmax`, whose second operand alone may be a NaN."""
        totals, skips_nan = self.identities(), any(x.kind == "fmax" for x in self.reductions)

        def leaf(k: Size) -> list[Var]:
            terms = [term.widened(self.width) for term in self.terms(k)]
            return self.join(self.identities(), terms) if skips_nan else terms

        for _ in self.b.when(self.length - 1, carry=totals):
            totals[:] = self.join(totals, self.subtree(leaf, self.length, 0, 1, most))
        return totals

    def subtree(
        self, leaf: Callable[[Size], list[Var]], count: Size, first: Size, stride: int, most: int
    ) -> list[Var]:
        """That of the lanes first, first + stride, and so on, of which the first exists."""
        if stride >= most:
            return leaf(first)
        totals = self.subtree(leaf, count, first, 2 * stride, most)
        for _ in self.b.when(count - 1 - first - stride, carry=totals):
            totals[:] = self.join(
                totals, self.subtree(leaf, count, first + stride, 2 * stride, most)
            )
        return totals

    def in_loops(self) -> list[Var]:
        if self.width == 1 and self.walk.member is not None:
            reduce_block = self.in_cluster
        elif self.width == 1 < self.walk.spare:
            reduce_block = self.in_lanes
        elif all(self.has_no_order(op) for op, _ in self.instances):
            return self.chain(0, self.length, 1)
        else:
            reduce_block = self.in_levels
        if self.b.ranges.nonnegative(self.block - self.longest):
            return reduce_block(0, self.length)
        return pairwise(self.reductions, lambda start, count, _: reduce_block(start, count))

    @property
    def longest(self) -> Size:
        return self.walk.nest.length(self.walk.frame.kernel.over[self.instances[0][0]])

    def has_no_order(self, op: Op) -> bool:
        """The order decides only which zero `fmax` gives, and a comparison cannot tell."""
        if op["kind"] == "fmax":
            users = (x for x in self.walk.frame.kernel.all_ops if op.result in x.operands)
            return all(user.name == "graph.compare" for user in users)
        return op["kind"] in ("max", "min") or not op.result.tensor.element.is_float

    def chain(self, first: Size, count: Size, stride: int) -> list[Var]:
        totals = self.identities()
        for step in self.b.range(count, carry=totals, hint="k"):
            totals[:] = self.join(totals, self.terms(first + stride * step))
        return totals

    def in_levels(self, start: Size, count: Size, first: Size = 0, stride: int = 1) -> list[Var]:
        """A subtree as a loop over its halves."""

        def leaf(first: Size) -> list[Var]:
            return self.chain(start + first, sizes.ceildiv(count - first, LANES), LANES)

        if stride == (LANES // UNROLLED_LENGTH if self.may_unroll else LANES):
            return self.subtree(leaf, count, first, stride, LANES)
        totals, halves = self.identities(), sizes.minimum(sizes.ceildiv(count - first, stride), 2)
        for half in self.b.range(halves, carry=totals, hint="half"):
            inner = self.in_levels(start, count, first + stride * half, 2 * stride)
            totals[:] = self.join(totals, inner)
        return totals

    def in_lanes(self, start: Size, count: Size) -> list[Var]:
        """With a vector of the order's lanes."""
        b, totals = self.b, self.identities(LANES)
        for first, tail in vectors(b, count, LANES, totals):
            terms = self.terms(start + first + lane, walk=self.walk.vector(LANES, tail))
            if tail:
                exists, nothing = b.holds(*tail, lanes=LANES), self.identities(LANES)
                terms = [b.select(exists, x, y) for x, y in zip(terms, nothing, strict=True)]
            totals[:] = self.join(totals, terms)
        return [*map(Reduction.across_lanes, self.reductions, totals)]

    def in_cluster(self, start: Size, count: Size) -> list[Var]:
        """With a thread for each of the order's lanes."""
        member, totals = self.walk.member, self.identities()
        assert member is not None
        for k in shared_out(self.b, count, member, LANES, totals):
            own = replace(self.walk.inside(), member=None)
            totals[:] = self.join(totals, self.terms(start + k, walk=own))
        return [
            across_cluster(x, total, member)
            for x, total in zip(self.reductions, totals, strict=True)
        ]
