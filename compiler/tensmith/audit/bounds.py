"""How far a capsule's result may lie from the reference's, element by element.

These are the usual forward bounds. With unit roundoff u, a sum whose longest chain has d additions
errs by at most d * u * (the sum of the magnitudes). They hold barring overflow on the way, so an
element whose intermediate results can overflow in some order is not judged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensmith.capsules.capsule import Numerics
from tensmith.targets.matrix_instructions import BY_NAME, KEY_BLOCK
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.ops.layers.resize import RADIUS, resample, resized_axes
from tensmith_dialect.ops.layers.rotary import pairing, rotated_width
from tensmith_dialect.ops.layers.stencil import weighted_sums
from tensmith_dialect.ops.layers.winograd import Transforms
from tensmith_dialect.ops.products.contraction import attention_weights
from tensmith_dialect.ops.products.einsum import Equation
from tensmith_dialect.ops.reductions.reduction import reduced_axes
from tensmith_dialect.ops.reductions.scan import scan_along
from tensmith_dialect.types import F32, F64, Array, TensorType

from .quantized_bounds import quantized_product


def _chain(numerics: Numerics, length: int) -> float:
    """The additions on the longest path through a sum of `length` terms."""
    if numerics.order in ("lanes", "prefix"):
        return min(length, min(length, 4096) / 32 + 6 + math.log2(length / 4096 + 1) + 1)
    if numerics.order == "blocks":
        return min(length, 256) + length / 256
    # Tensor cores align the terms to the largest and truncate them, which doubles each error.
    return 2 * length + 2 if numerics.order == "tiles" else length


def limits_of(dtype: np.dtype[Any]) -> tuple[float, float, float]:
    """The unit roundoff, the least positive number and the greatest."""
    finfo: Any = np.finfo
    if dtype.name == "bfloat16":
        from ml_dtypes import finfo
    info = finfo(dtype)
    return float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)


@dataclass(frozen=True)
class ErrorModel:
    """One op on given inputs, with a method for each kind of bound."""

    definition: Definition
    attributes: Mapping[str, Any]
    numerics: Numerics
    inputs: Sequence[Array]  # as float64
    expected: Array
    unit: float
    tiny: float  # the least positive number
    huge: float

    @property
    def is_double(self) -> bool:
        """Whether the reference, which computes in f64, rounds as coarsely as the capsule."""
        return self.unit == 2.0**-53

    def allowance(self) -> Array:
        match self.definition.name.removeprefix("graph."):
            case "matmul" | "conv":
                return self.products()
            case "conv_transpose":
                return np.where(self.has_odd_filter(), np.inf, self.products())
            case "average_pool" | "global_average_pool":
                return self.average()
            case "einsum":
                return self.einsum()
            case "resize":
                return self.resize()
            case "batch_norm":
                return self.batch_norm()
            case "rope":
                return self.rope()
            case "stencil":
                return self.stencil()
            case "quantized_matmul":
                return self.unless_overflow(*quantized_product(self.attributes, *self.inputs))
            case "winograd":
                return self.winograd()
            case "attend":
                return self.attention()
            case "reduce":
                return self.reduction()
            case "scan":
                return self.scan()
            case "softmax" | "log_softmax":
                return self.softmax()
            case "layer_norm" | "rms_norm":
                return self.normalization()
        return self.pointwise()

    def spacing(self, x: Array) -> Array:
        return np.asarray(np.maximum(np.ldexp(self.unit, np.frexp(x)[1]) * (x != 0), self.tiny))

    def unless_overflow(self, allowed: Array, reach: Array) -> Array:
        """`reach` is the largest that finite operands can make an intermediate result."""
        return np.where(reach > self.huge / 2, np.inf, allowed)

    def pointwise(self) -> Array:
        scale, ulps = np.abs(self.expected), np.asarray(self.numerics.ulps, float)
        if self.numerics.relative_to_operand:
            scale = np.maximum(np.maximum(scale, np.abs(self.inputs[0])), 2 * self.unit)
        if self.is_double:
            # In f64 the reference rounds too, and gelu magnifies the rounding of its argument.
            x = np.minimum(np.maximum(-self.inputs[0], 0), 40)
            ulps = ulps + 2 + (x * x + x**3 / 4 if self.definition.name == "graph.gelu" else 0)
        return np.asarray(ulps * self.spacing(scale))

    def on_magnitudes(self, magnitudes: Sequence[Array] = ()) -> Array:
        assert self.definition.reference is not None
        wide = Concrete(self.attributes, [TensorType(self.expected.shape, F64)])
        magnitudes = magnitudes or [*map(_finite_magnitude, self.inputs)]
        return np.asarray(self.definition.reference(wide, *magnitudes))

    def products(self) -> Array:
        (a, b), reach = self.inputs[:2], self.on_magnitudes()
        length = a.shape[-1]
        if self.definition.name != "graph.matmul":
            length = a.shape[1] // self.attributes["group"] * math.prod(b.shape[2:])
        allowed = (self.summing(length) + 2) * self.unit * reach + length * self.tiny
        if self.numerics.instruction.endswith("tf32"):
            allowed = allowed + self.rounded_operands()
        return self.unless_overflow(allowed, reach)

    def rounded_operands(self) -> Array:
        """What rounding both operands to tf32 adds. One may overflow, or become 0 beside an
        infinity, and the results that it enters are not judged."""
        unit, tiny, huge = BY_NAME[self.numerics.instruction].limits
        a, b, *bias = map(_finite_magnitude, self.inputs)

        def product(*operands: Array) -> Array:
            return replace(self, inputs=[*operands, *(0 * x for x in bias)]).on_magnitudes()

        grown = product(*(x * (1 + unit) + tiny * (x > 0) for x in (a, b))) - product(a, b)
        odd_a, odd_b = (1.0 * ((x > huge) | (x < tiny) & (x > 0)) for x in (a, b))
        is_exposed = product(odd_a, 1 + 0 * b) + product(1 + 0 * a, odd_b) > 0
        return np.where(is_exposed, np.inf, grown)

    def einsum(self) -> Array:
        """No step sums more terms than the whole does. Where it takes several, one may overflow or
        underflow before a later factor, and an infinity may meet a sum instead of its terms."""
        equation = Equation.parse(self.attributes["equation"], [x.ndim for x in self.inputs])
        extents: dict[str, int] = {}
        for labels, x in zip(equation.operands, self.inputs, strict=True):
            extents |= {at: n for at, n in zip(labels, x.shape, strict=True) if n != 1}
        length = math.prod(n for label, n in extents.items() if label not in equation.result)
        steps = (2 * len(self.inputs) - 1) * (self.summing(length) + 2)
        reach = self.on_magnitudes([np.maximum(np.abs(x), 1) for x in self.inputs])
        if not length and not all(np.isfinite(x).all() for x in self.inputs):
            reach = np.array(np.inf)
        allowed = steps * (self.unit * self.on_magnitudes() + self.tiny * reach)
        return self.unless_overflow(allowed, np.where(np.isnan(reach), np.inf, reach))

    def resize(self) -> Array:
        """Along each axis the weights round, and so do the products and their sum."""
        (x,), radius = self.inputs, RADIUS[self.attributes["mode"]]
        steps = 0.0
        for each in resized_axes(self.attributes, x.shape):
            shrinking = max(down / max(up, 1) for up, down in each.scales)
            taps = 2 * math.ceil(
                radius * (max(shrinking, 1) if self.attributes["antialias"] else 1)
            )
            steps += 2 * self.summing(taps) + 3
        faint = self.tiny / self.unit
        reach, _ = resample(self.attributes, _finite_magnitude(x) + faint, np.abs)
        # A cubic can overflow along one axis, where the next has only a small weight for it.
        whole, _ = resample(self.attributes, _finite_magnitude(x), np.ones_like)
        return self.unless_overflow(steps * self.unit * (reach + faint), np.maximum(reach, whole))

    def has_odd_filter(self) -> Array:
        """For each output channel of a transposed convolution: whether a weight is not finite."""
        filters, groups = self.inputs[1], self.attributes["group"]
        odd = (~np.isfinite(filters)).any(tuple(range(2, filters.ndim)))
        odd = odd.reshape(groups, len(filters) // groups, filters.shape[1]).any(1)
        return np.asarray(odd).reshape(-1, *[1] * (filters.ndim - 2))

    def average(self) -> Array:
        length = math.prod(self.attributes.get("kernel_shape") or self.inputs[0].shape[2:])
        mean = self.on_magnitudes()
        allowed = (self.summing(length) + 3) * self.unit * mean + self.tiny
        return self.unless_overflow(allowed, mean * length)

    def batch_norm(self) -> Array:
        x, *vectors = self.inputs
        scale, _, mean, variance = (v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors)
        factor = _finite_magnitude(scale / np.sqrt(variance + self.attributes["epsilon"]))
        centred = _finite_magnitude(x - mean)
        error = centred * (self.numerics.ulps * self.unit * factor + self.tiny) + self.tiny
        reach = np.maximum(np.maximum(centred, factor), centred * factor)
        return self.unless_overflow(error + 2 * self.spacing(self.expected), reach)

    def rope(self) -> Array:
        """Each product errs by its own rounding and by the table's, whose f64 sine has 2 ulps."""
        x, reach = _finite_magnitude(self.inputs[0]), np.zeros(self.expected.shape)
        first, second = pairing(self.attributes, rotated_width(self.attributes, x.shape))
        reach[..., first] = reach[..., second] = x[..., first] + x[..., second]
        ulps = self.numerics.ulps * (3 if self.is_double else 1)
        return self.unless_overflow(2 * ulps * self.unit * reach + 2 * self.tiny, reach)

    def stencil(self) -> Array:
        def magnitudes(least: float) -> Array:
            return weighted_sums(
                self.attributes,
                self.inputs,
                lambda w, x: np.maximum(_finite_magnitude(w), least) * _finite_magnitude(x),
            )

        terms = len(self.attributes["weights"] or ()) + self.expected.ndim
        steps = (self.numerics.ulps + terms) * (4 if self.is_double else 2)
        faint = self.tiny * (steps + sum(_finite_magnitude(v).sum(0) for v in self.inputs[1:]))
        return self.unless_overflow(steps * self.unit * magnitudes(0) + faint, magnitudes(1))

    def winograd(self) -> Array:
        """As a sum of products, of the magnitudes that the transforms can reach. Along each of its
        two axes a tile of m has m / 2 roundings on the way in, and m / 2 + 1 on the way out."""
        (x, filters), tile = map(np.abs, self.inputs), self.attributes["tile"]
        reach = Transforms.of(tile).magnitudes().convolve_batch
        steps = self.summing(x.shape[1]) + (2 * tile + 2) * (2 if self.is_double else 1) + 2
        faint = self.tiny / self.unit
        allowed = steps * self.unit * (reach(x + faint, filters) + 64 * (x.shape[1] + 1) * faint)
        # No entry of A^T x A^T is below 1/32. What is not finite may spread over its tile.
        largest = 32 * reach(x, filters + 1)
        return self.unless_overflow(allowed, np.where(np.isnan(largest), np.inf, largest))

    def summing(self, length: int) -> float:
        """In f64 the reference's own sum errs as much again."""
        return _chain(self.numerics, length) + (length if self.is_double else 0)

    def reduction(self) -> Array:
        (x,) = self.inputs
        axes = reduced_axes(self.attributes, x.ndim)

        def over(function: Any, values: Array) -> Array:
            return np.asarray(function(values, axes)).reshape(self.expected.shape)

        return self.accumulation(math.prod(x.shape[axis] for axis in axes), over)

    def scan(self) -> Array:
        """Each result is a reduction of its prefix, by no longer a chain than the whole row's."""
        axis = self.attributes["axis"]

        def over(function: Any, values: Array) -> Array:
            return scan_along(values, axis, {**self.attributes, "kind": function.__name__}, F64)

        return self.accumulation(self.inputs[0].shape[axis], over)

    def accumulation(self, length: int, over: Callable[[Any, Array], Array]) -> Array:
        """`over` applies `np.sum` or `np.prod` to the terms of each result."""
        kind, magnitude = self.attributes["kind"], np.abs(self.expected)
        sizes = _finite_magnitude(self.inputs[0])
        if kind == "prod":
            least = over(np.prod, np.where(sizes == 0, 1, np.minimum(sizes, 1)))
            allowed = np.where(
                least < self.tiny / self.unit, np.inf, 2 * length * self.unit * magnitude
            )
            return self.unless_overflow(allowed, over(np.prod, np.maximum(sizes, 1)))
        steps = (self.summing(length) + 3) * self.unit
        if kind == "l2":
            allowed = steps * magnitude + math.sqrt(length * self.tiny)
            return self.unless_overflow(allowed, over(np.sum, sizes * sizes))
        reach = over(np.sum, sizes)
        return self.unless_overflow(
            steps * reach / (max(length, 1) if kind == "mean" else 1) + self.tiny, reach
        )

    def softmax(self) -> Array:
        """x - max rounds, which changes its exponential by |x - max| * u."""
        (x,), axis = self.inputs, self.attributes["axis"]
        shift = _finite_magnitude(x - np.max(x, axis, keepdims=True, initial=-np.inf))
        is_log = self.definition.name == "graph.log_softmax"
        weights = np.nan_to_num(np.exp(self.expected) if is_log else self.expected)
        steps = shift + (weights * shift).sum(axis, keepdims=True) + self.summing(x.shape[axis])
        steps, magnitude = steps + 4 * self.numerics.ulps + 4, np.abs(self.expected)
        if is_log:
            return self.unless_overflow(
                (steps + (2 * self.numerics.ulps + 2) * magnitude) * self.unit, shift
            )
        return np.asarray(steps * self.unit * magnitude + (self.numerics.ulps + 1) * self.tiny)

    def attention(self) -> Array:
        """Each weight errs as in softmax, once more for each later block that rescales it."""
        scores, values, *mask = self.inputs
        weights = np.nan_to_num(attention_weights(scores, *(each != 0 for each in mask)))
        shift = _finite_magnitude(np.log(weights / weights.max(-1, keepdims=True, initial=0)))
        length, sizes = scores.shape[-1], _finite_magnitude(values)
        steps = shift + (weights * shift).sum(-1, keepdims=True) + 2 * self.summing(length)
        block, faint, huge = 256, self.tiny, self.huge
        if name := self.numerics.instruction:
            # The weights, and tf32's values, are rounded. The exponential flushes subnormals to 0.
            unit, faint, huge = BY_NAME[name].limits
            block, faint, steps = KEY_BLOCK, max(faint, 2.0**-126), 3 * steps + 2 * unit / self.unit
        steps += (4 * self.numerics.ulps + 4) * (length / block + 2)
        allowed = (weights * steps * self.unit + 4 * faint) @ sizes + (length + 2) * self.tiny
        if name.endswith("tf32"):
            allowed = np.where((sizes > huge).any(-2, keepdims=True), np.inf, allowed + faint)
        # Whether a weight underflows to 0 decides between an infinity and NaN.
        odd = np.isinf(values).any(-2, keepdims=True)
        is_faint = (
            (weights < max(self.tiny / self.unit, faint))
            & np.isfinite(scores)
            & (mask[0] != 0 if mask else True)
        ).any(-1, keepdims=True)
        return self.unless_overflow(
            np.where(odd & is_faint, np.inf, allowed), sizes.sum(-2, keepdims=True)
        )

    def normalization(self) -> Array:
        """An error e in the mean moves each result by e / deviation, and the deviation by e."""
        x, *affine = self.inputs
        axes = tuple(range(self.attributes["axis"] % x.ndim, x.ndim))
        length = max(math.prod(x.shape[axes[0] :]), 1)
        steps = (self.summing(length) + 2) * self.unit
        drift = 0.0 * x
        if self.definition.name == "graph.layer_norm":
            drift = steps * np.abs(x).sum(axes, keepdims=True) / length + self.tiny
            x = x - x.sum(axes, keepdims=True) / length
        squares = (x * x).sum(axes, keepdims=True)
        variance = squares / length + self.attributes["epsilon"]
        drift, z = drift / np.sqrt(variance), np.abs(x) / np.sqrt(variance)
        relative = steps + (2 * self.numerics.ulps + 8) * self.unit + self.tiny / variance
        error, scale = 2 * drift * (1 + z) + z * relative, np.abs(affine[0]) if affine else 1
        allowed = (error + self.tiny) * scale + 2 * self.spacing(self.expected)
        reach = _finite_magnitude(self.inputs[0]) ** 2
        return self.unless_overflow(allowed, 4 * reach.sum(axes, keepdims=True))


def narrow_allowance(model: ErrorModel) -> Array:
    """The error of the op in f32. Then it and the reference each round, by half a last place."""
    unit, tiny, huge = limits_of(F32.dtype)
    allowed = replace(model, unit=unit, tiny=tiny, huge=huge).allowance()
    return np.asarray(allowed + model.spacing(np.abs(model.expected) + allowed))


def _finite_magnitude(x: Array) -> Array:
    return np.where(np.isfinite(x), np.abs(x), 0)
