"""`graph.resize` as gathers, one axis at a time.

An axis's positions and weights are small tables, worked out in f64. They are stored, so that no
kernel works them out again for each row, and with fixed sizes they are made only once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import F32, F64, I64, TensorType
from tensmith_dialect.views import OpBuilder, cast, iota, reshaped, resized, shown_below, with_shape

from .resize_axes import RADIUS, TIE_STEPS, TIE_WIDTH, Resized, resized_axes, rounding_convention


def by_gathers(b: OpBuilder, op: Op, x: Value, repeats: Callable[[Resized], int]) -> Value:
    """`repeats` says how often every element of an axis is the nearest one, or else 0."""
    result = op.result.tensor
    axes = [_Axis(b, op, each) for each in resized_axes(op.attributes, x.tensor.shape)]
    if op["mode"] == "nearest":
        for axis in axes:
            at, each = axis.resized.axis, axis.resized
            if (times := repeats(each)) and x.tensor.rank < MAX_RANK:
                x = reshaped(b, x, at, at + 1, each.before, 1)
                shape = (*x.tensor.shape[: at + 1], times)
                x = b.graph("broadcast", x, shape=(*shape, *x.tensor.shape[at + 2 :]))
                x = reshaped(b, x, at, at + 2, each.after)
            else:
                x = b.graph("gather", x, axis.stored(axis.nearest()), axis=at)
    elif axes:
        x = x if result.element.is_float else cast(b, x, F64)
        x = _interpolated(x, axes)
        if not result.element.is_float:
            x = b.graph("mul", b.graph("round", b.graph("mul", x, TIE_STEPS)), 1 / TIE_STEPS)
            x = cast(b, b.graph("round", x), result.element)
    if op["coordinate_transformation_mode"] == "tf_crop_and_resize":
        fill = cast(b, b.scalar(op["extrapolation_value"], F64), result.element)
        for axis in axes:
            outside = b.graph("materialize", axis.is_outside(axis.coordinates))
            x = b.graph("select", axis.spread(outside), fill, x)
    return x


def _interpolated(x: Value, axes: Sequence[_Axis]) -> Value:
    """Along each axis in turn. What one gives is stored, since every tap of the next reads it.
    The first leaves out the lines that the later ones' taps skip."""
    first, *later = axes
    needed = [axis.needed_lines() for axis in later]

    def only_needed(picked: Value) -> Value:
        for axis, (lines, _) in zip(later, needed, strict=True):
            if lines is not None:
                picked = first.b.graph("gather", picked, lines, axis=axis.resized.axis)
        return picked

    x = first.interpolated(x, first.tables[0], only_needed)
    for axis, (_, positions) in zip(later, needed, strict=True):
        x = axis.interpolated(axis.b.graph("materialize", x), positions)
    return x


