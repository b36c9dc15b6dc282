"""Ops that move elements. A value has no strides: those are PyTorch's examples' business."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from tensmith.frontend import formulas
from tensmith.frontend.graph import Graph
from tensmith.frontend.source import Unsupported
from tensmith.frontend.symbolic import is_likely_nonnegative
from tensmith.frontend.torch.aliases import base_of
from tensmith.frontend.torch.node import IMPORTERS, Node, Operand, imports, typed
from tensmith.frontend.torch.tensors import is_dense, memory_order
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64
from tensmith_dialect.views import flipped, inverse, moved

# The result's type says all that these do.
_RETYPING = """
    _to_copy _unsafe_view alias clone lift_fresh lift_fresh_copy squeeze unsqueeze
    view.default prims.collapse_view prims.convert_element_type prims.split_dim prims.view_of
"""
IMPORTERS.update(dict.fromkeys(_RETYPING.split(), lambda g, n, x, *_: x))


@imports("detach")
def _detach(g: Graph, n: Node, x: Value) -> Value:
    return formulas.stopped(g, x)


@imports("permute")
def _permute(g: Graph, n: Node, x: Value, order: Sequence[int]) -> Value:
    return g.transpose(x, perm=[axis % len(order) for axis in order]) if order else x


@imports("expand")
def _expand(g: Graph, n: Node, x: Value, *_: Any) -> Value:
    return x if x.tensor.shape == n.shape else g.broadcast(x, shape=n.shape)


@imports("copy", "copy_.default")
def _copy(g: Graph, n: Node, x: Value, source: Operand, *_: Any) -> Value:
    return _expand(g, n, typed(g, source, n.element))


@imports("prims.broadcast_in_dim")
def _broadcast_in_dim(g: Graph, n: Node, x: Value, shape: Shape, axes: Sequence[int]) -> Value:
    lengths = dict(zip(axes, x.tensor.shape, strict=True))
    return _expand(g, n, g.shaped(x, [lengths.get(axis, 1) for axis in range(len(shape))]))


@imports("view.dtype")
def _view_as_type(g: Graph, n: Node, x: Value, _: Any) -> Value:
    return g.bitcast(x, to=n.element)


@imports("view_as_real")
def _view_as_real(g: Graph, n: Node, z: Value) -> Value:
    return g.concat(*(g.unsqueeze(part, axes=[-1]) for part in (g.real(z), g.imag(z))), axis=-1)


@imports("view_as_complex")
def _view_as_complex(g: Graph, n: Node, x: Value) -> Value:
    return g.complex(g.part(x, -1, 0, 1), g.part(x, -1, 1, 2))


@imports("flip", "prims.rev")
def _flip(g: Graph, n: Node, x: Value, axes: Sequence[int]) -> Value:
    return functools.reduce(functools.partial(flipped, g), axes, x) if x.tensor.rank else x


@imports("cat")
def _cat(g: Graph, n: Node, parts: Sequence[Value], axis: int) -> Value:
    """An empty vector may stand among tensors of any rank."""
    parts = [g.to(x, n.element) for x in parts if x.tensor.count != 0]
    if not parts:
        return g.filled(0, n.type)
    return g.concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


@imports("repeat")
def _repeat(g: Graph, n: Node, x: Value, counts: Shape) -> Value:
    return g.tiled(x, counts)


def _position(g: Graph, at: Size, length: Size) -> Size:
    return at if g.at_least(at, 0, is_likely_nonnegative(at)) else at + length


def _bound(g: Graph, at: Size, length: Size) -> Size:
    """One end of a Python slice."""
    if isinstance(at, int) and at >= I64.limits[1] // 2:
        return length
    clamped = sizes.maximum(_position(g, at, length), 0)
    return clamped if g.at_least(length, clamped, True) else length


@imports("slice")
def _slice(
    g: Graph, n: Node, x: Value, axis: int, start: Size | None, stop: Size | None, step: Size
) -> Value:
    length, step = x.tensor.shape[axis], g.number(step)
    if n.walk.symbols.is_new(n.example.shape[axis]):  # a bound comes from data
        first, end = (
            _bound(g, start or 0, length),
            _bound(g, length if stop is None else stop, length),
        )
        end = end if g.at_least(end, first, True) else first
        return g.slice(x, axes=[axis], starts=[first], ends=[end], steps=[step])
    count = n.shape[axis]
    if count == 0:
        return g.filled(0, n.type)
    if count == length:
        return x
    first = _bound(g, start or 0, length)
    end = Ranges().simplify(first + sizes.maximum((count - 1) * step + 1, 0))
    return g.slice(x, axes=[axis], starts=[first], ends=[end], steps=[step])


@imports("select")
def _select(g: Graph, n: Node, x: Value, axis: int, at: Size) -> Value:
    at = _position(g, at, x.tensor.shape[axis])
    return g.part(x, axis, at, at + 1)


@imports("split_with_sizes")
def _split(g: Graph, n: Node, x: Value, lengths: Shape, axis: int) -> list[Value]:
    ends = itertools.accumulate(lengths, initial=0)
    return [g.part(x, axis, start, end) for start, end in itertools.pairwise(ends)]


@imports("slice_scatter")
def _slice_scatter(
    g: Graph, n: Node, x: Value, part: Value, axis: int, start: Size | None, _: Any, step: Size
) -> Value:
    part, count, length = g.to(part, n.element), part.tensor.shape[axis], n.shape[axis]
    if count in (0, length):
        return x if count == 0 else part
    first = g.size(_bound(g, start or 0, length))
    if step == 1:
        return g.dynamic_update(x, part, first, axis=axis)
    places = g.add(g.mul(g.positions(count), g.size(step)), first)
    return g.scatter(x, places, part, kind="replace", axis=axis)


@imports("select_scatter")
def _select_scatter(g: Graph, n: Node, x: Value, part: Value, axis: int, at: Size) -> Value:
    part = g.unsqueeze(g.to(part, n.element), axes=[axis])
    return g.dynamic_update(x, part, g.size(at), axis=axis)


def _padded(g: Graph, x: Value, pads: Shape, *fill: Value, mode: str = "constant") -> Value:
    """PyTorch lists both ends of the last axis first."""
    axes = [-1 - axis for axis in range(len(pads) // 2)]
    return g.pad(x, *fill, axes=axes, pads=[*pads[::2], *pads[1::2]], mode=mode) if axes else x


@imports("constant_pad_nd")
def _constant_pad(g: Graph, n: Node, x: Value, pads: Shape, fill: Operand) -> Value:
    return _padded(g, x, pads, *([] if fill == 0 else [typed(g, fill, n.element)]))


@imports(*(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def _pad_from_edges(g: Graph, n: Node, x: Value, pads: Shape) -> Value:
    """It crops last, so a reflection may show what is cropped."""
    mode = "reflect" if n.op.startswith("reflection") else "edge"
    x = _padded(g, x, tuple(sizes.maximum(pad, 0) for pad in pads), mode=mode)
    crops = tuple(sizes.minimum(pad, 0) for pad in pads)
    return _padded(g, x, crops) if any(crop != 0 for crop in crops) else x


@imports("unfold")
def _unfold(g: Graph, n: Node, x: Value, axis: int, size: int, step: int) -> Value:
    if n.type.count == 0 or not x.tensor.rank:
        return x if n.type.count else g.filled(0, n.type)
    axis %= x.tensor.rank
    return moved(g, g.frame(x, axis=axis, size=size, step=step), axis + 1, -1)


def _diagonal_places(
    g: Graph, x: Value, count: Size, offset: int, *axes: int
) -> tuple[Value, Value, list[int]]:
    """`x` with the two axes as its last one, the diagonal's places on that, and the axes' order."""
    pair = [axis % x.tensor.rank for axis in axes]
    order = [*(axis for axis in range(x.tensor.rank) if axis not in pair), *pair]
    *others, rows, columns = (x.tensor.shape[axis] for axis in order)
    first = offset if offset >= 0 else -offset * columns
    places = g.add(g.mul(g.positions(count), g.size(columns + 1)), g.size(first))
    return g.shaped(g.transpose(x, perm=order), (*others, rows * columns)), places, order


@imports("diagonal")
def _diagonal(g: Graph, n: Node, x: Value, *where: int) -> Value:
    flat, places, _ = _diagonal_places(g, x, n.shape[-1], *where)
    return g.gather(flat, places, axis=-1)


@imports("diagonal_scatter")
def _diagonal_scatter(g: Graph, n: Node, x: Value, part: Value, *where: int) -> Value:
    flat, places, order = _diagonal_places(g, x, part.tensor.shape[-1], *where)
    flat = g.scatter(flat, places, g.to(part, n.element), kind="replace", axis=-1)
    return g.transpose(g.shaped(flat, [n.shape[axis] for axis in order]), perm=inverse(order))


def _memory(g: Graph, x: Value, example: torch.Tensor) -> Value:
    """The elements as a vector, in the order in which PyTorch would have stored them."""
    if not is_dense(example):
        raise Unsupported("it reads memory between the elements of a tensor")
    order = memory_order(example)
    return g.shaped(g.transpose(x, perm=order) if order else x, (x.tensor.count,))


def _places(g: Graph, shape: Shape, strides: Shape, offset: Size) -> Value:
    places = g.size(offset)
    for axis, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        places = g.add(places, g.mul(g.positions(length, axis, len(shape)), g.size(stride)))
    return places


@imports("as_strided")
def _as_strided(g: Graph, n: Node, x: Value, shape: Shape, strides: Shape, _: Any) -> Value:
    """It may reach beyond `x`, into the tensor that that is a view of."""
    base, size = base_of(n.fx), n.walk.symbols.size
    example, whole = base.meta["val"], n.walk.items[base]
    offset = size(n.example.storage_offset()) - size(example.storage_offset())
    last = offset + sizes.total((a - 1) * b for a, b in zip(shape, strides, strict=True))
    if n.type.count == 0:
        return g.filled(0, n.type)
    if not (g.at_least(offset, 0, True) and g.at_least(whole.tensor.count, last + 1, True)):
        raise Unsupported("it reads memory outside a tensor")
    if whole.tensor.element is not n.element:
        raise Unsupported("it reads the memory of a tensor of another type")
    return g.gather(_memory(g, whole, example), _places(g, shape, strides, offset))


@imports("as_strided_scatter")
def _as_strided_scatter(
    g: Graph, n: Node, x: Value, part: Value, shape: Shape, strides: Shape, offset: Size | None
) -> Value:
    example = n.fx.args[0].meta["val"]
    offset = 0 if offset is None else offset - n.walk.symbols.size(example.storage_offset())
    places = _places(g, shape, strides, offset)
    flat = g.scatter(_memory(g, x, example), places, g.to(part, n.element), kind="replace")
    if order := memory_order(example):
        return g.transpose(g.shaped(flat, [n.shape[axis] for axis in order]), perm=inverse(order))
    return flat
