"""Rotary position embeddings whose cosines and sines come from tables."""

from __future__ import annotations

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, Required, declares
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.layers.rotary import partners
from tensmith_dialect.types import I64
from tensmith_dialect.views import reshaped, resized

from .heads import in_heads, joined

_ROTARY = {
    "num_heads": 0,
    "rotary_embedding_dim": 0,
    "interleaved": 0,
    "is_packed_batching": 0,
    "scale": 1.0,
}


def rotated(g: Graph, x: Value, cosines: Value, sines: Value, is_interleaved: bool) -> Value:
    """x is [batch, heads, tokens, width], and the others are [batch, tokens, pairs]."""
    pairs, whole = g.number(cosines.tensor.shape[-1]), g.number(x.tensor.shape[-1])
    if not 0 < (width := 2 * pairs) <= whole:
        raise CompileError(f"a head of {whole} elements does not have {pairs} pairs to turn")

    def spread(first: Value, second: Value) -> Value:
        """A number for each element. All the layers share it."""
        axis = -1 if is_interleaved else -2
        both = g.concat(*(g.unsqueeze(each, axes=[axis]) for each in (first, second)), axis=axis)
        return g.unsqueeze(g.materialize(reshaped(g, both, 2, 4, width)), axes=[1])

    cosines, sines, own = (g.widened(each) for each in (cosines, sines, resized(g, x, 3, width)))
    others = partners(g, own, width, "interleaved" if is_interleaved else "half")
    y = g.add(g.mul(own, spread(cosines, cosines)), g.mul(others, spread(g.neg(sines), sines)))
    y = g.to(y, x.tensor.element)
    return y if width == whole else g.concat(y, g.part(x, 3, width, whole), axis=3)


def _turned(g: Graph, n: Node, x: Value, cosines: Value, sines: Value) -> Value:
    width = n["rotary_embedding_dim"] or 2 * g.number(cosines.tensor.shape[-1])
    if not n["rotary_embedding_dim"] and x.tensor.rank == 4:
        width = g.number(x.tensor.shape[3])
    cosines, sines = (g.part(each, 2, 0, width // 2) for each in (cosines, sines))
    if x.tensor.rank == 4:
        return rotated(g, x, cosines, sines, n["interleaved"])
    heads = n["num_heads"] or g.number(x.tensor.shape[-1]) // width
    return joined(g, rotated(g, in_heads(g, x, heads), cosines, sines, n["interleaved"]))


@declares("RotaryEmbedding", **_ROTARY)
def _rotary(g: Graph, n: Node, x: Value, positions: Value, cosines: Value, sines: Value) -> Value:
    """It does not apply `scale`, as ONNX Runtime does not."""
    if positions.tensor.rank < 2:  # the position of the first token
        tokens = g.positions(x.tensor.shape[-2])
        positions = g.add(g.shaped(g.to(positions, I64), (1, 1)), tokens)
    return _turned(g, n, x, g.gather(cosines, positions), g.gather(sines, positions))


@declares("MRotaryEmbedding", **_ROTARY, mrope_section=Required(list[int]), mrope_layout=0)
def _multimodal(g: Graph, n: Node, x: Value, positions: Value, *tables: Value) -> Value:
    """A token has positions in time, height and width, and each pair follows one of them."""
    sections = n["mrope_section"]
    if len(sections) != 3 or min(sections) < 0 or len(tables) != 2 or positions.tensor.rank != 3:
        raise CompileError("it needs three sections, positions of rank 3 and two tables")
    pairs, stream = np.arange(sum(sections)), np.repeat(np.arange(3), sections)
    if n["mrope_layout"]:
        stream = np.where(pairs < 3 * np.take(sections, pairs % 3), pairs % 3, 0)

    def chosen(table: Value) -> Value:
        rows = g.gather(g.part(table, 1, 0, pairs.size), positions)
        time, height, width = (g.squeeze(g.part(rows, 0, at, at + 1), axes=[0]) for at in range(3))
        y = g.select(g.literal(stream == 0), time, g.select(g.literal(stream == 1), height, width))
        return y if n["scale"] == 1 else g.mul(y, n["scale"])

    return _turned(g, n, x, *map(chosen, tables))
