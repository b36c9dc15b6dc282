"""Reductions, and the composite ops that are built around one."""

from __future__ import annotations

import math

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, FLOAT, INTEGER, INTEGERS, POSITIVE, choice
from tensmith_dialect.definition import (
    FLOATS,
    NUMBERS,
    ORDERED,
    Concrete,
    Definition,
    Site,
    normal_axes,
)
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes
from tensmith_dialect.ops import arithmetic
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.elementwise.complex import COMPLEX, by_parts
from tensmith_dialect.types import I64, Array, DType, TensorType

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
    kept = [
        (axis, size) for axis, size in enumerate(x.shape) if site["keepdims"] or axis not in axes
    ]
    return TensorType(tuple(1 if axis in axes else size for axis, size in kept), element)


def reduce_rows(kind: str, rows: Array, element: DType) -> Array:
    """A primitive reduction along the last axis. Float sums and products come back as float64."""
    start = identity(kind, element)
    if kind in ("sum", "prod"):
        dtype = np.float64 if element.is_float else rows.dtype
        return np.asarray((np.sum if kind == "sum" else np.prod)(rows, -1, dtype))
    function = {"max": np.maximum, "min": np.minimum, "fmax": np.fmax}[kind]
    best = np.asarray(function.reduce(rows, -1, initial=start))
    if not element.is_float:
        return best
    winner = np.array(-0.0 if kind == "min" else 0.0, rows.dtype)
    present = ((rows == 0) & (np.signbit(rows) == np.signbit(winner))).any(-1)
    return np.where(best == 0, np.where(present, winner, -winner), best)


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


def _infer_normalization(site: Site) -> TensorType:
    x, *others = site.tensors
    site.element(site.tensors, FLOATS)
    normal_axes([site["axis"]], x.rank)
    for other in others:
        grown = site.broadcast(x.shape, other.shape)
        if len(grown) != x.rank or any(a == 1 != b for a, b in zip(x.shape, grown, strict=True)):
            raise CompileError(f"{other} does not broadcast to {x}")
    return x


def _shifted(op: Concrete, x: Array) -> Array:
    return np.asarray(widen(x) - np.max(widen(x), op["axis"], keepdims=True, initial=-np.inf))


def _softmax(op: Concrete, x: Array) -> Array:
    weights = np.exp(_shifted(op, x))
    return convert(weights / weights.sum(op["axis"], keepdims=True), op.element)


def _log_softmax(op: Concrete, x: Array) -> Array:
    shifted = _shifted(op, x)
    ties = (shifted == 0).sum(op["axis"], keepdims=True) - 1
    rest = np.exp(np.where(shifted == 0, -np.inf, shifted)).sum(op["axis"], keepdims=True)
    return convert(shifted - np.log1p(rest + ties), op.element)


def _trailing_mean(x: Array, axis: int) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    return np.asarray(x.sum(axes, keepdims=True) / math.prod(x.shape[axis:]))


def _rms_norm(op: Concrete, x: Array, *affine: Array) -> Array:
    y = widen(x) / np.sqrt(_trailing_mean(widen(x) ** 2, op["axis"]) + op["epsilon"])
    for apply, operand in zip((np.multiply, np.add), affine, strict=False):
        y = apply(y, widen(operand))
    return convert(y, op.element)


def _layer_norm(op: Concrete, x: Array, *affine: Array) -> Array:
    return _rms_norm(op, widen(x) - _trailing_mean(widen(x), op["axis"]), *affine)


_ALONG = {"axis": INTEGER.optional(-1)}
_FROM = {**_ALONG, "epsilon": FLOAT.optional(1e-5)}

# fmt: off
OPS = (
    Definition("graph.reduce",
               "Reduces over `axes`, or over all. `fmax` is a max that skips NaN and may give "
               "either zero. An index over several axes is flat; the first NaN wins, else the "
               "first extreme. `block` is the length of the blocks in the fixed order.",
               ("x",), _infer_reduce, _reduce,
               {"kind": choice(*_ACCEPTS), "axes": INTEGERS.optional(()),
                "keepdims": BOOL.optional(True), "noop_with_empty_axes": BOOL.optional(False),
                "select_last_index": BOOL.optional(False), "block": BLOCK}, exact=False),
    Definition("graph.softmax", "exp(x) over its sum along an axis.", ("x",),
               _infer_normalization, _softmax, _ALONG, exact=False),
    Definition("graph.log_softmax", "The logarithm of softmax.", ("x",),
               _infer_normalization, _log_softmax, _ALONG, exact=False),
    Definition("graph.layer_norm",
               "(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis`.",
               ("x", "scale?", "bias?"), _infer_normalization, _layer_norm, _FROM,
               aliases=("graph.layer_normalization",), exact=False),
    Definition("graph.rms_norm",
               "x / sqrt(mean(x * x) + epsilon) * scale, over the axes from `axis`.",
               ("x", "scale?"), _infer_normalization, _rms_norm, _FROM,
               aliases=("graph.rms_normalization",), exact=False),
)
# fmt: on
