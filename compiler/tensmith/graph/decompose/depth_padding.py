"""Zeros that complete the last run of a product's sum, for an instruction that takes whole runs."""

from __future__ import annotations

from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Value
from tensmith_dialect.views import reshaped, resized


def in_runs(b: Builder, x: Value, axis: int, run: int) -> Value:
    return resized(b, x, axis, sizes.round_up(x.tensor.shape[axis], run))


def channels_in_runs(
    b: Builder, image: Value, filters: Value, groups: int, run: int
) -> list[Value]:
    """A convolution's operands, with the channels of each group padded."""
    channels = filters.tensor.shape[1]
    if channels % run == 0:
        return [image, filters]
    if groups == 1:
        return [in_runs(b, x, 1, run) for x in (image, filters)]
    image = in_runs(b, reshaped(b, image, 1, 2, groups, channels), 2, run)
    return [reshaped(b, image, 1, 3, groups * image.tensor.shape[2]), in_runs(b, filters, 1, run)]
