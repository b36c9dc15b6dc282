"""Sequences and optionals inside a graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith.frontend import lists
from tensmith.frontend.graph import Graph
from tensmith.frontend.lists import Ragged, Stacked, TensorList, Tensors
from tensmith.frontend.onnx.node import IMPORTERS, Node, imports
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.site import normal_axis
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64
from tensmith_dialect.views import moved

IMPORTERS.update(
    SequenceEmpty=lambda g, n: Tensors(()),
    SequenceConstruct=lambda g, n, *items: Tensors(items),
    SequenceLength=lambda g, n, tensors: g.size(lists.length_of(tensors)),
    SequenceAt=lambda g, n, tensors, at: lists.item_at(g, tensors, g.shaped(at, ())),
    OptionalHasElement=lambda g, n, x=None: g.literal(np.array(x is not None)),
    Optional=lambda g, n, x=None: [x],
    OptionalGetElement=lambda g, n, x: x,
)
# The ops whose first input is a sequence. No other input of any op may be one.
TAKE_SEQUENCES = frozenset(
    ("ConcatFromSequence", "SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength")
)


def _position(g: Graph, given: Value, length: Size, past_the_end: bool = False) -> Size:
    position = g.size_in(given)
    at = position if g.at_least(position, 0, True) else position + length
    if not (g.at_least(at, 0, True) and g.at_least(length + int(past_the_end), at + 1, True)):
        raise CompileError(f"position {position} lies outside a sequence of {length}")
    return at


@imports("SequenceInsert")
def _insert(
    g: Graph, n: Node, tensors: TensorList, x: Value, given: Value | None = None
) -> TensorList:
    length = lists.length_of(tensors)
    at = _position(g, given, length, past_the_end=True) if given else length
    head, tail = lists.part_of(g, tensors, 0, at), lists.part_of(g, tensors, at, length)
    return lists.joined(g, head, Tensors((x,)), tail)


@imports("SequenceErase")
def _erase(g: Graph, n: Node, tensors: TensorList, given: Value | None = None) -> TensorList:
    at = _position(g, given or g.size(-1), length := lists.length_of(tensors))
    return lists.joined(
        g, lists.part_of(g, tensors, 0, at), lists.part_of(g, tensors, at + 1, length)
    )


@imports("SplitToSequence")
def _split(g: Graph, n: Node, x: Value, split: Value | None = None) -> TensorList:
    axis = normal_axis(n["axis"], x.tensor.rank)
    length = x.tensor.shape[axis]
    if split and split.tensor.rank:
        if not split.tensor.is_static:
            return Ragged(x, g.scan(g.to(split, I64), kind="sum"), axis)
        return _parts(g, x, axis, g.shape_in(split))
    if not g.at_least(each := g.size_in(split) if split else 1, 1, True):
        raise CompileError("a part needs a positive length")
    # ONNX ignores `keepdims` beside a split. PyTorch's unbind needs ONNX Runtime's reading.
    keeps_axis = each != 1 or n["keepdims"]
    if isinstance(length, int) and isinstance(each, int):
        parts = _parts(g, x, axis, [min(each, length - at) for at in range(0, length, each)])
        return (
            parts if keeps_axis else Tensors((*(g.squeeze(v, axes=[axis]) for v in parts.items),))
        )
    if each == 1:
        whole = moved(g, x, axis, 0)
        return Stacked(g.unsqueeze(whole, axes=[axis + 1]) if keeps_axis else whole)
    ends = lists.even_ends(g, sizes.ceildiv(length, each), each)
    return Ragged(x, g.min(ends, g.size(length)), axis)


def _parts(g: Graph, x: Value, axis: int, lengths: Sequence[Size]) -> Tensors:
    return Tensors(tuple(g.results("split", x, axis=axis, split=lengths)) if lengths else ())


@imports("ConcatFromSequence")
def _concat(g: Graph, n: Node, tensors: TensorList) -> Value:
    if not (patterns := lists.patterns_in(tensors)):
        raise CompileError("the sequence is empty")
    axis = normal_axis(n["axis"], len(patterns[0].shape) + n["new_axis"])
    if n["new_axis"]:
        return moved(g, lists.stacked(g, tensors), 0, axis)
    return lists.concatenated(g, tensors, axis)
