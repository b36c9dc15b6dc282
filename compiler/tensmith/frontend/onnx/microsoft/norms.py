"""Normalizations, with the sums and look-ups before them."""

from __future__ import annotations

import functools

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, Required, declares
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.site import normal_axis
from tensmith_dialect.types import F32, I32, TensorType
from tensmith_dialect.views import reshaped

from .activations import activated, biased
from .layers import channels_first, channels_last


def _normalized(
    g: Graph, n: Node, x: Value, scale: Value, bias: Value | None, axis: int = -1
) -> list[Value]:
    """The result in x's type, the mean, and the inverse of the deviation."""
    affine = (g.to(each, x.tensor.element) for each in (scale, bias) if each)
    if "Simplified" not in n.op:
        return n.standard(
            "LayerNormalization", x, *affine, results=3, axis=axis, **n.pick("epsilon")
        )
    wide, axes = g.to(x, F32), list(range(normal_axis(axis, x.tensor.rank), x.tensor.rank))
    squares = g.reduce(g.mul(wide, wide), kind="mean", axes=axes)
    y = g.rms_norm(x, *affine, axis=axis, epsilon=n["epsilon"])
    return [y, g.filled(0, squares.tensor), g.rsqrt(g.add(squares, n["epsilon"]))]


@declares("ai.onnx.LayerNormalization", axis=-1, epsilon=1e-5, stash_type=1)
def _layer_norm(
    g: Graph, n: Node, x: Value, scale: Value, bias: Value | None = None
) -> list[Value]:
    """ONNX has it from opset 17 on. The result has the scale's type."""
    y, *statistics = _normalized(g, n, g.widened(x), scale, bias, n["axis"])
    return [g.to(y, scale.tensor.element), *statistics]


@declares("ai.onnx.SimplifiedLayerNormalization", axis=-1, epsilon=1e-5, stash_type=1)
def _rms_norm(g: Graph, n: Node, x: Value, scale: Value) -> list[Value]:
    return _layer_norm(g, n, x, scale)[::2]


@declares("SkipLayerNormalization", epsilon=1e-12)
def _skip_layer_norm(
    g: Graph,
    n: Node,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
) -> list[Value]:
    # The bias comes first, so that it joins the product that made x.
    total = g.add(biased(g, g.widened(x), bias), g.widened(skip))
    y, *statistics = _normalized(g, n, total, scale, shift)
    return [g.to(y, x.tensor.element), *statistics, g.to(total, x.tensor.element)]


@declares("SkipSimplifiedLayerNormalization", epsilon=1e-12)
def _skip_rms_norm(
    g: Graph, n: Node, x: Value, skip: Value, scale: Value, bias: Value | None = None
) -> list[Value]:
    return _skip_layer_norm(g, n, x, skip, scale, None, bias)


@declares("GatedRMSNorm", epsilon=1e-5, activation="silu")
def _gated_rms_norm(g: Graph, n: Node, x: Value, scale: Value, gate: Value) -> Value:
    shape, width = x.tensor.shape, g.number(scale.tensor.count)
    rows = g.shaped(g.widened(x), (*shape[:-1], shape[-1] // width, width))
    y = g.shaped(g.rms_norm(rows, g.widened(scale), epsilon=n["epsilon"]), shape)
    gate = activated(g, g.widened(gate), n["activation"], "silu", "swish", "sigmoid")
    return g.to(g.mul(y, gate), x.tensor.element)


@declares("EmbedLayerNormalization", epsilon=1e-12, mask_index_type=int)
def embed_layer_norm(
    g: Graph,
    n: Node,
    tokens: Value,
    segments: Value | None,
    words: Value,
    places: Value,
    kinds: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
) -> list[Value]:
    if tokens.tensor.rank != 2 or bool(segments) != bool(kinds):
        raise CompileError("it needs tokens of rank 2, and segments along with their table")
    batch, length = tokens.tensor.shape
    pairs = (words, tokens), (places, positions or g.positions(length)), (kinds, segments)
    rows = (g.widened(g.gather(table, index)) for table, index in pairs if table and index)
    total, element = functools.reduce(g.add, rows), words.tensor.element
    y = g.layer_norm(total, g.widened(scale), g.widened(shift), epsilon=n["epsilon"])
    lengths = g.filled(0, TensorType((batch,), I32))
    if mask:
        ones = g.to(g.compare(mask, 1, kind="eq"), I32)
        lengths = g.reduce(ones, kind="sum", axes=[1], keepdims=False)
    return [g.to(y, element), lengths, g.to(total, element)]


_GROUPS = {"groups": Required(int), "activation": Required(int), "epsilon": 1e-5}


@declares("GroupNorm", **_GROUPS, channels_last=1)
def _group_norm(g: Graph, n: Node, x: Value, scale: Value, shift: Value) -> Value:
    wide = channels_first(g, g.widened(x), n["channels_last"])
    (_, channels, *_), groups, rank = wide.tensor.shape, n["groups"], x.tensor.rank
    if groups < 1 or g.number(channels) % groups:
        raise CompileError(f"its {channels} channels do not make {groups} groups")
    affine = (
        g.shaped(g.to(each, wide.tensor.element), (groups, channels // groups, *[1] * (rank - 2)))
        for each in (scale, shift)
    )
    grouped = reshaped(g, wide, 1, 2, groups, channels // groups)
    y = g.shaped(g.layer_norm(grouped, *affine, axis=2, epsilon=n["epsilon"]), wide.tensor.shape)
    y = g.to(g.silu(y) if n["activation"] else y, x.tensor.element)
    return channels_last(g, y, n["channels_last"])


@declares("SkipGroupNorm", **_GROUPS, channels_last=1)
def _skip_group_norm(
    g: Graph, n: Node, x: Value, scale: Value, shift: Value, skip: Value, bias: Value | None = None
) -> list[Value]:
    if not n["channels_last"]:
        raise CompileError("it needs the channels last")
    if skip.tensor.rank == 2:  # one number for each image and channel
        skip = g.unsqueeze(skip, axes=list(range(1, x.tensor.rank - 1)))
    total = g.add(biased(g, x, bias), skip)
    return [_group_norm(g, n, total, scale, shift), total]
