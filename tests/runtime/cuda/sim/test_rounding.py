"""FMA against exact rational arithmetic, mostly where rounding twice would show."""

from fractions import Fraction

import numpy as np
import pytest

from tensmith_runtime.cuda.sim.rounding import fma32, fma64


def rounded(exact, info):
    if exact == 0:
        return 0.0
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    nearest = abs(round(exact / unit) * unit)
    return (np.inf if nearest > Fraction(float(info.max)) else float(nearest)) * (exact > 0 or -1)


def cases(dtype):
    rng, info, count = np.random.default_rng(0), np.finfo(dtype), 400

    def draw(low, high):
        signed = rng.uniform(1, 2, count) * rng.choice([-1, 1], count)
        return np.ldexp(signed, rng.integers(low, high, count)).astype(dtype)

    least = info.minexp - info.nmant
    yield draw(-3, 3), draw(-3, 3), draw(-60, 60)
    yield tuple(draw(least, info.maxexp - 1) for _ in range(3))
    for low, high in ((-3, 3), (least // 2, info.minexp // 2 + 40)):
        a, b = draw(low, high), draw(low, high)
        yield a, b, -(a * b)
    yield draw(info.maxexp - 2, info.maxexp - 1), draw(1, 3), draw(info.maxexp - 2, info.maxexp - 1)
    # (1 + e)(1 - e) times half a unit of c lands a hair off a tie, among the subnormals too.
    for c in (draw(-9, 9), draw(least + 8, info.minexp)):
        yield (
            np.full(count, 1 + info.eps, dtype) * np.spacing(c) * 2**30,
            np.full(count, (1 - info.eps) / 2**31, dtype),
            c,
        )


@pytest.mark.parametrize(("fma", "dtype"), [(fma32, np.float32), (fma64, np.float64)])
def test_fma_rounds_once(fma, dtype):
    with np.errstate(all="ignore"):
        for a, b, c in cases(dtype):
            exact = (Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in np.c_[a, b, c].tolist())
            expected = np.array([rounded(x, np.finfo(dtype)) for x in exact], dtype)
            assert fma(a, b, c).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("fma", "dtype"), [(fma32, np.float32), (fma64, np.float64)])
def test_fma_of_zeros_and_infinities(fma, dtype):
    inf, nan, most = np.inf, np.nan, np.finfo(dtype).max
    a, b, c, expected = np.array(
        [
            (-0.0, 1, -0.0, -0.0),
            (-0.0, 1, 0.0, 0.0),
            (-3, 2, 6, 0.0),
            (most, most, -inf, -inf),
            (most, 2, -most, most),
            (inf, 0, 1, nan),
            (inf, 1, -inf, nan),
        ],
        dtype,
    ).T
    with np.errstate(all="ignore"):
        assert list(map(str, fma(a, b, c))) == list(map(str, expected))
