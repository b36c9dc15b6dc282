"""The rows of complex numbers and Fourier transforms."""

from dataclasses import replace

import numpy as np

from tensmith_dialect.types import C64, C128, F32, F64, I1, I32
from tests.ops.case import Operand
from tests.ops.rows import at, row, transposed, use, within


def _pointwise(name, elements, *uses, **more):
    return replace(row(name, elements, at("N", 0, 1, 17, 1031), *uses, **more), pointwise=True)


def _in(element, make):
    return lambda _: make(element)


# fmt: off
CASES = (
    _pointwise("complex-parts", (C64, C128), use("conj", "N"), use("real", "N"), use("imag", "N"),
               use("complex", Operand("N", F32), Operand("", F32)), use("cast", "N", to=C128),
               _in(I32, use("cast", "N", to=C64)), use("select", Operand("N", I1), "N", "N"),
               use("add", "N", "N"), use("sub", "N", ""), use("compare", "N", "N", kind="eq")),
    _pointwise("complex-formulas", (C64, C128), use("abs", "N"), use("mul", "N", "N"),
               use("div", "N", "N"), use("sqrt", "N"), use("exp", "N", domain=(-9, 9)),
               limits=within("abs.complex", ulps=2) | within("mul.complex", ulps=3)
               | within("reciprocal.complex sqrt.complex", ulps=4) | within("div.complex", ulps=6)
               | within("exp.complex", ulps=8)),
    row("fft", (C64,), at("M", 0, 1, 19),
        use("fft", "M, 20"), _in(C128, use("fft", "M, 7, 3", axis=1, inverse=True, norm="ortho")),
        use("fft", transposed("M, 3"), n=4, norm="forward"),
        use("rfft", Operand("M, 12", F32)), use("rfft", Operand("2, M", F64), axis=0, norm="ortho"),
        use("rfft", Operand("M, 4", F32), n=3, norm="forward"),
        use("irfft", "M, 4"), use("irfft", "3, M", axis=0, n=5, norm="ortho"),
        use("irfft", "M, 2", n=1, norm="forward"), limits=within("fft rfft irfft", "stages")),
)
# fmt: on


def random_complex(*shape, dtype=np.complex64):
    parts = np.random.default_rng(shape).standard_normal((*shape, 2))
    return parts.view(np.complex128).reshape(shape).astype(dtype)
