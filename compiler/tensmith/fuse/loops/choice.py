"""Chooses the kernels that take each loop's place, from the outermost loop in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tensmith.analysis.bounds import Bounds, sizes_by_value
from tensmith.options import Options
from tensmith.passes.discardable import nodes_of, scheduled_nodes
from tensmith.plan.planner import audit_rows
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Module, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.sizes import Shape, Size

from . import LOOPS
from .checks import Checks
from .draft import Draft
from .exits import clauses_of
from .nest import Nest
from .profit import require_small_products, require_vectors, streaming
from .rows import is_small
from .states import condition_of
from .terms import Declined, NeedsAll


@dataclass
class Fused:
    """What takes a loop's place. `steps` stands for the greatest count in the first kernel."""

    checks: Sequence[Op]
    drafts: list[Draft] = field(default_factory=list)
    steps: Value = field(default_factory=lambda: Value(flow.COUNT))
    streams: Size = -1  # where a call makes it 0 or more, the host runs the loop after all


class Planner:
    def __init__(self, module: Module, options: Options) -> None:
        entry, rows = module.entry, audit_rows(module, options.registry)
        self.target, self.bounds, self.uses = options.target, Bounds.of(module), entry.use_counts()
        self.held, self.late = sizes_by_value(entry), flow.late_requirements(entry)
        self.counts = {op["name"]: op.operands[0] for op in entry.ops if op.name == flow.BIND}
        self.times_bound = Counter(flow.run_time_names(entry))
        self.on_tensor_cores = {n for x in rows if x.capsule.numerics.instruction for n in x.nodes}
        self.scheduled = scheduled_nodes(entry)

    def outcomes(self, block: Block) -> Iterator[tuple[Op, Fused | str]]:
        for op in (op for op in block.ops if op.is_control_flow):
            if op.name in LOOPS and (outcome := self._outcome(op)):
                yield op, outcome
                if isinstance(outcome, Fused):
                    continue
            for region in op.regions:
                yield from self.outcomes(region)

    def _outcome(self, loop: Op) -> Fused | str | None:
        """None for a loop that gives nothing."""
        triples = zip(
            flow.carried_by(loop), flow.yields_of(loop)[0].operands, loop.results, strict=True
        )
        wanted = [
            x
            for x, y, result in triples
            if self.uses[result] and x is not y and x.tensor.count != 0
        ]
        try:
            return self._fused(loop, wanted) if wanted else None
        except Declined as declined:
            return str(declined)

    def _fused(self, loop: Op, wanted: Sequence[Value]) -> Fused:
        held, steps = dict(self.held), loop.attributes.get("steps", 0)
        if (name := sizes.as_atom(steps) or "") in self.counts and self.times_bound[name] == 1:
            held[self.counts[name]] = steps  # in a step, clamping has left the count as it was
        nest, b = Nest(loop, held, self.on_tensor_cores), Builder()
        if any(self.scheduled.intersection(nodes_of(op)) for op in nest.ops):
            raise Declined("a schedule is stated on one of its ops")
        Checks(nest, self.bounds, self.late).move_out(b)
        fused, groups, waiting = Fused(b.ops), dict[Shape, list[Value]](), []
        for x in wanted:
            groups.setdefault(_long(nest.extents(x)), []).append(x)
        require_small_products(nest, {n for extents in groups for n in extents}, self.target)
        for carried in groups.values():
            try:
                fused.drafts.append(self._best(nest, carried))
            except NeedsAll:
                if loop.name != flow.WHILE:
                    raise
                waiting.append(carried)
        if waiting:
            self._count_steps(nest, fused)
            fused.drafts += [self._best(nest, carried, fused.steps) for carried in waiting]
        for draft in fused.drafts:
            require_vectors(draft, self.target)
            fused.streams = sizes.maximum(fused.streams, streaming(draft, self.target))
        ranges = self.bounds.at(loop).given.ranges
        if ranges.nonnegative(fused.streams):
            raise Declined("it streams long rows, which a kernel would cross at a long stride")
        if ranges.nonnegative(-1 - fused.streams):
            fused.streams = -1
        return fused

    def _count_steps(self, nest: Nest, fused: Fused) -> None:
        """The loop takes as many steps as its slowest element. The kernels that need that number
        come after one whose points count their own."""
        ranges = self.bounds.at(nest.loop).given.ranges
        if fused.drafts:
            first = fused.drafts.pop(0)
            carried, extents = first.carried, (*first.lanes.values(),)
        else:
            shapes = (x.tensor.tensor.shape for x in clauses_of(condition_of(nest.loop)))
            carried, extents = (), max(map(_long, shapes), key=len)
        fused.drafts.insert(0, Draft(nest, ranges, carried, extents, counts=True))

    def _best(self, nest: Nest, carried: Sequence[Value], steps: Value | None = None) -> Draft:
        """Short axes are the kernel's too, unless that repeats work. Then they are unrolled."""
        ranges, extents = self.bounds.at(nest.loop).given.ranges, nest.extents(carried[0])
        whole = None
        if extents != _long(extents) and all(nest.extents(x) == extents for x in carried):
            with suppress(Declined):
                whole = Draft(nest, ranges, carried, extents, steps)
        if whole and not whole.repeats_work:
            return whole
        return Draft(nest, ranges, carried, _long(extents), steps)


def _long(extents: Shape) -> Shape:
    return tuple(extent for extent in extents if not is_small(extent))
