"""A mixture of experts. A loop visits the experts that have tokens, and multiplies only those."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, declares
from tensmith.frontend.source import Unsupported
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64
from tensmith_dialect.views import reshaped, resized, row_sums

from .activations import activated, biased, swish
from .blocks import dequantized, from_runs, in_runs, unpacked

_ROUTING = {
    "k": 1,
    "normalize_routing_weights": 0,
    "use_sparse_mixer": 0,
    "activation_type": "relu",
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "swiglu_fusion": 0,
    "swiglu_limit": float,
    "swiglu_limit_after_activation": 0,
}
# From some rows and the number of an expert to that expert's results for them.
_Layer: TypeAlias = Callable[[Value, Size], Value]


def _own(g: Graph, stack: Value, expert: Size) -> Value:
    return g.squeeze(g.part(stack, 0, expert, expert + 1), axes=[0])


def _product(g: Graph, x: Value, w: Value, bias: Value | None, expert: Size) -> Value:
    return biased(g, g.matmul(x, g.transpose(g.widened(w))), bias and _own(g, bias, expert))


def _plain(g: Graph, w: Value, bias: Value | None) -> _Layer:
    return lambda x, expert: _product(g, x, _own(g, w, expert), bias, expert)


def _quantized(
    g: Graph, data: Value, scales: Value, bias: Value | None, zeros: Value | None, bits: int
) -> _Layer:
    """There is a scale for each row of each expert, or for each block of a row."""
    codes = unpacked(g, data, bits)
    (_, rows, depth), blocks = codes.tensor.shape, (*scales.tensor.shape, 1)[2]
    data = in_runs(g, reshaped(g, codes, 2, 3, blocks, depth // blocks), bits)

    def run(x: Value, expert: Size) -> Value:
        offsets: Value | int = 1 << bits - 1
        if zeros:
            own = unpacked(g, _own(g, zeros, expert), bits)
            offsets = g.shaped(resized(g, own, -1, scales.tensor.shape[-1]), (rows, blocks, 1))
        steps = g.shaped(_own(g, scales, expert), (rows, blocks, 1))
        w = dequantized(g, from_runs(g, _own(g, data, expert), bits), steps, offsets)
        return _product(g, x, g.shaped(w, (rows, depth)), bias, expert)

    return run


def _swiglu(g: Graph, n: Node, x: Value, linear: Value | None) -> Value:
    width = x.tensor.shape[1]
    if linear is None and n["swiglu_fusion"] == 2:
        x, linear = g.results("split", x, axis=1, num_outputs=2)
    elif linear is None:
        x, linear = (g.slice(x, axes=[1], starts=[at], ends=[width], steps=[2]) for at in (0, 1))
    if (limit := n["swiglu_limit"]) is not None:
        x, linear = g.min(x, limit), g.clamp(linear, -limit, limit)
    return g.mul(swish(g, x, n["activation_alpha"]), g.add(linear, n["activation_beta"]))


def _hidden(g: Graph, n: Node, x: Value, linear: Value | None) -> Value:
    if (name := n["activation_type"]) == "swiglu":
        return _swiglu(g, n, x, linear)
    y = activated(g, x, name, "gelu", "identity", "relu", "silu")
    return g.mul(y, linear) if linear else y


def _by_expert(g: Graph, rows: Value, chosen: Value, count: int, run: _Layer) -> Value:
    """[tokens, k, width]. Sorted by expert, the rows of each are a slice, and take one product."""
    (tokens, width), k = rows.tensor.shape, chosen.tensor.shape[1]
    chosen = g.shaped(chosen, (tokens * k,))
    _, order = g.results("sort", chosen)

    def for_each_expert(kind: str) -> Value:
        pairs = g.compare(chosen, g.positions(count, 0, 2), kind=kind)
        return row_sums(g, g.to(pairs, I64))

    starts, loads = for_each_expert("lt"), for_each_expert("eq")
    _, experts = g.results("sort", loads, descending=True)
    rows = g.materialize(g.gather(rows, g.div(order, g.size(k))))

    def step(number: Value, results: Value) -> list[Value]:
        expert = g.gather(experts, number)
        start, load = g.gather(starts, expert), g.gather(loads, expert)
        own = g.dynamic_slice(rows, start, size=g.counted(load))
        y = run(own, sizes.minimum(g.counted(expert), count - 1))
        return [g.dynamic_update(results, y, start)]

    busy = g.counted(row_sums(g, g.min(loads, 1)))
    (results,) = g.repeat(busy, [g.filled(0, rows.tensor)], step)
    return g.shaped(g.gather(results, g.results("sort", order)[1]), (tokens, k, width))


def _mixture(
    g: Graph,
    n: Node,
    x: Value,
    logits: Value,
    layers: tuple[_Layer, _Layer, _Layer | None],
    shares: Value | None = None,
) -> Value:
    if n["use_sparse_mixer"] or n["swiglu_limit_after_activation"]:
        raise Unsupported("use_sparse_mixer and swiglu_limit_after_activation are not supported")
    (up, down, side), (*batch, width) = layers, x.tensor.shape
    tokens, count = sizes.product(batch), g.number(logits.tensor.shape[-1])
    logits = g.shaped(g.widened(logits), (tokens, count))
    _, chosen = g.results("top_k", logits, k=n["k"])
    weights = g.gather_elements(g.widened(shares) if shares else g.softmax(logits), chosen, axis=1)
    if n["normalize_routing_weights"]:
        weights = g.div(weights, g.reduce(weights, kind="sum", axes=[1]))

    def run(rows: Value, expert: Size) -> Value:
        return down(_hidden(g, n, up(rows, expert), side(rows, expert) if side else None), expert)

    results = _by_expert(g, g.shaped(g.widened(x), (tokens, width)), chosen, count, run)
    y = g.reduce(g.mul(results, g.unsqueeze(weights, axes=[2])), kind="sum", axes=[1])
    return g.to(g.shaped(y, x.tensor.shape), x.tensor.element)


@declares("MoE", **_ROUTING)
def _moe(
    g: Graph,
    n: Node,
    x: Value,
    logits: Value,
    up: Value,
    up_bias: Value | None,
    down: Value,
    down_bias: Value | None = None,
    side: Value | None = None,
    side_bias: Value | None = None,
) -> Value:
    third = _plain(g, side, side_bias) if side else None
    return _mixture(g, n, x, logits, (_plain(g, up, up_bias), _plain(g, down, down_bias), third))


@declares(
    "QMoE",
    **_ROUTING,
    **{f"fc{layer}_expert_weight_bits": int for layer in (1, 2, 3)},
    expert_weight_bits=4,
    block_size=int,
    accuracy_level=0,
    quant_type="int",
    weights_prepacked=-1,
)
def _quantized_moe(g: Graph, n: Node, x: Value, logits: Value, *given: Value | None) -> Value:
    """Each layer has weights, scales and a bias. Then come the zero points, and the shares."""
    if n["quant_type"] != "int" or n["weights_prepacked"] == 1 or any(given[13:]):
        raise Unsupported("its weights must be integers, and not laid out for a GPU's kernel")
    given = (*given, *[None] * 13)

    def layer(at: int) -> _Layer | None:
        (data, scales, bias), zeros = given[3 * at : 3 * at + 3], given[9 + at]
        bits = n[f"fc{at + 1}_expert_weight_bits"] or n["expert_weight_bits"]
        return _quantized(g, data, scales, bias, zeros, bits) if data and scales else None

    if not ((up := layer(0)) and (down := layer(1))):
        raise CompileError("it needs the weights and the scales of two layers")
    return _mixture(g, n, x, logits, (up, down, layer(2)), given[12])
