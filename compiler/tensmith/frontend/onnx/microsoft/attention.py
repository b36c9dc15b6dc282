"""Attention with as many heads of keys as of queries: masks, projections and past keys."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, Required, declares
from tensmith.frontend.source import Unsupported
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I64
from tensmith_dialect.views import moved, shown_below

from .activations import biased
from .heads import Attended, attended, in_heads
from .qlinear import product_to_float

_HEADS = {"num_heads": Required(int), "scale": float, "mask_filter_value": -10000.0}
_PROJECTED = {**_HEADS, "unidirectional": 0, "do_rotary": 0, "past_present_share_buffer": 0}


def _unmasked(g: Graph, mask: Value, batch: Size, keys: Size) -> Value:
    """Which keys a query may see. A vector holds the sequences' ends, and perhaps their starts."""
    mask, length = g.to(mask, I64), mask.tensor.shape[0] if mask.tensor.rank else 0
    if mask.tensor.rank in (2, 3):
        axes = [1, 2] if mask.tensor.rank == 2 else [1]
        return g.unsqueeze(g.compare(mask, 0, kind="gt"), axes=axes)
    if mask.tensor.rank != 1:
        raise CompileError(f"its mask must have a rank from 1 to 3, unlike a {mask.type}")

    def is_before(first: Size) -> Value:
        limits = g.along(g.part(mask, 0, first, first + batch), 0, 4)
        return g.compare(g.positions(keys), limits, kind="lt")

    if not g.equal(length, batch) and g.equal(length, 2 * batch):
        return g.and_(is_before(0), g.not_(is_before(batch)))
    return is_before(0)


def _masked(
    g: Graph,
    n: Node,
    q: Value,
    k: Value,
    v: Value,
    past: Size,
    mask: Value | None,
    bias: Value | None,
) -> Attended:
    """A mask only adds a large number, so a query for which it hides all the keys sees them all."""
    (batch, _, queries, _), keys = q.tensor.shape, k.tensor.shape[2]
    biases, visible = [bias] if bias else [], None
    if mask:
        hidden = g.scalar(n["mask_filter_value"], F32)
        biases.append(g.select(_unmasked(g, mask, batch, keys), 0, hidden))
    if n["unidirectional"]:
        rows = g.positions(queries, 0, 2)
        last = g.add(rows, g.size(past))
        if keys != past + queries:  # the last query sees all the keys of another sequence
            last = g.select(g.compare(rows, g.size(queries - 1), kind="eq"), g.size(keys), last)
        visible = g.compare(g.positions(keys), last, kind="le")
    return attended(g, q, k, v, n["scale"], biases, visible)


def _appended(g: Graph, past: Value | None, new: Value, filled: Size | None) -> list[Value]:
    """The next cache, and its rows that are in use. With `filled`, it is a buffer of fixed size."""
    if past is None:
        return [new, new]
    if filled is None:
        return [g.concat(past, new, axis=2)] * 2
    present = g.dynamic_update(past, new, g.size(filled), axis=2)
    return [present, g.part(present, 2, 0, filled + new.tensor.shape[2])]


