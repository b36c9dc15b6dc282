"""Resampling, as ONNX's Resize defines it."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, FLOAT, INTEGERS, SIZES, choice, list_of
from tensmith_dialect.backward import THROUGH_PARTS
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.numerics import MOVES, ErrorModel, Probe, Promise, by_choice, finite_magnitude
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.site import Site
from tensmith_dialect.types import Array, TensorType
from tensmith_dialect.views import OpBuilder

from .resize_axes import (
    RADIUS,
    TIE_STEPS,
    TIE_WIDTH,
    Resized,
    resized_axes,
    rounding_convention,
    rounds_down,
)
from .resize_gathers import by_gathers

_LONGEST = 1 << 20  # of the axes whose coordinates are looked at while compiling


def _infer_resize(site: Site) -> TensorType:
    (x,) = site.tensors
    element, shape = x.element, list(x.shape)
    if site["mode"] == "nearest" and site["antialias"]:
        raise CompileError('\'antialias\' goes with the modes "linear" and "cubic"')
    interpolates = element.is_float or (element.is_integer and element.bits <= 32)
    if site["mode"] != "nearest" and not interpolates:
        raise CompileError(f"it interpolates floats, or integers of up to 32 bits, not {element}")
    keeps_aspect = site["scales"] is None and site["keep_aspect_ratio_policy"] != "stretch"
    for size in site["sizes"] or ():
        site.at_least(size, 0, "a size cannot be negative")
    for each in resized_axes(site.attributes, x.shape):
        least = 1 if keeps_aspect else sizes.minimum(each.after, 1)
        site.at_least(each.before, least, "an empty axis has no element to sample")
        shape[each.axis] = each.after
    return x.with_shape(tuple(shape))


def _scale(attributes: Attributes, each: Resized) -> tuple[int, int]:
    extreme = min if attributes["keep_aspect_ratio_policy"] == "not_larger" else max
    return extreme(each.scales, key=lambda ratio: ratio[0] / ratio[1])


def _coordinates(attributes: Attributes, each: Resized) -> Array:
    """Where on the operand's axis each element of the result lies."""
    y, (up, down) = np.arange(each.after, dtype=np.float64), _scale(attributes, each)
    n, m, (start, end) = each.before, each.after, each.window
    convention = rounding_convention(attributes)

    def rounded(x: Array | float) -> Array:
        """An operation on f32 that is done in f64, and then rounded, gives what it would in f32."""
        return np.asarray(x, np.float64 if convention == "exact" else np.float32).astype(np.float64)

    def shrunk(y: Array) -> Array:
        match convention:
            case "onnxruntime":
                return rounded(y / rounded(up / down))
            case "pytorch":
                return rounded(y * rounded(each.step or down / up))
        return np.asarray(y * down / up)

    match attributes["coordinate_transformation_mode"]:
        case "asymmetric":
            return shrunk(y)
        case "tf_half_pixel_for_nn":
            return shrunk(y + 0.5)
        case "align_corners":
            return np.asarray(y * (n - 1) / max(m - 1, 1))
        case "half_pixel_symmetric" if convention != "exact":
            scale = rounded(up / down)
            offset = rounded(rounded(1 - rounded(m / rounded(scale * n))) * n / 2)
            return rounded((y + 0.5) / scale + offset - 0.5)
        case "half_pixel_symmetric":
            return np.asarray((y + 0.5 - m / 2) * down / up + (n - 1) / 2)
        case "tf_crop_and_resize":
            steps = y if m > 1 else y + 0.5
            spread = rounded(rounded(steps * rounded(end - start)) * (n - 1))
            return rounded(rounded(spread / max(m - 1, 1)) + rounded(start * (n - 1)))
        case "pytorch_half_pixel" if m == 1:
            return y
    return shrunk(y + 0.5) - 0.5


def _nearest(x: Array, mode: str, tie_width: float) -> Array:
    below = np.floor(x)
    rounds_up = {
        "floor": False,
        "ceil": x > below,
        "round_prefer_floor": x - below > 0.5 + tie_width,
        "round_prefer_ceil": x - below >= 0.5 - tie_width,
    }
    return np.asarray(below + rounds_up[mode])


