"""ONNX's linear quantization, where an integer q stands for (q - zero_point) * scale."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, ELEMENT, INTEGER
from tensmith_dialect.backward import THROUGH_PARTS, ZERO
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import IMAGES, PRODUCTS, Probe, exact
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.layers import convolution
from tensmith_dialect.site import Site, normal_axis
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import (
    BY_NUMPY_NAME,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    NARROW,
    NUMBERS,
    UI8,
    UI16,
    Array,
    DType,
    TensorType,
    float_for,
)
from tensmith_dialect.views import OpBuilder, cast, resized, with_shape

from . import contraction

_BYTES = (I8, UI8)
_QUANTIZED = (*_BYTES, I16, UI16)
_MATMUL, _CONV = (
    next(op for op in (*contraction.OPS, *convolution.OPS) if op.name == name)
    for name in ("graph.matmul", "graph.conv")
)
# For each factor of a product: the axis along which a vector of zero points runs.
ZERO_POINT_AXES = {"graph.matmul_integer": (-2, -1), "graph.conv_integer": (1, 0)}


def is_per_tensor(parameter: TensorType) -> bool:
    """Whether a scale or a zero point is one number."""
    return parameter.shape in ((), (1,))


def _one_of(what: str, element: DType, allowed: Sequence[DType]) -> DType:
    if element not in allowed:
        raise CompileError(f"{what} must be {' or '.join(map(str, allowed))}, not {element}")
    return element


def _float(what: str, element: DType) -> DType:
    if not element.is_float:
        raise CompileError(f"{what} must be a float type, not {element}")
    return element


def _check_granularity(site: Site) -> None:
    x, *parameters = site.tensors
    if site["block_size"] < 0:
        raise CompileError("'block_size' cannot be negative")
    for what, parameter in zip(("scale", "zero point"), parameters, strict=False):
        if is_per_tensor(parameter):
            continue
        axis = normal_axis(site["axis"], x.rank)
        wanted = x.shape[axis : axis + 1]
        if site["block_size"]:
            blocks = sizes.ceildiv(x.shape[axis], site["block_size"])
            wanted = (*x.shape[:axis], blocks, *x.shape[axis + 1 :])
        reason = f"its {what} must be one number or have the shape {list(wanted)}"
        if parameter.rank != len(wanted):
            raise CompileError(f"{reason}, unlike {parameter}")
        site.unify_shapes(parameter.shape, wanted, reason)


def _infer_quantize(site: Site) -> TensorType:
    x, scale, *zero = site.tensors
    site.element([x], NUMBERS)
    site.element([scale], FLOATS)
    _float("'precision'", site["precision"] or F32)
    _check_granularity(site)
    element = site["output_dtype"] or (zero[0].element if zero else UI8)
    for each in zero:
        _one_of("its zero point", each.element, [element])
    return TensorType(x.shape, _one_of("its result", element, _QUANTIZED))


def _infer_dequantize(site: Site) -> TensorType:
    x, scale, *zero = site.tensors
    _one_of("its operand", site.element([x, *zero]), (*_QUANTIZED, I32))
    site.element([scale], FLOATS)
    _check_granularity(site)
    return TensorType(x.shape, _float("'output_dtype'", site["output_dtype"] or scale.element))


def _for_each_element(op: Concrete, parameter: Array) -> Array:
    if parameter.shape in ((), (1,)):
        return parameter.reshape(())
    axis = op["axis"] % len(op.shape)
    if op["block_size"]:
        return np.asarray(parameter.take(np.arange(op.shape[axis]) // op["block_size"], axis))
    return parameter.reshape(-1, *[1] * (len(op.shape) - axis - 1))


def _quantize(op: Concrete, x: Array, scale: Array, zero: Array | None = None) -> Array:
    precision = op["precision"] or BY_NUMPY_NAME[scale.dtype.name]
    steps = convert(x, precision) / convert(_for_each_element(op, scale), precision)
    offset = 0 if zero is None else _for_each_element(op, zero)
    return convert(np.rint(widen(steps)) + offset, op.element)


def _dequantize(op: Concrete, x: Array, scale: Array, zero: Array | None = None) -> Array:
    wide = float_for(BY_NUMPY_NAME[scale.dtype.name], op.element)
    steps = x.astype(np.int32) - (0 if zero is None else _for_each_element(op, zero))
    product = convert(steps, wide) * convert(_for_each_element(op, scale), wide)
    return convert(product, op.element)


def _infer_dynamic(site: Site) -> list[TensorType]:
    (x,) = site.tensors
    _one_of("its operand", x.element, [F32, *NARROW])
    return [TensorType(x.shape, UI8), TensorType((), F32), TensorType((), UI8)]


def _dynamic_quantize(op: Concrete, x: Array) -> list[Array]:
    x = convert(x, F32)
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.where(high == low, np.float32(1), (high - low) / np.float32(255))
    zero = convert(np.rint(-low / scale), UI8)
    return [convert(np.rint(x / scale) + zero, UI8), scale, zero]


def _infer_on_integers(site: Site, plain: Definition) -> TensorType:
    """The type of the `plain` op's result, in i32."""
    for at in (0, 1):
        _one_of("each factor", site.element(site.tensors[at::2]), _BYTES)
    factors = [TensorType(x.shape, I32) for x in site.tensors[:2]]
    result = plain.infer(replace(site, types=factors))  # its conditions join the site's
    assert isinstance(result, TensorType)
    return result