def _thirds(g: Graph, x: Value, widths: Sequence[Size] | None) -> list[Value]:
    """The parts of the last axis for queries, keys and values."""
    whole = g.number(x.tensor.shape[-1])
    widths = widths or [whole // 3] * 3
    if len(widths) != 3 or sum(widths) != whole:
        raise CompileError(f"the last axis of a {x.type} does not have the parts {list(widths)}")
    ends = itertools.pairwise([0, *itertools.accumulate(widths)])
    return [g.part(x, -1, start, end) for start, end in ends]


def _projected(
    g: Graph,
    n: Node,
    qkv: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None = None,
    filled: Value | None = None,
) -> list[Value]:
    """Its past and present hold the keys and then the values."""
    if n["do_rotary"]:
        raise Unsupported("do_rotary is not supported: use RotaryEmbedding and MultiHeadAttention")
    q, *new = (in_heads(g, x, n["num_heads"]) for x in _thirds(g, qkv, n["qkv_hidden_sizes"]))
    used = g.size_in(filled) if filled and n["past_present_share_buffer"] else None
    caches = [
        _appended(g, past and g.squeeze(g.part(past, 0, at, at + 1), axes=[0]), x, used)
        for at, x in enumerate(new)
    ]
    (_, k), (_, v) = caches
    y = _masked(g, n, q, k, v, k.tensor.shape[2] - q.tensor.shape[2], mask, bias).y
    if not n.wants(1):
        return [y]
    return [y, g.concat(*(g.unsqueeze(present, axes=[0]) for present, _ in caches), axis=0)]


@declares("Attention", **_PROJECTED, qkv_hidden_sizes=list[int], rotary_embedding_dim=int)
def _attention(
    g: Graph,
    n: Node,
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    added: Value | None = None,
    filled: Value | None = None,
) -> list[Value]:
    return _projected(g, n, biased(g, g.matmul(x, w), bias), mask, past, added, filled)


@declares("QAttention", **_PROJECTED)
def _quantized_attention(
    g: Graph,
    n: Node,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
) -> list[Value]:
    qkv = product_to_float(g, n, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return _projected(g, n, qkv, mask, past)


def _unpacked(g: Graph, x: Value) -> list[Value]:
    """From [batch, tokens, heads, parts, width]."""
    parts = range(g.number(x.tensor.shape[3]))
    return [moved(g, g.squeeze(g.part(x, 3, at, at + 1), axes=[3]), 2, 1) for at in parts]


def _inputs_in_heads(
    g: Graph, n: Node, given: Sequence[Value | None], bias: Value | None
) -> list[Value]:
    """Keys and values of rank 4 come from a cache, and have their bias already."""
    parts, heads = list[tuple[Value, bool]](), n["num_heads"]
    for x in filter(None, given):
        if x.tensor.rank == 5:
            parts += [(part, True) for part in _unpacked(g, x)]
        else:
            parts.append((x, False) if x.tensor.rank == 4 else (in_heads(g, x, heads), True))
    if len(parts) != 3:
        raise CompileError("it needs queries, keys and values, apart or packed")
    if bias is None:
        return [x for x, _ in parts]
    shifts = _thirds(g, bias, [heads * x.tensor.shape[3] for x, _ in parts])
    return [
        g.add(x, g.shaped(shift, (heads, 1, x.tensor.shape[3]))) if is_new else x
        for (x, is_new), shift in zip(parts, shifts, strict=True)
    ]


def _of_beams(g: Graph, x: Value, sources: Value, past: Size) -> Value:
    """`sources` is [batch, beams, tokens]: the beam that holds each of a beam's past tokens."""
    (rows, _, keys, _), (batch, beams, _) = x.tensor.shape, sources.tensor.shape
    beam = g.to(g.part(sources, 2, 0, keys), I64)
    beam = g.select(
        g.compare(g.positions(keys), g.size(past), kind="lt"), beam, g.positions(beams, 0, 2)
    )
    row = g.add(beam, g.mul(g.positions(batch, 0, 3), g.size(beams)))
    return g.gather_elements(
        x, g.broadcast(g.shaped(row, (rows, 1, keys, 1)), shape=x.tensor.shape)
    )


@declares("MultiHeadAttention", **_HEADS, unidirectional=0)
def _multi_head_attention(
    g: Graph,
    n: Node,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    added: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    filled: Value | None = None,
    sources: Value | None = None,
) -> list[Value]:
    if bool(past_key) != bool(past_value):
        raise CompileError("it needs both past keys and past values, or neither")
    q, new_k, new_v = _inputs_in_heads(g, n, (query, key, value), bias)
    used = g.size_in(filled) if filled and past_key else None
    (present_k, k), (present_v, v) = (
        _appended(g, past_key, new_k, used),
        _appended(g, past_value, new_v, used),
    )
    past = k.tensor.shape[2] - new_k.tensor.shape[2]
    if sources and used is not None:
        k, v = (_of_beams(g, x, sources, past) for x in (k, v))
    result = _masked(g, n, q, k, v, past, mask, added)
    return [result.y, present_k, present_v, result.scores]


@declares("DecoderMaskedMultiHeadAttention", **_HEADS, past_present_share_buffer=0, output_qk=0)
def _decoder_attention(
    g: Graph,
    n: Node,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask: Value | None = None,
    added: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    filled: Value | None = None,
    beams: Value | None = None,
    sources: Value | None = None,
    bias: Value | None = None,
) -> list[Value]:
    """One step of MultiHeadAttention, with its inputs in another order."""
    if key is None:
        query, key, value = _thirds(g, query, None)
    return _multi_head_attention(
        g, n, query, key, value, bias, mask, added, past_key, past_value, filled, sources
    )


@declares("RelativePositionBias", max_distance=Required(int), is_bidirectional=0)
def _relative_position_bias(g: Graph, n: Node, table: Value, queries: Value, keys: Value) -> Value:
    """T5's. The table's shape says [buckets, heads], but it holds each head's buckets together."""
    buckets, heads = map(g.number, table.tensor.shape)
    reach, each_way = n["max_distance"], buckets // 2 if n["is_bidirectional"] else buckets
    if not 0 < (exact := each_way // 2) < reach <= 1 << 20:
        raise CompileError(f"{buckets} buckets cannot cover a distance of {reach}")
    # Short distances have a bucket each, and the others share buckets that grow geometrically.
    ahead = np.arange(-reach, reach + 1)
    distance = np.abs(ahead) if n["is_bidirectional"] else np.maximum(-ahead, 0)
    ratio = np.maximum(distance, exact).astype(np.float32) / np.float32(exact)
    growth = np.log(ratio) / np.float32(np.log(reach / exact)) * np.float32(each_way - exact)
    bucket = np.minimum(np.minimum(distance, exact) + growth.astype(np.int64), each_way - 1)
    bucket += each_way * (ahead > 0) * bool(n["is_bidirectional"])
    by_distance = g.gather(g.shaped(table, (heads, buckets)), g.literal(bucket), axis=1)
    offsets = g.sub(g.positions(g.size_in(keys)), g.positions(g.size_in(queries), 0, 2))
    places = shown_below(g, g.add(offsets, reach), ahead.size)
    return g.unsqueeze(g.gather(by_distance, places, axis=1), axes=[0])
