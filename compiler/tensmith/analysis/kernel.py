"""A `kernel.compute` as recipes see it: flat offsets, and the axes that each value depends on."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TypeAlias

from tensmith.targets.description import VectorFile
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.kernels.dependences import Dependences
from tensmith_dialect.ops.kernel import (
    OVER_AXES,
    STATISTIC,
    STORE,
    WRITE,
    is_routine,
    results_touched,
)
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import I1, NARROW, DType

from .families import family_of

# The ops whose values a recipe supplies.
_GIVEN = (*OVER_AXES, "kernel.element")
# A row of so many vectors repays a slow partial one.
_LONG = 8
BYTE_VALUES = 256

Values: TypeAlias = Value | tuple[Value, ...]


@dataclass(frozen=True)
class Access:
    """An op's index arithmetic: a flat offset (or `kernel.index`'s value) and its conditions."""

    offset: Size
    where: Shape = ()

    @property
    def names(self) -> frozenset[str]:
        return sizes.names_of((self.offset, *self.where))

    def substitute(self, values: Mapping[str, Size], ranges: Ranges) -> Access:
        offset, *where = (
            ranges.simplify(sizes.substitute(s, values)) for s in (self.offset, *self.where)
        )
        return Access(offset, tuple(where))


def axes_that_may_be_empty(kernel: Op) -> frozenset[str]:
    """A kernel runs only if a result has elements. That says nothing of the axes that are summed or
    tabulated, nor of those that only some results have."""
    ops, axes = list(kernel.regions[0].walk()), frozenset[str](kernel["axes"])
    if any(op.name == STORE for op in ops):
        return axes
    sums = (op["axes"] for op in ops if op.name in (*OVER_AXES, "kernel.tabulate"))
    unwritten = frozenset[str]().union(
        *(axes - sizes.names_of(op["at"]) for op in ops if op.name == WRITE)
    )
    # A scan runs over an axis that its result has too.
    return unwritten if len(kernel.results) > 1 else unwritten & frozenset[str]().union(*sums)


def _several(values: Values) -> tuple[Value, ...]:
    return values if isinstance(values, tuple) else (values,)


def _access_of(op: Op, result: Value | None) -> Access | None:
    match op.name:
        case "kernel.read" | "kernel.element":
            shape, where = op.operands[0].tensor.stored.shape, op.attributes.get("where", ())
            return Access(sizes.linearize(op["at"], shape), where)
        case _ if result is not None:
            where = op.attributes.get("where", ())
            return Access(sizes.linearize(op["at"], result.tensor.shape), where)
        case "kernel.index":
            return Access(op["of"])
        case "graph.repeat":
            return Access(op["steps"])
        case "kernel.holds":
            return Access(0, op["where"])
    return None


@dataclass(frozen=True, eq=False)
class Kernel:
    op: Op
    extents: Mapping[str, Size]
    accesses: Mapping[Op, Access]
    # The axes that each reduction or contraction sums over, outermost first.
    over: Mapping[Op, tuple[str, ...]]

    @staticmethod
    def of(op: Op) -> Kernel:
        ops, touched = list(op.regions[0].walk()), results_touched(op.regions[0], len(op.results))
        results = {inner: op.results[at] for inner, at in touched.items()}
        accesses = {inner: a for inner in ops if (a := _access_of(inner, results.get(inner)))}
        over = {inner: inner["axes"] for inner in ops if inner.name in OVER_AXES}
        kernel = Kernel(op, dict(zip(op["axes"], op["extents"], strict=True)), accesses, over)
        for inner in kernel.sums:
            rounds = inner.attributes.get("kind", "sum") in ("sum", "prod")
            if rounds and (element := inner.result.tensor.element) in NARROW:
                raise CompileError(
                    f"a kernel cannot accumulate in {element}: cast to f32, as 'widen' does",
                    inner.location or op.location,
                )
        return kernel

    @property
    def summed(self) -> tuple[str, ...]:
        """The axes of its last sum. Only an inner contraction, attention's, has others."""
        return self.over[self.sums[-1]] if self.sums else ()

    @property
    def all_summed(self) -> frozenset[str]:
        return frozenset[str]().union(*self.over.values())

    @cached_property
    def family(self) -> str:
        """Which recipe it needs."""
        return family_of(self)

    @property
    def ops(self) -> Sequence[Op]:
        return self.op.regions[0].ops

    @cached_property
    def all_ops(self) -> Sequence[Op]:
        """Also those inside its loops and branches."""
        return list(self.op.regions[0].walk())

    @cached_property
    def touched(self) -> Mapping[Op, int]:
        """Each load, store and write, with its result's position."""
        return results_touched(self.op.regions[0], len(self.op.results))

    @cached_property
    def has_stores(self) -> bool:
        return any(op.name == STORE for op in self.touched)

    @cached_property
    def has_control_flow(self) -> bool:
        return any(op.regions for op in self.ops)

    @property
    def inputs(self) -> Sequence[Value]:
        return self.op.regions[0].arguments

    @cached_property
    def writes(self) -> Sequence[Op]:
        """One for each result that is not stored."""
        return [op for op in self.touched if op.name == WRITE]

    def axes_in(self, write: Op) -> frozenset[str]:
        """The axes in its index as it was written, apart from those with one step."""
        extents = zip(self.op["axes"], self.op["extents"], strict=True)
        return sizes.names_of(write["at"]).intersection(a for a, n in extents if n != 1)

    @cached_property
    def write(self) -> Op:
        """The last of those with the most axes, which the loops follow."""
        writes = self.writes[-1:] if self.routine else self.writes[::-1]
        writes = [op for op in writes if op not in self.statistic_writes] or writes
        return max(writes, key=lambda write: len(self.axes_in(write)))

    @cached_property
    def statistic_writes(self) -> Sequence[Op]:
        return [op for op in self.writes if op.operands[0].op in self.statistics]

    @cached_property
    def full_writes(self) -> Sequence[Op]:
        """`write`, and the others at each of its points."""
        others = (op for op in self.writes if op not in self.statistic_writes)
        return [op for op in others if self.axes_in(op) == self.axes_in(self.write)]

    @property
    def row_writes(self) -> Sequence[Op]:
        """The rest, which in a reduction have one element for each row."""
        return [op for op in self.writes if op not in self.full_writes]

    @cached_property
    def written(self) -> tuple[Value, ...]:
        """The values of the full writes."""
        return tuple(op.operands[0] for op in self.full_writes)

    @cached_property
    def routine(self) -> Op | None:
        return next(filter(is_routine, self.ops), None)

    def elements_of(self, result: int) -> list[Op]:
        """The ops that take scalars from a result of the routine."""
        assert self.routine is not None
        return [op for op in self.ops if self.routine.results[result] in op.operands]

    def elements_in(self, write: Op) -> list[Op]:
        """Those of them that a write needs."""
        needed = {x for op in (*self.cone(write.operands[0]), write) for x in self.needs[op]}
        return [op for op in self.ops if op.name == "kernel.element" and op in needed]

    @property
    def root(self) -> Value:
        return self.write.operands[0]

    @cached_property
    def sums(self) -> list[Op]:
        return [op for op in self.over if op.name != STATISTIC]

    @cached_property
    def statistics(self) -> list[Op]:
        """What attention's online softmax gives on its way."""
        return [op for op in self.over if op.name == STATISTIC]

    @cached_property
    def multiplies_pairs(self) -> bool:
        return any(op.attributes.get("pairs") for op in self.sums)

    @property
    def writes_summed_axes(self) -> bool:
        """Whether it writes whole rows, as softmax does, and not one element for each."""
        return not self.accesses[self.write].names.isdisjoint(self.summed)

    @cached_property
    def ranges(self) -> Ranges:
        ranges, uncertain = Ranges(), self.all_summed | axes_that_may_be_empty(self.op)
        for axis, extent in self.extents.items():
            may_be_empty = axis in uncertain
            ranges = (
                ranges.between(axis, 0, extent - 1) if may_be_empty else ranges.below(axis, extent)
            )
        return ranges

    @cached_property
    def widest(self) -> DType:
        """The widest element that it loads or stores, apart from gathered positions."""
        positions = {op.operands[0] for op in self.all_ops if op.name == "kernel.let"}
        values = [op.operands[0] for op in reversed([*self.touched]) if op.operands]
        reads = (op.result for op in self.all_ops if op.name == "kernel.read")
        values += [value for value in reads if value not in positions]
        return max((value.tensor.element for value in values), key=lambda e: e.part.bytes)

    @cached_property
    def lookups(self) -> list[Op]:
        """Its reads from a table with a byte for each byte. A vector of those takes a few shuffles,
        which serve a whole register as well as a part."""
        reads = (op for op in self.ops if op.name == "kernel.read" and self.positions_in(op))
        return [
            op
            for op in reads
            if op.operands[0].tensor.stored.shape == (BYTE_VALUES,)
            and op.result.tensor.element.bits == 8
        ]

    def lanes(self, vectors: VectorFile) -> int:
        """For vectors along its rows. Where it computes on narrow integers alone they fill whole
        registers, unless the rows are short and would end in a partial one."""
        lanes, axes = vectors.lanes(self.widest), self.written_axes()[-1:]
        types = {x.tensor.element for op in self.all_ops for x in op.results} - {I1}
        if not all(x.is_integer and x.bytes < 4 for x in types) or not types or not axes:
            return lanes
        most, length = vectors.bytes // max(x.bytes for x in types), self.extents[axes[0]]
        fitting = (
            n for n in (most, most // 2) if length % n == 0 or sizes.limit(length) >= _LONG * n
        )
        return max(next(fitting, lanes), lanes)

    @cached_property
    def needs(self) -> dict[Op, list[Op]]:
        """For each op, the ops that give its operands and the names in its indices."""
        lets, needs = dict[str, Op](), {}
        for op in self.all_ops:
            named = sorted(lets.keys() & self.names_in(op)) if lets else ()
            needs[op] = [v.op for v in op.operands if v.op] + [lets[name] for name in named]
            if op.name == "kernel.let":
                lets[op["name"]] = op
        return needs

    def names_in(self, op: Op) -> frozenset[str]:
        if op in self.accesses:
            return self.accesses[op].names
        is_check = op.name == "graph.check_index"
        return sizes.names_of((op["size"], op["span"])) if is_check else frozenset()

    @cached_property
    def dependences(self) -> Dependences:
        def over(op: Op) -> Collection[str]:
            return tuple(op["axes"]) if op.name == "kernel.tabulate" else self.over.get(op, ())

        return Dependences(self.op.regions[0], self.extents, self.names_in, over)

    @cached_property
    def depends(self) -> dict[Op, frozenset[str]]:
        """The axes along which each op's value changes."""
        return self.dependences.of_op

    @cached_property
    def choices(self) -> Mapping[Op, Op]:
        """Each select by the index, as a concat or a pad has, with its `kernel.holds`."""
        selects = ((op, op.operands[0].op) for op in self.ops if op.name == "graph.select")
        known = ((op, holds) for op, holds in selects if holds and holds in self.accesses)
        return {op: holds for op, holds in known if holds.name == "kernel.holds"}

    def decided(self, at: Mapping[str, Size]) -> dict[Op, Value]:
        """Those whose conditions are numbers at a point, with the operand that each gives."""
        chosen = {}
        for select, holds in self.choices.items():
            where = [sizes.substitute(condition, at) for condition in self.accesses[holds].where]
            passes = [condition >= 0 for condition in where if isinstance(condition, int)]
            if not all(passes) or len(passes) == len(where):
                chosen[select] = select.operands[1 if all(passes) else 2]
        return chosen

    @cached_property
    def positions(self) -> frozenset[str]:
        """The names of its gathered positions."""
        return frozenset(op["name"] for op in self.ops if op.name == "kernel.let")

    def positions_in(self, op: Op) -> list[Op]:
        """The `kernel.let`s of the gathered positions that an access mentions."""
        return [need for need in self.needs[op] if need.name == "kernel.let"]

    def axes_of(self, value: Value) -> frozenset[str]:
        return self.dependences.of_value.get(value, frozenset())

    def cone(
        self,
        values: Values,
        known: Collection[Value] = (),
        chosen: Mapping[Op, Value] = MappingProxyType({}),
    ) -> list[Op]:
        """The ops that compute `values` from the `known` ones, the sums and the routine. Of some
        selects, only the `chosen` operand counts."""
        needed = {value.op for value in _several(values)}
        cone = []
        for op in reversed(self.ops):
            if op in needed and op.name not in _GIVEN and not (op.results and op.result in known):
                cone.append(op)
                needed.update([chosen[op].op] if op in chosen else self.needs[op])
        return cone[::-1]

    def used_by(self, values: Values, known: Collection[Value] = ()) -> set[Value]:
        """`values`, and the operands in their cone."""
        return {*_several(values), *(x for op in self.cone(values, known) for x in op.operands)}

    def reads(self, values: Values) -> list[Op]:
        return [op for op in self.cone(values) if op.name == "kernel.read"]

    def count(self, axes: Iterable[str]) -> Size:
        return sizes.product(self.extents[axis] for axis in axes)

    def digits(self, axes: Sequence[str], number: Size) -> dict[str, Size]:
        """The index along some axes, of which the last moves fastest."""
        digits = sizes.delinearize(number, [self.extents[axis] for axis in axes])
        return dict(zip(axes, digits, strict=True))

    def regroup(self, **named: Sequence[str]) -> Kernel:
        """The same kernel over new axes, each `$name` counting through some of the old ones.

        Where the old axes lie next to each other in memory, the divisions cancel.
        """
        groups = {f"${name}": tuple(axes) for name, axes in named.items()}
        if (key := tuple(groups.items())) not in self._regrouped:
            self._regrouped[key] = self._regroup(groups)
        return self._regrouped[key]

    @cached_property
    def _regrouped(self) -> dict[object, Kernel]:
        """A schedule and its recipe ask for the same groups, and then the same of the result."""
        return {}

    def _regroup(self, groups: Mapping[str, Sequence[str]]) -> Kernel:
        values: dict[str, Size] = {}
        for name, axes in groups.items():
            values |= self.digits(axes, sizes.symbol(name))
        over = {
            op: tuple(name for name, axes in groups.items() if not set(axes).isdisjoint(old))
            for op, old in self.over.items()
        }
        grouped = Kernel(
            self.op, {name: self.count(axes) for name, axes in groups.items()}, {}, over
        )
        accesses = {op: a.substitute(values, grouped.ranges) for op, a in self.accesses.items()}
        return replace(grouped, accesses=accesses)

    def period(self, ops: Iterable[Op], axis: str) -> Size | None:
        """The length of the runs of `axis` inside which no access of `ops` divides by it."""
        accesses = [self.accesses[op] for op in ops if op in self.accesses]
        divisors = {
            atom.right
            for size in (s for access in accesses for s in (access.offset, *access.where))
            for atom in sizes.atoms(size)
            if isinstance(atom, sizes.Call) and atom.function == "floordiv"
            if atom.left == sizes.symbol(axis) and sizes.names(atom.right).isdisjoint(self.extents)
        }
        shortest = min(sorted(divisors, key=str), key=sizes.limit, default=None)
        if shortest is None or any(sizes.divide(d, shortest)[1] != 0 for d in divisors):
            return None
        # Empty runs cover nothing, which is right only for an axis that is then empty too.
        vanishes = sizes.divide(self.extents[axis], shortest)[1] == 0
        return shortest if vanishes or self.ranges.nonnegative(shortest - 1) else None

    def in_runs(self, axis: str, period: Size, run: str, runs: Size | None = None) -> Kernel:
        """The same kernel, where `axis` counts inside runs of `period` and `run` counts them."""
        runs = sizes.ceildiv(self.extents[axis], period) if runs is None else runs
        split = replace(self, extents={**self.extents, run: runs, axis: period})
        values = {axis: sizes.symbol(run) * period + sizes.symbol(axis)}
        ranges = split.ranges.below(axis, period)
        accesses = {op: a.substitute(values, ranges) for op, a in self.accesses.items()}
        return replace(split, accesses=accesses)

    def conditions(self, ops: Iterable[Op], apart_from: Collection[str] = ()) -> list[Size]:
        """Those of `ops` that mention neither a gathered position nor any of these axes."""
        unknown = {*apart_from, *self.positions}
        found = (c for op in ops if op in self.accesses for c in self.accesses[op].where)
        return [c for c in dict.fromkeys(found) if sizes.names(c).isdisjoint(unknown)]

    def assuming(self, conditions: Collection[Size]) -> Kernel:
        """The same kernel at points where these conditions are known to hold."""
        accesses = {
            op: replace(access, where=tuple(c for c in access.where if c not in conditions))
            for op, access in self.accesses.items()
        }
        return replace(self, accesses=accesses)

    def stride(self, op: Op, axis: str, lanes: int = 0) -> Size | None:
        """How far an access moves with each step along `axis`, or None if that is irregular.

        With `lanes`, only the steps inside each aligned run of that many count.
        """
        if any(axis in self.depends[let] for let in self.positions_in(op)):
            return None
        offset = self.accesses[op].offset
        if lanes and sizes.linear_in(offset, axis) is None:
            run = {axis: lanes * sizes.symbol(axis) + sizes.symbol(LANE)}
            ranges = self.ranges.below(LANE, lanes)
            offset, axis = ranges.simplify(sizes.substitute(offset, run)), LANE
        line = sizes.linear_in(offset, axis)
        return line[0] if line else None

    def is_dense(self, op: Op, axis: str, lanes: int) -> bool:
        """Whether a vector along `axis` is one plain load, or one element."""
        return self.stride(op, axis, lanes) in (0, 1, -1)

    def written_axes(self) -> list[str]:
        """The axes of the result, from the one with the longest stride in memory."""
        at = self.write["at"]
        position = {
            axis: max((n for n, size in enumerate(at) if axis in sizes.names(size)), default=-1)
            for axis in self.extents
        }
        return sorted(
            (axis for axis in self.extents if position[axis] >= 0 or axis not in self.all_summed),
            key=position.__getitem__,
        )

    def row_axes(self) -> list[str]:
        """The written axes that nothing sums over."""
        return [axis for axis in self.written_axes() if axis not in self.summed]
