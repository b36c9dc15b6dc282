"""The tables of docs/reference/search.md: how sorts and neighbour searches depend on their data."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import tensmith
from tensmith_dialect.types import ELEMENTS, Array

from .suite import WORKLOADS

# Rows, length, k and element type.
_SELECTIONS = (
    (1, 1_000_000, 1_000_000, "f32"),
    (1, 1_000_000, 1_000_000, "f64"),
    (10_000, 100, 100, "f32"),
    (1, 50_000, 50_000, "f32"),
    (1, 50_000, 50, "f32"),
)


def _print_row(name: str, *calls: Callable[[], object]) -> None:
    times = (1e3 * min(timeit.repeat(call, number=1, repeat=3)) for call in calls)
    print(f"| {name} |", *(f"{time:.4g} |" for time in times), flush=True)


def _clouds(count: int, seed: int) -> Iterator[tuple[str, Array]]:
    random = np.random.default_rng(seed)
    uniform, normal = random.random((count, 3)), random.standard_normal((count, 3))
    centres = np.random.default_rng(0).random((50, 3))[random.integers(50, size=count)]
    yield "Uniform in a cube", uniform
    yield "50 clusters, 1e-6 to 1e-3 wide", centres + normal * 10 ** (-3 - 3 * uniform[:, :1])
    yield "Copies of one point", np.ones((count, 3))
    yield "Copies of 1,000 points", np.floor(10 * uniform)
    yield "On a slanted line", uniform[:, :1] * [1, 2, 3]
    yield "1% outliers at 1e12", np.where(random.random((count, 1)) < 0.01, normal * 1e12, uniform)


def main() -> None:
    print("| Rows x length | Random | Falling | NumPy |")
    for rows, length, k, element in _SELECTIONS:
        results = f"tensor<{rows}x{k}x{element}>, tensor<{rows}x{k}xi64>"
        text = f"""func.func @main(%x: tensor<{rows}x{length}x{element}>) -> ({results}) {{
          %values, %indices = graph.top_k %x {{k = {k}, largest = false}}
          return %values, %indices
        }}"""
        program = tensmith.compile(tensmith.parse(text))
        x = np.random.default_rng(0).random((rows, length)).astype(ELEMENTS[element].dtype)
        peer = (
            partial(np.argsort, x, stable=True) if k == length else partial(np.argpartition, x, k)
        )
        calls = partial(program, x), partial(program, -np.sort(x)), peer
        _print_row(f"{rows:,} x {length:,} {element}, k = {k:,}", *calls)

    print("\n| Points and queries | 100,000 | 1,000,000 |")
    program = tensmith.compile(WORKLOADS["knn"].source)
    for cases in zip(*(_clouds(n, seed) for n in (10**5, 10**6) for seed in (1, 2)), strict=True):
        arrays = [points.astype(np.float32) for _, points in cases]
        _print_row(cases[0][0], partial(program, *arrays[:2]), partial(program, *arrays[2:]))


if __name__ == "__main__":
    main()
