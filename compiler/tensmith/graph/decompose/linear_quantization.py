"""Linear quantization as pointwise ops, and products of quantized integers as products in i32."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensmith.analysis.index_maps import PAIRS
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.products.linear_quantization import (
    ZERO_POINT_AXES,
    is_per_tensor,
    product_element,
    zero_point_shape,
)
from tensmith_dialect.types import F32, I32, UI8, DType
from tensmith_dialect.views import cast, resized, with_shape


def _for_each_element(b: Builder, op: Op, parameter: Value) -> Value:
    """A scale or a zero point, as it broadcasts over the result."""
    if is_per_tensor(parameter.tensor):
        return with_shape(b, parameter, ())
    shape, own = op.result.tensor.shape, parameter.tensor.shape
    axis, block = op["axis"] % len(shape), op["block_size"]
    if not block:
        return with_shape(b, parameter, (*own, *[1] * len(shape[axis + 1 :])))
    outer, inner = sizes.product(own[:axis]), sizes.product(own[axis + 1 :])
    x = with_shape(b, parameter, (outer, own[axis], 1, inner))
    x = b.graph("broadcast", x, shape=[outer, own[axis], block, inner])
    x = with_shape(b, x, (*own[:axis], own[axis] * block, *own[axis + 1 :]))
    return resized(b, x, axis, shape[axis])


def _saturated(b: Builder, steps: Value, zero: Sequence[Value], element: DType) -> Value:
    """Whatever f32 rounds here is far outside 16 bits."""
    whole = cast(b, b.graph("round", steps), F32)
    return cast(b, b.graph("add", whole, cast(b, zero[0], F32)) if zero else whole, element)


def quantize(b: Builder, op: Op, x: Value, parameters: Sequence[Value]) -> Value:
    scale, *zero = (_for_each_element(b, op, each) for each in parameters)
    precision = op["precision"] or scale.tensor.element
    steps = b.graph("div", cast(b, x, precision), cast(b, scale, precision))
    return _saturated(b, steps, zero, op.result.tensor.element)


def dequantize(b: Builder, op: Op, x: Value, parameters: Sequence[Value]) -> Value:
    scale, *zero = (_for_each_element(b, op, each) for each in parameters)
    element = op.result.tensor.element
    wide = product_element(scale.tensor.element, element)
    steps = b.graph("sub", cast(b, x, I32), cast(b, zero[0], I32)) if zero else x
    return cast(b, b.graph("mul", cast(b, steps, wide), cast(b, scale, wide)), element)


def dynamic_quantize(b: Builder, x: Value) -> list[Value]:
    low, high = (
        b.graph(kind, b.graph("reduce", x, kind=kind, keepdims=False), 0) for kind in ("min", "max")
    )
    step = b.graph("div", b.graph("sub", high, low), UI8.limits[1])
    scale = b.graph("select", b.graph("compare", high, low, kind="eq"), 1, step)
    zero = _saturated(b, b.graph("div", b.graph("neg", low), scale), (), UI8)
    return [_saturated(b, b.graph("div", x, scale), [zero], UI8), scale, zero]


def integer_product(b: Builder, op: Op, operands: Sequence[Value], target: Target) -> Value:
    factors, zeros = operands[:2], [b.scalar(0, I32)] * 2
    for at, (zero, axis) in enumerate(zip(operands[2:], ZERO_POINT_AXES[op.name], strict=False)):
        shape = zero_point_shape(zero.tensor.shape, factors[at].tensor.shape, axis)
        zeros[at] = cast(b, with_shape(b, zero, shape), I32)
    name = op.name.removeprefix("graph.").removesuffix("_integer")
    if name == "matmul" and target.has_pair_dots and factors[1].tensor.rank > 1:
        return b.create(
            PAIRS, [*map(functools.partial(_in_pairs, b), factors, zeros, (-1, -2))]
        ).result
    centred = (
        b.graph("sub", cast(b, x, I32), zero) for x, zero in zip(factors, zeros, strict=True)
    )
    return b.graph(name, *centred, **op.meaning)


def _in_pairs(b: Builder, x: Value, zero: Value, axis: int) -> Value:
    """The summed axis's first half goes beside its second, so that both are read in order."""
    depth = x.tensor.shape[axis]
    half = sizes.ceildiv(depth, 2)
    parts = resized(b, x, axis, half), b.graph("pad", x, axes=[axis], pads=[-half, 0])
    low, high = (b.graph("sub", cast(b, part, I32), zero) for part in parts)
    high = b.graph("left_shift", resized(b, high, axis, half), 16)
    return b.graph("or", b.graph("and", low, 0xFFFF), high)
