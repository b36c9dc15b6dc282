"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, INTEGERS, POSITIVE, choice
from tensmith_dialect.backward import Backward
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.numerics import ROWS, ErrorModel, Probe, Promise, by_choice, finite_magnitude
from tensmith_dialect.ops import arithmetic
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.elementwise.complex import by_parts
from tensmith_dialect.site import Site, normal_axes
from tensmith_dialect.types import (
    COMPLEX,
    FLOATS,
    I32,
    I64,
    NUMBERS,
    ORDERED,
    Array,
    DType,
    TensorType,
)
from tensmith_dialect.views import OpBuilder, cast, shown_below

from .derivatives import of_reduction

# The kinds that code is generated for. The others are written in terms of these.
PRIMITIVE_KINDS = ("sum", "prod", "max", "min", "fmax")
# The pointwise op that joins two partial results. `fmax` has none.
JOINS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
BLOCK = POSITIVE.optional(4096)
_ACCEPTS = {
    "sum": NUMBERS + COMPLEX,
    "prod": NUMBERS,
    "max": ORDERED,
    "min": ORDERED,
    "fmax": FLOATS,
    "mean": NUMBERS + COMPLEX,
    "l2": FLOATS,
    "argmax": ORDERED,
    "argmin": ORDERED,
}


def identity(kind: str, element: DType) -> float:
    """The result of a primitive reduction over nothing."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    low, high = (-math.inf, math.inf) if element.is_float else element.limits
    return high if kind == "min" else low


def reduced_axes(attributes: Attributes, rank: int) -> tuple[int, ...]:
    if attributes["axes"] or attributes["noop_with_empty_axes"]:
        return tuple(sorted(normal_axes(attributes["axes"], rank)))
    return tuple(range(rank))


def _infer_reduce(site: Site) -> TensorType:
    (x,) = site.tensors
    element = site.element([x], _ACCEPTS[site["kind"]])
    axes = reduced_axes(site.attributes, x.rank)
    if site["kind"] in ("argmax", "argmin"):
        length = sizes.product(x.shape[axis] for axis in axes)
        site.at_least(length, 1, f"{site['kind']} needs at least one element")
        element = I64
    elif site["select_last_index"]:
        raise CompileError("'select_last_index' applies only to argmax and argmin")
    kept = (axis for axis in range(x.rank) if site["keepdims"] or axis not in axes)
    return TensorType(tuple(1 if axis in axes else x.shape[axis] for axis in kept), element)


def reduce_rows(kind: str, rows: Array, element: DType) -> Array:
    """A primitive reduction along the last axis. Float sums and products come back as float64."""
    if kind in ("sum", "prod"):
        dtype = np.float64 if element.is_float else rows.dtype
        return np.asarray((np.sum if kind == "sum" else np.prod)(rows, -1, dtype))
    start = identity(kind, element)
    return arithmetic.extremes(kind, lambda join, x: join.reduce(x, -1, initial=start), rows)


def _reduce(op: Concrete, x: Array) -> Array:
    if op.element.is_complex:
        return by_parts(_reduce, op, x)
    kind, axes = op["kind"], reduced_axes(op.attributes, x.ndim)
    length = math.prod(x.shape[axis] for axis in axes)
    rows = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim)).reshape((*op.shape, length))
    match kind:
        case "argmax" | "argmin":
            find = np.argmax if kind == "argmax" else np.argmin
            last = op["select_last_index"]
            result = length - 1 - find(rows[..., ::-1], -1) if last else find(rows, -1)
        case "mean":
            total = reduce_rows("sum", rows, op.element)
            total = total.astype(np.int64) if total.itemsize < 8 else total
            result = arithmetic.divide(total, np.array(length, total.dtype))
        case "l2":
            result = np.sqrt(np.sum(widen(rows) ** 2, -1))
        case _:
            result = reduce_rows(kind, rows, op.element)
    return convert(result, op.element)


def accumulation_bound(e: ErrorModel, length: int, over: Callable[[Any, Array], Array]) -> Array:
    """`over` applies `np.sum` or `np.prod` to the terms of each result."""
    kind, magnitude = e.attributes["kind"], np.abs(e.expected)
    sizes = finite_magnitude(e.inputs[0])
    if kind == "prod":
        least = over(np.prod, np.where(sizes == 0, 1, np.minimum(sizes, 1)))
        allowed = np.where(least < e.tiny / e.unit, np.inf, 2 * length * e.unit * magnitude)
        return e.unless_overflow(allowed, over(np.prod, np.maximum(sizes, 1)))
    steps = (e.summing(length) + 3) * e.unit
    if kind == "l2":
        allowed = steps * magnitude + math.sqrt(length * e.tiny)
        return e.unless_overflow(allowed, over(np.sum, sizes * sizes))
    reach = over(np.sum, sizes)
    divisor = max(length, 1) if kind == "mean" else 1
    return e.unless_overflow(steps * reach / divisor + e.tiny, reach)


def _bound(e: ErrorModel) -> Array:
    (x,) = e.inputs
    axes = reduced_axes(e.attributes, x.ndim)

    def over(function: Any, values: Array) -> Array:
        return np.asarray(function(values, axes)).reshape(e.expected.shape)

    return accumulation_bound(e, math.prod(x.shape[axis] for axis in axes), over)


def mean_of(b: OpBuilder, x: Value, axes: Sequence[int], **over: Any) -> Value:
    length = b.graph("size", of=sizes.product(x.tensor.shape[axis] for axis in axes))
    total = b.graph("reduce", x, kind="sum", axes=axes, **over)
    element = x.tensor.element
    if element.is_float or element.bits == 64:
        return b.graph("div", total, b.graph("cast", length, to=element))
    # The length may not fit in a narrow integer.
    return b.graph("cast", b.graph("div", b.graph("cast", total, to=I64), length), to=element)


def _decompose(b: OpBuilder, op: Op, x: Value) -> Value | None:
    if op["kind"] in PRIMITIVE_KINDS:
        return None
    axes = reduced_axes(op.attributes, x.tensor.rank)
    over = {"axes": axes, "noop_with_empty_axes": not axes, "block": op["block"]}
    if op["kind"] == "mean":
        return mean_of(b, x, keepdims=op["keepdims"], **over)
    if op["kind"] == "l2":
        total = b.graph("reduce", b.graph("mul", x, x), kind="sum", keepdims=op["keepdims"], **over)
        return b.graph("sqrt", total)
    return _position_of_extreme(b, op, x, over)


def _position_of_extreme(b: OpBuilder, op: Op, x: Value, over: dict[str, Any]) -> Value:
    """One reduction finds the extreme, and another the first or last place that has it."""
    shape = tuple(size if axis in over["axes"] else 1 for axis, size in enumerate(x.tensor.shape))
    count, is_last = sizes.product(shape), op["select_last_index"]
    element = I32 if isinstance(count, int) and 2 * count <= I32.limits[1] else I64
    counted = b.graph("iota", type=TensorType((count,), element))
    ranks, length = b.graph("reshape", counted, shape=shape), b.graph("size", of=count)
    if x.tensor.element.is_float:
        # The maximum that skips NaN is the cheap one. A NaN's rank is moved ahead of all others.
        x = b.graph("neg", x) if op["kind"] == "argmin" else x
        loses = b.graph("compare", x, b.graph("reduce", x, kind="fmax", **over), kind="lt")
        wins = b.graph("not", loses)
        ahead = b.graph("add" if is_last else "sub", ranks, cast(b, length, element))
        ranks = b.graph("select", b.graph("is_nan", x), ahead, ranks)
    else:
        best = b.graph("reduce", x, kind=op["kind"].removeprefix("arg"), **over)
        wins = b.graph("compare", x, best, kind="eq")
    kind = "max" if is_last else "min"
    candidates = b.graph("select", wins, ranks, identity(kind, element))
    winner = cast(b, b.graph("reduce", candidates, kind=kind, keepdims=op["keepdims"], **over), I64)
    if x.tensor.element.is_float:
        edge, beyond = (length, "ge") if is_last else (0, "lt")
        is_nan = b.graph("compare", winner, edge, kind=beyond)
        back = b.graph("sub" if is_last else "add", winner, length)
        winner = b.graph("select", is_nan, back, winner)
    return shown_below(b, winner, count)


def _derivative(d: Backward, x: Value) -> Value:
    return of_reduction(d, x, reduced_axes(d.op.attributes, x.tensor.rank))


def _row_axes(op: Op) -> Collection[int]:
    rank = op.result.tensor.rank
    return reduced_axes(op.attributes, rank) if op["keepdims"] else range(rank)


_PROMISES = {
    kind: Promise("reduction", "lanes" if kind in ("sum", "prod", "mean", "l2") else "none", 0)
    for kind in _ACCEPTS
}

# fmt: off
OPS = (
    Definition("graph.reduce",
               "Reduces over `axes`, or over all. `fmax` is a max that skips NaN and may give "
               "either zero. An index over several axes is flat; the first NaN wins, else the "
               "first extreme. `block` is the length of the blocks in the fixed order.",
               ("x",), _infer_reduce, _reduce,
               {"kind": choice(*_ACCEPTS), "axes": INTEGERS.optional(()),
                "keepdims": BOOL.optional(True), "noop_with_empty_axes": BOOL.optional(False),
                "select_last_index": BOOL.optional(False), "block": BLOCK}, form="reduction",
               promises=by_choice("kind", _PROMISES), bound=_bound,
               probes=[Probe(["M N"], {"kind": kind, "axes": [axis]}, ROWS[2 * ("arg" in kind) :])
                       for kind in _ACCEPTS for axis in (0, 1)], decompose=_decompose,
               derivative=_derivative, row_axes=_row_axes),
)
# fmt: on
