"""Awkward inputs for probes: many magnitudes, the ends of each range, and special values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensmith_dialect.definition import Definition
from tensmith_dialect.ops.arithmetic import convert
from tensmith_dialect.types import Array, DType


def _special_values(element: DType) -> Array:
    if element.is_complex:
        parts = _special_values(element.part)
        return np.stack(np.meshgrid(parts, parts), -1).view(element.dtype).ravel()
    if not element.is_float:
        low, high = element.limits
        numbers = (0, 1, 2, -1, -2, low, low + 1, high, high - 1, element.bits, element.bits - 1)
        return np.array([n for n in numbers if low <= n <= high], element.dtype)
    bits = np.array([1, 0], f"u{element.bytes}")
    bits[1] = np.array(np.inf, element.dtype).view(bits.dtype) - 1  # the least and the greatest
    plain = convert(np.array([0, 0.5, 1, 1.5, 2.5, 18, 88.7, 104, 1e10, np.inf, np.nan]), element)
    values = np.concatenate([plain, bits.view(element.dtype)])
    return np.concatenate([values, -values])


def _random(
    rng: np.random.Generator, shape: tuple[int, ...], element: DType, spread: float
) -> Array:
    if element.is_complex:
        return _random(rng, (*shape, 2), element.part, spread).view(element.dtype).reshape(shape)
    if element.is_float:
        values = rng.standard_normal(shape) * np.exp(rng.uniform(-spread, spread, shape))
        return convert(values, element)
    low, high = element.limits
    if spread < 1:
        low, high = max(low, -100), min(high, 100)
    return rng.integers(low, high, shape, element.dtype, endpoint=True)


def inputs_for(
    definition: Definition, types: Sequence[tuple[tuple[int, ...], DType]], special: bool, seed: int
) -> Iterator[list[Array]]:
    """Ordinary numbers, numbers of many magnitudes, and with `special` the edge cases too."""
    rng = np.random.default_rng(seed)
    for round in range(3 if special else 2):
        arrays = [_random(rng, shape, element, (0.5, 5.0, 0.5)[round]) for shape, element in types]
        for array, (shape, element) in zip(arrays, types, strict=True) if round == 2 else ():
            # A sum needs most of its terms ordinary to say anything.
            share = 0.7 if definition.pointwise else 1 / max((2, *shape[-1:]))
            odd = rng.random(shape) < share
            array[odd] = rng.choice(_special_values(element), int(odd.sum()))
        if (at := definition.index_operand) is not None:
            shape, element = types[at]
            arrays[at] = rng.integers(max(element.limits[0], -3), 3, shape).astype(element.dtype)
        yield arrays
