"""Computes a kernel's ops at several points together, each op once for each of its own indices.

A sum or a loop is one loop for all the points that are ready for it, and so are sums over the same
axes that do not need each other. They then share their terms, and hide each other's latency.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from tensmith.kernel.cpu.sweep import vectors
from tensmith.kernel.gpu.threads import shared_out
from tensmith.kernel.point import Frame, Point
from tensmith.loop.builder import Buffer, LoopBuilder, Var, lane
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.kernels.dependences import Axes
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.kernel import STORE
from tensmith_dialect.sizes import Shape, Size

from .nest import Index, Nest

Instance: TypeAlias = tuple[Op, Index]


@dataclass(frozen=True)
class Table:
    """Scratch with the results of an op."""

    buffers: Sequence[Buffer]
    offset: Callable[[Index], Size]


class Runner(NamedTuple):
    """Of sums, or of loops and branches."""

    party: Callable[[Walk, Op, Index], Hashable]  # equal for those that can share a loop
    run: Callable[[Walk, Sequence[Instance]], Sequence[Sequence[Var]]]  # each one's results


@dataclass(frozen=True, eq=False)
class Walk:
    """What is known in one region of the code. A vector has only the lanes that `tail` admits,
    which in a branch or a loop are those that have come there. There is at least one.

    Where the points are scalars, an inner axis may take `spare` lanes of a CPU, or the threads of a
    GPU's cluster, of which this one is the `member`.
    """

    frame: Frame
    nest: Nest
    runner_of: Callable[[Op], Runner]
    spare: int = 1
    member: Size | None = None
    lanes: int = 1
    tail: Shape = ()
    steps: Index = field(default_factory=dict)  # the indices of the loops around
    tables: Mapping[Op, Table] = field(default_factory=dict)
    known: dict[Hashable, Sequence[Var]] = field(default_factory=dict)
    positions: dict[Hashable, Size] = field(default_factory=dict)

    @property
    def b(self) -> LoopBuilder:
        return self.frame.b

    def inside(self) -> Walk:
        """For a region, whose values are not known after it."""
        return replace(self, known=dict(self.known), positions=dict(self.positions))

    def vector(self, lanes: int, tail: Shape = ()) -> Walk:
        return replace(self.inside(), lanes=lanes, tail=tail)

    def key(self, source: Op | Value, index: Index) -> Hashable:
        if isinstance(source, Op):
            axes = self.nest.axes[source]
        else:
            axes = self.frame.kernel.axes_of(source) - self.nest.single
        return source, *(index[axis] for axis in sorted(axes))

    def width(self, op: Op, index: Index) -> int:
        """The lanes of its results."""
        return self.lanes if self.b.varies(*(index[axis] for axis in self.nest.axes[op])) else 1

    def value(self, value: Value, index: Index) -> Var:
        """One that has been computed, or that a region has been given."""
        found = self.known[self.key(value.op or value, index)]
        return found[value.op.results.index(value) if value.op else 0]

    def give(self, arguments: Sequence[Value], index: Index, values: Iterable[Var]) -> None:
        for argument, x in zip(arguments, values, strict=True):
            self.known[self.key(argument, index)] = [x]

    def point(self, op: Op, index: Index) -> Point:
        """With the op's operands, and the names in its indices and in theirs."""
        kernel, names = self.frame.kernel, {**index, **self.steps}
        for let in (let for x in (op, *kernel.needs[op]) for let in kernel.positions_in(x)):
            if (key := self.key(let, index)) in self.positions:
                names[let["name"]] = self.positions[key]
        values = {x: self.value(x, index) for x in op.operands if x not in kernel.inputs}
        return Point(self.frame, names, self.lanes, self.tail, values)

    def evaluate(self, wanted: Iterable[tuple[Value, Index]]) -> list[Var]:
        wanted = list(wanted)
        self.compute((value.op, index) for value, index in wanted if value.op)
        return [self.value(value, index) for value, index in wanted]

    def compute(self, wanted: Iterable[Instance]) -> None:
        """These ops, and what they need."""
        pending = self._missing(wanted)
        while pending:
            waiting, ready = dict[Hashable, Instance](), dict[Hashable, list[Instance]]()
            for key, (op, index) in pending.items():
                if op in self.tables:
                    self.known[key] = self._recall(op, index)
                elif any(self.key(need, index) in waiting for need in self.nest.before[op]):
                    waiting[key] = op, index
                elif self.nest.is_nested(op):
                    waiting[key] = op, index
                    party = self.runner_of(op).party(self, op, index)
                    ready.setdefault(party, []).append((op, index))
                else:
                    self.known[key] = self._run(op, index)
            for instances in ready.values():
                results = self.runner_of(instances[0][0]).run(self, instances)
                self.known.update(zip((self.key(*x) for x in instances), results, strict=True))
            pending = {key: x for key, x in waiting.items() if key not in self.known}

    def _missing(self, wanted: Iterable[Instance]) -> dict[Hashable, Instance]:
        found, reached = dict[Hashable, Instance](), list(wanted)
        for op, index in reached:  # it grows
            if (key := self.key(op, index)) not in self.known and key not in found:
                found[key] = op, index
                reached += [(need, index) for need in self.nest.before[op] if op not in self.tables]
        return dict(sorted(found.items(), key=lambda item: self.nest.order[item[1][0]]))

    def _recall(self, op: Op, index: Index) -> list[Var]:
        table, b = self.tables[op], self.b
        return [b.load(x, table.offset(index), self.lanes, tail=self.tail) for x in table.buffers]

    def _run(self, op: Op, index: Index) -> Sequence[Var]:
        point = self.point(op, index)
        if op.results:
            return [point.compute(op)]
        value = point.values[op.operands[0]]
        if op.name == "kernel.let":
            self.positions[self.key(op, index)] = self.frame.position(op, value)
        else:
            point.store(op, value)
        return ()

    def in_order(self, ops: Iterable[Op], indices: Sequence[Index]) -> None:
        """Where there are stores, whatever loads has to do so in its turn. Until a store comes,
        the order is free."""
        waiting = list[Instance]()
        for op in ops if self.frame.kernel.has_stores else ():
            here = [(op, index) for index in indices if self.nest.axes[op] == self.nest.stored]
            if op.name == STORE or op.regions:
                self.compute(waiting)
                self.compute(here)
                waiting = []
            elif op.results:
                waiting += here
        self.compute(waiting)

    def along(
        self, axis: str, indices: Sequence[Index], ops: Iterable[Op], bound: Axes, is_last: bool
    ) -> Iterator[tuple[Walk, list[Index]]]:
        """A loop towards `ops`, after what they need that varies along the `bound` axes alone."""
        b, extent = self.b, self.frame.kernel.extents[axis]
        self.compute((op, index) for op in self.nest.frontier(ops, bound) for index in indices)
        steps: Iterable[tuple[Walk, Size]]
        if is_last and self.member is not None:
            own = replace(self, member=None)
            steps = ((own.inside(), k) for k in shared_out(b, extent, self.member, LANES))
        elif is_last and self.lanes == 1 < self.spare:
            runs = vectors(b, extent, self.spare)
            steps = ((self.vector(self.spare, tail), first + lane) for first, tail in runs)
        else:
            steps = ((self.inside(), k) for k in b.range(extent, hint="k"))
        for walk, k in steps:
            yield walk, [{**index, axis: k} for index in indices]

    def keep(self, op: Op, table: Table, indices: Sequence[Index], bound: Axes) -> None:
        """Fills a table at these points, along all the axes of its op that are not `bound`."""
        if rest := [axis for axis in self.nest.inner_axes(op) if axis not in bound]:
            for walk, inner in self.along(rest[0], indices, [op], bound, len(rest) == 1):
                walk.keep(op, table, inner, bound | {rest[0]})
            return
        self.compute((op, index) for index in indices)
        for index in indices:
            width = self.width(op, index)
            for buffer, x in zip(table.buffers, self.known[self.key(op, index)], strict=True):
                self.b.store(buffer, table.offset(index), x, width, self.tail if width > 1 else ())

    def finish(self, indices: Sequence[Index]) -> None:
        """Everything that happens at these points of the parallel axes."""
        nest = self.nest
        points = [point for index in indices for point in nest.side_by_side(index)]
        bound = Axes((*nest.parallel, *nest.unrolled))
        self._finish(points, bound, self.frame.kernel.writes, self.frame.kernel.has_stores)

    def _finish(
        self, indices: Sequence[Index], bound: Axes, writes: Sequence[Op], stores: bool
    ) -> None:
        """With `stores`, those are still to come. Every write that needs them has their axes."""
        nest = self.nest
        if stores and nest.stored <= bound:
            self.in_order(self.frame.kernel.ops, indices)
            stores = False
        here = [(op, index) for op in writes if nest.axes[op] <= bound for index in indices]
        self.compute((need, index) for op, index in here for need in nest.before[op])
        for _ in self.b.when(-self.member) if here and self.member is not None else [None]:
            self.inside().compute(here)
        rest = [op for op in writes if not nest.axes[op] <= bound]
        while rest or stores:
            open = (nest.stored if stores else nest.axes[rest[0]]) - bound
            axis = next(axis for axis in nest.written if axis in open)
            inner = [op for op in rest if axis in nest.axes[op]]
            is_last = not stores and all(nest.axes[op] <= bound | {axis} for op in inner)
            for walk, points in self.along(axis, indices, inner, bound, is_last):
                walk._finish(points, bound | {axis}, inner, stores)
            rest, stores = [op for op in rest if op not in inner], False
