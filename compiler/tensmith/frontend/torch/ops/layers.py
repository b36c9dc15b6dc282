"""Products and normalizations."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.torch.node import Node, Operand, imports, typed
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape, Size


@imports("mm", "bmm", "dot")
def _product(g: Graph, n: Node, a: Value, b: Value, *_: Any) -> Value:
    return g.matmul(g.to(a, n.element), g.to(b, n.element))


@imports("addmm.default", "baddbmm.default", "addbmm.default")
def _added_product(g: Graph, n: Node, bias: Value, a: Value, b: Value) -> Value:
    def scaled(x: Value, factor: Operand) -> Value:
        x = g.to(x, n.computed)
        return x if factor == 1 else g.mul(x, typed(g, factor, n.computed))

    product = g.matmul(a, b)
    if n.op == "addbmm":
        product = g.reduce(product, kind="sum", axes=[0], keepdims=False)
    product = scaled(product, n["alpha"])
    return product if n["beta"] == 0 else g.add(product, scaled(bias, n["beta"]))


def _statistics(g: Graph, x: Value, axis: int, epsilon: float) -> list[Value]:
    """The mean and the reciprocal of the deviation, which a backward pass wants."""
    mean, variance = g.moments(g.widened(x), [*range(axis, x.tensor.rank)])
    return [mean, g.rsqrt(g.add(variance, epsilon))]


@imports("native_layer_norm")
def _layer_norm(
    g: Graph, n: Node, x: Value, row: Shape, scale: Value | None, bias: Value | None, epsilon: float
) -> list[Value]:
    given = [each for each in (x, scale, bias) if each]
    element = max((each.tensor.element for each in given), key=lambda each: each.bits)
    if bias and not scale:
        given.insert(1, g.filled(1, bias.tensor))
    axis = x.tensor.rank - len(row)
    y = g.layer_norm(*(g.to(each, element) for each in given), axis=-len(row), epsilon=epsilon)
    return [y, *(_statistics(g, x, axis, epsilon) if n.wants(1) or n.wants(2) else ())]


@imports("rms_norm")
def _rms_norm(
    g: Graph, n: Node, x: Value, row: Shape, scale: Value | None, epsilon: float | None
) -> Value:
    epsilon = float(np.finfo(n.computed.dtype).eps) if epsilon is None else epsilon
    operands = (g.to(each, n.computed) for each in (x, scale) if each)
    return g.rms_norm(*operands, axis=-len(row), epsilon=epsilon)


@imports("native_group_norm")
def _group_norm(
    g: Graph, n: Node, x: Value, scale: Value | None, bias: Value | None, *numbers: Any
) -> list[Value]:
    batch, channels, pixels, groups, epsilon = numbers
    length: Size = channels // groups * pixels
    rows = g.shaped(g.to(x, n.computed), (batch, groups, length))
    y = g.shaped(g.layer_norm(rows, epsilon=epsilon), n.shape)
    for name, vector in (("mul", scale), ("add", bias)):
        y = g.graph(name, y, g.along(g.to(vector, n.computed), 1, n.type.rank)) if vector else y
    return [y, *(_statistics(g, rows, 2, epsilon) if n.wants(1) or n.wants(2) else ())]


@imports("_native_batch_norm_legit_no_training")
def _batch_norm(g: Graph, n: Node, x: Value, *given: Any) -> Sequence[Value]:
    scale, bias, mean, variance, _, epsilon = given
    operands = (x, scale or g.filled(1, mean.tensor), bias or g.filled(0, mean.tensor))
    element = max(x.tensor.element, mean.tensor.element, key=lambda each: each.bits)
    y = g.batch_norm(*(g.to(v, element) for v in (*operands, mean, variance)), epsilon=epsilon)
    if not n.fx.meta["val"][1].numel():  # only the CPU leaves out the statistics
        return [y, *[g.filled(0, mean.tensor.with_shape((0,)))] * 2]
    return [y, mean, g.rsqrt(g.add(g.widened(variance), epsilon))]


def _norms(g: Graph, differences: Value, p: float) -> Value:
    lengths = g.abs(g.widened(differences))
    if p in (2, math.inf):
        return g.reduce(lengths, kind="l2" if p == 2 else "max", axes=[-1])
    if p in (0, 1):
        return g.reduce(lengths if p else g.sign(lengths), kind="sum", axes=[-1])
    return g.pow(g.reduce(g.pow(lengths, p), kind="sum", axes=[-1]), 1 / p)


@imports("_cdist_forward")
def _distances(g: Graph, n: Node, a: Value, b: Value, p: float, _: Any) -> Value:
    if a.tensor.shape[-1] == 0:
        return g.filled(0, n.type)
    return _norms(g, g.sub(g.unsqueeze(a, axes=[-2]), g.unsqueeze(b, axes=[-3])), p)


@imports("_pdist_forward")
def _pairwise_distances(g: Graph, n: Node, x: Value, p: float) -> Value:
    if 0 in (*n.shape, *x.tensor.shape):
        return g.filled(0, n.type)
    pairs = np.triu_indices(g.number(x.tensor.shape[0]), 1)
    return _norms(g, g.sub(*(g.gather(x, g.literal(rows)) for rows in pairs)), p)


@imports("_trilinear")
def _trilinear(g: Graph, n: Node, *given: Any) -> Value:
    """Each of three tensors lacks some axes of their product, of which others are summed."""
    rank = given[0].tensor.rank + len(given[3])
    *terms, kept = (
        "".join(string.ascii_lowercase[axis] for axis in range(rank) if axis not in lacked)
        for lacked in ([axis % rank for axis in axes] for axes in given[3:7])
    )
    return g.einsum(*given[:3], equation=f"{','.join(terms)}->{kept}")
