"""Loops whose step reads and writes a row."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.workload import TOLERANCE, Workload
from tensmith_dialect.types import Array

from .cases import program, uniform


def accum(rows: int = 1000, columns: int = 1000) -> Workload:
    return program(
        "accum",
        {"t0": uniform(rows, columns)},
        numpy=lambda x: x + 1,
        traces=True,
        jax=lambda jax, x: jax.lax.fori_loop(0, len(x), lambda j, y: y.at[j].set(y[j] + 1), x),
    )


def thomas(rows: int = 1000, columns: int = 1000) -> Workload:
    def in_numpy(x: Array) -> Array:
        y = x.copy()
        for j in range(1, columns):
            y[:, j] -= 0.3 * y[:, j - 1]
        return y

    def step(j: Any, y: Any) -> Any:
        return y.at[:, j].set(y[:, j] - 0.3 * y[:, j - 1])

    return program(
        "thomas",
        {"x": uniform(rows, columns)},
        numpy=in_numpy,
        jax=lambda jax, x: jax.lax.fori_loop(1, columns, step, x),
    )


def rowupdate(rows: int = 1000, columns: int = 1000) -> Workload:
    def in_numpy(x: Array) -> Array:
        y = x.copy()
        for j in range(1, rows):
            y[j] += 0.4 * y[j - 1] + 0.5 * np.pad(y[j - 1, :-1], (1, 0))
        return y

    def in_jax(jax: Any, x: Any) -> Any:
        def step(j: Any, y: Any) -> Any:
            return y.at[j].set(y[j] + 0.4 * y[j - 1] + 0.5 * jax.numpy.pad(y[j - 1, :-1], (1, 0)))

        return jax.lax.fori_loop(1, rows, step, x)

    return program("rowupdate", {"t0": uniform(rows, columns)}, numpy=in_numpy, jax=in_jax)


def linrec(steps: int = 100_000, width: int = 16) -> Workload:
    def in_numpy(a: Array, b: Array) -> Array:
        y, h = np.empty_like(a), 0 * a[0]
        for t in range(steps):
            h = y[t] = a[t] * h + b[t]
        return y

    def step(h: Any, row: Any) -> Any:
        return (row[0] * h + row[1],) * 2

    return program(
        "linrec",
        dict.fromkeys("ab", uniform(steps, width, dtype=np.float32)),
        numpy=in_numpy,
        jax=lambda jax, a, b: jax.lax.scan(step, 0 * a[0], (a, b))[1],
        tolerance=TOLERANCE,
    )


def ema(length: int = 1_000_000) -> Workload:
    def in_numpy(x: Array) -> Any:
        from scipy.signal import lfilter

        return lfilter([1], [1, -0.9], x)

    return program(
        "ema",
        {"x": uniform(length)},
        numpy=in_numpy,
        jax=lambda jax, x: jax.lax.scan(lambda h, v: (h * 0.9 + v,) * 2, 0.0, x)[1],
    )


PROGRAMS = (accum, thomas, rowupdate, linrec, ema)
