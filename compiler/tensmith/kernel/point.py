"""Evaluates a kernel's scalar region at one point of its index space, or along a vector of points.

This is how any producer or consumer fuses into any recipe: the recipe owns the loops, and asks a
`Point` for the values that it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensmith.analysis.bounds import Bounds
from tensmith.analysis.interior import straightened
from tensmith.analysis.kernel import Access, Kernel
from tensmith.loop.builder import Buffer, LoopBuilder, Var, lane
from tensmith.loop.complex import Complex, ComplexVar
from tensmith.loop.math.exponential import exp_of_nonpositive
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, NARROW

from .index_check import IndexCheck
from .runs import TwoRuns
from .saturation import saturating
from .scalar import pointwise


@dataclass(frozen=True, eq=False)
class Frame:
    """A kernel that is being lowered, and the buffers that it was given."""

    b: LoopBuilder
    kernel: Kernel
    inputs: Mapping[Value, Buffer]
    outputs: Sequence[Buffer]
    index_check: IndexCheck | None

    @property
    def output(self) -> Buffer:
        return self.outputs[-1]

    def multiply_add(self, x: Var, y: Var, total: Var) -> Var:
        """One step of the kernel's contraction."""
        if self.kernel.multiplies_pairs:
            return total + self.b.apply("dot_pairs", x, y)
        return self.b.fma(x, y, total)

    def position(self, let: Op, value: Var) -> Size:
        """What a `kernel.let` names. Where a condition may be there to exclude that, it may be
        negative."""
        asking = (
            access for op, access in self.kernel.accesses.items() if access.where or not op.operands
        )
        is_signed = any(let["name"] in access.names for access in asking)
        return self.b.let("position", value, None if is_signed else 0)

    def regroup(self, **groups: Sequence[str]) -> Frame:
        return replace(self, kernel=self.kernel.regroup(**groups))

    def at(self, **axes: Size) -> Point:
        return Point(self, {}).at(**axes)


