"""GroupQueryAttention: a decoder's attention, with its rotary embedding and its cache.

Each sequence of the batch has a length of its own, which is data. So one graph serves the prompt
and the steps after it, a cache that grows and one that has a fixed capacity.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, Required, declares
from tensmith.frontend.source import Unsupported
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I8, I64
from tensmith_dialect.views import resized, shown_below

from .heads import attended, in_heads
from .rotary import rotated


@dataclass(frozen=True)
class _Step:
    """Where the new tokens lie in their sequences. Each tensor is [batch, 1, 1, 1]."""

    g: Graph
    start: Value
    end: Value  # the rows of a chunk beyond it are padding
    tokens: Size
    longest: Size

    @property
    def places(self) -> Value:
        """[batch, 1, tokens, 1]"""
        return self.g.add(self.start, self.g.positions(self.tokens, 2, 4))

    def appended(self, past: Value, new: Value) -> tuple[Value, Value, Value]:
        """The next cache, the rows to attend to, and the position of each of those."""
        g, (batch, heads, capacity, _) = self.g, past.tensor.shape
        length = sizes.maximum(capacity, self.longest)
        kept = resized(g, past, 2, length)
        if g.inputs.get(past) not in g.facts.kept:
            kept = g.select(g.compare(g.positions(length, 2, 4), self.start, kind="lt"), kept, 0)
        coordinates = g.positions(batch, 0, 4), g.positions(heads, 1, 4), self.places
        rows = (g.broadcast(each, shape=(batch, heads, self.tokens, 1)) for each in coordinates)
        present = g.scatter_nd(kept, g.concat(*rows, axis=3), new)
        return present, g.part(present, 2, 0, self.longest), g.positions(self.longest)

    def shared(self, past: Value) -> tuple[Value, Value, Value]:
        """The same for a layer without keys of its own, whose cache another layer has filled."""
        present = resized(self.g, past, 2, sizes.maximum(past.tensor.shape[2], self.longest))
        return present, resized(self.g, past, 2, self.longest), self.g.positions(self.longest)

    def slid(self, past: Value, new: Value, window: int) -> tuple[Value, Value, Value]:
        """The same for a cache that holds only the latest tokens. When it is full, it drops all
        those before the window. A row that holds nothing gets the position `end`."""
        g, capacity = self.g, past.tensor.shape[2]
        if window < 1 or not g.at_least(capacity, window, True):
            raise CompileError("a sliding cache needs a local window, and room for it")

        def dropped(length: Value) -> Value:
            at_once = g.size(capacity - window + 1)
            beyond = g.max(g.sub(length, g.size(window)), 0)
            return g.mul(g.div(beyond, at_once), at_once)

        both, row = g.materialize(g.concat(past, new, axis=2)), g.positions(capacity + self.tokens)
        old = g.add(row, dropped(self.start))
        old = g.select(g.compare(old, self.start, kind="lt"), old, self.end)
        places = g.add(row, g.sub(self.start, g.size(capacity)))
        places = g.select(g.compare(row, g.size(capacity), kind="lt"), old, places)
        wanted = g.add(g.positions(capacity, 2, 4), dropped(self.end))
        is_old = g.compare(wanted, self.start, kind="lt")
        first = g.select(is_old, dropped(self.start), g.sub(self.start, g.size(capacity)))
        source = shown_below(g, g.sub(wanted, first), capacity + self.tokens)
        source = g.broadcast(source, shape=(*past.tensor.shape[:3], 1))
        present = g.gather_nd(both, source, batch_dims=2)
        return g.select(g.compare(wanted, self.end, kind="lt"), present, 0), both, places


def _heads(g: Graph, n: Node, query: Value, key: Value | None, value: Value | None) -> list[Value]:
    heads, groups = n["num_heads"], n["kv_num_heads"]
    if key and value:
        return [in_heads(g, query, heads), in_heads(g, key, groups), in_heads(g, value, groups)]
    if key or value:
        raise CompileError("it needs both keys and values, or both packed with the queries")
    packed = in_heads(g, query, heads + 2 * groups)
    return [*g.results("split", packed, axis=1, split=[heads, groups, groups])]


def _turning_places(g: Graph, step: _Step, given: Value | None, is_chunk: bool) -> Value:
    """[batch, tokens]. For a prompt, only the first of the given positions counts."""
    if given is None:
        return g.squeeze(step.places, axes=[1, 3])
    given = g.to(given, I64)
    counted = g.add(g.slice(given, starts=[0, 0], ends=[1, 1]), g.positions(step.tokens))
    is_prompt = g.compare(g.size(step.longest), g.size(step.tokens), kind="eq")
    return given if is_chunk else g.select(is_prompt, counted, given)


def _step_of_cache(g: Graph, x: Value, scale: Value) -> Value:
    """An 8-bit cache has one scale, or one for each element of each head."""
    _, heads, _, width = x.tensor.shape
    return g.shaped(g.to(scale, F32), () if scale.tensor.count == 1 else (heads, 1, width))


@declares(
    "GroupQueryAttention",
    num_heads=Required(int),
    kv_num_heads=Required(int),
    scale=float,
    softcap=float,
    causal=1,
    local_window_size=-1,
    sliding_window_cache=0,
    do_rotary=0,
    rotary_interleaved=0,
    smooth_softmax=-1,
    qk_output=0,
    qk_norm_epsilon=1e-6,
    q_norm_epsilon=float,
    k_norm_epsilon=float,
    k_quant_type="NONE",
    v_quant_type="NONE",
    kv_cache_bit_width=int,
)
def _group_query_attention(
    g: Graph,
    n: Node,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last: Value,
    longest: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_weight: Value | None = None,
    k_weight: Value | None = None,
    counts: Value | None = None,
) -> list[Value]:
    def normalized(x: Value, weight: Value | None, own: float | None) -> Value:
        return g.rms_norm(x, weight, epsilon=own or n["qk_norm_epsilon"]) if weight else x

    q, k, v = _heads(g, n, query, key, value)
    q, k = (
        normalized(q, q_weight, n["q_norm_epsilon"]),
        normalized(k, k_weight, n["k_norm_epsilon"]),
    )
    (batch, heads, tokens, _), window = q.tensor.shape, n["local_window_size"]
    end = g.add(g.shaped(g.to(last, I64), (batch, 1, 1, 1)), 1)
    count = g.shaped(g.to(counts, I64), end.tensor.shape) if counts else g.size(tokens)
    step = _Step(g, g.max(g.sub(end, count), 0), end, tokens, g.size_in(longest))
    is_shared = k.tensor.shape[2] != tokens and not g.at_least(k.tensor.shape[2], 1, True)
    if n["do_rotary"]:
        if not (cosines and sines):
            raise CompileError("do_rotary needs the tables of cosines and sines")
        places = _turning_places(g, step, positions, bool(counts))
        tables = g.gather(cosines, places), g.gather(sines, places)
        q = rotated(g, q, *tables, n["rotary_interleaved"])
        k = k if is_shared else rotated(g, k, *tables, n["rotary_interleaved"])

    def cached(past: Value | None, new: Value, scale: Value | None) -> tuple[Value, Value, Value]:
        if scale:
            if n["kv_cache_bit_width"] != 8 or (past and past.tensor.element is not I8):
                raise Unsupported("only a quantized cache of 8-bit integers is supported")
            scale = _step_of_cache(g, new, scale)
            new = g.to(g.round(g.div(g.widened(new), scale)), I8)
        past = past or resized(g, new, 2, 0)
        if n["sliding_window_cache"]:
            present, rows, at = step.slid(past, new, window)
        else:
            present, rows, at = step.shared(past) if is_shared else step.appended(past, new)
        return present, g.mul(g.to(rows, F32), scale) if scale else rows, at

    present_k, k, places = cached(past_key, k, k_scale)
    present_v, v, _ = cached(past_value, v, v_scale)
    limit = g.min(g.add(step.places, 1), end) if n["causal"] else end
    visible = is_earlier = g.compare(places, limit, kind="lt")
    if window > 0:  # a row of padding keeps a key, so that its result is finite
        behind = g.min(g.sub(step.places, window), g.sub(end, 2))
        visible = g.and_(visible, g.compare(places, behind, kind="gt"))
    if bias and n["sliding_window_cache"]:
        shape = (batch, bias.tensor.shape[1], tokens)
        columns = shown_below(g, places, bias.tensor.shape[3])
        columns = g.broadcast(columns, shape=(*shape, k.tensor.shape[2]))
        bias = g.gather_elements(
            g.broadcast(bias, shape=(*shape, bias.tensor.shape[3])), columns, axis=3
        )
    elif bias:
        bias = resized(g, bias, 3, step.longest)
    if sinks is None and n["smooth_softmax"] == 1:
        sinks = g.filled(0, q.tensor.with_shape((heads,)))
    y = attended(g, q, k, v, n["scale"], [bias] if bias else [], visible, n["softcap"], sinks)
    shown = y.probabilities if n["qk_output"] == 2 else g.select(is_earlier, y.scores, 0)
    return [y.y, present_k, present_v, shown]
