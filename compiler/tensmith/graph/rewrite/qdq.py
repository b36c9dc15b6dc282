"""Runs the float ops between dequantizations and quantizations on the integers themselves.

    conv(s (x - p), t (w - q))      becomes   s t conv_integer(x, w, p, q)
    quantize(s (x - p) + c, by t)   becomes   round((x - p) (s / t) + c / t)

That is what a model in this form means, and its floats only stand for the integers. So sums are
exact, and the scales are multiplied ahead of the calls.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tensmith.graph.layout.byte_pools import MOST_TAPS, bytes_under
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.windows import stated_window
from tensmith_dialect.ops.movement.views import VIEWS, permutation
from tensmith_dialect.ops.products.linear_quantization import is_per_tensor, saturated, spread
from tensmith_dialect.types import F32, F64, I8, UI8
from tensmith_dialect.views import cast, per_channel, with_shape

from .licensed import Declined, Graph, Match, Rebuilder, define_rewrite

_SETTING = "qdq"
_BYTES = (I8, UI8)
# So many products of two differences of bytes fit into an i32.
_LONGEST_SUM = 2**31 // 255**2
# Ops that pick elements of their first operand, which commutes with one scale for all of them.
_PICKING = (*VIEWS, "gather", "max_pool")
_MOST_STEPS = 8
# The quotient of two scales has to be finite, and that of a mask may not be.
_SCALES = 2.0**-40, 2.0**40


@dataclass(frozen=True)
class _Integers:
    """What a dequantized value stands for."""

    source: Op  # the dequantization
    axis: int | None  # along which the scales differ, as an axis of the value
    steps: tuple[Op, ...] = ()  # that have picked elements since

    @staticmethod
    def of(graph: Graph, value: Value, most: int = _MOST_STEPS) -> _Integers | None:
        if op := graph.made_by(value, "dequantize_linear"):
            if op["block_size"]:
                return None
            is_whole = all(is_per_tensor(x.tensor) for x in op.operands[1:])
            return _Integers(op, None if is_whole else op["axis"] % value.tensor.rank)
        op = graph.made_by(value, *_PICKING)
        if not (op and most and len(op.results) == 1):
            return None
        if not (found := _Integers.of(graph, op.operands[0], most - 1)):
            return None
        if op.name == "graph.max_pool" and not (_is_positive(graph, found.scale) and _picks(op)):
            return None
        if found.axis is not None:
            if op.name != "graph.transpose":
                return None
            found = replace(
                found, axis=permutation(op.attributes, value.tensor.rank).index(found.axis)
            )
        return replace(found, steps=(*found.steps, op))

    @property
    def scale(self) -> Value:
        return self.source.operands[1]

    @property
    def is_bytes(self) -> bool:
        return self.source.operands[0].tensor.element in _BYTES

    def codes(self, b: Rebuilder) -> Value:
        x = b.current(self.source.operands[0])
        for op in self.steps:
            x = b.graph(op.name.removeprefix("graph."), x, *op.operands[1:], **op.meaning)
        return x

    def zero(self, b: Rebuilder) -> Value:
        given = self.source.operands[2:]
        return given[0] if given else b.scalar(0, self.source.operands[0].tensor.element)

    def along(self, b: Rebuilder, parameter: Value, axis: int, rank: int) -> Value:
        """A scale or a zero point in f32, as it broadcasts along that axis."""
        return spread(b, cast(b, b.current(parameter), F32), (1,) * rank, axis, 0)


def _is_positive(graph: Graph, scale: Value) -> bool:
    return _SCALES[0] < (graph.number_in(scale) or 0) < _SCALES[1]


def _picks(pool: Op) -> bool:
    """Whether each window meets the image. One that does not gives -inf, which no integer is."""
    window = stated_window(pool.attributes, pool.operands[0].tensor.shape)
    sides = zip(window.before, window.after, window.taps, window.dilations, strict=True)
    return all(
        sizes.at_most(pad, taps - 1 if dilation == 1 else 0)
        for *pads, taps, dilation in sides
        for pad in pads
    )


def _product(graph: Graph, op: Op) -> Match | Declined | None:
    if op.name not in ("graph.matmul", "graph.conv"):
        return None
    x, w = (_Integers.of(graph, operand) for operand in op.operands[:2])
    if not (x and w):
        return None
    is_conv, (left, right) = op.name == "graph.conv", (each.tensor for each in op.operands[:2])
    if not (x.is_bytes and w.is_bytes):
        return Declined("the integers have more than 8 bits")
    if left.element is F64 or min(left.rank, right.rank) < 2:
        return Declined("it is for matrices and images of f32, f16 or bf16")
    kept = (None, 0) if is_conv else (left.rank - 2, right.rank - 1)
    if x.axis not in (None, kept[0]) or w.axis not in (None, kept[1]):
        return Declined("the scales differ along an axis that is not one of the result's own")
    depth = sizes.product(right.shape[1:]) if is_conv else right.shape[-2]
    if sizes.smallest(depth) > _LONGEST_SUM:
        return Declined(f"a sum of more than {_LONGEST_SUM} products may not fit into i32")

    def build(b: Rebuilder) -> Value:
        name, rank = op.name.removeprefix("graph."), op.result.tensor.rank
        factors = x.codes(b), w.codes(b), x.zero(b), w.zero(b)
        sums = b.graph(f"{name}_integer", *factors, **op.meaning)
        scale = b.graph("mul", x.along(b, x.scale, -2, rank), w.along(b, w.scale, -1, 1))
        if x.axis is None:
            y = b.graph("dequantize_linear", sums, scale, axis=1 if is_conv else -1)
        else:
            y = b.graph("mul", cast(b, sums, F32), scale)
        for bias in op.operands[2:]:
            y = b.graph("add", y, per_channel(b, cast(b, bias, F32), rank))
        return cast(b, y, left.element)

    return Match(_SETTING, "a product of dequantized tensors sums their integers", build)


def _average(graph: Graph, op: Op) -> Match | Declined | None:
    if op.name != "graph.average_pool" or not (x := _Integers.of(graph, op.operands[0])):
        return None
    if not x.is_bytes or op.result.tensor.element is not F32:
        return Declined("it is for bytes that stand for f32")
    zeros = [graph.number_in(zero) for zero in x.source.operands[2:]]
    if x.axis is not None or None in zeros or not _is_positive(graph, x.scale):
        return Declined("the scale and the zero point are not literals of ordinary size")
    if math.prod(op["kernel_shape"]) > MOST_TAPS:
        return Declined(f"a window has more than {MOST_TAPS} pixels")

    def build(b: Rebuilder) -> Value:
        steps = cast(b, x.codes(b), F32)
        for zero in filter(None, zeros):
            steps = b.graph("sub", steps, zero)
        return b.graph(
            "mul", b.graph("average_pool", steps, **op.meaning), x.along(b, x.scale, 0, 1)
        )

    return Match(_SETTING, "an average pool of a dequantized image sums its integers", build)


# For a factor, the integers with their own factors, and the constants. The value is their sum.
_Terms: TypeAlias = tuple[list[tuple[Value, Value]], list[Value]]
_Sum: TypeAlias = Callable[[Rebuilder, Value], _Terms]


def _as_sum(graph: Graph, value: Value, most: int = _MOST_STEPS) -> _Sum | None:
    """None unless it is a sum of dequantized values and constants, each times a constant."""
    if value in graph.constants:
        return lambda b, factor: ([], [b.graph("mul", value, factor)])
    if found := _Integers.of(graph, value):
        if abs(graph.number_in(found.scale) or 0) > _SCALES[1]:
            return None
        return lambda b, factor: _scaled(graph, b, found, factor, value.tensor.rank)
    if (pool := graph.made_by(value, "average_pool")) and bytes_under(pool, pool.operands[0]):
        return lambda b, factor: ([(value, factor)], [])
    op = graph.made_by(value, "add", "sub", "mul")
    if not (op and most) or graph.users[value] > 1:
        return None
    if op.name == "graph.mul":
        x, by = sorted(op.operands, key=graph.constants.__contains__)
        is_moderate = by in graph.constants and abs(graph.number_in(by) or 0) < _SCALES[1]
        inner = _as_sum(graph, x, most - 1) if is_moderate else None
        return inner and (lambda b, factor: inner(b, b.graph("mul", by, factor)))
    first, second = (_as_sum(graph, x, most - 1) for x in op.operands)
    if not (first and second):
        return None

    def both(b: Rebuilder, factor: Value) -> _Terms:
        other = second(b, b.graph("neg", factor) if op.name == "graph.sub" else factor)
        terms, constants = first(b, factor)
        return terms + other[0], constants + other[1]

    return both


def _scaled(graph: Graph, b: Rebuilder, x: _Integers, factor: Value, rank: int) -> _Terms:
    """A zero point goes first, since a large factor would magnify its product's rounding."""
    steps = cast(b, x.codes(b), F32)
    for zero in x.source.operands[2:]:
        if graph.number_in(zero) != 0:
            steps = b.graph("sub", steps, x.along(b, zero, x.axis or 0, rank))
    return [(steps, b.graph("mul", x.along(b, x.scale, x.axis or 0, rank), factor))], []


