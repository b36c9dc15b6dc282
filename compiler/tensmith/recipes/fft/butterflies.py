"""Small Fourier transforms, unrolled over values in registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from tensmith.loop.complex import Complex
from tensmith_dialect.ops.routines.fourier_factors import halves, roots


@lru_cache(maxsize=128)
def _roots(n: int, inverse: bool) -> list[complex]:
    return list(map(complex, roots(range(n), n, inverse)))


def dft(xs: Sequence[Complex], inverse: bool) -> list[Complex]:
    n = len(xs)
    if n == 2:
        return [xs[0] + xs[1], xs[0] - xs[1]]
    few, many = halves(n)
    if few == 1:
        return _of_odd_prime(xs, _roots(n, inverse))
    # Cooley and Tukey's step: transforms of every few-th element, twiddles, and transforms across.
    parts, twiddles = [dft(xs[p::few], inverse) for p in range(few)], _roots(n, inverse)
    columns = [
        dft([_turned(parts[p][k], twiddles[p * k]) for p in range(few)], inverse)
        for k in range(many)
    ]
    return [columns[k % many][k // many] for k in range(n)]


def _turned(z: Complex, root: complex) -> Complex:
    """z times a root of unity. LLVM folds the signs of a quarter turn into the next sums."""
    if root.imag == 0:
        return z if root.real > 0 else -z
    if root.real == 0:
        return Complex(-z.imag, z.real) if root.imag > 0 else Complex(z.imag, -z.real)
    return z * Complex(z.real.like(root.real), z.real.like(root.imag))


def _of_odd_prime(xs: Sequence[Complex], twiddles: Sequence[complex]) -> list[Complex]:
    """Elements p and n - p share a cosine and a sine, and so do results k and n - k."""
    n, fma = len(xs), xs[0].real.b.fma
    pairs = {p: (xs[p] + xs[n - p], xs[p] - xs[n - p]) for p in range(1, n // 2 + 1)}

    def plus(total: Complex, z: Complex, weight: float) -> Complex:
        return Complex(fma(z.real, weight, total.real), fma(z.imag, weight, total.imag))

    results = [sum((both for both, _ in pairs.values()), xs[0])] * n
    for k in pairs:
        even, odd = xs[0], pairs[1][1].scaled(twiddles[k].imag)
        for p, (both, difference) in pairs.items():
            even = plus(even, both, twiddles[p * k % n].real)
            odd = plus(odd, difference, twiddles[p * k % n].imag) if p > 1 else odd
        results[k] = Complex(even.real - odd.imag, even.imag + odd.real)
        results[n - k] = Complex(even.real + odd.imag, even.imag - odd.real)
    return results
