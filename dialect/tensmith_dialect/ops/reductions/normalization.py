"""Composite ops that scale each row by a reduction over it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensmith_dialect.attributes import FLOAT, INTEGER
from tensmith_dialect.backward import Backward, Share, summed
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import ROWS, ErrorModel, Probe, Promise, finite_magnitude
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.elementwise.pointwise import EXP_ULPS, RSQRT_ULPS
from tensmith_dialect.site import Site, normal_axes
from tensmith_dialect.terms import Terms
from tensmith_dialect.types import FLOATS, Array, TensorType
from tensmith_dialect.views import OpBuilder

from .reduction import mean_of


def _infer_normalization(site: Site) -> TensorType:
    x, *others = site.tensors
    site.element(site.tensors, FLOATS)
    normal_axes([site["axis"]], x.rank)
    for other in others:
        if not site.broadcasts_to(x.shape, other.shape):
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


def _softmax_parts(b: OpBuilder, op: Op, x: Value) -> Value:
    # A NaN reaches the whole row through the sum, so the cheaper maximum that skips it will do.
    shifted = b.graph("sub", x, b.graph("reduce", x, kind="fmax", axes=[op["axis"]]))
    weights = b.graph("exp", shifted)

    def total(terms: Value) -> Value:
        return b.graph("reduce", terms, kind="sum", axes=[op["axis"]])

    if op.name == "graph.softmax":
        return b.graph("mul", weights, b.graph("reciprocal", total(weights)))
    # A maximum's weight of 1 would round the others away, so those ones are counted apart.
    is_peak = b.graph("compare", shifted, 0, kind="eq")
    ties = b.graph("sub", total(b.graph("cast", is_peak, to=x.tensor.element)), 1)
    rest = b.graph("add", total(b.graph("select", is_peak, 0, weights)), ties)
    return b.graph("sub", shifted, b.graph("log1p", rest))


def _trailing_axes(op: Op) -> list[int]:
    return [*range(op.result.tensor.rank)][op["axis"] :]


def _rms_norm_parts(b: OpBuilder, op: Op, x: Value, *affine: Value) -> Value:
    variance = mean_of(b, b.graph("mul", x, x), _trailing_axes(op))
    y = b.graph("mul", x, b.graph("rsqrt", b.graph("add", variance, op["epsilon"])))
    for name, operand in zip(("mul", "add"), affine, strict=False):
        y = b.graph(name, y, operand)
    return y


def _layer_norm_parts(b: OpBuilder, op: Op, x: Value, *affine: Value) -> Value:
    return _rms_norm_parts(b, op, b.graph("sub", x, mean_of(b, x, _trailing_axes(op))), *affine)


def _of_softmax(d: Backward, x: Value) -> Value:
    mean = summed(d.b, d.times(d.cotangent, d.result), [d["axis"]])
    return d.times(d.b.graph("sub", d.cotangent, mean), d.result)


def _of_log_softmax(d: Backward, x: Value) -> Value:
    total = summed(d.b, d.cotangent, [d["axis"]])
    return d.b.graph("sub", d.cotangent, d.times(total, d.b.graph("exp", d.result)))


def _of_norm(d: Backward, x: Value, *affine: Value, centres: bool = False) -> Sequence[Share]:
    """With z the normalized row and h its cotangent: (h - z * mean(h * z)) / deviation, and less
    mean(h) where it centres. It needs only x, from which it takes z again."""
    m, g = Terms(d.b), d.cotangent
    mean = partial(mean_of, d.b, axes=_trailing_axes(d.op))
    centred = m(x) - mean(x) if centres else m(x)
    factor = m.rsqrt(m(mean((centred * centred).value)) + d["epsilon"])
    z, h = (centred * factor).value, d.times(g, affine[0]) if affine else g
    rest = (m(h) - mean(h) if centres else m(h)) - d.times(mean(d.times(h, z)), z)
    return d.times(rest.value, factor.value), lambda: d.times(g, z), g


_ALONG = {"axis": INTEGER.optional(-1)}
_FROM = {**_ALONG, "epsilon": FLOAT.optional(1e-5)}

# fmt: off
_along = partial(Definition, form="composite", promises=[Promise("reduction", "lanes", EXP_ULPS)],
                 probes=[Probe(["M N"], {"axis": axis}, ROWS) for axis in (0, 1)],
                 decompose=_softmax_parts, row_axes=lambda op: _trailing_axes(op)[:1])
_norm = partial(Definition, form="composite", promises=[Promise("reduction", "lanes", RSQRT_ULPS)],
                row_axes=_trailing_axes)
OPS = (
    _along("graph.softmax", "exp(x) over its sum along an axis.", ("x",), _infer_normalization,
           _softmax, _ALONG, bound=_softmax_bound, derivative=_of_softmax),
    _along("graph.log_softmax", "The logarithm of softmax.", ("x",), _infer_normalization,
           _log_softmax, _ALONG, bound=lambda e: _softmax_bound(e, is_log=True),
           derivative=_of_log_softmax),
    _norm("graph.layer_norm",
          "(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis`.",
          ("x", "scale?", "bias?"), _infer_normalization, _layer_norm, _FROM,
          aliases=("graph.layer_normalization",), bound=lambda e: _norm_bound(e, centres=True),
          probes=[Probe(["M N", "N", "N"], {}, ROWS)], decompose=_layer_norm_parts,
          derivative=partial(_of_norm, centres=True)),
    _norm("graph.rms_norm", "x / sqrt(mean(x * x) + epsilon) * scale, over the axes from `axis`.",
          ("x", "scale?"), _infer_normalization, _rms_norm, _FROM,
          aliases=("graph.rms_normalization",), bound=_norm_bound,
          probes=[Probe(["M N", "N"], {}, ROWS)], decompose=_rms_norm_parts, derivative=_of_norm),
)
# fmt: on
