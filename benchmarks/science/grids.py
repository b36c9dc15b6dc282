"""Stencils on grids, and the solvers that repeat them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.workload import Workload
from tensmith_dialect.types import Array

from .cases import given, program, uniform


def _sweeps(name: str, shape: tuple[int, ...], steps: int, sweep: Callable[[Any], Any]) -> Workload:
    """Each of two grids takes its interior from the other in turn."""
    interior = (slice(1, -1),) * len(shape)

    def in_numpy(a: Array, b: Array, steps: int) -> tuple[Array, Array]:
        a, b = a.copy(), b.copy()
        for _ in range(steps):
            b[interior] = sweep(a)
            a[interior] = sweep(b)
        return a, b

    def step(_: Any, grids: Any) -> Any:
        a, b = grids
        b = b.at[interior].set(sweep(a))
        return a.at[interior].set(sweep(b)), b

    return program(
        name,
        dict.fromkeys("AB", uniform(*shape)) | {"steps": given(steps)},
        numpy=in_numpy,
        jax=lambda jax, a, b, steps: jax.lax.fori_loop(0, steps, step, (a, b)),
        checked=2,
        traces=True,
    )


def jacobi2d(side: int = 700, steps: int = 50) -> Workload:
    def sweep(a: Any) -> Any:
        return 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])

    return _sweeps("jacobi2d", (side, side), steps, sweep)


def heat3d(side: int = 70, steps: int = 50) -> Workload:
    def sweep(a: Any) -> Any:
        centre = a[1:-1, 1:-1, 1:-1]
        around = a[2:, 1:-1, 1:-1] + a[:-2, 1:-1, 1:-1] + a[1:-1, 2:, 1:-1] + a[1:-1, :-2, 1:-1]
        return centre + 0.125 * (around + a[1:-1, 1:-1, 2:] + a[1:-1, 1:-1, :-2] - 6 * centre)

    return _sweeps("heat3d", (side, side, side), steps, sweep)


def hdiff(rows: int = 128, columns: int = 128, levels: int = 160) -> Workload:
    def diffuse(xp: Any, a: Any, coeff: Any) -> Any:
        lap = 4 * a[1:-1, 1:-1] - (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2])
        rise = lap[1:, 1:-1] - lap[:-1, 1:-1]
        fx = xp.where(rise * (a[2:-1, 2:-2] - a[1:-2, 2:-2]) > 0, 0, rise)
        rise = lap[1:-1, 1:] - lap[1:-1, :-1]
        fy = xp.where(rise * (a[2:-2, 2:-1] - a[2:-2, 1:-2]) > 0, 0, rise)
        return a[2:-2, 2:-2] - coeff * (fx[1:] - fx[:-1] + fy[:, 1:] - fy[:, :-1])

    return program(
        "hdiff",
        {"in": uniform(rows + 4, columns + 4, levels), "coeff": uniform(rows, columns, levels)},
        numpy=partial(diffuse, np),
        traces=True,
        jax=lambda jax, a, coeff: diffuse(jax.numpy, a, coeff),
    )


def cg(side: int = 200) -> Workload:
    def step(xp: Any, x: Any, r: Any, p: Any, residual: Any) -> Any:
        q = xp.pad(p, 1)
        ap = 4 * p - q[2:, 1:-1] - q[:-2, 1:-1] - q[1:-1, 2:] - q[1:-1, :-2]
        alpha = residual / (p * ap).sum()
        r = r - alpha * ap
        less = (r * r).sum()
        return x + alpha * p, r, r + less / residual * p, less

    def in_numpy(b: Array, tolerance: float) -> Any:
        state = (0 * b, b, b, (b * b).sum())
        while state[3] > tolerance:
            state = step(np, *state)
        return state[0]

    def in_jax(jax: Any, b: Any, tolerance: Any) -> Any:
        start = (0 * b, b, b, (b * b).sum())
        end = jax.lax.while_loop(lambda c: c[3] > tolerance, lambda c: step(jax.numpy, *c), start)
        return end[0]

    return program(
        "cg",
        {"b": uniform(side, side), "tolerance": given(1e-12)},
        numpy=in_numpy,
        jax=in_jax,
        tolerance=1e-7,  # rounding may add or save a step, which moves x by about the residual
    )


PROGRAMS = (jacobi2d, heat3d, hdiff, cg)
