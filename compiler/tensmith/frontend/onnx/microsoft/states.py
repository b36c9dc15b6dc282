"""The layers of state-space and linear-attention models, which carry a state between calls."""

from __future__ import annotations

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, Required, declares
from tensmith.frontend.source import Unsupported
from tensmith_dialect.ir import Value

# These ask for what only ONNX Runtime's GPU kernels do, unless they are 0.
_EXTRAS = ("state_update_capacity", "state_length", "input_channel_offset", "input_channels")


def _check_unset(n: Node, *names: str) -> None:
    if name := next(filter(n.__getitem__, names), None):
        raise Unsupported(f"its attribute '{name}' is only supported as 0")


@declares(
    "CausalConvWithState",
    **dict.fromkeys((*_EXTRAS, "state_window", "channels_last"), 0),
    activation="none",
    dilation=1,
    ndim=1,
    state_channels_last=-1,
)
def _causal_conv(
    g: Graph, n: Node, x: Value, w: Value, bias: Value | None = None, past: Value | None = None
) -> list[Value]:
    _check_unset(n, *_EXTRAS, "state_window")
    if (
        n["ndim"] != 1
        or x.tensor.rank != 3
        or n["state_channels_last"] not in (-1, n["channels_last"])
    ):
        raise Unsupported("it needs one spatial axis, and one layout for its input and its state")

    def turned(value: Value) -> Value:
        return g.transpose(value, perm=[0, 2, 1]) if n["channels_last"] else value

    settings = {
        "activation": n["activation"],
        "dilation": None if n["dilation"] == 1 else n["dilation"],
    }
    results = n.standard(n.op, turned(x), w, bias, past and turned(past), results=2, **settings)
    return [*map(turned, results)]


_LINEAR = {
    "q_num_heads": Required(int),
    "kv_num_heads": Required(int),
    "scale": 0.0,
    "update_rule": "gated_delta",
}


@declares("LinearAttention", **_LINEAR, chunk_size=64, state_window=0)
def _linear_attention(
    g: Graph,
    n: Node,
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
) -> list[Value]:
    """Neighbouring heads of the state may share their queries, and their keys."""
    _check_unset(n, "state_window")
    heads, width = n["kv_num_heads"], g.number(q.tensor.shape[2]) // max(n["q_num_heads"], 1)

    def for_each_head(x: Value) -> Value:
        batch, tokens, whole = x.tensor.shape
        if (own := g.number(whole) // width) >= heads:
            return x
        x = g.shaped(x, (batch, tokens, own, 1, width))
        x = g.broadcast(x, shape=(batch, tokens, own, heads // own, width))
        return g.shaped(x, (batch, tokens, heads * width))

    settings = n.pick(*_LINEAR) | {"q_num_heads": max(n["q_num_heads"], heads)}
    inputs = for_each_head(q), for_each_head(k), v, past, decay, beta
    return n.standard(n.op, *inputs, results=2, **settings)


@declares("LinearAttentionGate")
def _gates(
    g: Graph, n: Node, a: Value, bias: Value, rate: Value, b: Value | None = None
) -> list[Value]:
    decay = g.to(g.mul(rate, g.softplus(g.add(g.widened(a), bias))), a.tensor.element)
    return [decay, g.sigmoid(b)] if b else [decay]
