"""Joins kernels that share an input or a producer, and the yields of one step of a loop.

Fusion gives each stored value a kernel of its own. This pass goes through the kernels in order, and
tries each with a few earlier ones. Either the later kernel moves up to the earlier, or that one
moves down. Neither passes anything that it depends on or that depends on it, so there is no cycle.
Writes in place have been decided by now: they are dependences like any other, and all of them stay.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from tensmith.analysis.bounds import Bounds
from tensmith.analysis.index_maps import PURE_POINTWISE
from tensmith.analysis.legality import NO_RACE, kernel_findings, may_overwrite
from tensmith.analysis.liveness import Lifetimes, aliases, users_in
from tensmith.analysis.scheduled import is_scheduled
from tensmith.analysis.space import PROVED
from tensmith.options import Options
from tensmith.passes.discardable import (
    COPY,
    MATERIALIZED,
    NEEDED,
    REMARK,
    SPLIT,
    is_launch,
    nodes_of,
    scheduled_nodes,
)
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.limits import MAX_GPU_PARAMETERS
from tensmith_dialect.ops.flow import YIELD
from tensmith_dialect.ops.kernel import overwritten

from .analysis import STORING_CYCLES
from .merging import Merge, Sibling, merges

_SOURCES = ("graph.constant", "graph.parameter")
_REQUIRE = "graph.require"
_SCALAR_OPS = (
    *(f"kernel.{name}" for name in ("read", "write", "index", "holds", "let", "reduce")),
    "graph.constant",
)
# Each tensor is a stream for the prefetcher, and a parameter of the launch.
_MAX_RESULTS, _MAX_TENSORS = 8, MAX_GPU_PARAMETERS // 2
# The latest few kernels that touch a tensor are tried, which keeps the pass linear.
_TRIED = 4


@define_pass("fuse-siblings")
def fuse_siblings(module: Module, options: Options, *, max_cycles: int = 400) -> Module:
    """Merges pointwise and reduction kernels with the same iteration space and shared data."""
    stated = scheduled_nodes(module.entry)
    free = [
        op for op in module.entry.ops if _is_plain(op) and not is_scheduled(op, stated, options)
    ]
    if len(free) < 2:
        return module
    families = _Families(module, options.target, max_cycles)
    for op in free:
        families.add(op)
    return module.with_functions(rewrite(module.entry, families.build))


def _is_plain(op: Op) -> bool:
    """Whether fusion made this kernel, out of nothing but pointwise ops and reductions."""
    if op.name != "kernel.compute" or not nodes_of(op):
        return False
    if not op.attributes.keys().isdisjoint((COPY, MATERIALIZED, NEEDED, SPLIT)):
        return False
    return all(x.name in _SCALAR_OPS or x.name in PURE_POINTWISE for x in op.regions[0].ops)


@dataclass(eq=False)
class _Family:
    """The `members` run as one kernel, where the `anchor` among them stands."""

    sibling: Sibling
    members: list[Op]
    anchor: Op


class _Families:
    def __init__(self, module: Module, target: Target, max_cycles: int) -> None:
        self.target, self.max_cycles, self.bounds = target, max_cycles, Bounds.of(module)
        self.lifetimes = Lifetimes(module.entry)
        self.of: dict[Op, _Family] = {}
        self.users = users_in(self.lifetimes.time)
        self.overwriter: dict[Value, Op] = {}
        # No kernel leaves its stretch of ops, and none moves up past a condition on sizes.
        self.stretch: dict[Op, int] = {}
        self.conditions: dict[Op, int] = {}
        self.recent: dict[Hashable, list[Op]] = defaultdict(list)
        self.built: set[Op] = set()
        self.builder = Builder()  # each merge copies scalars whose shape rules this remembers
        stretch, conditions, into_donors = 0, 0, self.first_writers_of_donors()
        for op in self.lifetimes.time:
            self.overwriter |= {op.operands[at]: op for at in aliases(op)}
            passes = op.name in ("kernel.compute", _REQUIRE, REMARK, *_SOURCES) or is_launch(op)
            is_border = not passes or op in into_donors
            self.stretch[op], self.conditions[op] = stretch + is_border, conditions
            stretch, conditions = stretch + 2 * is_border, conditions + (op.name == _REQUIRE)

    def first_writers_of_donors(self) -> set[Op | None]:
        """A result that does not alias its donor still takes that memory, once it is dead."""
        results, owner = self.lifetimes.function.results, self.lifetimes.owner
        return {owner(results[at]).op for at in self.lifetimes.donated.values()}

    def time(self, op: Op) -> int:
        return self.lifetimes.time[self.of[op].anchor if op in self.of else op]

    def origin(self, value: Value) -> Hashable:
        return self.of.get(value.op, value) if value.op else value

    def yields(self, family: _Family) -> set[Op]:
        return {op for x in family.sibling.results for op in self.users[x] if op.name == YIELD}

    def add(self, op: Op) -> None:
        family = _Family(Sibling(op, op.results), [op], op)
        if family.sibling.kernel.family not in ("map", "reduction"):
            return
        self.of[op] = family
        while joined := next(self.joined(family), None):
            family = joined
            self.of |= dict.fromkeys(family.members, family)
        for key in (*op.operands, *op.results, *self.yields(family), *nodes_of(op)):
            self.recent[key] = [*self.recent[key], op][-_TRIED:]

    def joined(self, family: _Family) -> Iterator[_Family]:
        """It and a kernel that it has something in common with, the nearest first."""
        read = [*family.sibling.op.operands]
        read += [y for x in read if x.op in self.of for y in self.of[x.op].sibling.results]
        keys = (*read, *self.yields(family), *family.sibling.nodes)
        others = {self.of[op] for key in keys for op in self.recent.get(key, ())} - {family}
        for other in sorted(others, key=lambda other: -self.time(other.anchor)):
            first, second = sorted((family, other), key=lambda each: self.time(each.anchor))
            anchor = self.meeting_place(first, second) if self.fits(first, second) else None
            if anchor and (sibling := self.merged(first, second, self.bounds.at(anchor))):
                yield _Family(sibling, first.members + second.members, anchor)

    def fits(self, first: _Family, second: _Family) -> bool:
        a, b = first.sibling, second.sibling
        return (
            self.stretch[first.anchor] == self.stretch[second.anchor]
            and (a.cycles + b.cycles <= self.max_cycles or not a.nodes.isdisjoint(b.nodes))
            and len({*a.op.operands, *b.op.operands, *a.results, *b.results}) <= _MAX_TENSORS
            and set(a.results).isdisjoint(b.overwrites.values())
            # Fusion had another reason to store what only one kernel reads.
            and all(len(self.users[x]) > 1 for x in a.results if x in b.op.operands)
        )

    def meeting_place(self, first: _Family, second: _Family) -> Op | None:
        start, end = self.time(first.anchor), self.time(second.anchor)

        def is_between(op: Op | None) -> bool:
            return op is not None and op.name not in _SOURCES and start < self.time(op) < end

        a, b = first.sibling, second.sibling
        before = [x.op for x in b.op.operands]
        before += [op for x in b.overwrites.values() for op in self.users[x]]
        is_checked = self.conditions[first.anchor] == self.conditions[second.anchor]
        if is_checked and not any(map(is_between, before)):
            return first.anchor
        after = [*map(self.overwriter.get, a.op.operands)]
        after += [op for x in a.results for op in self.users[x]]
        return None if any(map(is_between, after)) else second.anchor

    def merged(self, first: _Family, second: _Family, bounds: Bounds) -> Sibling | None:
        members = {*first.members, *second.members}
        is_one_step = not self.yields(first).isdisjoint(self.yields(second))
        a, b = first.sibling, second.sibling
        needed = {x for x in (*a.results, *b.results) if not members.issuperset(self.users[x])}
        if len(needed) > _MAX_RESULTS:
            return None
        may_save = min(a.cycles, b.cycles) > STORING_CYCLES and not a.nodes.isdisjoint(b.nodes)
        for merge in merges(a, b):
            shares = is_one_step or merge.shares(self.origin)
            if not ((shares or may_save) and merge.suits_the_guest(self.target)):
                continue
            sibling = merge.build(self.builder.inner(), needed.__contains__)
            if (
                (shares or a.cycles + b.cycles - sibling.cycles > STORING_CYCLES)
                and sibling.cycles <= self.max_cycles
                and _is_sound(sibling, merge, bounds)
            ):
                return sibling
        return None

    def build(self, b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        family = self.of.get(op)
        if op in self.built:  # a constant that moved up with its reader
            return op.results
        if op.name in _SOURCES:
            self.built.add(op)
        if family is None or len(family.members) == 1:
            return None
        if op is family.anchor:
            kernel = family.sibling.op
            for source in (x.op for x in kernel.operands):
                if source and source.name in _SOURCES and source not in self.built:
                    self.built.add(source)
                    b.keep(source, ())
            results = b.keep(kernel, [*map(b.current, kernel.operands)])
            for old, new in zip(family.sibling.results, results, strict=True):
                b.renamed[old], new.name = new, old.name
        return [*map(b.current, op.results)]


def _is_sound(sibling: Sibling, merge: Merge, bounds: Bounds) -> bool:
    """Whether it keeps its host's recipe and every write in place, and has no race."""
    op = sibling.op
    return (
        sibling.kernel.family == merge.host.kernel.family
        and all(may_overwrite(op, at, n) for n, at in overwritten(op.attributes).items())
        and not any(
            x.is_fault or (x.question == NO_RACE and x.verdict != PROVED)
            for x in kernel_findings(op, bounds)
        )
    )
