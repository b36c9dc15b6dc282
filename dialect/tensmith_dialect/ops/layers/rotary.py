"""Rotary position embeddings: pair j of a vector turns by position * base^(-2j / width)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import FLOAT, INTEGER, POSITIVE, Dense, choice
from tensmith_dialect.backward import THROUGH_PARTS
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.numerics import PLAIN, ErrorModel, Probe, Promise, finite_magnitude
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.site import Site, normal_axis
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import F64, FLOATS, I32, I64, INTEGRAL, Array, TensorType
from tensmith_dialect.views import OpBuilder, reshaped, resized

# The cosines and the sines of angles in f64.
Waves: TypeAlias = Callable[[OpBuilder, Value], Iterable[Value]]


def rotated_width(attributes: Attributes, shape: Shape) -> int:
    width = attributes["width"] or shape[-1]
    if not isinstance(width, int):
        raise CompileError(f"the last axis has the size {width}, so it needs a 'width'")
    if width % 2:
        raise CompileError(f"it turns pairs, so its width cannot be {width}")
    return width


def pairing(attributes: Attributes, width: int) -> tuple[slice, slice]:
    """Where the first elements of the pairs lie, and the second."""
    if attributes["pairs"] == "half":
        return slice(0, width // 2), slice(width // 2, width)
    return slice(0, width, 2), slice(1, width, 2)


def frequencies(attributes: Attributes, width: int) -> Array:
    """Each pair's radians for one position, in f64."""
    base, scale = attributes["base"], attributes["scale"]
    return np.array([scale * base ** (-2 * pair / width) for pair in range(width // 2)], float)


def position_shape(attributes: Attributes, rank: int, shape: Shape) -> tuple[Any, ...]:
    """Positions of this shape as they broadcast against a tensor of this rank."""
    axis = attributes["axis"] % rank
    return (*shape[:-1], *[1] * (axis + 1 - len(shape)), shape[-1], *[1] * (rank - 1 - axis))


def _infer(site: Site) -> TensorType:
    x, position = site.tensors
    site.element([x], FLOATS)
    if position.element.kind not in INTEGRAL:
        raise CompileError(f"its positions must be integers, not {position.element}")
    if (axis := normal_axis(site["axis"], x.rank)) == x.rank - 1:
        raise CompileError("the last axis holds the pairs, so positions cannot run along it")
    if not (1e-100 < site["base"] < math.inf and math.isfinite(site["scale"])):
        raise CompileError("'base' must be positive, and like 'scale' finite")
    site.at_least(x.shape[-1], rotated_width(site.attributes, x.shape), "'width' must fit")
    if position.rank > axis + 1:
        raise CompileError(f"positions along axis {axis} have at most {axis + 1} axes")
    spread = position_shape(site.attributes, x.rank, position.shape or (1,))
    for given, size in zip(spread, x.shape, strict=True):
        if given != 1:
            site.unify(given, size, f"the positions {position} must match {x}")
    return x


def _rope(op: Concrete, x: Array, position: Array) -> Array:
    width, steps = rotated_width(op.attributes, x.shape), position.astype(float)
    steps = steps if steps.ndim else steps + np.arange(x.shape[op["axis"]])
    angles = steps.reshape(position_shape(op.attributes, x.ndim, steps.shape))
    angles = angles * frequencies(op.attributes, width)
    (first, second), turned = pairing(op.attributes, width), widen(x).copy()
    a, b = widen(x[..., first]), widen(x[..., second])
    turned[..., first] = a * np.cos(angles) - b * np.sin(angles)
    turned[..., second] = b * np.cos(angles) + a * np.sin(angles)
    return convert(turned, op.element)


def _bound(e: ErrorModel) -> Array:
    """Each product errs by its own rounding and by the table's, whose f64 sine has 2 ulps."""
    x, reach = finite_magnitude(e.inputs[0]), np.zeros(e.expected.shape)
    first, second = pairing(e.attributes, rotated_width(e.attributes, x.shape))
    reach[..., first] = reach[..., second] = x[..., first] + x[..., second]
    ulps = e.ulps * (3 if e.is_double else 1)
    return e.unless_overflow(2 * ulps * e.unit * reach + 2 * e.tiny, reach)


def _waves(b: OpBuilder, angles: Value) -> Iterable[Value]:
    return (b.graph(name, angles) for name in ("cos", "sin"))


def turned_pairs(b: OpBuilder, op: Op, x: Value, position: Value, waves: Waves = _waves) -> Value:
    """x * cos + partner(x) * sin, with tables that every layer at a position shares."""
    type, width = x.tensor, rotated_width(op.attributes, x.tensor.shape)
    if type.count == 0:
        return x
    pairs = resized(b, x, -1, width)
    tables = _tables(b, op, type, position, waves)
    spread = position_shape(op.attributes, type.rank, tables[0].tensor.shape[:-1])
    cosines, sines = (b.graph("reshape", t, shape=(*spread[:-1], width)) for t in tables)
    others = partners(b, pairs, width, op["pairs"])
    turned = b.graph("add", b.graph("mul", pairs, cosines), b.graph("mul", others, sines))
    if width == type.shape[-1]:
        return turned
    return b.graph("concat", turned, b.graph("pad", x, axes=[-1], pads=[-width, 0]), axis=-1)


def _tables(b: OpBuilder, op: Op, type: TensorType, position: Value, waves: Waves) -> list[Value]:
    """The first element of a pair turns by the negative angle, which gives the sine its sign. They
    are computed in f64: in f32 an angle at position 100,000 is off by 0.004."""
    width = rotated_width(op.attributes, type.shape)
    rates, (first, second) = np.empty(width), pairing(op.attributes, width)
    rates[second] = frequencies(op.attributes, width)
    rates[first] = -rates[second]
    length = type.shape[op["axis"]]

    def build() -> list[Value]:
        steps = b.graph("cast", position, to=F64)
        if not position.tensor.rank:
            steps = b.graph("add", steps, b.graph("iota", type=TensorType((length,), F64)))
        steps = b.graph("unsqueeze", steps, axes=[-1])
        rate = b.graph("constant", value=Dense.of(rates))
        return [
            b.graph("materialize", b.graph("cast", wave, to=type.element))
            for wave in waves(b, b.graph("mul", steps, rate))
        ]

    return b.shared((position, length, type.element, Dense.of(rates)), build)


def partners(b: OpBuilder, x: Value, width: int, pairs: str) -> Value:
    """In each element's place the other one of its pair. Both forms read runs of memory."""
    if pairs == "half":
        rank = x.tensor.rank
        halves = reshaped(b, x, 0, rank, sizes.product(x.tensor.shape[:-1]), 2, width // 2)
        swapped = b.graph("slice", halves, axes=[1], starts=[1], ends=[-3], steps=[-1])
        return reshaped(b, swapped, 0, 3, *x.tensor.shape)
    ahead, behind = (b.graph("pad", x, axes=[-1], pads=[-step, step]) for step in (1, -1))
    parity = b.graph("and", b.graph("iota", type=TensorType((width,), I32)), 1)
    return b.graph("select", b.graph("compare", parity, 0, kind="eq"), ahead, behind)


# fmt: off
OPS = (
    Definition("graph.rope",
               "Turns pair j of the last axis's first `width` elements by position * scale * "
               "base^(-2j / width). `position` is that of the first element along `axis`, or a "
               "tensor of positions whose last axis runs along it and whose others are x's "
               "leading axes.", ("x", "position"), _infer, _rope,
               {"base": FLOAT.optional(10000.0),
                "pairs": choice("half", "interleaved").optional("half"),
                "width": POSITIVE.optional(), "axis": INTEGER.optional(-2),
                "scale": FLOAT.optional(1.0)}, literals={1: I64}, form="layer",
               promises=[Promise("tables", "none", 2)], bound=_bound,
               probes=[Probe(["M N 8", ""], elements={1: I64}),
                       Probe(["M N 9", "M N"], {"pairs": "interleaved", "width": 6},
                             PLAIN, {1: I64})], decompose=turned_pairs,
               derivative=THROUGH_PARTS),
)
# fmt: on