def zero_point_shape(zero: Shape, factor: Shape, axis: int) -> Shape:
    """A zero point's shape as it broadcasts over its factor. A vector runs along `axis`."""
    if zero in ((), (1,)):
        return ()
    return (*zero, *[1] * (len(factor) - axis % len(factor) - 1)) if len(zero) == 1 else zero


def _infer_matmul(site: Site) -> TensorType:
    result = _infer_on_integers(site, _MATMUL)
    axes = ZERO_POINT_AXES["graph.matmul_integer"]
    for x, zero, axis in zip(site.tensors, site.tensors[2:], axes, strict=False):
        if is_per_tensor(zero):
            continue
        what, summed = ("row", -1) if axis == -2 else ("column", -2)
        reason = f"{zero} must be one zero point, or one for each {what} of {x}"
        if x.rank < max(zero.rank, 2) or (zero.rank > 1 and zero.shape[summed] != 1):
            raise CompileError(reason)
        shape = zero_point_shape(zero.shape, x.shape, axis)
        for size, other in zip(shape[::-1], x.shape[::-1], strict=False):
            if size != 1:
                site.unify(size, other, reason)
    return result


def _infer_conv(site: Site) -> TensorType:
    result = _infer_on_integers(site, _CONV)
    if not all(map(is_per_tensor, site.tensors[2:3])):
        raise CompileError("the images have one zero point")
    for zero in site.tensors[3:]:
        reason = "the filters have one zero point, or one for each output channel"
        if zero.rank > 1:
            raise CompileError(reason)
        if not is_per_tensor(zero):
            site.unify(zero.shape[0], result.shape[1], reason)
    return result


def _on_integers(name: str, plain: Definition) -> Callable[..., Array]:
    def reference(op: Concrete, *arrays: Array) -> Array:
        factors = [x.astype(np.int32) for x in arrays[:2]]
        for x, zero, axis in zip(factors, arrays[2:], ZERO_POINT_AXES[name], strict=False):
            shape = zero_point_shape(zero.shape, x.shape, axis)
            x -= zero.reshape([sizes.evaluate(size, {}) for size in shape])
        assert plain.reference is not None
        return np.asarray(plain.reference(op, *factors))

    return reference


def _spread(b: OpBuilder, op: Op, parameter: Value) -> Value:
    return spread(b, parameter, op.result.tensor.shape, op["axis"], op["block_size"])


def spread(b: OpBuilder, parameter: Value, shape: Shape, axis: int, block: int) -> Value:
    """A scale or a zero point, as it broadcasts over a tensor of this shape."""
    if is_per_tensor(parameter.tensor):
        return with_shape(b, parameter, ())
    own, axis = parameter.tensor.shape, axis % len(shape)
    if not block:
        return with_shape(b, parameter, (*own, *[1] * len(shape[axis + 1 :])))
    outer, inner = sizes.product(own[:axis]), sizes.product(own[axis + 1 :])
    x = with_shape(b, parameter, (outer, own[axis], 1, inner))
    x = b.graph("broadcast", x, shape=[outer, own[axis], block, inner])
    x = with_shape(b, x, (*own[:axis], own[axis] * block, *own[axis + 1 :]))
    return resized(b, x, axis, shape[axis])


def saturated(b: OpBuilder, steps: Value, zero: Sequence[Value], element: DType) -> Value:
    """Whatever f32 rounds here is far outside 16 bits."""
    whole = cast(b, b.graph("round", steps), F32)
    return cast(b, b.graph("add", whole, cast(b, zero[0], F32)) if zero else whole, element)


def _quantize_parts(b: OpBuilder, op: Op, x: Value, *parameters: Value) -> Value:
    scale, *zero = (_spread(b, op, each) for each in parameters)
    precision = op["precision"] or scale.tensor.element
    steps = b.graph("div", cast(b, x, precision), cast(b, scale, precision))
    return saturated(b, steps, zero, op.result.tensor.element)


def _dequantize_parts(b: OpBuilder, op: Op, x: Value, *parameters: Value) -> Value:
    scale, *zero = (_spread(b, op, each) for each in parameters)
    element = op.result.tensor.element
    wide = float_for(scale.tensor.element, element)
    exact = I32 if x.tensor.element is I32 else wide  # holds the difference
    steps = b.graph("sub", cast(b, x, exact), cast(b, zero[0], exact)) if zero else x
    return cast(b, b.graph("mul", cast(b, steps, wide), cast(b, scale, wide)), element)


