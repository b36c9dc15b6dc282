"""Which axes a `graph.resize` changes, and by what scales."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.site import normal_axes
from tensmith_dialect.sizes import Size

# How far from a sample its filter reaches.
RADIUS = {"linear": 1, "cubic": 2}
# An interpolated integer is rounded to this many steps first, so that a tie stays a tie in
# whatever order the taps are summed.
TIE_STEPS = 4096.0
# By convention: a coordinate that is so near to a half counts as one.
TIE_WIDTH = {"exact": 0.0, "pytorch": 0.0, "onnxruntime": 1e-6}
# Within these, a scale's numerator and denominator times a size fit an i64.
_SCALES = (2.0**-16, 2.0**24)
_SMALL_IMAGE = 128  # PyTorch has another kernel up to this sum of a result's height and width


@dataclass(frozen=True)
class Resized:
    """One axis, whose `before` elements become `after`.

    The scale is a fraction, so that a coordinate that is whole, or a half, comes out so. Under an
    aspect policy it is the least or the greatest of several.
    """

    axis: int
    before: Any
    after: Any
    scales: Sequence[tuple[Any, Any]]
    window: tuple[float, float]  # the part of the axis that is sampled, under tf_crop_and_resize
    step: float | None  # the reciprocal of a given scale, before that is rounded
    growth: Any = 1  # where this size is 0, the axis is copied, whatever its scale

    @property
    def is_unchanged(self) -> bool:
        is_whole = all(up == down for up, down in self.scales) and self.window == (0, 1)
        return bool(self.growth == 0 or (is_whole and self.before == self.after))


def check_scales(factors: Sequence[float], count: int) -> None:
    if len(factors) != count:
        raise CompileError(f"it needs {count} 'scales'")
    if not all(_SCALES[0] <= factor <= _SCALES[1] for factor in factors):
        raise CompileError("a scale must lie between 2^-16 and 2^24")


def resized_axes(attributes: Attributes, shape: Sequence[Size]) -> list[Resized]:
    """Those that change, in the order of the work. The last axis is the costly one, so it goes
    first, while the tensor is small, or last if antialiasing says that the tensor shrinks."""
    axes = normal_axes(attributes["axes"] or range(len(shape)), len(shape))
    factors, wanted, count = attributes["scales"], attributes["sizes"], len(axes)
    lengths = [len(each) for each in (factors, wanted) if each is not None]
    if {*lengths} != {count} or (len(lengths) == 2 and attributes["convention"] == "exact"):
        raise CompileError(f"it needs either {count} 'scales' or {count} 'sizes'")
    roi = (0.0,) * count + (1.0,) * count
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        roi = attributes["roi"] or roi
    if len(roi) != 2 * count or not all(abs(end) <= _SCALES[1] for end in roi):
        raise CompileError(f"'roi' needs {2 * count} finite numbers: the starts, then the ends")
    if factors:
        check_scales(factors, count)
    policy, found = attributes["keep_aspect_ratio_policy"], []
    ratios = [(size, shape[axis]) for size, axis in zip(wanted or (), axes, strict=False)]
    for at, axis in enumerate(axes):
        n = shape[axis]
        scales: Sequence[tuple[Any, Any]]
        if factors:
            scales = [float(np.float32(factors[at])).as_integer_ratio()]
            after = wanted[at] if wanted else n * scales[0][0] // scales[0][1]
        elif policy == "stretch":
            scales, after = [ratios[at]], wanted[at]
        else:
            rounded = (
                up if down == n else sizes.floordiv(2 * up * n + down, 2 * down)
                for up, down in ratios
            )
            extreme = sizes.minimum if policy == "not_larger" else sizes.maximum
            scales, after = ratios, Ranges().simplify(functools.reduce(extreme, rounded))
        step = 1 / factors[at] if factors else None
        found.append(Resized(axis, n, after, scales, (roi[at], roi[count + at]), step))
    changed = (x for x in _with_growth(attributes, found, shape) if not x.is_unchanged)
    return sorted(changed, key=lambda x: x.axis, reverse=not attributes["antialias"])


def _with_growth(
    attributes: Attributes, axes: list[Resized], shape: Sequence[Size]
) -> list[Resized]:
    """A scale just above 1 adds no element. ONNX Runtime then copies the tensor, if no axis changes
    its size, and PyTorch that axis, in its linear filter and its `nearest` for small images."""
    convention, crops = attributes["convention"], any(each.window != (0, 1) for each in axes)
    if not attributes["scales"] or crops or convention == "exact":
        return axes
    growths = [sizes.maximum(x.after - x.before, x.before - x.after) for x in axes]
    if convention == "onnxruntime":
        growths = [sum(growths)] * len(axes)
    elif attributes["mode"] == "nearest":
        if len(shape) != 4 or attributes["coordinate_transformation_mode"] != "asymmetric":
            return axes
        after = dict(enumerate(shape)) | {each.axis: each.after for each in axes}
        growths = [sizes.maximum(x, after[2] + after[3] - _SMALL_IMAGE) for x in growths]
    elif attributes["mode"] == "cubic" or attributes["antialias"]:
        return axes
    return [replace(each, growth=growth) for each, growth in zip(axes, growths, strict=True)]


def rounding_convention(attributes: Attributes) -> str:
    """Only the choice of a nearest element turns on a coordinate's last bit. An image that is
    doubled repeats its pixels however large it is, as in ONNX Runtime."""
    doubles = tuple(attributes["scales"] or ()) == (1, 1, 2, 2) and not attributes["axes"]
    is_exact = attributes["mode"] != "nearest" or (doubles and rounds_down(attributes))
    return "exact" if is_exact else str(attributes["convention"])


def rounds_down(attributes: Attributes) -> bool:
    """Whether element y of the result is element floor(y / scale)."""
    how = attributes["coordinate_transformation_mode"], attributes["nearest_mode"]
    return how == ("asymmetric", "floor")
