"""Sequences and optionals inside a graph. They exist only while it is imported."""

from __future__ import annotations

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import IMPORTERS, Node, Tensors, imports
from tensmith_dialect.definition import normal_axis
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value

IMPORTERS.update(
    SequenceEmpty=lambda g, n: Tensors(()),
    SequenceConstruct=lambda g, n, *items: Tensors(items),
    SequenceLength=lambda g, n, tensors: g.size(len(tensors.items)),
    SequenceAt=lambda g, n, tensors, at: tensors.items[_position(g, at, len(tensors.items))],
    OptionalHasElement=lambda g, n, x=None: g.literal(np.array(x is not None)),
    OptionalGetElement=lambda g, n, x: x,
)
# The ops whose first input is a sequence. No other input of any op may be one.
TAKE_SEQUENCES = frozenset(
    ("ConcatFromSequence", "SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength")
)


def _position(g: Graph, given: Value, length: int, past_the_end: bool = False) -> int:
    position = g.number(g.size_in(given))
    if not -length <= position < length + past_the_end:
        raise CompileError(f"position {position} lies outside a sequence of {length}")
    return position + length if position < 0 else position


@imports("SequenceInsert")
def _insert(g: Graph, n: Node, tensors: Tensors, x: Value, given: Value | None = None) -> Tensors:
    items = tensors.items
    at = _position(g, given, len(items), past_the_end=True) if given else len(items)
    return Tensors((*items[:at], x, *items[at:]))


@imports("SequenceErase")
def _erase(g: Graph, n: Node, tensors: Tensors, given: Value | None = None) -> Tensors:
    at = _position(g, given or g.size(-1), len(tensors.items))
    return Tensors((*tensors.items[:at], *tensors.items[at + 1 :]))


@imports("SplitToSequence")
def _split(g: Graph, n: Node, x: Value, split: Value | None = None) -> Tensors:
    axis = normal_axis(n["axis"], x.tensor.rank)
    if split and split.tensor.rank:
        parts = g.shape_in(split)
    else:
        length, each = g.number(x.tensor.shape[axis]), g.number(g.size_in(split)) if split else 1
        if each < 1:
            raise CompileError("a part needs a positive length")
        parts = tuple(min(each, length - start) for start in range(0, length, each))
    items = g.results("split", x, axis=axis, split=parts) if parts else ()
    return Tensors(tuple(v if split or n["keepdims"] else g.squeeze(v, axes=[axis]) for v in items))


@imports("ConcatFromSequence")
def _concat(g: Graph, n: Node, tensors: Tensors) -> Value:
    parts = (g.unsqueeze(x, axes=[n["axis"]]) if n["new_axis"] else x for x in tensors.items)
    return g.concat(*parts, axis=n["axis"])