def _dynamic_parts(b: OpBuilder, op: Op, x: Value) -> list[Value]:
    least, greatest = (b.graph("reduce", x, kind=kind, keepdims=False) for kind in ("min", "max"))
    return quantized_over(b, x, least, greatest)


def quantized_over(b: OpBuilder, x: Value, least: Value, greatest: Value) -> list[Value]:
    """Dynamic quantization, given x's extremes. One that lies beyond 0 need not be right."""
    low, high = b.graph("min", least, 0), b.graph("max", greatest, 0)
    step = b.graph("div", b.graph("sub", high, low), UI8.limits[1])
    scale = b.graph("select", b.graph("compare", high, low, kind="eq"), 1, step)
    zero = saturated(b, b.graph("div", b.graph("neg", low), scale), (), UI8)
    return [saturated(b, b.graph("div", x, scale), [zero], UI8), scale, zero]


def _zero_points(b: OpBuilder, op: Op, *operands: Value) -> list[Value]:
    """Of an integer product: in i32, as each broadcasts over its factor."""
    factors, zeros = operands[:2], [b.scalar(0, I32)] * 2
    for at, (zero, axis) in enumerate(zip(operands[2:], ZERO_POINT_AXES[op.name], strict=False)):
        shape = zero_point_shape(zero.tensor.shape, factors[at].tensor.shape, axis)
        zeros[at] = cast(b, with_shape(b, zero, shape), I32)
    return zeros


def _product_in_i32(b: OpBuilder, op: Op, *operands: Value) -> Value:
    pairs = zip(operands, _zero_points(b, op, *operands), strict=False)
    centred = (b.graph("sub", cast(b, x, I32), zero) for x, zero in pairs)
    return b.graph(op.name.removeprefix("graph.").removesuffix("_integer"), *centred, **op.meaning)


_GRANULARITY = {
    "axis": INTEGER.optional(1),
    "block_size": INTEGER.optional(0),
    "output_dtype": ELEMENT.optional(),
}
_SCALED = ("x", "scale", "zero_point?")
_MIXED = {0: UI8, 1: I8, 2: UI8, 3: I8}

# fmt: off
OPS = (
    Definition("graph.quantize_linear",
               "round(x / scale) + zero_point, saturated to 8 or 16 bits; NaN becomes 0. The scale "
               "is one number, one for each index along `axis`, or one for each `block_size` "
               "elements along it. It divides in `precision`, by default the scale's type. "
               "`saturate` changes nothing for integers.",
               _SCALED, _infer_quantize, _quantize,
               {**_GRANULARITY, "precision": ELEMENT.optional(), "saturate": BOOL.optional(True)},
               form="layer", promises=[exact("map")],
               probes=[Probe(["M N", "N", "N"], elements={2: I8})], decompose=_quantize_parts,
               derivative=ZERO, keeps_narrow=lambda op: True),
    Definition("graph.dequantize_linear",
               "(x - zero_point) * scale, in at least f32, with scales as graph.quantize_linear's.",
               _SCALED, _infer_dequantize, _dequantize, _GRANULARITY, form="layer",
               literals={1: F32}, promises=[exact("map")],
               probes=[Probe(["M N", "N", "N"], elements=x) for x in ({0: UI8, 2: UI8}, {1: F32})],
               decompose=_dequantize_parts, derivative=THROUGH_PARTS, keeps_narrow=lambda op: True),
    Definition("graph.dynamic_quantize_linear",
               "Quantizes to ui8 over the range of x and 0. It gives the integers, the f32 scale "
               "(1 if x is all zeros) and the zero point.",
               ("x",), _infer_dynamic, _dynamic_quantize, form="layer", promises=[exact("map")],
               probes=[Probe(["M N"])], decompose=_dynamic_parts, derivative=THROUGH_PARTS),
    Definition("graph.matmul_integer",
               "The matrix product in i32 of 8-bit integers less their zero points, of which there "
               "may be one for each row of a and one for each column of b.",
               ("a", "b", "a_zero_point?", "b_zero_point?"), _infer_matmul,
               _on_integers("graph.matmul_integer", _MATMUL), form="layer",
               promises=[exact("contraction")],
               probes=[Probe(["M K", "K N", "", "N"], {}, PRODUCTS, _MIXED)],
               decompose=_product_in_i32, derivative=ZERO),
    Definition("graph.conv_integer",
               "graph.conv in i32 of 8-bit integers less their zero points, of which the filters "
               "may have one for each output channel.",
               ("x", "filters", "x_zero_point?", "filters_zero_point?"), _infer_conv,
               _on_integers("graph.conv_integer", _CONV), _CONV.attributes, form="layer",
               promises=[exact("contraction")],
               probes=[Probe(["N 4 H W", "6 4 3 3", "", "6"], {"pads": [1] * 4}, IMAGES, _MIXED)],
               decompose=_product_in_i32, derivative=ZERO),
)
# fmt: on
