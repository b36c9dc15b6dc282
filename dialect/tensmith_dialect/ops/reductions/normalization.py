"""Composite ops that scale each row by a reduction over it."""

from __future__ import annotations

import math

import numpy as np

from tensmith_dialect.attributes import FLOAT, INTEGER
from tensmith_dialect.definition import FLOATS, Concrete, Definition, Site, normal_axes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.numerics import ROWS, ErrorModel, Probe, Promise, finite_magnitude
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.elementwise.pointwise import EXP_ULPS, RSQRT_ULPS
from tensmith_dialect.types import Array, TensorType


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


def _softmax_bound(e: ErrorModel, is_log: bool = False) -> Array:
    """x - max rounds, which changes its exponential by |x - max| * u."""
    (x,), axis = e.inputs, e.attributes["axis"]
    shift = finite_magnitude(x - np.max(x, axis, keepdims=True, initial=-np.inf))
    weights = np.nan_to_num(np.exp(e.expected) if is_log else e.expected)
    steps = shift + (weights * shift).sum(axis, keepdims=True) + e.summing(x.shape[axis])
    steps, magnitude = steps + 4 * e.ulps + 4, np.abs(e.expected)
    if is_log:
        return e.unless_overflow((steps + (2 * e.ulps + 2) * magnitude) * e.unit, shift)
    return np.asarray(steps * e.unit * magnitude + (e.ulps + 1) * e.tiny)


def _norm_bound(e: ErrorModel, centres: bool = False) -> Array:
    """An error d in the mean moves each result by d / deviation, and the deviation by d."""
    x, *affine = e.inputs
    axes = tuple(range(e.attributes["axis"] % x.ndim, x.ndim))
    length = max(math.prod(x.shape[axes[0] :]), 1)
    steps = (e.summing(length) + 2) * e.unit
    drift = 0.0 * x
    if centres:
        drift = steps * np.abs(x).sum(axes, keepdims=True) / length + e.tiny
        x = x - x.sum(axes, keepdims=True) / length
    squares = (x * x).sum(axes, keepdims=True)
    variance = squares / length + e.attributes["epsilon"]
    drift, z = drift / np.sqrt(variance), np.abs(x) / np.sqrt(variance)
    relative = steps + (2 * e.ulps + 8) * e.unit + e.tiny / variance
    error, scale = 2 * drift * (1 + z) + z * relative, np.abs(affine[0]) if affine else 1
    allowed = (error + e.tiny) * scale + 2 * e.spacing(e.expected)
    reach = finite_magnitude(e.inputs[0]) ** 2
    return e.unless_overflow(allowed, 4 * reach.sum(axes, keepdims=True))


_ALONG = {"axis": INTEGER.optional(-1)}
_FROM = {**_ALONG, "epsilon": FLOAT.optional(1e-5)}
_EXPONENTIAL = [Promise("reduction", "lanes", EXP_ULPS)]
_INVERSE_ROOT = [Promise("reduction", "lanes", RSQRT_ULPS)]
_EITHER_AXIS = [Probe(["M N"], {"axis": axis}, ROWS) for axis in (0, 1)]

# fmt: off
OPS = (
    Definition("graph.softmax", "exp(x) over its sum along an axis.", ("x",),
               _infer_normalization, _softmax, _ALONG, form="composite", promises=_EXPONENTIAL,
               bound=_softmax_bound, probes=_EITHER_AXIS),
    Definition("graph.log_softmax", "The logarithm of softmax.", ("x",),
               _infer_normalization, _log_softmax, _ALONG, form="composite", promises=_EXPONENTIAL,
               bound=lambda e: _softmax_bound(e, is_log=True), probes=_EITHER_AXIS),
    Definition("graph.layer_norm",
               "(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis`.",
               ("x", "scale?", "bias?"), _infer_normalization, _layer_norm, _FROM,
               aliases=("graph.layer_normalization",), form="composite", promises=_INVERSE_ROOT,
               bound=lambda e: _norm_bound(e, centres=True),
               probes=[Probe(["M N", "N", "N"], {}, ROWS)]),
    Definition("graph.rms_norm",
               "x / sqrt(mean(x * x) + epsilon) * scale, over the axes from `axis`.",
               ("x", "scale?"), _infer_normalization, _rms_norm, _FROM,
               aliases=("graph.rms_normalization",), form="composite", promises=_INVERSE_ROOT,
               bound=_norm_bound, probes=[Probe(["M N", "N"], {}, ROWS)]),
)
# fmt: on
