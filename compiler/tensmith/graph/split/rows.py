"""On a GPU, a kernel with a few long rows gives each block of the fixed order a block of threads.

Reductions go in stages, since the terms of one may need the total of another, as in softmax. A
stage is two kernels: one reduces each block, and one joins those totals pairwise. What writes whole
rows is then a map. A scan takes the blocks' totals, a scan of those, and the scans inside them.
That spells out the fixed order, so no bit changes. Prologues are computed again, and never stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.analysis.cost import executions, op_cycles
from tensmith.analysis.kernel import Kernel
from tensmith.options import Options
from tensmith.passes.discardable import SPLIT
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ops.reductions.reduction import JOINS, identity
from tensmith_dialect.sizes import Shape, Size

from .copies import Excerpt, is_dataflow, new_axis, symbols
from .reductions import MAX_PADDED_BLOCK
from .versions import few_and_long, whole_unless

# Rows that lie side by side share a block of threads, as many as fill a sector with f32.
_SIDE_BY_SIDE = 8
# A multiprocessor does about so many instructions in the time that it fetches an element.
_CYCLES_IN_ACCESS = 8
_OVER_BLOCKS = {"exclusive": True, "reverse": False, "block": 1}


@define_pass("split-rows")
def split_rows(module: Module, options: Options, *, min_length: int = 32768) -> Module:
    """Shares a GPU's long reductions and scans of few rows among its blocks."""
    gpu = options.target
    if not gpu.multiprocessors:
        return module

    def split(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        rows = _Rows.of(op, operands)
        if rows is None or (suits := rows.suits(gpu, min_length)) == 0:
            return None
        whole = whole_unless(b, op, operands, suits)
        return (rows.scan if rows.sums[0].name == "kernel.scan" else rows.reduce)(b, whole)

    return module.with_functions(rewrite(module.entry, split))


@dataclass(frozen=True)
class _Rows:
    kernel: Kernel
    operands: Sequence[Value]
    sums: Sequence[Op]  # those along the rows. Others may stand in their terms.
    extents: dict[str, Size]  # of the axes that count the rows

    @staticmethod
    def of(op: Op, operands: Sequence[Value]) -> _Rows | None:
        if op.name != "kernel.compute" or SPLIT in op.attributes:
            return None
        kernel = Kernel.of(op)
        if op["schedule"] is not None or op["into"] is not None or not is_dataflow(kernel):
            return None
        summed = {*kernel.summed}
        sums = [x for x in kernel.sums if not summed.isdisjoint(kernel.over[x])]
        axes = frozenset[str]().union(*(kernel.depends[x] for x in sums)) - summed
        extents = {axis: kernel.extents[axis] for axis in kernel.row_axes() if axis in axes}
        # A sum that lacks an axis of the rows has none to lend to another that runs over it.
        across = {axis for x in kernel.sums for axis in kernel.over[x]} & axes
        fits = sums and all(
            x.name in ("kernel.reduce", "kernel.scan")
            and kernel.depends[x] >= across
            and not x.attributes.get("restart")
            and (kernel.over[x], x["block"]) == (kernel.summed, sums[0]["block"])
            and 1 < x["block"] <= MAX_PADDED_BLOCK
            for x in sums
        )
        is_plain = axes == extents.keys() and len(extents) < MAX_RANK
        return _Rows(kernel, operands, sums, extents) if fits and is_plain else None

    @property
    def length(self) -> Size:
        return self.kernel.count(self.kernel.summed)

    @property
    def block(self) -> int:
        block: int = self.sums[0]["block"]
        return block

    def suits(self, gpu: Target, min_length: int) -> Size:
        """1 for the sizes at which it is to be split, and else 0. `min_length` is for a row that
        has a block to itself, and one access for each element."""
        kernel, rows = self.kernel, sizes.product(self.extents.values())
        moving = [op for op in kernel.ops if not kernel.depends[op].isdisjoint(kernel.summed)]
        reads, last = [op for op in moving if op.name == "kernel.read"], [*self.extents][-1:]
        is_across = any(kernel.stride(op, axis) == 1 for op in reads for axis in last)
        side = max(min(sizes.limit(rows), _SIDE_BY_SIDE), 1) if is_across else 1
        counts = executions(kernel)
        work = sizes.total(
            counts[op] * (_CYCLES_IN_ACCESS if op in kernel.accesses else op_cycles(op))
            for op in moving
        )
        weight = side * sizes.limit(work) // max(sizes.limit(rows * self.length), 1)
        shortest = max(min_length // max(weight // _CYCLES_IN_ACCESS, 1), self.block + 1)
        # One block on a multiprocessor has too few loads in flight.
        return few_and_long(2 * gpu.multiprocessors * side - 1 - rows, self.length - shortest)

    def _own(self, op: Op) -> dict[str, Size]:
        """The axes of a sum's totals. One over a broadcast operand lacks some of the rows'."""
        return {axis: x for axis, x in self.extents.items() if axis in self.kernel.depends[op]}

    def _stages(self) -> list[list[Op]]:
        """The sums of each have the same axes, and need only the totals of earlier stages."""
        depth, stages = dict[Op, int](), dict[tuple[int, int, tuple[str, ...]], list[Op]]()
        for op in self.kernel.ops:
            depth[op] = max((depth[x] for x in self.kernel.needs[op]), default=0)
            if op in self.sums:
                depth[op] += 1
                stages.setdefault((depth[op], len(own := self._own(op)), (*own,)), []).append(op)
        return [stages[key] for key in sorted(stages)]

    def _excerpt(
        self, totals: dict[Op, Value], step: Size | None = None, inside: Shape = ()
    ) -> Excerpt:
        """It reads the totals so far. With `step`, it stands at that element of each row."""
        at = {} if step is None else self.kernel.digits(self.kernel.summed, step)
        part = Excerpt(self.kernel, self.operands, at, inside)
        for op, total in totals.items():
            part.stored[op.result] = total, symbols(self._own(op))
        return part

    def reduce(self, b: Builder, whole: Sequence[Value | None]) -> Sequence[Value]:
        kernel, totals, stages = self.kernel, dict[Op, Value](), self._stages()
        block, k = new_axis(kernel, "$block"), new_axis(kernel, "$k")
        blocks = sizes.ceildiv(self.length, self.block)
        step = sizes.symbol(block) * self.block + sizes.symbol(k)
        inside = (self.length - 1 - step,) * (self.length % self.block != 0)
        # That no divisor in its digits is 0 follows, but the proof of its bounds needs to be told.
        inside += tuple(n - 1 for x in kernel.summed[1:] if sizes.names(n := kernel.extents[x]))
        # The last stage writes what has no more than an element for each row.
        last = self._own(stages[-1][0]).keys()
        early = [x for x in kernel.writes if kernel.axes_in(x) <= last]
        late = dict[frozenset[str], list[Op]]()
        for write in (x for x in kernel.writes if x not in early):
            late.setdefault(kernel.axes_in(write), []).append(write)
        results: dict[Op, Value] = {}

        def finish(part: Excerpt, writes: list[Op], extents: dict[str, Size]) -> Sequence[Value]:
            built = part.build(b, extents, [whole[kernel.touched[x]] for x in writes])
            results.update(zip(writes, built, strict=False))
            return built[len(writes) :]

        for stage in stages:
            part, rows = self._excerpt(totals, step, inside), self._own(stage[0])
            for op in stage:
                term = part.padded(op.operands[0], identity(op["kind"], op.result.tensor.element))
                part.store(part.like(op, [term], axes=(k,)), {block: blocks, **rows})
            partials = part.build(b, {block: blocks, **rows, k: self.block})
            part, is_last = self._excerpt(totals), stage is stages[-1]
            for op, partial in zip(stage, partials, strict=True):
                term = part.read(partial, symbols((block, *rows)))
                part.known[op.result] = part.like(op, [term], axes=(block,), block=1)
            for write in early if is_last else ():
                part.write(write)
            kept = stage if late or not is_last else []
            for op in kept:
                part.store(part[op.result], rows)
            stored = finish(part, early if is_last else [], {**rows, block: blocks})
            totals.update(zip(kept, stored, strict=True))
        for writes in late.values():
            part, named = self._excerpt(totals), sizes.names_of(x for w in writes for x in w["at"])
            for write in writes:
                part.write(write)
            axes = (x for x in kernel.written_axes() if x in named or kernel.extents[x] == 1)
            finish(part, writes, {axis: kernel.extents[axis] for axis in axes})
        return [results[write] for write in kernel.writes]

    def scan(self, b: Builder, whole: Sequence[Value | None]) -> Sequence[Value]:
        kernel, (op,), (axis,) = self.kernel, self.sums, self.kernel.summed
        block, k = new_axis(kernel, "$block"), new_axis(kernel, "$k")
        before_last = sizes.maximum(self.length - 1, 0) // self.block

        def in_order(step: Size) -> Size:
            return self.length - 1 - step if op["reverse"] else step

        part = self._excerpt({}, in_order(sizes.symbol(block) * self.block + sizes.symbol(k)))
        stated = {"kind": op["kind"], "axes": (k,), "block": self.block}
        total = part.b.create("kernel.reduce", [part[op.operands[0]]], stated).result
        part.store(total, {block: before_last, **self.extents})
        (totals,) = part.build(b, {block: before_last, **self.extents, k: self.block})

        # No block follows the last, so what stands for its total is never joined.
        part, extents = self._excerpt({}), {block: before_last + 1, **self.extents}
        exists = before_last - 1 - sizes.symbol(block)
        total = part.read(totals, symbols((block, *self.extents)), (exists,))
        part.store(part.like(op, [total], axes=(block,), **_OVER_BLOCKS), extents)
        (earlier,) = part.build(b, extents)

        part, own = self._excerpt({}), in_order(sizes.symbol(axis)) // self.block
        inside = part.like(op, [part[op.operands[0]]], restart=True)
        before = part.read(earlier, (own, *symbols(self.extents)))
        part.known[op.result] = part.b.graph(JOINS[op["kind"]], before, inside)
        part.write(kernel.write)
        return part.build(b, kernel.extents, whole)
