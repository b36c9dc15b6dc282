"""Loops over elements that are independent of each other."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.workload import TOLERANCE, Workload
from tensmith_dialect.types import Array

from .cases import given, program, uniform


def lorenz(systems: int = 1, steps: int = 1_000_000) -> Workload:
    def step(x: Any, y: Any, z: Any) -> Any:
        return (
            x + 0.001 * 10 * (y - x),
            y + 0.001 * (x * (14 - z) - y),
            z + 0.001 * (x * y - 2.5 * z),
        )

    def in_numpy(x: Array, y: Array, z: Array, steps: int) -> tuple[Array, ...]:
        state = (x, y, z) if systems > 1 else (x.item(), y.item(), z.item())
        for _ in range(steps):
            state = step(*state)
        return tuple(map(np.atleast_1d, state))

    return program(
        "lorenz",
        dict.fromkeys(("x0", "y0", "z0"), uniform(systems)) | {"steps": given(steps)},
        numpy=in_numpy,
        jax=lambda jax, x, y, z, n: jax.lax.fori_loop(0, n, lambda _, c: step(*c), (x, y, z)),
        checked=3,
    )


def mandelbrot(height: int = 500, width: int = 500, steps: int = 200) -> Workload:
    def step(xp: Any, x: Any, y: Any, count: Any, cr: Any, ci: Any) -> Any:
        live = x * x + y * y < 4
        x, y = xp.where(live, x * x - y * y + cr, x), xp.where(live, x * y * 2 + ci, y)
        return x, y, count + live

    def in_numpy(cr: Array, ci: Array, steps: int) -> Array:
        x, y, count = 0 * cr, 0 * cr, np.zeros(cr.shape, np.int32)
        for _ in range(steps):
            x, y, count = step(np, x, y, count, cr, ci)
        return count

    def in_jax(jax: Any, cr: Any, ci: Any, steps: Any) -> Any:
        start = (0 * cr, 0 * cr, jax.numpy.zeros(cr.shape, np.int32))
        return jax.lax.fori_loop(0, steps, lambda _, c: step(jax.numpy, *c, cr, ci), start)[2]

    return program(
        "mandelbrot",
        {
            "cr": lambda random: np.tile(np.linspace(-2.25, 0.75, width), (height, 1)),
            "ci": lambda random: np.tile(np.linspace(-1.25, 1.25, height), (width, 1)).T,
            "maxiter": given(steps),
        },
        numpy=in_numpy,
        jax=in_jax,
        traces=True,
    )


def montecarlo(paths: int = 100_000, steps: int = 64) -> Workload:
    f32, u32 = np.float32, np.uint32

    def fraction(k: Any) -> Any:
        k = (k ^ (k >> 16)) * u32(2146121005)
        k = (k ^ (k >> 15)) * u32(2221713035)
        k = k ^ (k >> 16)
        return ((k >> 8).astype(f32) + f32(0.5)) * f32(2**-24)

    def step(xp: Any, offset: Any, price: Any, total: Any) -> Any:
        k = (xp.arange(paths, dtype=u32) + offset) * u32(2)
        z = xp.sqrt(f32(-2) * xp.log(fraction(k))) * xp.cos(fraction(k + u32(1)) * f32(6.2831853))
        price = price * xp.exp(z * f32(0.025) + f32(0.00046875))
        return price, total + price

    def in_numpy(_: int, steps: int) -> Array:
        price, total = np.full(paths, 100, f32), np.zeros(paths, f32)
        for t in range(steps):
            price, total = step(np, u32(t * paths), price, total)
        return np.asarray(np.maximum(total / f32(steps) - 100, 0).mean(dtype=np.float64))

    def in_jax(jax: Any, _: Any, steps: Any) -> Any:
        jnp = jax.numpy
        start = (jnp.full(paths, 100, f32), jnp.zeros(paths, f32))
        end = jax.lax.fori_loop(
            0, steps, lambda t, c: step(jnp, (t * paths).astype(u32), *c), start
        )
        return jnp.maximum(end[1] / steps.astype(f32) - 100, 0).mean()

    return program(
        "montecarlo",
        {"paths": given(paths), "steps": given(steps)},
        numpy=in_numpy,
        jax=in_jax,
        tolerance=TOLERANCE,
    )


PROGRAMS = (lorenz, mandelbrot, montecarlo)