@dataclass(frozen=True, eq=False)
class Point:
    """Axes bound to indices. Those that mention `lane` make this a vector of `lanes` points,
    of which only the ones that `tail` admits exist. At least one does."""

    frame: Frame
    names: dict[str, Size]
    lanes: int = 1
    tail: Shape = ()
    values: dict[Value, Var] = field(default_factory=dict)

    def at(self, **axes: Size) -> Point:
        """A point with more axes bound. What is known here stays known."""
        names = self.names | {f"${axis}": index for axis, index in axes.items()}
        return replace(self, names=names, values=dict(self.values))

    def vector(self, lanes: int, tail: Shape = ()) -> Point:
        return replace(self, lanes=lanes, tail=tail)

    def __getitem__(self, value: Value) -> Var:
        chosen = self.frame.kernel.decided(self.names)
        for op in self.frame.kernel.cone(value, self.values, chosen):
            if op in chosen:
                self.values[op.result] = self.values[chosen[op]]
            elif op.name != "kernel.let":
                self.values[op.result] = self.compute(op)
            else:
                self._name(op, self.values[op.operands[0]])
        return self.values[value]

    def _name(self, let: Op, position: Var) -> None:
        if let["name"] not in self.names:
            self.names[let["name"]] = self.frame.position(let, position)

    def access(self, op: Op) -> tuple[Size, Shape]:
        access = self.frame.kernel.accesses[op]
        where = tuple(sizes.substitute(condition, self.names) for condition in access.where)
        return sizes.substitute(access.offset, self.names), where

    def destination(self, write: Op) -> Size:
        """A write's offset here, which may include a position that data gives."""
        for let in self.frame.kernel.positions_in(write):
            self._name(let, self[let.operands[0]])
        return self.access(write)[0]

    def write(self, write: Op | None = None) -> None:
        """Does the kernel's full writes here, or one write. Each may overwrite what another reads,
        so all values come first."""
        writes = [write] if write else self.frame.kernel.full_writes
        for op, value in [(op, self[op.operands[0]]) for op in writes]:
            self.destination(op)
            self.store(op, value)

    def store(self, op: Op, value: Var) -> None:
        frame, (offset, where) = self.frame, self.access(op)
        output = frame.outputs[frame.kernel.touched[op]]
        b, whole = frame.b, Access(offset, where)
        outer, b.location = b.location, op.location
        runs = TwoRuns.of(b, whole, self.lanes)
        for in_runs in b.branch(b.holds(runs.spare)) if runs else [False]:
            for x in (runs.first, runs.second) if runs and in_runs else [whole]:
                b.store(output, x.offset, value, self.lanes, (*x.where, *self.tail))
        b.location = outer

    def compute(self, op: Op) -> Var:
        """One op, whose operands and names are known. What it becomes has its location."""
        b = self.frame.b
        outer, b.location = b.location, op.location
        result, b.location = self._compute(op), outer
        return result

    def _compute(self, op: Op) -> Var:
        b, element = self.frame.b, op.result.tensor.element
        match op.name:
            case "graph.constant":
                return b.constant(op["value"], element)
            case "kernel.read":
                return self._read(op)
            case "kernel.load":
                offset, where = self.access(op)
                return b.load(
                    self.frame.outputs[op["result"]], offset, self.lanes, where, self.tail
                )
            case "kernel.index":
                return b.index(self.access(op)[0], I64, self.lanes)
            case "kernel.holds":
                return b.holds(*self.access(op)[1], lanes=self.lanes)
            case "graph.exp" if element not in NARROW and Bounds()[op.operands[0]].high <= 0:
                return exp_of_nonpositive(self.values[op.operands[0]])
            case "graph.select" if self._pads_with_zero(op):
                return self.values[op.operands[1]]
            case "graph.check_index":
                assert self.frame.index_check is not None
                size, span = (sizes.substitute(op[x], self.names) for x in ("size", "span"))
                return self.frame.index_check.checked(
                    self.values[op.operands[0]], size, span, self.tail, self.lanes
                )
            case "graph.cast" if (source := op.operands[0].op) and source.name == "kernel.index":
                if element.is_integer:  # a narrow iota needs no 64-bit vectors
                    return b.index(self.access(source)[0], element, self.lanes)
            case "graph.cast" | "graph.sub" if not b.target.is_simt:  # a GPU's casts saturate
                if (rounded := saturating(op, self.values)) is not None:
                    return rounded
        operands = [self.values[operand] for operand in op.operands]
        return pointwise(op.name.removeprefix("graph."), operands, op.meaning)

    def _read(self, op: Op) -> Var:
        """A vector is no gather if it lies clear of a pad's folds, or in two runs."""
        b, kernel, (offset, where) = self.frame.b, self.frame.kernel, self.access(op)
        buffer = self.frame.inputs[op.operands[0]]

        def load(at: Size, where: Shape = where) -> Var:
            return b.load(buffer, at, self.lanes, where, self.tail)

        def unless_gathered(conditions: Iterable[Size], plain: Callable[[], Var]) -> Var:
            parts: list[Var] = []
            for holds in b.branch(b.holds(*conditions), parts):
                x = (plain() if holds else load(offset)).widened(self.lanes)
                parts[:] = [x.parts.real, x.parts.imag] if isinstance(x, ComplexVar) else [x]
            return ComplexVar(Complex(*parts)) if len(parts) > 1 else parts[0]

        if self.lanes == 1 or sizes.linear_in(offset, LANE):
            return load(offset)
        inside = straightened(kernel, kernel.accesses[op].offset).substitute(self.names, b.ranges)
        lines = [sizes.linear_in(size, LANE) for size in (inside.offset, *inside.where)]
        if inside.where and all(line and not b.varies(*line) for line in lines):
            ends = ({LANE: 0}, {LANE: self.lanes - 1})
            is_clear = (sizes.substitute(c, at) for c in inside.where for at in ends)
            return unless_gathered(is_clear, lambda: load(inside.offset))
        if (runs := TwoRuns.of(b, Access(offset, where), self.lanes)) is None:
            return load(offset)

        def from_both() -> Var:
            first, second = (load(x.offset, x.where) for x in (runs.first, runs.second))
            return b.select(b.holds(runs.cut - 1 - lane, lanes=self.lanes), first, second)

        return unless_gathered([runs.spare], from_both)

    def _pads_with_zero(self, select: Op) -> bool:
        """Whether it only says again what a read gives where its conditions fail."""
        holds, read, fill = (operand.op for operand in select.operands)
        if not (holds and read and fill):
            return False
        accesses = self.frame.kernel.accesses
        return (
            (holds.name, read.name, fill.name) == ("kernel.holds", "kernel.read", "graph.constant")
            and not any(fill["value"].data)
            and set(accesses[holds].where) <= set(accesses[read].where)
        )
