"""What fusion knows of each value before it starts: one walk from the arguments onwards."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.index_maps import PIECEWISE
from tensmith.passes.discardable import is_external
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops import DEFINITIONS, ROUTINES, definition_of, names_of
from tensmith_dialect.ops.layers.convolution import is_bare_convolution
from tensmith_dialect.ops.movement.dynamic import UPDATE
from tensmith_dialect.ops.movement.views import BIJECTIONS, RESHAPES, VIEWS, permutation
from tensmith_dialect.ops.reductions.reduction import PRIMITIVE_KINDS
from tensmith_dialect.ranges import Ranges

from .group import Group

_STAYING = {name for name, op in DEFINITIONS.items() if op.form in (None, "structure")}
_GATHERS = names_of("gather")
GENERATED = ("graph.constant", *names_of("generator"))
ALWAYS_STORED = ("graph.check_index", *names_of("store"))
REDUCING = names_of("contraction", "reduction")
_MAX_VALUE_COLUMNS = 256
# Writing a vector to memory and reading it back takes about as long as this many instructions.
STORING_CYCLES = 32
_MAX_RESCALING_OPS = 5  # as in a batch norm and an activation


def stays(op: Op) -> bool:
    """Whether it stays in the graph: it reads and writes whole tensors in memory, or nothing."""
    is_splat = op.name == "graph.constant" and op["value"].is_splat
    return (op.name in _STAYING and not is_splat) or is_external(op)


def is_given(value: Value) -> bool:
    """Whether it is in memory before any kernel runs."""
    sources = ("graph.constant", "graph.parameter", "func.call")
    return value.op is None or (value.op.name in sources and stays(value.op))


def _moves_last_axis(op: Op) -> bool:
    rank = op.result.tensor.rank
    return op.name == "graph.transpose" and permutation(op.attributes, rank)[-1:] != (rank - 1,)


def _is_decomposed(op: Op) -> bool:
    if op.name == "graph.conv":
        return is_bare_convolution(op)
    if op.name == "graph.reduce":
        return op["kind"] in PRIMITIVE_KINDS
    return definition_of(op.name).form not in ("composite", "layer")


class FusionAnalysis:
    def __init__(self, function: Function) -> None:
        ops = function.ops
        self.users = function.use_counts()
        self.in_memory = {v for op in ops if stays(op) for v in op.operands}
        self.parents = function.parents()
        # Indices are checked even if no element of their gather is asked for.
        self.fused_checks = {check for op in ops for check in self._checks_inside(op)}
        checks = (op for op in ops if op.name == "graph.check_index")
        self.in_memory |= {op.result for op in checks if op not in self.fused_checks}
        # The values that could end the kernel of a reduction or a routine, and its op's name.
        self.anchor: dict[Value, str] = {}
        # Of those, the ones past a transpose that moved the last axis. Storing them is slow.
        self.turned: set[Value] = set()
        # The values that are cheap functions of their index alone, such as masks.
        self.generated: set[Value] = set()
        # The values that are pointwise functions of a maximum.
        self.softmaxes: set[Value] = set()
        # The values that may bring a reduction along, which no recipe allows in a gathered index.
        self.reduced: set[Value] = set()
        # The ops for an element, each with the views that it is seen through, if they are few.
        self._work: dict[Value, set[tuple[Op, ...]] | None] = {}
        # The values that a few cheap ops give from one stored tensor and from vectors, as a
        # normalized image is, each with the number of those ops.
        self.rescaled: dict[Value, int] = {}
        for op in ops:
            if not stays(op):
                (self._add_routine if op.name in ROUTINES else self._add)(op)

    def _checks_inside(self, op: Op) -> Iterator[Op]:
        """Those that an atomic scatter can make as it goes, since it reads each index once."""
        if op.name != "routine.scatter" or not op["atomic"]:
            return
        index, (batch, _, width) = op.operands[1], op.operands[2].tensor.shape
        waiting = [index] if Ranges().nonnegative(batch * width - 1) else []
        for value in waiting:  # it grows
            is_whole = self.users[value] == 1 and value.tensor.count == index.tensor.count
            if (maker := value.op) and is_whole and self.parents.get(maker) is self.parents.get(op):
                if maker.name == "graph.check_index":
                    yield maker
                elif maker.name in RESHAPES or definition_of(maker.name).pointwise:
                    waiting += maker.operands

    def _add_routine(self, op: Op) -> None:
        routine = ROUTINES[op.name]
        self.in_memory.update(x for n, x in enumerate(op.operands) if n not in routine.prologues)
        self.reduced.update(op.results)
        self.anchor |= dict.fromkeys(op.results if routine.epilogue else (), op.name)

    def _add(self, op: Op) -> None:
        if not _is_decomposed(op):
            raise CompileError(f"{op.name} has to be decomposed before fusion", op.location)
        value, pointwise = op.results[0], definition_of(op.name).pointwise
        if op.name in (*_GATHERS, UPDATE):
            indices = op.operands[definition_of(op.name).index_operand :]
            self.in_memory |= self.reduced.intersection(indices)
        if op.name == UPDATE:
            self.in_memory.add(op.operands[0])
        if op.name in REDUCING or not self.reduced.isdisjoint(op.operands):
            self.reduced.update(op.results)
        if op.name in REDUCING:
            # The blocks' totals of a split reduction are no row that a kernel goes over again.
            joins_blocks = op.name == "graph.reduce" and op["block"] == 1
            self.anchor[value] = "totals" if joins_blocks else op.name
            if op.name == "graph.reduce" and "max" in op["kind"]:
                self.softmaxes.add(value)
        elif pointwise or op.name in BIJECTIONS:
            self._pass_on_anchors(op)
            if not self.softmaxes.isdisjoint(op.operands):
                self.softmaxes.add(value)
        if (pointwise or op.name in (*VIEWS, *PIECEWISE)) and value not in self.anchor:
            self._work[value] = self._work_for(op)
        if steps := self._rescaling_steps(op):
            self.rescaled[value] = steps
        cheap = (pointwise and op_cycles(op) == 1) or op.name in (*VIEWS, *GENERATED)
        if cheap and op.name not in ALWAYS_STORED and self.generated.issuperset(op.operands):
            self.generated.add(value)

    def _rescaling_steps(self, op: Op) -> int:
        type = op.results[0].tensor
        if not definition_of(op.name).pointwise or op_cycles(op) > 1 or op.result in self.anchor:
            return 0
        whole = {x for x in op.operands if x.tensor.count == type.count}
        if len(whole) != 1 or (source := whole.pop()).tensor.element.bytes > type.element.bytes:
            return 0
        while source.op and source.op.name in BIJECTIONS and self.users[source] == 1:
            source = source.op.operands[0]
        if 0 < self.rescaled.get(source, 0) < _MAX_RESCALING_OPS:
            return self.rescaled[source] + 1
        return int(self.is_stored(source) or self.users[source] > max(op.operands.count(source), 1))

    def _work_for(self, op: Op) -> set[tuple[Op, ...]] | None:
        before = [self._work.get(x, set()) for x in op.operands]
        paths = {path for each in before for path in each or ()}
        if None in before or any(len(x) >= STORING_CYCLES for x in (paths, *paths)):
            return None
        if definition_of(op.name).pointwise:
            return {(op,), *paths}
        return {(*path, op) for path in paths}

    def cycles(self, value: Value) -> float:
        """For an element that pointwise ops and views give from memory, if they are few."""
        work = self._work.get(value)
        return inf if work is None else sum(op_cycles(path[0]) for path in work)

    def _pass_on_anchors(self, op: Op) -> None:
        value = op.result
        for operand in op.operands:
            anchor = self.anchor.get(operand)
            alone = self.users[operand] == 1 and operand.tensor.count == value.tensor.count
            if anchor == "graph.reduce" or (anchor and alone):
                self.anchor[value] = anchor
                if operand in self.turned or _moves_last_axis(op):
                    self.turned.add(value)

    def is_stored(self, value: Value) -> bool:
        """Whether it lies in memory, whatever is fused."""
        op = value.op
        return op is None or stays(op) or self.is_always_stored(op) or value in self.in_memory

    def is_always_stored(self, op: Op) -> bool:
        return op.name in ALWAYS_STORED and op not in self.fused_checks

    def weighs_by_softmax(self, op: Op) -> bool:
        """Whether a matmul ends attention as it is written, which then runs a block of rows at a
        time. The recipe packs the values for each block, so they must not be known as wide."""
        if op.name != "graph.matmul" or op.operands[0] not in self.softmaxes:
            return False
        values = op.operands[1].tensor
        return values.rank >= 2 and sizes.smallest(values.shape[-1]) <= _MAX_VALUE_COLUMNS

    def runs_as_often(self, op: Op, group: Group) -> bool:
        """What is computed once before a loop does not move into each step."""
        last = group.result.op
        return last is not None and self.parents.get(op) is self.parents.get(last)
