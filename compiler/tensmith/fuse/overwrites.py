"""Keeps fusion from moving a read of a tensor past the op that overwrites it.

A fused read runs when its consumer does. If that is an update of the same tensor, or comes after
one, the old value is still needed then, and `write-in-place` has to copy all of it. Where only a
part is read, storing that part beforehand is cheaper. A read of the very cell that the update
writes needs neither, and nor does one of cells that it leaves alone.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

from tensmith.analysis.liveness import aliases, donations
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops import ROUTINES, definition_of
from tensmith_dialect.ops.flow import YIELD
from tensmith_dialect.ops.movement.dynamic import SLICE, UPDATE
from tensmith_dialect.ops.movement.views import RESHAPES, VIEWS

from .analysis import ALWAYS_STORED, GENERATED, REDUCING, is_given, stays
from .windows import Window

# What decomposition puts around the index that the program gave.
_AROUND_INDEX = ("graph.check_index", "graph.cast", "graph.reshape")


class Overwrites:
    def __init__(self, function: Function) -> None:
        ops, donated, parents = function.ops, donations(function), function.parents()

        def is_reusable(x: Value, op: Op) -> bool:
            is_writable = x in donated or x in parents or not is_given(x)
            return is_writable and parents.get(x.op or x) is parents.get(op)

        targets = {op: [x for x in _overwritten(op) if is_reusable(x, op)] for op in ops}
        # Sets of these tensors are bit masks.
        tensors = dict.fromkeys(x for op in ops for x in targets[op])
        self._bits = {x: 1 << at for at, x in enumerate(tensors)}
        # By value: the tensors that have been overwritten once it exists,
        self._gone: dict[Value, int] = {}
        # and those that computing it reads, if all is fused into it.
        self._reads: dict[Value, int] = {}
        # The operands of updates that are stored before the update runs.
        self.staged: set[Value] = set()
        for op in ops if tensors else ():
            gone = _union(self._gone, op.operands) | _union(self._bits, targets[op])
            self._gone |= dict.fromkeys((*op.results, *aliases(op).values()), gone)
            if op.name == YIELD:
                self._gone |= {x: self._gone[x] | gone for x in parents[op].results}
            if not (stays(op) or op.name in (*ALWAYS_STORED, *ROUTINES)):
                read = (x for x in op.operands if not (x.op and x.op.name in REDUCING))
                reads = _union(self._reads, read) | _union(self._bits, op.operands)
                self._reads[op.results[0]] = reads
            elif targets[op] and not stays(op):
                self.staged.update(self._to_stage(op, *targets[op]))

    def _uses(self, value: Value, x: Value) -> bool:
        return value is x or bool(self._reads.get(value, 0) & self._bits[x])

    def _to_stage(self, op: Op, x: Value) -> list[Value]:
        if op.name != UPDATE:
            read = (y for y in op.operands if y is not x and self._uses(y, x))
            return [y for y in read if _is_part(y, x) or self._reads_own_rows(op, y)]
        _, update, *offsets = op.operands
        needed = offsets if self._spares_other_cells(op) else [update, *offsets]
        return [y for y in needed if self._uses(y, x)]

    def _sources(self, value: Value, x: Value) -> set[Value]:
        """The values through which `value` reads `x`, where pointwise ops and reshapes end."""
        waiting, seen, found = [value], {value}, set[Value]()
        while waiting:
            op = (value := waiting.pop()).op
            passes = op and (definition_of(op.name).pointwise or op.name in RESHAPES)
            if value is x or not op or not passes:
                found.add(value)
                continue
            waiting += [y for y in op.operands if y not in seen and self._uses(y, x)]
            seen.update(op.operands)
        return found

    def _spares_other_cells(self, op: Op) -> bool:
        """Whether each cell of an update is computed from its old self and from cells that stay."""
        (x, update, *_), written = op.operands, Window.written_by(op)
        # A sum of offsets is a position of its own, which no read's index is seen to equal.
        is_plain = all(len(start.data) < 2 for start in written.starts)
        sources = self._sources(update, x)
        waiting = [y for y in sources if not (is_plain and Window.of(y).is_same(written))]
        seen = set(waiting)
        for value in waiting:  # it grows
            if value is x:
                return False
            maker = value.op
            if maker and maker.name not in REDUCING and not Window.of(value).is_apart(written):
                fresh = {y: None for y in maker.operands if y not in seen and self._uses(y, x)}
                waiting += fresh
                seen.update(fresh)
        return True

    def _reads_own_rows(self, scatter: Op, updates: Value) -> bool:
        """Whether a scatter puts back rows that it took, which may be few whatever their symbolic
        number. Other gathered rows, such as a graph's messages, may well outnumber the table."""
        x, index, _ = scatter.operands
        return all(
            y.op and y.op.name == "graph.gather" and _given(y.op.operands[1]) is _given(index)
            for y in self._sources(updates, x)
        )

    def holds_back(self, value: Value, stored: Value) -> bool:
        """Whether `value` is a part of a tensor that is gone before `stored`'s kernel starts."""
        if value not in self._reads or stored.op is None:
            return False
        gone = _union(self._gone, stored.op.operands) & ~self._gone[value]
        late = gone & self._reads[value]
        return bool(late) and any(_is_part(value, x) for x, bit in self._bits.items() if bit & late)


def with_fresh_fills(function: Function) -> Function:
    """Zeros that are updated in each step, or by two ops, are written again and not copied."""

    def fills(op: Op) -> list[Value]:
        return [x for x in _overwritten(op) if not stays(op) and _is_generated(x)]

    def fill(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        given, at = list(operands), op.operands.index(fills(op)[0])
        given[at] = b.graph("materialize", given[at])
        return b.keep(op, given)

    return rewrite(function, fill, among=fills)


def _is_generated(value: Value) -> bool:
    while (op := value.op) and op.name in VIEWS and not stays(op):
        value = op.operands[0]
    return op is not None and op.name in GENERATED and not stays(op)


def _union(masks: Mapping[Value, int], values: Iterable[Value]) -> int:
    return reduce(operator.or_, (masks.get(value, 0) for value in values), 0)


def _overwritten(op: Op) -> Sequence[Value]:
    if stays(op):
        return [op.operands[at] for at in aliases(op)]
    into = 0 if op.name == UPDATE else ROUTINES[op.name].into if op.name in ROUTINES else None
    return [] if into is None else [op.operands[into]]


def _given(index: Value) -> Value:
    while index.op and index.op.name in _AROUND_INDEX:
        index = index.op.operands[0]
    return index


def _is_part(value: Value, whole: Value) -> bool:
    """Whether storing it is clearly cheaper than copying `whole`."""
    if value.op is not None and value.op.name == SLICE:
        return True
    return 2 * sizes.limit(value.tensor.count) <= sizes.limit(whole.tensor.count)
