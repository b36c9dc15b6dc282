"""Leaves out the rows of a product that nothing reads.

A classifier takes one token of its encoder's result, and a sampler the last row of logits. Fusion
computes only the elements that are asked for, but a product or a softmax is stored whole. So the
cut moves up, for as long as every user of a value makes the same one. A row's bits do not depend on
the rows beside it, so none changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensmith.analysis.constants import constant_values
from tensmith.analysis.index_maps import PURE_POINTWISE
from tensmith.options import Options
from tensmith.passes.discardable import is_external, is_node, nodes_of, scheduled_nodes
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.movement.views import RESHAPES, permutation
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import I64

from .fold import literal_of

_BY_PANELS = ("graph.quantized_matmul", "graph.matmul_nbits")
_PRODUCTS = ("graph.matmul", "graph.attend", *_BY_PANELS)

# For each operand, its axis that one of the result's runs along, if it has one.
_Axes = Sequence[int | None]


@dataclass(frozen=True)
class _Cut:
    """A slice's start, end and step along an axis, or the one index of a gather."""

    axis: int
    bounds: tuple[int, ...]

    def apply(self, b: Builder, x: Value) -> Value:
        if len(self.bounds) == 1:
            index = b.graph("constant", value=Dense.scalar(self.bounds[0], I64))
            return b.graph("gather", x, b.graph("reshape", index, shape=[1]), axis=self.axis)
        start, end, step = ([bound] for bound in self.bounds)
        return b.graph("slice", x, axes=[self.axis], starts=start, ends=end, steps=step)


def _cut_by(op: Op) -> _Cut | None:
    if op.name not in ("graph.slice", "graph.gather") or is_external(op):
        return None
    x = op.operands[0].tensor
    if op.name == "graph.gather":
        index = literal_of(op.operands[1])
        if index is None or index.type.count != 1 or index.type.element.kind != "signed":
            return None
        cut = _Cut(op["axis"] % x.rank, (index.elements.item(),))
    elif len(op["starts"]) == 1:
        bounds = (*op["starts"], *op["ends"], *(op["steps"] or [1]))
        cut = _Cut((op["axes"] or [0])[0] % x.rank, bounds)
    else:
        return None
    is_fixed = all(isinstance(bound, int) for bound in cut.bounds)
    return cut if is_fixed and x.shape[cut.axis] not in (0, 1) else None


def _broadcast(shape: Shape, result: Shape, axis: int) -> int | None:
    own = axis - len(result) + len(shape)
    return own if own >= 0 and shape[own] != 1 else None


def _reshaped(shape: Shape, result: Shape, axis: int) -> _Axes | None:
    def around(shape: Shape, axis: int) -> Shape:
        return sizes.product(shape[:axis]), shape[axis], sizes.product(shape[axis + 1 :])

    same = (own for own in range(len(shape)) if around(shape, own) == around(result, axis))
    return next(([own] for own in same), None)


def axes_along(op: Op, axis: int) -> _Axes | None:
    """None unless a position along that axis of the result needs no other of the operands."""
    shapes, result = [x.tensor.shape for x in op.operands], op.result.tensor.shape
    axes, rank = [_broadcast(shape, result, axis) for shape in shapes], len(result)
    if op.name in RESHAPES:
        return _reshaped(shapes[0], result, axis)
    if op.name == "graph.transpose":
        return [permutation(op.attributes, rank)[axis]]
    if op.name in _BY_PANELS:
        return [axis, *[None] * len(shapes[1:])] if axis < rank - 1 else None
    if op.name in _PRODUCTS:
        if axis == rank - 1 or min(map(len, shapes[:2])) < 2:
            return None
        is_free, axes[1] = True, None if axis == rank - 2 else axes[1]
    elif row_axes := definition_of(op.name).row_axes:
        is_free = axis not in row_axes(op)
    else:
        is_free = op.name in PURE_POINTWISE
    return axes if is_free else None


def _narrowed(function: Function) -> dict[Value, tuple[_Cut, _Axes]]:
    """The values that can be computed already cut, and that are stored or come from such a one."""
    ops, constant = function.ops, constant_values(function)
    stated = scheduled_nodes(function)
    wanted: dict[Value, _Cut | None] = {}  # None for the whole
    possible: dict[Value, tuple[_Cut, _Axes]] = {}
    for op in reversed(ops):
        cuts: list[_Cut | None] = [_cut_by(op), *[None] * len(op.operands)]
        cut = wanted.get(op.result) if len(op.results) == 1 else None
        is_ours = is_node(op) and not is_external(op)
        if cut and is_ours and op.result not in constant and stated.isdisjoint(nodes_of(op)):
            axes = axes_along(op, cut.axis)
            if axes is not None and any(axis is not None for axis in axes):
                possible[op.result] = cut, axes
                cuts = [None if axis is None else replace(cut, axis=axis) for axis in axes]
        for x, own in zip(op.operands, cuts, strict=False):
            wanted[x] = own if wanted.get(x, own) == own else None
    narrowed: dict[Value, tuple[_Cut, _Axes]] = {}
    for value, how in reversed(possible.items()):
        assert value.op is not None
        is_stored = value.op.name in _PRODUCTS or definition_of(value.op.name).row_axes
        if is_stored or any(x in narrowed for x in value.op.operands):
            narrowed[value] = how
    return narrowed


@define_pass("crop")
def push_down_slices(module: Module, options: Options) -> Module:
    """On a CPU, pushes slices up through products and norms, so unused rows are not computed."""
    # The rows decide which matrix instruction is used, and with it the bits.
    if options.target.has_matrix_units or not any(map(_cut_by, module.entry.ops)):
        return module
    if not (narrowed := _narrowed(module.entry)):
        return module

    def rebuild(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if len(op.results) != 1 or narrowed.keys().isdisjoint((op.result, *op.operands)):
            return None
        shape = list(op.result.tensor.shape)
        if op.result not in narrowed:  # it is the cut itself
            return b.graph("reshape", operands[0], shape=shape, allowzero=True)
        cut, axes = narrowed[op.result]
        parts = [
            x if axis is None or old in narrowed else replace(cut, axis=axis).apply(b, x)
            for old, x, axis in zip(op.operands, operands, axes, strict=True)
        ]
        if op.name not in RESHAPES:
            return b.create(op.name, parts, op.meaning).result
        shape[cut.axis] = parts[0].tensor.shape[axes[0] or 0]
        return b.graph("reshape", parts[0], shape=shape, allowzero=True)

    return module.with_functions(rewrite(module.entry, rebuild))
