"""A product of quantized integers as one of their bytes, with the zero points taken out:

    sum (x - p)(w - q)  =  sum x w  -  p sum (w - q)  -  q sum x

For constant weights the second term is computed once. Their q is mostly 0, and the third term is
then left out. An image is padded with p, so that the terms are the same at its edges.
"""

from __future__ import annotations

from functools import partial

from tensmith.graph.convolution import choose
from tensmith.graph.simplify.fold import folded, literal_of, made_by
from tensmith.targets import Target
from tensmith.targets.dot_instructions import WORD, dot_instruction
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.windows import Window
from tensmith_dialect.ops.products.linear_quantization import ZERO_POINT_AXES, zero_point_shape
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I8, I16, I32, UI8, DType
from tensmith_dialect.views import cast, per_channel, reshaped, with_shape

from .depth_padding import channels_in_runs, in_runs


def in_bytes(target: Target, b: Builder, op: Op, *operands: Value) -> Value:
    def depth_with(left: DType) -> int:
        return dot_instruction(target, left, I8, I32, WORD).depth

    left = max((operands[0].tensor.element, UI8, I8), key=depth_with)
    (x, p), (w, q) = (_factor(b, op, operands, *each) for each in enumerate((left, I8)))
    if op.name == "graph.conv_integer":
        return _convolution(target, b, op, x, w, p, q)
    if made_by(op.operands[0], "cast", "quantize_linear"):
        # Its producer stores the bytes, or each block of columns would quantize the floats again.
        x = b.shared((op.operands[0], left), partial(b.graph, "materialize", x))
    return _matmul(b, x, w, p, q)


def _factor(
    b: Builder, op: Op, operands: tuple[Value, ...], at: int, element: DType
) -> tuple[Value, Value | None]:
    """In that type, and its zero point as it broadcasts, unless that is known to be 0."""
    x, zero = operands[at], operands[2 + at :][:1]
    literal = literal_of(zero[0]) if zero else None
    if not zero or (literal and len(set(literal.data)) == 1):
        number = int(literal.elements[0]) if literal else 0
        number += element.limits[0] - x.tensor.element.limits[0]
        return _with_sign(b, x, element), b.scalar(number, element) if number else None
    shape = zero_point_shape(zero[0].tensor.shape, x.tensor.shape, ZERO_POINT_AXES[op.name][at])
    return _with_sign(b, x, element), _with_sign(b, with_shape(b, zero[0], shape), element)


def _with_sign(b: Builder, x: Value, element: DType) -> Value:
    """Flipping the top bit moves a byte by 128, into the other type's range."""
    if x.tensor.element is element:
        return x
    return b.graph("xor", b.graph("bitcast", x, to=element), -128 if element is I8 else 128)


def _wide(b: Builder, x: Value) -> Value:
    wide = b.graph("cast", x, to=I32)
    literals = folded(b.ops[-1], [x])
    return b.graph("constant", value=literals[0]) if literals and not x.tensor.rank else wide


def _sum(b: Builder, x: Value, *axes: int) -> Value:
    return b.graph("reduce", x, kind="sum", axes=axes, keepdims=True)


def _less(b: Builder, sums: Value, zero: Value, totals: Value) -> Value:
    return b.graph("sub", sums, b.graph("mul", _wide(b, zero), totals))


def _centred(b: Builder, w: Value, q: Value | None) -> Value:
    return b.graph("sub", cast(b, w, I32), _wide(b, q)) if q else cast(b, w, I32)


def _matmul(b: Builder, x: Value, w: Value, p: Value | None, q: Value | None) -> Value:
    left, right = (cast(b, in_runs(b, y, axis, WORD), I32) for y, axis in ((x, -1), (w, -2)))
    sums = b.graph("matmul", left, right)
    if p:
        sums = _less(b, sums, p, _sum(b, _centred(b, w, q), -2))
    return _less(b, sums, q, _sum(b, cast(b, x, I32), -1)) if q else sums


def _convolution(
    target: Target, b: Builder, op: Op, x: Value, w: Value, p: Value | None, q: Value | None
) -> Value:
    window, groups = Window.of(op.attributes, x.tensor.shape, w.tensor.shape), op["group"]
    (filters, channels, *taps), rank = w.tensor.shape, x.tensor.rank
    pads, bare = [*window.before, *window.after], op.meaning | {"pads": None, "auto_pad": None}

    def convolved(x: Value, w: Value, fill: Value) -> Value:
        if any(pad != 0 for pad in pads):
            x = b.graph("pad", x, fill, axes=[*range(2, rank)], pads=pads)
        return b.graph("conv", cast(b, x, I32), cast(b, w, I32), **bare)

    def in_groups(x: Value, each: Size) -> Value:
        return reshaped(b, x, 1, 2, groups, each)

    def joined(x: Value) -> Value:
        return reshaped(b, x, 1, 3, groups * x.tensor.shape[2])

    image, weights, fill = x, w, p or b.scalar(0, x.tensor.element)
    is_direct = choose(op, target).algorithm == "direct"
    if is_direct and q:  # it takes no dot instruction, so its filters need not be bytes
        weights = cast(b, _centred(b, w, q), I16)
    if not is_direct:
        image, weights = channels_in_runs(b, x, w, groups, WORD)
    sums = convolved(image, weights, fill)
    if p:
        totals = with_shape(b, _sum(b, _centred(b, w, q), *range(1, rank)), (filters,))
        sums = _less(b, sums, p, per_channel(b, totals, rank))
    if q and not is_direct:
        pixels = joined(_sum(b, cast(b, in_groups(x, channels), I32), 2))
        ones = b.graph("broadcast", b.scalar(1, I32), shape=[groups, 1, *taps])
        edge = b.graph("mul", _wide(b, fill), cast(b, b.graph("size", of=channels), I32))
        totals = in_groups(convolved(pixels, ones, edge), 1)
        shape = totals.tensor.shape
        totals = b.graph("broadcast", totals, shape=[*shape[:2], filters // groups, *shape[3:]])
        q = per_channel(b, with_shape(b, q, (filters,)), rank) if q.tensor.rank else q
        sums = _less(b, sums, q, joined(totals))
    return sums
