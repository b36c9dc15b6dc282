"""Products and normalizations."""

from __future__ import annotations

from collections.abc import Iterable

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import IMPORTERS, Node, imports
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.site import normal_axis
from tensmith_dialect.types import F32, F64
from tensmith_dialect.views import shown_below

IMPORTERS.update(
    MatMul=lambda g, n, a, b: g.matmul(a, b),
    Einsum=lambda g, n, *inputs: g.einsum(*inputs, equation=n["equation"]),
)


def _scaled(g: Graph, x: Value, factor: float) -> Value:
    element = x.tensor.element
    if element.is_float or factor.is_integer():
        return x if factor == 1 else g.mul(x, factor)
    return g.mul(g.to(x, F64), factor)


@imports("Gemm")
def _gemm(g: Graph, n: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    rank = a.tensor.rank
    if b.tensor.rank != 2 or (rank != 2 and n.version < 29):
        raise CompileError(f"it takes two matrices, not {a.type} and {b.type}")
    if n["transA"] and rank > 1:
        a = g.transpose(a, perm=[*range(rank - 2), rank - 1, rank - 2])
    product = g.matmul(a, g.transpose(b) if n["transB"] else b)
    y = _scaled(g, product, n["alpha"])
    if c and n["beta"]:
        c = _scaled(g, c, n["beta"])
        common = y.tensor.element if y.tensor.element is c.tensor.element else F64
        y = g.add(g.to(y, common), g.to(c, common))
    return g.to(y, a.tensor.element)


@imports("Det")
def _det(g: Graph, n: Node, x: Value) -> Value:
    """Gaussian elimination, with the largest element of each column as its pivot."""
    if x.tensor.rank < 2 or not g.equal(*x.tensor.shape[-2:]):
        raise CompileError(f"it takes square matrices, not a {x.type}")
    *batch, size, _ = x.tensor.shape
    matrices = g.shaped(g.widened(x), (count := sizes.product(batch), size, size))
    ones = g.filled(1, matrices.tensor.with_shape((count, 1, 1)))

    def eliminate(k: Value, a: Value, product: Value) -> list[Value]:
        """The rows up to k are not read again, so only one half of the swap is done."""
        rows, here = g.positions(length := a.tensor.shape[1], 1, 3), g.shaped(k, (1,))
        column = g.gather(a, here, axis=2)
        candidates = g.select(g.compare(rows, k, kind="ge"), g.abs(column), -1)
        best = shown_below(g, g.reduce(candidates, kind="argmax", axes=[1]), length)
        pivots = g.gather_elements(a, g.broadcast(best, shape=(count, 1, length)), axis=1)
        pivot = g.gather(pivots, here, axis=2)
        a = g.select(g.compare(rows, best, kind="eq"), g.gather(a, here, axis=1), a)
        divisor = g.select(g.compare(pivot, 0, kind="eq"), 1, pivot)  # then the column is all 0
        factors = g.div(g.gather(a, here, axis=2), divisor)
        signed = g.select(g.compare(best, k, kind="eq"), pivot, g.neg(pivot))
        return [g.sub(a, g.mul(factors, pivots)), g.mul(product, signed)]

    product = g.repeat(size, [matrices, ones], eliminate)[1] if size != 0 else ones
    return g.to(g.shaped(product, batch), x.tensor.element)


@imports("BatchNormalization")
def _batch_normalization(g: Graph, n: Node, x: Value, *given: Value) -> list[Value]:
    shape, element = x.tensor.shape, x.tensor.element
    wide = max((v.tensor.element for v in (x, *given)), key=lambda each: each.bits)
    scale, bias, *running = (g.shaped(g.to(v, wide), (v.tensor.count,)) for v in given)
    if len(shape) < 2 or n["spatial"] == 0:  # each position is a channel then
        x = g.shaped(x, (*shape[:1], sizes.product(shape[1:])))
    x, statistics, updated = g.to(x, wide), running, []
    if n["training_mode"]:
        moments = g.moments(x, [0, *range(2, x.tensor.rank)])
        statistics = [g.shaped(moment, x.tensor.shape[1:2]) for moment in moments]
        for old, new, typed in zip(running, statistics, given[2:], strict=True):
            mixed = g.add(g.mul(old, n["momentum"]), g.mul(new, 1 - n["momentum"]))
            updated.append(g.to(mixed, typed.tensor.element))
    y = g.batch_norm(x, scale, bias, *statistics, epsilon=n["epsilon"])
    return [g.shaped(g.to(y, element), shape), *updated]


@imports("LayerNormalization")
def _layer_normalization(g: Graph, n: Node, x: Value, *affine: Value | None) -> list[Value]:
    y = g.layer_norm(x, *filter(None, affine), **n.pick("axis", "epsilon"))
    if len(n.outputs) == 1:
        return [y]
    axes = list(range(normal_axis(n["axis"], x.tensor.rank), x.tensor.rank))
    mean, variance = g.moments(g.to(x, F32), axes)
    return [y, mean, g.rsqrt(g.add(variance, n["epsilon"]))]


@imports("RMSNormalization")
def _rms_normalization(g: Graph, n: Node, x: Value, scale: Value) -> Value | None:
    if x.tensor.element is not scale.tensor.element:
        return None
    return g.rms_norm(x, scale, **n.pick("axis", "epsilon"))


@imports("InstanceNormalization")
def _instance_normalization(g: Graph, n: Node, x: Value, scale: Value, bias: Value) -> Value:
    affine = (g.along(vector, 1, x.tensor.rank) for vector in (scale, bias))
    return g.layer_norm(x, *affine, axis=2, epsilon=n["epsilon"])


def lp_norm(g: Graph, x: Value, p: int, axes: Iterable[int]) -> Value:
    if p < 1:
        raise CompileError("p must be positive")
    wide, over = g.widened(x), {"axes": list(axes), "noop_with_empty_axes": True}
    if p == 2:
        norm = g.reduce(wide, kind="l2", **over)
    elif p == 1:
        norm = g.reduce(g.abs(wide), kind="sum", **over)
    else:
        norm = g.pow(g.reduce(g.pow(g.abs(wide), p), kind="sum", **over), 1 / p)
    return g.to(norm, x.tensor.element)


@imports("LpNormalization")
def _lp_normalization(g: Graph, n: Node, x: Value) -> Value:
    wide = g.widened(x)
    norm = lp_norm(g, wide, n["p"], [n["axis"]])
    return g.to(g.select(g.compare(norm, 0, kind="eq"), 0, g.div(wide, norm)), x.tensor.element)


@imports("LRN")
def _local_response_normalization(g: Graph, n: Node, x: Value) -> Value:
    wide, size = g.widened(x), n["size"]
    squares = g.pad(g.mul(wide, wide), axes=[1], pads=[(size - 1) // 2, size // 2])
    total = g.reduce(g.frame(squares, axis=1, size=size), kind="sum", axes=[2], keepdims=False)
    divisor = g.pow(g.fma(total, n["alpha"] / size, n["bias"]), n["beta"])
    return g.to(g.div(wide, divisor), x.tensor.element)