def _requantization(graph: Graph, op: Op) -> Match | Declined | None:
    if op.name != "graph.quantize_linear" or op.operands[0] in graph.constants:
        return None
    (x, scale, *zero), element = op.operands, op.result.tensor.element
    if not all(is_per_tensor(each.tensor) for each in op.operands[1:]):
        return None
    if (joined := graph.made_by(x, "concat")) and graph.users[x] == 1:
        return _of_parts(graph, op, joined)
    if (same := _Integers.of(graph, x)) and _undoes(graph, op, same.source):
        return Match(_SETTING, "a quantization undoes a dequantization", same.codes)
    bounded = graph.made_by(x, "relu", "clamp") if graph.users[x] == 1 else None
    if not (terms := _as_sum(graph, bounded.operands[0] if bounded else x)):
        return None
    if {x.tensor.element, scale.tensor.element, op["precision"] or F32} != {F32}:
        return Declined("the floats are not f32")
    if not _is_positive(graph, scale):
        return Declined("the result's scale is not a literal of ordinary size")

    def build(b: Rebuilder) -> Value:
        factor = b.graph("div", 1.0, with_shape(b, scale, ()))
        codes, constants = terms(b, factor)
        steps = constants[0] if constants else b.scalar(0, F32)
        for constant in constants[1:]:
            steps = b.graph("add", steps, constant)
        for integers, own in reversed(codes):
            steps = b.graph("fma", integers, own, steps)
        if bounded:
            limits = (b.graph("mul", limit, factor) for limit in bounded.operands[1:])
            steps = b.graph(bounded.name.removeprefix("graph."), steps, *limits, **bounded.meaning)
        offsets = [with_shape(b, each, ()) for each in zero if graph.number_in(each) != 0]
        return saturated(b, steps, offsets, element)

    return Match(_SETTING, "a requantization multiplies by the quotient of its scales", build)


def _undoes(graph: Graph, op: Op, source: Op) -> bool:
    def parameters(op: Op) -> Sequence[float | Value]:
        numbers = (graph.number_in(x) for x in op.operands[1:])
        known = [x if n is None else n for x, n in zip(op.operands[1:], numbers, strict=True)]
        return [*known, 0][:2]

    return (
        source.operands[0].tensor.element is op.result.tensor.element
        and _is_positive(graph, op.operands[1])
        and parameters(op) == parameters(source)
    )


def _of_parts(graph: Graph, op: Op, joined: Op) -> Match | None:
    if not all(_Integers.of(graph, part) for part in joined.operands):
        return None

    def build(b: Rebuilder) -> Value:
        parts = (
            b.graph("quantize_linear", x, *op.operands[1:], **op.meaning) for x in joined.operands
        )
        return b.graph("concat", *parts, **joined.meaning)

    return Match(_SETTING, "a concat joins integers", build)


qdq = define_rewrite(
    _SETTING,
    "Runs products, sums, pools and concats of dequantized tensors on their integers.",
    _product,
    _average,
    _requantization,
)