def _taps(attributes: Attributes, each: Resized, x: Array) -> tuple[Array, Array]:
    """For each coordinate, a row of positions and a row of their weights."""
    up, down = _scale(attributes, each)
    up, down = (up, down) if attributes["antialias"] and up < down else (1, 1)
    reach = -(-RADIUS[attributes["mode"]] * down // up)
    positions = np.floor(x)[:, None] + np.arange(1 - reach, 1 + reach)
    d, a = np.abs(positions - x[:, None]) * up / down, attributes["cubic_coeff_a"]
    if attributes["mode"] == "linear":
        weights = np.maximum(1 - d, 0)
    else:
        near, far = (d - 1) * ((a + 2) * d * d - d - 1), a * (d - 1) * (d - 2) * (d - 2)
        weights = np.where(d <= 1, near, np.where(d < 2, far, 0))
    if attributes["exclude_outside"]:
        weights = np.where((positions < 0) | (positions >= each.before), 0, weights)
    if attributes["exclude_outside"] or attributes["antialias"]:
        total = weights.sum(1, keepdims=True)
        weights = weights / np.where(total == 0, 1, total)
    return positions, weights


def resample(attributes: Attributes, x: Array, weigh: Any = np.positive) -> tuple[Array, Array]:
    """The result before any rounding, with `weigh` applied to the weights, and where it lies
    outside the operand."""
    outside = np.zeros((1,) * x.ndim, bool)
    for each in resized_axes(attributes, x.shape):
        column = (-1, *[1] * (x.ndim - each.axis - 1))
        if each.after == 0:
            x = np.take(x, np.zeros(0, int), each.axis)
            continue
        at = _coordinates(attributes, each)
        if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
            outside = outside | ((at < 0) | (at > each.before - 1)).reshape(column)
        if attributes["mode"] == "nearest":
            nearest = _nearest(at, attributes["nearest_mode"], TIE_WIDTH[attributes["convention"]])
            x = np.take(x, nearest.astype(np.int64), each.axis, mode="clip")
            continue
        total = np.array(-0.0)
        for positions, weights in zip(*(y.T for y in _taps(attributes, each, at)), strict=True):
            seen = np.take(widen(x), positions.astype(np.int64), each.axis, mode="clip")
            weights = weights.reshape(column)
            total = total + np.where(weights == 0, -0.0, weigh(weights) * seen)
        x = total
    return x, outside


def _resize(op: Concrete, x: Array) -> Array:
    y, outside = resample(op.attributes, x)
    if op.element.is_integer and y.dtype.kind == "f":
        y = np.rint(np.rint(y * TIE_STEPS) / TIE_STEPS)
    fill = convert(np.array(op["extrapolation_value"]), op.element)
    return np.where(outside, fill, convert(y, op.element))


def _repeats(attributes: Attributes, each: Resized) -> int:
    """How often each element is the nearest one, or 0 unless all are equally often."""
    numbers = (each.before, each.after, each.growth, *(n for pair in each.scales for n in pair))
    if not all(isinstance(n, int) for n in numbers):
        (times, down), *others = each.scales
        is_whole = isinstance(times, int) and down == 1 and each.after == times * each.before
        is_exact = rounding_convention(attributes) == "exact" and rounds_down(attributes)
        return times if is_whole and is_exact and not others else 0
    if not 0 < each.before <= each.after <= _LONGEST or each.after % each.before:
        return 0
    width, repeated = TIE_WIDTH[attributes["convention"]], np.arange(each.after)
    nearest = _nearest(_coordinates(attributes, each), attributes["nearest_mode"], width)
    times = int(each.after // each.before)
    return times * np.array_equal(nearest.clip(0, each.before - 1), repeated // times)


def _decompose(b: OpBuilder, op: Op, x: Value) -> Value:
    return by_gathers(b, op, x, partial(_repeats, op.attributes))


def _bound(e: ErrorModel) -> Array:
    """Along each axis the weights round, and so do the products and their sum."""
    (x,), radius = e.inputs, RADIUS.get(e.attributes["mode"], 0)
    steps = 0.0
    for each in resized_axes(e.attributes, x.shape):
        shrinking = max(down / max(up, 1) for up, down in each.scales)
        taps = 2 * math.ceil(radius * (max(shrinking, 1) if e.attributes["antialias"] else 1))
        steps += 2 * e.summing(taps) + 3
    faint = e.tiny / e.unit
    reach, _ = resample(e.attributes, finite_magnitude(x) + faint, np.abs)
    # A cubic can overflow along one axis, where the next has only a small weight for it.
    whole, _ = resample(e.attributes, finite_magnitude(x), np.ones_like)
    return e.unless_overflow(steps * e.unit * (reach + faint), np.maximum(reach, whole))


_FLOATS = list_of(FLOAT, "a list of numbers").optional()
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("align_corners", "asymmetric", "tf_crop_and_resize", "tf_half_pixel_for_nn"),
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_POLICIES = ("stretch", "not_larger", "not_smaller")
_PROMISES = {"nearest": MOVES} | dict.fromkeys(RADIUS, Promise("separable", "lanes", 0))

# fmt: off
OPS = (
    Definition("graph.resize",
               "Resamples to `sizes`, or by `scales`, which are rounded to f32, as ONNX defines "
               "it. A sample whose weight is 0 contributes nothing, even if it is not finite. "
               "Interpolated integers are rounded to nearest even, and saturate. A `convention` "
               'other than "exact" takes the pixels that that library does, and allows `sizes` '
               "beside `scales`.", ("x",), _infer_resize, _resize,
               {"scales": _FLOATS, "sizes": SIZES.optional(), "axes": INTEGERS.optional(),
                "mode": choice("nearest", *RADIUS).optional("nearest"),
                "coordinate_transformation_mode": choice(*_TRANSFORMS).optional("half_pixel"),
                "nearest_mode": choice(*_ROUNDINGS).optional("round_prefer_floor"),
                "antialias": BOOL.optional(False), "exclude_outside": BOOL.optional(False),
                "cubic_coeff_a": FLOAT.optional(-0.75), "roi": _FLOATS,
                "extrapolation_value": FLOAT.optional(0.0),
                "keep_aspect_ratio_policy": choice(*_POLICIES).optional("stretch"),
                "convention": choice(*TIE_WIDTH).optional("exact")}, form="layer",
               promises=by_choice("mode", _PROMISES), bound=_bound,
               probes=[Probe(["M N"], {"scales": [1.5, 0.4]})], decompose=_decompose,
               derivative=THROUGH_PARTS),
)
# fmt: on
