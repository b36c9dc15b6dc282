"""Fits the approximations of the vector math, and writes them to its coefficients.py.

Each fit minimizes the greatest weighted error on a grid. Coefficients are rounded one at a time,
lowest order first, and the others are fitted again to make up for the rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from mpmath import mp

OUTPUT = Path(__file__).parent.parent / "compiler/tensmith/loop/math/coefficients.py"
PRECISIONS = {"F32": 24, "F64": 53}
POINTS = 300
mp.prec = 240


@dataclass(frozen=True)
class Fit:
    """`function` on an interval. The error that counts is (fit - function) * `weight`."""

    name: str
    meaning: str
    function: Callable[[Any], Any]
    weight: Callable[[Any], Any]
    interval: tuple[float, float]
    terms: int
    # The terms of a denominator beside its leading 1, which is the constant term.
    poles: int = 0


def _erf_exponent(x: Any) -> Any:
    return -mp.log(mp.erfc(x)) / x - 1


def _hazard(single: bool) -> Fit:
    """The fit also makes up for the rounding of k."""
    k = mp.fadd(mp.npdf(0), 0, prec=PRECISIONS["F32" if single else "F64"])

    def hazard(x: Any) -> Any:
        return k * mp.exp(-x * x / 2) / mp.ncdf(-x)

    return Fit(
        "HAZARD",
        "k exp(-x^2 / 2) / Phi(-x) = x + P / Q",
        lambda x: hazard(x) - x,
        lambda x: 1 / hazard(x),
        (0, 14.5 if single else 38.7),
        *((4, 4) if single else (10, 10)),
    )


def _odd(name: str, function: Any, limit: float, terms: int) -> Fit:
    return Fit(
        name.upper(),
        f"{name}(x) = x + x^3 P(x^2)",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        (0, limit**2),
        terms,
    )


def fits(single: bool) -> Iterator[Fit]:
    half_ln2, eighth_turn = (-0.3467, 0.3467), 0.795
    yield Fit(
        "EXP",
        "exp(x) = 1 + x P(x)",
        lambda x: mp.expm1(x) / x,
        lambda x: -x if x < 0 else x / 2,  # as ulps count it: they are twice as large above 1
        half_ln2,
        5 if single else 11,
    )
    yield Fit(
        "COARSE_EXP2",
        "2^x = 1 + x P(x)",
        lambda x: mp.expm1(x * mp.ln2) / x,
        lambda x: abs(x) / 2**x,
        (-0.5001, 0.5001),
        3,
    )
    yield Fit(
        "EXPM1",
        "expm1(x) = x + x^2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / abs(mp.expm1(x)),
        half_ln2,
        5 if single else 11,
    )
    yield Fit(
        "LOG1P",
        "log1p(x) = x + x^2 P(x)",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / abs(mp.log1p(x)),
        (-0.2929, 0.4143),
        8 if single else 20,
    )
    yield Fit(
        "ATANH",
        "atanh(x) = x + x^3 / 3 + x^5 P(x^2)",
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z**2,
        (0, 0.1716**2),
        3 if single else 8,
    )
    yield Fit(
        "ERF",
        "erf(x) = 1 - exp(-x - x P(x))",
        _erf_exponent,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        (0, 4 if single else 6),
        9 if single else 25,
    )
    yield _hazard(single)
    yield _odd("sin", mp.sin, eighth_turn, 3 if single else 6)
    yield Fit(
        "COS",
        "cos(x) = 1 + x^2 P(x^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        (0, eighth_turn**2),
        4 if single else 7,
    )
    yield _odd("asin", mp.asin, 0.5, 5 if single else 12)
    yield _odd("atan", mp.atan, 1, 8 if single else 20)


def _orthonormal(columns: list[Any]) -> list[Any]:
    basis: list[Any] = []
    for column in columns:
        for unit in basis:
            column = column - unit * mp.fdot(unit, column)
        basis.append(column / mp.norm(column))
    return basis


def _last_of_minimax(basis: list[Any], target: Any) -> Any:
    """The last coordinate of the best fit in an orthonormal basis.

    Least squares takes out all but a small residual, for which float64 is enough. Lawson's
    iteration then moves weight to the points of greatest error.
    """
    coordinates = [mp.fdot(unit, target) for unit in basis]
    matrix = np.array(basis).T
    residual = (target - np.array([mp.fdot(row, coordinates) for row in matrix])).astype(float)
    matrix, weights = matrix.astype(float), np.ones(len(target))
    for _ in range(200):
        weighted = matrix.T * weights
        step = np.linalg.solve(weighted @ matrix, weighted @ residual)
        weights *= abs(residual - matrix @ step)
        weights = weights / weights.max() + 1e-9
    return coordinates[-1] + step[-1]


def _solve(columns: list[Any], target: Any, precision: int) -> list[Any]:
    """The multiples of the columns, of `precision` bits each, whose sum is nearest the target."""
    basis, solution = _orthonormal(columns[::-1]), []
    for column in columns:
        exact = _last_of_minimax(basis, target) / mp.fdot(basis[-1], column)
        solution.append(mp.fadd(exact, 0, prec=precision))
        target = target - column * solution[-1]
        basis.pop()
    return solution


def approximate(fit: Fit, precision: int) -> tuple[list[Any], list[Any], float]:
    """The numerator, the denominator and the greatest weighted error."""
    low, high = fit.interval
    x = np.array(
        [low + (high - low) * mp.sinpi((k + 0.5) / POINTS / 2) ** 2 for k in range(POINTS)]
    )
    y, weight = (np.array([f(point) for point in x]) for f in (fit.function, fit.weight))
    unknowns = sorted(
        [(k, False) for k in range(fit.terms)] + [(k + 1, True) for k in range(fit.poles)]
    )
    # P / Q - y is (P - y Q) / Q, which is linear once the last round's Q stands in as the divisor.
    divisor = np.ones(POINTS)
    for bits in [mp.prec] * (3 if fit.poles else 0) + [precision]:
        scale = weight / divisor
        columns = [scale * x**k * (-y if below else 1) for k, below in unknowns]
        solution = list(zip(_solve(columns, scale * y, bits), unknowns, strict=True))
        p = [c for c, (_, below) in solution if not below]
        q = [1, *(c for c, (_, below) in solution if below)]
        divisor = np.polyval(q[::-1], x)
    return p, q, float(max(abs((np.polyval(p[::-1], x) / divisor - y) * weight)))


def _table(name: str, rows: dict[str, list[Any]]) -> Iterator[str]:
    yield f"{name} = {{"
    for element, row in rows.items():
        numbers = [repr(float(c)) for c in row]
        yield f"    {element}: ("
        yield from (f"        {', '.join(numbers[at : at + 3])}," for at in range(0, len(row), 3))
        yield "    ),"
    yield "}"


def _constant(name: str, value: Any, bits: int) -> Iterator[str]:
    digits = f"{int(mp.ldexp(value, bits)):x}"
    yield f"{name} = Fraction(int("
    yield from (f'    "{digits[at : at + 80]}"' for at in range(0, len(digits), 80))
    yield f", 16), 2**{bits})"


def source() -> Iterator[str]:
    yield '"""Written by tools/fit_math.py. Coefficients start from the constant term."""\n'
    yield "from fractions import Fraction\n\nfrom tensmith_dialect.types import F32, F64\n"
    yield "# fmt: off"
    with mp.workprec(1400):
        yield from _constant("LN2", mp.ln2, 128)
        yield from _constant("NORMAL_PEAK", mp.npdf(0), 128)  # k = 1 / sqrt(2 pi)
        # The tanh form of GELU is x sigmoid(GELU_RATE (x^3 + x / 0.044715)).
        yield from _constant("GELU_RATE", mp.sqrt(8 / mp.pi) * mp.mpf("0.044715"), 128)
        # Enough bits to reduce the largest f64.
        yield from _constant("TWO_OVER_PI", 2 / mp.pi, 1200)
    for pair in zip(fits(single=True), fits(single=False), strict=True):
        results = {
            element: approximate(fit, precision)
            for fit, (element, precision) in zip(pair, PRECISIONS.items(), strict=True)
        }
        errors = " and ".join(f"{error:.1e}" for _, _, error in results.values())
        yield f"\n# {pair[0].meaning}, weighted error {errors}."
        yield from _table(pair[0].name, {element: p for element, (p, _, _) in results.items()})
        if pair[0].poles:
            rows = {element: q for element, (_, q, _) in results.items()}
            yield from _table(f"{pair[0].name}_DIVISOR", rows)
    yield "# fmt: on\n"


@click.command(help=__doc__)
@click.option("--check", is_flag=True, help="Write nothing, and fail if the file would change.")
def main(check: bool) -> None:
    text = "\n".join(source())
    if not check:
        OUTPUT.write_text(text)
    elif text != OUTPUT.read_text():
        raise click.ClickException(f"{OUTPUT} differs from what the fits give")


if __name__ == "__main__":
    main()
