"""Resize and Upsample, with the sizes and the pixels that the model's source gave.

A file holds a scale in f32, where 0.7 lies below 7/10. ONNX Runtime multiplies in f32 and PyTorch
in f64, so both make 7 pixels of 10, but of 90 they make 63 and 62. A model that PyTorch wrote gets
PyTorch's arithmetic, and any other ONNX Runtime's.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.layers.resize_axes import check_scales
from tensmith_dialect.site import normal_axes
from tensmith_dialect.sizes import Size

_WHOLE_BITS = 24  # f32 holds every integer of so many bits
# A size with shortfalls repeats its operand some 30 times, so a chain of them grows exponentially.
# One of more characters than this is decided by a guard instead.
_LONGEST = 5000


def _simplest_between(low: Fraction, high: Fraction) -> Fraction:
    """The one with the least denominator, from the continued fraction that the two ends share."""
    whole = math.ceil(low)
    if whole <= high:
        return Fraction(whole)
    return whole - 1 + 1 / _simplest_between(1 / (high - whole + 1), 1 / (low - whole + 1))


@dataclass(frozen=True)
class _Scale:
    meant: Fraction  # the simplest fraction that rounds to the file's number
    convention: str

    @staticmethod
    def of(number: float, convention: str) -> _Scale:
        stored = np.float32(number)
        neighbours = np.nextafter(stored, np.array([0, np.inf], np.float32))
        low, high = ((Fraction(float(stored)) + Fraction(float(x))) / 2 for x in neighbours)
        return _Scale(_simplest_between(low, high), convention)

    def rounded(self, n: int) -> int:
        real = np.float64 if self.convention == "pytorch" else np.float32
        return int(real(n) * real(float(self.meant)))

    def shortfalls(self) -> Iterator[tuple[int, int]]:
        """For a scale p / q: the ranges of k in which k q elements become fewer than k p.

        The product's error grows with k, and its ulp only at a power of two. So each range ends
        where k p reaches one.
        """
        p, q = self.meant.as_integer_ratio()
        for bits in range(_WHOLE_BITS):
            ks = range(2**bits // p + 1, 2 ** (bits + 1) // p + 1)
            at = bisect.bisect_left(ks, True, key=lambda k: self.rounded(k * q) < k * p)
            if at < len(ks) and ks[at] * q < 2**_WHOLE_BITS:
                yield ks[at], ks[-1]

    def times(self, g: Graph, n: Size) -> Size:
        """Where the product falls short, (n p - 1) // q is its floor, whole or not."""
        if isinstance(n, int):
            return self.rounded(n)
        p, q = self.meant.as_integer_ratio()
        gaps = [sizes.maximum(low * q - n, n - high * q) for low, high in self.shortfalls()]
        gap = functools.reduce(sizes.minimum, [*gaps, 1])  # positive outside the ranges
        if len(str(gap)) <= _LONGEST:
            return (n * p + sizes.maximum(gap, 0) - 1) // q
        return n * p // q - (not g.at_least(sizes.maximum(gap, n - n // q * q), 1, True))


def _by_scales(g: Graph, x: Value, numbers: Sequence[float], **attributes: Any) -> Value:
    axes = normal_axes(attributes.get("axes") or range(x.tensor.rank), x.tensor.rank)
    check_scales(numbers, len(axes))
    scales = [_Scale.of(number, attributes["convention"]) for number in numbers]
    wanted = [each.times(g, x.tensor.shape[axis]) for each, axis in zip(scales, axes, strict=True)]
    return g.resize(x, scales=[float(each.meant) for each in scales], sizes=wanted, **attributes)


@imports("Resize", "Upsample")
def _resize(g: Graph, n: Node, x: Value, *given: Value | None) -> Value:
    convention = "pytorch" if n.producer == "pytorch" else "onnxruntime"
    if n.version < 11:
        scales = g.numbers_in(given[0]) if given and given[0] else n["scales"]
        return _before_opset_11(g, x, scales, n["mode"].removeprefix("bi"), convention)
    # An empty tensor stands for an input that is left out.
    roi, factors, wanted = (
        v if v and v.tensor.count != 0 else None for v in (*given, *[None] * (3 - len(given)))
    )
    if (factors is None) == (wanted is None):
        raise CompileError("it needs either scales or sizes")
    crops = n["coordinate_transformation_mode"] == "tf_crop_and_resize"
    attributes = {
        **n.attributes,
        "antialias": n["antialias"] if n["mode"] != "nearest" else None,
        "roi": g.numbers_in(roi) if roi and crops else None,
        "convention": convention,
    }
    if factors:
        return _by_scales(g, x, g.numbers_in(factors), **attributes)
    assert wanted is not None
    return g.resize(x, sizes=g.shape_in(wanted), **attributes)


def _before_opset_11(
    g: Graph, x: Value, scales: Sequence[float], mode: str, convention: str
) -> Value:
    """These versions leave the rounding open. ONNX Runtime rounds up where an axis shrinks."""
    fixed = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "convention": convention}
    if mode == "nearest" and convention == "onnxruntime" and min(scales) < 1:
        x = _by_scales(g, x, [min(scale, 1.0) for scale in scales], nearest_mode="ceil", **fixed)
        scales = [max(scale, 1.0) for scale in scales]
    return _by_scales(g, x, scales, nearest_mode="floor", **fixed)