@dataclass(frozen=True)
class _Axis:
    b: OpBuilder
    op: Op
    resized: Resized

    def apply(self, x: Value, *steps: tuple[str, Value | float]) -> Value:
        """A chain of binary ops, with the running value on the left."""
        for name, operand in steps:
            x = self.b.graph(name, x, operand)
        return x

    def number(self, size: Size) -> Value:
        return cast(self.b, self.b.graph("size", of=size), F64)

    def compare(self, x: Value, kind: str, y: Value | float) -> Value:
        return self.b.graph("compare", x, y, kind=kind)

    def spread(self, table: Value) -> Value:
        """A table whose last axis is the resized one, as it broadcasts over the axes after that."""
        after = self.op.result.tensor.rank - self.resized.axis - 1
        return with_shape(self.b, table, (*table.tensor.shape, *[1] * after))

    @property
    def takes_least_scale(self) -> bool:
        return bool(self.op["keep_aspect_ratio_policy"] == "not_larger")

    @cached_property
    def scale(self) -> tuple[Value, Value]:
        """Its numerator and its denominator."""
        b, ((up, down), *others) = self.b, [[*map(self.number, x)] for x in self.resized.scales]
        for other_up, other_down in others:
            crossed = b.graph("mul", other_up, down), b.graph("mul", up, other_down)
            wins = self.compare(crossed[0], "lt" if self.takes_least_scale else "gt", crossed[1])
            up = b.graph("select", wins, other_up, up)
            down = b.graph("select", wins, other_down, down)
        return up, down

    @property
    def convention(self) -> str:
        return rounding_convention(self.op.attributes)

    def rounded(self, x: Value, *steps: tuple[str, Value | float]) -> Value:
        """Like `apply`, in the precision that the convention computes in."""
        for step in steps:
            x = self.apply(x, step)
            x = x if self.convention == "exact" else cast(self.b, cast(self.b, x, F32), F64)
        return x

    def shrunk(self, y: Value) -> Value:
        """Divided by the scale."""
        (up, down), step = self.scale, self.resized.step
        match self.convention:
            case "onnxruntime":
                return self.rounded(y, ("div", self.rounded(up, ("div", down))))
            case "pytorch":
                factor = float(np.float32(step)) if step else self.rounded(down, ("div", up))
                return self.rounded(y, ("mul", factor))
        return self.apply(y, ("mul", down), ("div", up))

    @cached_property
    def coordinates(self) -> Value:
        """Where on the operand's axis each element of the result lies."""
        y = self.b.graph("iota", type=TensorType((self.resized.after,), F64))
        if isinstance(growth := self.resized.growth, int):
            return self.transformed(y)
        is_copied = self.compare(self.number(growth), "eq", 0)
        return self.b.graph("select", is_copied, y, self.transformed(y))

    def transformed(self, y: Value) -> Value:
        b, n, m, (up, down) = self.b, self.resized.before, self.resized.after, self.scale
        last, gaps = self.number(n - 1), self.number(sizes.maximum(m - 1, 1))
        is_single = self.compare(self.number(m), "eq", 1)
        match mode := self.op["coordinate_transformation_mode"]:
            case "asymmetric":
                return self.shrunk(y)
            case "tf_half_pixel_for_nn":
                return self.shrunk(b.graph("add", y, 0.5))
            case "align_corners":
                return self.apply(y, ("mul", last), ("div", gaps))
            case "half_pixel_symmetric" if self.convention != "exact":
                scale, length = self.rounded(up, ("div", down)), self.number(n)
                share = self.rounded(self.number(m), ("div", self.rounded(scale, ("mul", length))))
                offset = self.rounded(share, ("mul", -1), ("add", 1), ("mul", length), ("mul", 0.5))
                x = self.apply(y, ("add", 0.5), ("div", scale), ("add", offset))
                return self.rounded(x, ("sub", 0.5))
            case "half_pixel_symmetric":
                middle, centre = (b.graph("mul", x, 0.5) for x in (self.number(m - 1), last))
                return self.apply(y, ("sub", middle), ("mul", down), ("div", up), ("add", centre))
            case "tf_crop_and_resize":
                start, end = self.resized.window
                y, first = b.graph("select", is_single, 0.5, y), self.rounded(last, ("mul", start))
                width = self.rounded(b.scalar(end, F64), ("sub", start))
                return self.rounded(y, ("mul", width), ("mul", last), ("div", gaps), ("add", first))
        x = b.graph("sub", self.shrunk(b.graph("add", y, 0.5)), 0.5)
        return b.graph("select", is_single, 0, x) if mode == "pytorch_half_pixel" else x

    def is_outside(self, x: Value) -> Value:
        beyond = self.compare(x, "gt", self.number(self.resized.before - 1))
        return self.b.graph("or", self.compare(x, "lt", 0), beyond)

    def stored(self, positions: Value, count: Size | None = None) -> Value:
        """As indices. One that is outside the axis takes the element at its edge."""
        b, n = self.b, self.resized.before if count is None else count
        return b.graph("materialize", shown_below(b, cast(b, positions, I64), n))

    def nearest(self) -> Value:
        b, x, mode = self.b, self.coordinates, self.op["nearest_mode"]
        if mode in ("floor", "ceil"):
            return b.graph(mode, x)
        below, width = b.graph("floor", x), TIE_WIDTH[self.convention]
        kind, half = ("gt", 0.5 + width) if mode == "round_prefer_floor" else ("ge", 0.5 - width)
        rounds_up = self.compare(b.graph("sub", x, below), kind, half)
        return b.graph("add", below, cast(b, rounds_up, F64))

    def reach(self) -> Size:
        """The taps on each side. Against aliasing, the filter widens as the axis shrinks."""
        radius = RADIUS[self.op["mode"]]
        if not self.op["antialias"]:
            return radius
        widest = sizes.maximum if self.takes_least_scale else sizes.minimum
        each = (sizes.ceildiv(radius * down, up) for up, down in self.resized.scales)
        return Ranges().simplify(sizes.maximum(functools.reduce(widest, each), radius))

    def filter(self, d: Value) -> Value:
        """The weight at a distance. The cubic is in factors, so that it is exactly 0 at 1 and 2."""
        b, a = self.b, self.op["cubic_coeff_a"]
        if self.op["mode"] == "linear":
            return b.graph("max", b.graph("sub", 1, d), 0)
        one, two = b.graph("sub", d, 1), b.graph("sub", d, 2)
        near = self.apply(d, ("mul", a + 2), ("mul", d), ("sub", d), ("sub", 1), ("mul", one))
        far = self.apply(one, ("mul", a), ("mul", two), ("mul", two))
        far = b.graph("select", self.compare(d, "lt", 2), far, 0)
        return b.graph("select", self.compare(d, "le", 1), near, far)

    def taps(self) -> tuple[Value, Value]:
        """Their positions and their weights, each with a row for every tap."""
        b, op, x, reach = self.b, self.op, self.coordinates, self.reach()
        taps = b.graph("iota", type=TensorType((2 * reach, 1), F64))
        positions = self.apply(taps, ("sub", self.number(reach - 1)), ("add", b.graph("floor", x)))
        distance = b.graph("abs", b.graph("sub", positions, x))
        if op["antialias"]:
            up, down = self.scale
            narrowed = self.apply(distance, ("mul", up), ("div", down))
            distance = b.graph("select", self.compare(up, "lt", down), narrowed, distance)
        weights = self.filter(distance)
        if op["exclude_outside"]:
            weights = b.graph("select", self.is_outside(positions), 0, weights)
        if op["exclude_outside"] or op["antialias"]:
            total = b.graph("reduce", weights, kind="sum", axes=[0])
            total = b.graph("select", self.compare(total, "eq", 0), 1, total)
            weights = b.graph("div", weights, total)
        return positions, weights

    @cached_property
    def tables(self) -> tuple[Value, Value]:
        (positions, weights), element = self.taps(), self.op.result.tensor.element
        weights = cast(self.b, weights, element if element.is_float else F64)
        return self.stored(positions), self.b.graph("materialize", weights)

    def needed_lines(self) -> tuple[Value | None, Value]:
        """A line for each tap, if those are fewer than the operand has, and the taps' positions
        among them. If only the call gives the sizes, it decides."""
        b, n, (positions, _) = self.b, self.resized.before, self.tables
        taps = positions.tensor.count
        if self.op["antialias"] or sizes.limit(taps) > sizes.limit(n):
            return None, positions
        kept, flat = Ranges().simplify(sizes.minimum(taps, n)), with_shape(b, positions, (taps,))
        skips = self.compare(self.number(taps), "le", self.number(n))
        lines = b.graph("select", skips, resized(b, flat, 0, kept), iota(b, (kept,), 0))
        places = b.graph("select", skips, iota(b, (taps,), 0), flat)
        return self.stored(lines), self.stored(with_shape(b, places, positions.tensor.shape), kept)

    def interpolated(
        self, x: Value, positions: Value, then: Callable[[Value], Value] = lambda x: x
    ) -> Value:
        """`then` works along other axes, on what each tap has picked."""
        b, axis, m, (_, weights) = self.b, self.resized.axis, self.resized.after, self.tables

        def term(positions: Value, weights: Value) -> Value:
            weights = self.spread(weights)
            product = b.graph("mul", then(b.graph("gather", x, positions, axis=axis)), weights)
            return b.graph("select", self.compare(weights, "eq", 0), -0.0, product)

        def row(table: Value, tap: int) -> Value:
            return with_shape(b, b.graph("slice", table, starts=[tap], ends=[tap + 1]), (m,))

        if self.op["antialias"]:
            terms = term(positions, weights)
            return b.graph("reduce", terms, kind="sum", axes=[axis], keepdims=False)
        taps = range(2 * RADIUS[self.op["mode"]])
        first, *rest = (term(row(positions, tap), row(weights, tap)) for tap in taps)
        return self.apply(first, *(("add", each) for each in rest))
