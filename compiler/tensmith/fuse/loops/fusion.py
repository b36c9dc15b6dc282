"""The pass: it tries each loop from the outermost in, and leaves a remark on the outcome."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tensmith.analysis.bounds import Bounds, sizes_by_value
from tensmith.graph.decompose.index_checks import with_safe_indices
from tensmith.graph.simplify.redundancy import without_dead_ops
from tensmith.options import Options
from tensmith.passes.discardable import REMARK, SCHEDULE, is_external, nodes_of
from tensmith.passes.manager import define_pass
from tensmith.plan.planner import audit_rows, nodes_on_host
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Block, Module, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.movement.views import VIEWS
from tensmith_dialect.sizes import Shape, Size

from .checks import Checks
from .draft import Draft
from .exits import clauses_of
from .nest import Nest
from .profit import require_small_products, require_vectors, streaming
from .rows import is_small
from .states import condition_of
from .terms import Declined, NeedsAll

PASS = "fuse-loops"
_LOOPS = (flow.REPEAT, flow.WHILE)


@dataclass
class _Fused:
    """What takes a loop's place. `steps` stands for the greatest count in the first kernel."""

    checks: Sequence[Op]
    drafts: list[Draft] = field(default_factory=list)
    steps: Value = field(default_factory=lambda: Value(flow.COUNT))
    streams: Size = -1  # where a call makes it 0 or more, the host runs the loop after all


@define_pass(PASS)
def fuse_loops(module: Module, options: Options) -> Module:
    """Moves a loop whose elements are independent, or few, into a kernel."""
    ops = module.entry.ops
    is_done = any(
        op.name == "loop.launch" or (op.name == REMARK and op["rewrite"] == PASS) for op in ops
    )
    if is_done or all(op.name not in _LOOPS for op in ops):
        return module
    module = with_safe_indices(module)
    outcomes = dict(_Planner(module, options).outcomes(module.entry.body))
    hosted = nodes_on_host(module, options)

    def replace(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if (outcome := outcomes.get(op)) is None:
            return None
        nodes = sorted({node for x in op.regions[0].tensor_ops() for node in nodes_of(x)})
        said = {"rewrite": PASS, "nodes": nodes, "applied": isinstance(outcome, _Fused)}
        if isinstance(outcome, str):
            b.create(REMARK, (), said | {"reason": f"the host runs the loop: {outcome}"})
            return None
        b.create(REMARK, (), said | {"reason": _summary(outcome)})
        if outcome.streams == -1:
            b.ops += outcome.checks
            results = _in_kernels(b, outcome, hosted)
        else:
            b.ops += (x for x in outcome.checks if x.name != REMARK)  # the loop keeps those
            results = _in_either(b, op, outcome, hosted)
        return [results.get(x, y) for x, y in zip(flow.carried_by(op), operands, strict=True)]

    return module.with_functions(without_dead_ops(rewrite(module.entry, replace)))


def _in_kernels(b: Builder, fused: _Fused, hosted: Collection[int]) -> dict[Value, Value]:
    results: dict[Value, Value] = {}
    for draft in fused.drafts:
        results = draft.build(b, hosted) | results
        if draft.count is not None:
            most = b.graph("reduce", results[draft.count], kind="max", keepdims=False)
            b.renamed[fused.steps] = most
    return results


def _in_either(b: Builder, loop: Op, fused: _Fused, hosted: Collection[int]) -> dict[Value, Value]:
    """A branch between the host's loop and the kernels."""
    wanted, regions = [x for draft in fused.drafts for x in draft.carried], []
    initial = {x: b.current(x) for x in loop.operands}
    for is_on_host in (True, False):
        with b.nested() as ops:
            b.renamed |= {x: _made_here(b, value) for x, value in initial.items()}
            if is_on_host:
                last = b.keep(loop, [*map(b.current, loop.operands)], True)
                results = dict(zip(flow.carried_by(loop), last, strict=True))
            else:
                results = _in_kernels(b, fused, hosted)
            b.discardable = {}
            b.create(flow.YIELD, [results[x] for x in wanted])
        regions.append(Block([], ops))
    b.renamed |= initial
    streams = b.graph("compare", b.graph("size", of=fused.streams), 0, kind="ge")
    return dict(zip(wanted, b.create(flow.IF, [streams], regions=regions).results, strict=True))


def _made_here(b: Builder, value: Value) -> Value:
    """So that a tensor of zeros is filled only in the branch that needs it."""
    op = value.op
    if op is None or is_external(op) or op.name not in (*VIEWS, "graph.constant"):
        return value
    return b.keep(op, op.operands, True)[0]


def _summary(fused: _Fused) -> str:
    drafts = fused.drafts
    if all(draft.is_flat for draft in drafts):
        return "no step needs another, so a kernel takes all at once"
    early = ", and an element leaves it once it is finished"
    is_early = any(draft.leaves_early or draft.states.live for draft in drafts)
    unless = ", unless the call's rows are long enough to stream" * (fused.streams != -1)
    kernels = "kernels" if drafts[1:] else "one kernel"
    return f"the loop runs inside {kernels}{early * is_early}{unless}"


class _Planner:
    def __init__(self, module: Module, options: Options) -> None:
        entry, rows = module.entry, audit_rows(module, options.registry)
        self.target, self.bounds, self.uses = options.target, Bounds.of(module), entry.use_counts()
        self.held, self.late = sizes_by_value(entry), flow.late_requirements(entry)
        self.counts = {op["name"]: op.operands[0] for op in entry.ops if op.name == flow.BIND}
        self.times_bound = Counter(flow.run_time_names(entry))
        self.on_tensor_cores = {n for x in rows if x.capsule.numerics.instruction for n in x.nodes}
        self.scheduled = {node for op in entry.ops if op.name == SCHEDULE for node in op["nodes"]}

    def outcomes(self, block: Block) -> Iterator[tuple[Op, _Fused | str]]:
        for op in (op for op in block.ops if op.is_control_flow):
            if op.name in _LOOPS and (outcome := self._outcome(op)):
                yield op, outcome
                if isinstance(outcome, _Fused):
                    continue
            for region in op.regions:
                yield from self.outcomes(region)

    def _outcome(self, loop: Op) -> _Fused | str | None:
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

    def _fused(self, loop: Op, wanted: Sequence[Value]) -> _Fused:
        held, steps = dict(self.held), loop.attributes.get("steps", 0)
        if (name := sizes.as_atom(steps) or "") in self.counts and self.times_bound[name] == 1:
            held[self.counts[name]] = steps  # in a step, clamping has left the count as it was
        nest, b = Nest(loop, held, self.on_tensor_cores), Builder()
        if any(self.scheduled.intersection(nodes_of(op)) for op in nest.ops):
            raise Declined("a schedule is stated on one of its ops")
        Checks(nest, self.bounds, self.late).move_out(b)
        fused, groups, waiting = _Fused(b.ops), dict[Shape, list[Value]](), []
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

    def _count_steps(self, nest: Nest, fused: _Fused) -> None:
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
