"""Writes any Fourier transform in terms of those that fit one kernel, and ordinary ops.

A long one is transforms of the columns and of the rows of a matrix. One with a large prime factor
is a convolution, by Bluestein's method. Fusion puts the ops between them into their reads and
writes.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.routines.fourier_factors import (
    Transform,
    chirp_and_filter,
    fits_one_kernel,
    halves,
    is_smooth,
    length_of,
    operand_length,
    roots,
)
from tensmith_dialect.types import I64, Array, TensorType
from tensmith_dialect.views import moved, reshaped, resized

# A longer transform's twiddles are products of two small tables, in runs of at least a few vectors.
_MAX_TWIDDLES = 2**16
_TWIDDLE_RUN = 64
# The longest lengths with and without small factors whose tables take at most a few GiB to make.
_MAX_SMOOTH, _MAX_ROUGH = 2**31, 2**24


def in_kernels(b: Builder, op: Op, given: Value) -> Value | None:
    length, shape = length_of(op), given.tensor.shape
    axis = op["axis"] % len(shape)
    x = resized(b, given, axis, operand_length(op.name, length))
    transform = Transform.of(op) if isinstance(length, int) else None
    if transform is None or fits_one_kernel(transform.points, transform.part):
        return None if x is given else b.create(op.name, [x], op.meaning).result
    if transform.length > (most := _MAX_SMOOTH if is_smooth(transform.length) else _MAX_ROUGH):
        raise CompileError(
            f"{op.name}: the tables for a length of {length} are too large. A fixed length with "
            f"such factors can be at most {most}, and a symbolic one has no limit",
            op.location,
        )
    y = _transformed(b, reshaped(b, x, 0, axis, sizes.product(shape[:axis])), transform)
    return reshaped(b, y, 0, y.tensor.rank, *op.result.tensor.shape)


# From here on, transforms run along axis 1.


def _transformed(b: Builder, x: Value, transform: Transform) -> Value:
    if fits_one_kernel(transform.points, transform.part):
        assert transform.scale == 1
        direction = {"inverse": transform.inverse} if transform.kind == "fft" else {}
        unscaled = "forward" if transform.inverse else "backward"
        return b.graph(transform.kind, x, axis=1, n=transform.length, norm=unscaled, **direction)
    after = x.tensor.shape[2:]
    x = reshaped(b, x, 2, x.tensor.rank, sizes.product(after))
    expand = _BY_KIND[transform.kind] if is_smooth(transform.length) else _by_convolution
    y = expand(b, x, transform)
    return reshaped(b, y, 1, y.tensor.rank, sizes.product(y.tensor.shape[1:-1]), *after)


def _step(b: Builder, x: Value, transform: Transform, kind: str, length: int) -> Value:
    return _transformed(b, x, replace(transform, kind=kind, length=length, scale=1))


def _times(b: Builder, x: Value, table: Array) -> Value:
    """The table's axes are those before the last."""
    literal = Dense.of(table[..., None].astype(x.tensor.element.dtype))
    return b.graph("mul", x, b.graph("constant", value=literal))


def _in_runs(b: Builder, x: Value, transform: Transform) -> Value:
    """A matrix with its columns in runs, as `_twiddled` takes it."""
    width = halves(transform.length)[1]
    least = max(_TWIDDLE_RUN, math.isqrt(width)) if transform.length > _MAX_TWIDDLES else width
    run = next((run for run in range(least, width) if width % run == 0), width)
    return reshaped(b, x, 2, 3, width // run, run)


def _twiddled(b: Builder, y: Value, transform: Transform) -> Value:
    """Row k and column c times w^(k * c), and the transform's scale."""
    k, runs, run = (np.arange(sizes.evaluate(size, {})) for size in y.tensor.shape[1:4])
    k, n = k[:, None, None], transform.length
    y = _times(b, y, roots(k * run, n, transform.inverse) * transform.scale)
    if len(runs) > 1:
        y = _times(b, y, roots(k * runs[:, None] * len(run), n, transform.inverse))
    return y


def _in_four_steps(b: Builder, x: Value, transform: Transform) -> Value:
    """With x as a matrix, X[k + height * q] is the transform along row k of the twiddled transforms
    of the columns. The result has the axes q and k, and for a real x only half of the k."""
    height, width = halves(transform.length)
    y = _in_runs(b, reshaped(b, x, 1, 2, height, width), transform)
    y = _twiddled(b, _step(b, y, transform, transform.kind, height), transform)
    return _step(b, moved(b, reshaped(b, y, 2, 4, width), 2, 1), transform, "fft", width)


def _from_real(b: Builder, x: Value, transform: Transform) -> Value:
    """The other k follow from X[n - j] = X*[j]."""
    y, (height, _) = _in_four_steps(b, x, transform), halves(transform.length)
    backwards = {"starts": [-1, (height - 1) // 2], "ends": [I64.limits[0], 0], "steps": [-1, -1]}
    others = b.graph("conj", b.graph("slice", y, axes=[1, 2], **backwards))
    whole = reshaped(b, b.graph("concat", y, others, axis=2), 1, 3, transform.length)
    return resized(b, whole, 1, transform.length // 2 + 1)


def _to_real(b: Builder, x: Value, transform: Transform) -> Value:
    """The steps of `_from_real` in reverse."""
    height, width = halves(transform.length)
    y = reshaped(b, _whole_spectrum(b, x, transform.length), 1, 2, width, height)
    y = _step(b, resized(b, y, 2, height // 2 + 1), transform, "fft", width)
    y = _in_runs(b, b.graph("materialize", moved(b, y, 2, 1)), transform)
    return _step(b, _twiddled(b, y, transform), transform, "irfft", height)


_BY_KIND = {"fft": _in_four_steps, "rfft": _from_real, "irfft": _to_real}


def _whole_spectrum(b: Builder, x: Value, n: int) -> Value:
    """Of a real signal. Elements 0 and n / 2 are their own mirror images, and so are real."""
    mirrored = b.graph("slice", x, axes=[1], starts=[(n - 1) // 2], ends=[0], steps=[-1])
    x = b.graph("concat", x, b.graph("conj", mirrored), axis=1)
    twice = b.graph("mul", b.graph("iota", type=TensorType((n, 1), I64)), 2)
    is_real = b.graph("or", *(b.graph("compare", twice, at, kind="eq") for at in (0, n)))
    return b.graph("complex", b.graph("real", x), b.graph("select", is_real, 0, b.graph("imag", x)))


def _by_convolution(b: Builder, x: Value, transform: Transform) -> Value:
    n, kind = transform.length, transform.kind
    chirp, filter = chirp_and_filter(n, transform.inverse)
    if kind != "fft":
        is_signal = kind == "rfft"
        x = b.graph("complex", x, 0) if is_signal else _whole_spectrum(b, x, n)
    forward = Transform("fft", 1, len(filter), False, transform.scale, transform.part)
    y = _in_four_steps(b, resized(b, _times(b, x, chirp), 1, len(filter)), forward)
    y = reshaped(b, _times(b, y, filter.reshape(halves(len(filter))[::-1])), 1, 3, len(filter))
    y = _transformed(b, y, replace(forward, inverse=True, scale=1))
    kept = n // 2 + 1 if kind == "rfft" else n
    y = _times(b, resized(b, y, 1, kept), chirp[:kept])
    return b.graph("real", y) if kind == "irfft" else y
