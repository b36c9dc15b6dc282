"""What is known of a loop, with all that it holds, before any element is asked for."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tensmith.analysis.bounds import size_held_by
from tensmith.passes.discardable import nodes_of
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.movement.views import RESHAPES
from tensmith_dialect.sizes import Shape, Size

from .rows import Rows
from .terms import Declined, described


class Nest:
    def __init__(self, loop: Op, held: Mapping[Value, Size], on_tensor_cores: Collection[int]):
        self.loop, self.ops = loop, dict.fromkeys([loop, *loop.regions[0].tensor_ops()])
        self.held = held  # the numbers that are sizes in a step
        self.parents: dict[Op, tuple[Op, int]] = {}  # with the number of the region
        self.binders: dict[Op, Mapping[str, Op]] = {loop: {}}  # of the sizes that are bound inside
        self.carried: dict[Value, tuple[Op, int]] = {}  # the loop, and the position there
        self.on_tensor_cores = {op for op in self.ops if {*nodes_of(op)} & {*on_tensor_cores}}
        for op in self.ops:
            if op.attributes.get("binds"):
                raise Declined(f"its {described(op)} gives a tensor whose size changes")
            if op.is_control_flow:
                self._enter(op)
        pairs = zip(flow.carried_by(loop), flow.yields_of(loop)[0].operands, strict=True)
        found = {x: Rows.of(x, yielded, loop["index"], self._start) for x, yielded in pairs}
        self.rows = {x: rows for x, rows in found.items() if rows}

    def size_of(self, index: Value) -> Size | None:
        """The size that a single index is, if it needs no data. The host has checked it."""
        while index.op and index.op.name in (*RESHAPES, "graph.check_index"):
            index = index.op.operands[0]
        return size_held_by(index, self.held)

    def _start(self, offset: Value) -> Size | None:
        """As `size_of`, if the step is the only size in it that the loop binds."""
        inner = {name for binders in self.binders.values() for name in binders}
        size = self.size_of(offset)
        return None if size is None or sizes.names(size) & inner - {self.loop["index"]} else size

    def extents(self, carried: Value) -> Shape:
        """Of the axes along which a kernel's points may share a carried tensor."""
        stepped = self.rows[carried].stepped if carried in self.rows else ()
        shape = carried.tensor.shape
        return tuple(size for axis, size in enumerate(shape) if size != 1 and axis not in stepped)

    def _enter(self, op: Op) -> None:
        if op.name in flow.LOOPS:
            self.carried |= {x: (op, at) for at, x in enumerate(flow.carried_by(op))}
        for number, region in enumerate(op.regions):
            binders = {**self.binders[op], **dict.fromkeys(flow.names_inside(op), op)}
            for inner in region.ops:
                self.parents[inner], self.binders[inner] = (op, number), binders
                if inner.name == flow.BIND:
                    binders = {**binders, inner["name"]: inner}
