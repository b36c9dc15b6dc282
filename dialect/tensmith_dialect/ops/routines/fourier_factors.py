"""What fixes the bits of a Fourier transform: the factors of its length, and its roots of unity.

Both depend on the length and the element type alone, never on the target or the batch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes, Op
from tensmith_dialect.site import normal_axis
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import Array, DType

# A butterfly for a prime p has about p * p instructions.
_MAX_PRIME = 31
# The parts of this many points fill the largest vector file.
_MAX_RADIX = 16
# One kernel holds a whole row in a GPU block's shared memory, or in a core's first-level cache.
_MAX_ROW_BYTES = 32 * 1024
_HALF_PI = Fraction("1.5707963267948966192313216916397514420986")


def signal_length(name: str, attributes: Attributes, shape: Shape) -> Size:
    """The n of a transform whose operand has this shape."""
    given = shape[normal_axis(attributes["axis"], len(shape))]
    default = 2 * given - 2 if name == "graph.irfft" else given
    return default if attributes["n"] is None else attributes["n"]


def operand_length(name: str, length: Size) -> Size:
    """How many elements of its operand a transform of this length takes."""
    return length // 2 + 1 if name == "graph.irfft" else length


def is_inverse(name: str, attributes: Attributes) -> bool:
    return name == "graph.irfft" or bool(attributes.get("inverse"))


def scale_power(name: str, attributes: Attributes) -> float:
    """The sums are divided by n to this power."""
    if attributes["norm"] == "ortho":
        return 0.5
    return int((attributes["norm"] == "backward") == is_inverse(name, attributes))


def scale_of(name: str, attributes: Attributes, length: int) -> float:
    power = scale_power(name, attributes)
    return 1 / (math.sqrt(length) if power == 0.5 else length if power else 1)


def is_smooth(n: int) -> bool:
    """Whether every prime factor has a butterfly."""
    for factor in range(2, _MAX_PRIME + 1):
        while n % factor == 0:
            n //= factor
    return n == 1


def halves(n: int) -> tuple[int, int]:
    """The two factors that are closest to each other, the smaller first."""
    small = next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)
    return small, n // small


@lru_cache(maxsize=256)
def radices(n: int) -> tuple[int, ...]:
    """Split evenly, so that vectors are full in the first stages and in the last."""
    small, large = halves(n)
    if n <= _MAX_RADIX or small == 1:
        return (n,) if n > 1 else ()
    return (*radices(small), *radices(large))


def padded_length(n: int) -> int:
    """n if it is smooth, and else the length of Bluestein's convolution: a power of two times a
    small odd number."""
    if is_smooth(n):
        return n
    return min(odd << (-(-(2 * n - 1) // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9))


def fits_one_kernel(points: int, part: DType) -> bool:
    return 2 * part.bytes * padded_length(points) <= _MAX_ROW_BYTES


def cosine_and_sine(angle: Any, highest: int = 18) -> tuple[Any, Any]:
    """By Taylor's series, of an array or of generated code's f64, up to an eighth of a turn."""
    square, cosine, sine = angle * angle, 0.0, 0.0
    for degree in range(highest, 0, -2):
        sign = (-1) ** (degree // 2)
        cosine = (cosine + sign / math.factorial(degree)) * square
        sine = (sine + sign / math.factorial(degree + 1)) * square
    return 1 + cosine, angle + angle * sine


def roots(powers: npt.ArrayLike, n: int, inverse: bool = False) -> Array:
    """exp(-2 pi i * powers / n) in f64, or the conjugate.

    Integers find the nearest quarter turn. The rest takes only additions and multiplications, so
    the bits do not depend on the libm of the machine that compiles.
    """
    powers = np.asarray(powers, np.int64) * (1 if inverse else -1) % n
    quarters = (8 * powers + n) // (2 * n)
    rest, step = 4 * powers - quarters * n, _HALF_PI / n
    head = float(np.float32(float(step)))  # short enough for an exact product
    cosine, sine = cosine_and_sine(rest * head + rest * float(step - Fraction(head)))
    result = np.empty(powers.shape, np.complex128)
    result.real = np.choose(quarters % 4, [cosine, -sine, -cosine, sine])
    result.imag = np.choose(quarters % 4, [sine, cosine, -sine, -cosine])
    return result


def folding_factors(length: int, inverse: bool) -> Array:
    """The t for which a real signal's spectrum follows from the transform Z of its pairs:

    2 X[k] = (Z[k] + Z*[h - k]) + t[k] (Z[k] - Z*[h - k]), with h = length / 2.

    With X and Z exchanged and t conjugated, it gives 2 Z.
    """
    return roots(4 * np.arange(length // 2 + 1) + length, 4 * length, inverse)


def chirp_and_filter(n: int, inverse: bool) -> tuple[Array, Array]:
    """As 2 j k = j^2 + k^2 - (k - j)^2, the transform of x is chirp * (chirp * x convolved with the
    conjugate chirp). The filter is that one's spectrum, over `padded_length(n)`."""
    chirp, padded = roots(np.arange(n) ** 2, 2 * n, inverse), padded_length(n)
    taps = np.concatenate([chirp, np.zeros(padded - 2 * n + 1), chirp[:0:-1]])
    real, imag = taps.real[None] / padded, taps.imag[None] / -padded
    # Stockham's stages, on the parts: NumPy's complex product differs between machines.
    turns = roots(np.arange(padded), padded)
    while (done := len(real)) < padded:
        radix = next(r for r in (3, 5, 7, 2) if padded // done % r == 0)
        a, b = (x.reshape(done, radix, -1) for x in (real, imag))
        real, imag = a[:, 0], b[:, 0]
        for p in range(1, radix):
            w = turns[p * a.shape[2] * np.arange(radix * done) % padded].reshape(radix, done, 1)
            real = real + (a[:, p] * w.real - b[:, p] * w.imag)
            imag = imag + (a[:, p] * w.imag + b[:, p] * w.real)
        real, imag = (x.reshape(radix * done, -1) for x in (real, imag))
    return chirp, np.hstack([real, imag]).view(np.complex128).ravel()


def length_of(op: Op) -> Size:
    return signal_length(op.name, op.attributes, op.operands[0].tensor.shape)


@dataclass(frozen=True)
class Transform:
    """A `graph.fft`, `graph.rfft` or `graph.irfft` of a fixed length."""

    kind: str
    axis: int
    length: int
    inverse: bool
    scale: float
    part: DType

    @staticmethod
    def of(op: Op) -> Transform:
        x, length = op.operands[0].tensor, sizes.evaluate(length_of(op), {})
        kind, inverse = op.name.removeprefix("graph."), is_inverse(op.name, op.attributes)
        scale = scale_of(op.name, op.attributes, length)
        return Transform(kind, op["axis"] % x.rank, length, inverse, scale, x.element.part)

    @property
    def is_paired(self) -> bool:
        """Whether a real signal is taken as complex numbers, two samples to each."""
        return self.kind != "fft" and self.length % 2 == 0

    @property
    def points(self) -> int:
        """The length of the complex transform at its heart."""
        return self.length // 2 if self.is_paired else self.length


def transform_family(op: Op) -> str:
    """Which recipe a transform in a kernel needs."""
    fixed = Transform.of(op) if isinstance(length_of(op), int) else None
    is_whole = op.operands[0].tensor.shape[op["axis"]] == operand_length(op.name, length_of(op))
    if not is_whole or (fixed and not fits_one_kernel(fixed.points, fixed.part)):
        raise CompileError(f"this {op.name} needs expand-transforms before fuse", op.location)
    return "fft" if fixed else "planned_fft"


def transform_operations(op: Op) -> Size:
    """The customary count, 5 n log2(n), and half of that for a real signal."""
    length, shape = length_of(op), list(op.result.tensor.shape)
    doubled = 10 if op.name == "graph.fft" else 5
    if isinstance(length, int):
        shape[op["axis"]] = length * math.ceil(math.log2(max(length, 1)) * doubled / 2)
    else:
        shape[op["axis"]] = length * (sizes.rough_log2(length) * doubled // 2)
    return sizes.product(shape)
