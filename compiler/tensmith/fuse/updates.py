"""Joins nested updates: taking a slice, updating it and putting it back is one update.

The slice is then neither copied out nor back. Each offset has been checked by now, against the
tensor that the program gave it for, so the same calls fail as before.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from tensmith.graph.simplify.redundancy import without_dead_ops
from tensmith.passes.discardable import NODES, is_external, nodes_of
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops.movement.dynamic import UPDATE
from tensmith_dialect.ops.movement.views import RESHAPES
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.views import with_shape

from .windows import Start, Window, starts_of


def with_joined_updates(function: Function) -> Function:
    joined = rewrite(function, _join, among=lambda op: op.name == UPDATE and not is_external(op))
    return function if joined is function else without_dead_ops(joined)


def _join(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
    (result,) = b.keep(op, operands)
    if (outer := result.op) is None or (inner := _update_inside(outer)) is None:
        return result
    x, part = outer.operands[0], inner.operands[1]
    starts, further, shape = starts_of(outer), starts_of(inner), [*outer.operands[1].tensor.shape]
    for axis, own in zip(_long_axes(shape), _long_axes(inner.result.tensor.shape), strict=True):
        starts[axis], shape[axis] = starts[axis] + further[own], part.tensor.shape[own]
    whole = [(Start(), size) for size in x.tensor.shape]
    axes = [n for n, cut in enumerate(zip(starts, shape, strict=True)) if cut != whole[n]] or [0]
    b.discardable = {NODES: nodes} if (nodes := (*nodes_of(inner), *nodes_of(op))) else {}
    offsets = [_offset(b, starts[axis]) for axis in axes]
    return b.graph("dynamic_update", x, with_shape(b, part, tuple(shape)), *offsets, axes=axes)


def _long_axes(shape: Sequence[Size]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _squeezed(value: Value) -> Shape:
    return tuple(size for size in value.tensor.shape if size != 1)


def _before_reshapes(value: Value) -> Value:
    """Only those that drop or add axes of size 1."""
    while (op := value.op) and op.name in RESHAPES and not is_external(op):
        if _squeezed(op.operands[0]) != _squeezed(value):
            break
        value = op.operands[0]
    return value


def _update_inside(outer: Op) -> Op | None:
    """The update that made its part out of the very cells that it replaces, if one did."""
    op, window = _before_reshapes(outer.operands[1]).op, Window.written_by(outer)
    if op is None or op.name != UPDATE or is_external(op):
        return None
    x, new, *_ = op.operands
    if any(size == 1 != own for size, own in zip(x.tensor.shape, new.tensor.shape, strict=True)):
        return None
    return op if any(Window.of(y).is_same(window) for y in (x, _before_reshapes(x))) else None


def _offset(b: Builder, start: Start) -> Value:
    terms = [*start.data]
    terms += [b.graph("size", of=start.known)] if start.known != 0 or not terms else []
    return reduce(partial(b.graph, "add"), terms)
