"""Finds the results that are an argument with new rows appended, as a decoder's present is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensmith.analysis.index_maps import pieces, view_source
from tensmith.graph.simplify.fold import literal_of, made_by
from tensmith.graph.simplify.slice_pushdown import axes_along
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.flow import IF, yields_of
from tensmith_dialect.ops.movement.dynamic import UPDATE, offsets_of
from tensmith_dialect.ops.movement.views import BIJECTIONS, RESHAPES, VIEWS, pad_widths
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.views import with_shape

CONCAT = "graph.concat"


def alternatives(value: Value) -> Iterator[Value]:
    """What the branches yield for it, or else itself."""
    if (op := value.op) and op.name == IF:
        for end in yields_of(op):
            yield from alternatives(end.operands[op.results.index(value)])
    else:
        yield value


def is_concat_along(value: Value, axis: int) -> bool:
    return bool((op := value.op) and op.name == CONCAT and op["axis"] % value.tensor.rank == axis)


@dataclass(frozen=True)
class Past:
    """An argument, and the axis along which it may grow."""

    value: Value
    axis: int

    @property
    def length(self) -> Size:
        return self.value.tensor.shape[self.axis]

    def starts(self, present: Value) -> bool:
        """Whether `present` is this with rows appended. It may be taken apart for that and put
        together again, as keys and values in one tensor are."""
        return self._has_cells_in(present) and self._is_joined(present, self.axis)

    def is_scattered_into(self, present: Value) -> bool:
        """Whether `present` is this with zeros appended, and then some cells replaced. So it is
        where each sequence of a batch has a length of its own."""
        scatter = made_by(present, "graph.scatter_nd") or made_by(present, UPDATE)
        rank = self.value.tensor.rank
        if not scatter or not (pad := made_by(scatter.operands[0], "graph.pad")):
            return False
        if len(pad.operands) > 1 or pad["mode"] != "constant" or pad.result.tensor.rank != rank:
            return False
        widths = pad_widths(pad.attributes, rank)
        (before, after), others = widths.pop(self.axis), {*widths} - {(0, 0)}
        grows = before == 0 != after and Ranges().nonnegative(after) and not others
        if scatter.name == UPDATE:
            has_rows = any(offset.axis == self.axis for offset in offsets_of(scatter))
        else:
            has_rows = sizes.evaluate(scatter.operands[1].tensor.shape[-1], {}) > self.axis
        return grows and has_rows and self._has_cells_in(pad.operands[0])

    def _has_cells_in(self, value: Value) -> bool:
        """Whether `value` has each of its cells at the same index."""
        type, other, ranges = self.value.tensor, value.tensor, Ranges()
        if (type.rank, type.element) != (other.rank, other.element):
            return False
        for axis, size in enumerate(type.shape):
            ranges = ranges.below(f"$i{axis}", size)
        cell = tuple(sizes.symbol(f"$i{axis}") for axis in range(type.rank))
        return self._is_cell(value, cell, cell, ranges)

    def _is_joined(self, value: Value, axis: int) -> bool:
        """Whether each line along the axis comes from a concat whose first part is as long."""
        if (op := value.op) is None:
            return False
        if is_concat_along(value, axis):
            return len(op.operands) > 1 and op.operands[0].tensor.shape[axis] == self.length
        own = _operand_axis(op, axis)
        return own is not None and all(self._is_joined(x, own) for x in op.operands)

    def _is_cell(self, value: Value, index: Shape, cell: Shape, ranges: Ranges) -> bool:
        """Whether value[index] is past[cell]."""
        index = tuple(map(ranges.simplify, index))
        if (op := value.op) is None:
            gaps = (gap for a, b in zip(index, cell, strict=True) for gap in (a - b, b - a))
            return value is self.value and all(map(ranges.nonnegative, gaps))
        if op.name == CONCAT:
            return all(
                self._is_cell(part.value, part.index, cell, ranges.assuming(*part.where))
                for part in pieces(op, index)
                if not any(ranges.nonnegative(-1 - condition) for condition in part.where)
            )
        source = _source_index(op, op.results.index(value), index)
        return source is not None and self._is_cell(op.operands[0], source, cell, ranges)


def _is_float_cast(op: Op) -> bool:
    """What was rounded on its way into the cache comes back from such a cast unchanged."""
    types = (x.tensor.element for x in (*op.operands, *op.results))
    return op.name == "graph.cast" and all(element.is_float for element in types)


def _source_index(op: Op, result: int, index: Shape) -> Shape | None:
    """Where in its first operand an op finds an element that it only moves."""
    if op.name in VIEWS:
        return view_source(op, index).index
    if op.name == "graph.split":
        axis = op["axis"] % len(index)
        before = sizes.total(x.tensor.shape[axis] for x in op.results[:result])
        return (*index[:axis], before + index[axis], *index[axis + 1 :])
    if op.name == "graph.gather" and (literal := literal_of(op.operands[1])):
        x, axis = op.operands[0].tensor, op["axis"] % op.operands[0].tensor.rank
        if literal.type.count == 1:
            at = literal.elements.item() % x.shape[axis]
            return (*index[:axis], at, *index[axis + literal.type.rank :])
    return index if _is_float_cast(op) else None


def _operand_axis(op: Op, axis: int) -> int | None:
    if op.name == CONCAT or _is_float_cast(op):
        return axis
    return (axes_along(op, axis) or [None])[0] if op.name in BIJECTIONS else None


def appended_rows(b: Builder, present: Value, axis: int) -> Value:
    """Of a value that a `Past` starts. They are built apart, so that nothing asks for the whole."""
    op = present.op
    assert op is not None
    if is_concat_along(present, axis):
        return b.graph("concat", *map(b.current, op.operands[1:]), axis=axis)
    own = _operand_axis(op, axis)
    assert own is not None
    parts, shape = [appended_rows(b, x, own) for x in op.operands], [*present.tensor.shape]
    if op.name not in RESHAPES:
        return b.create(op.name, parts, op.meaning).result
    shape[axis] = parts[0].tensor.shape[own]
    return with_shape(b, parts[0], shape)


def past_of(present: Value) -> Past | None:
    """The argument that it is with rows appended, in some branch if there are any."""
    for value in alternatives(present):
        first = value
        while (op := first.op) and op.operands and not op.regions:
            first = op.operands[0]
        for axis in range(first.tensor.rank if op is None else 0):
            if (past := Past(first, axis)).starts(value) or past.is_scattered_into(value):
                return past
    return None
