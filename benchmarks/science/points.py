"""Many small things: points, tiny matrices, and the rows of a sparse one."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from benchmarks.workload import TOLERANCE, Workload
from tensmith_dialect.types import Array

from .cases import given, program, uniform


def bmm3(count: int = 200_000) -> Workload:
    inputs = dict.fromkeys("ab", uniform(count, 3, 3))
    return program("bmm3", inputs, numpy=np.matmul, jax=lambda jax, a, b: a @ b, traces=True)


def _distances(x: Any, y: Any) -> Any:
    return ((x[:, None] - y) ** 2).sum(2)


def cdist(count: int = 2000, width: int = 3) -> Workload:
    return program(
        "cdist",
        dict.fromkeys("xy", uniform(count, width, dtype=np.float32)),
        numpy=_distances,
        traces=True,
        jax=lambda jax, x, y: _distances(x, y),
        tolerance=TOLERANCE,
    )


def kmeans(count: int = 100_000, width: int = 8, clusters: int = 16, steps: int = 5) -> Workload:
    def points() -> Array:
        random = np.random.default_rng(0)
        centres = random.standard_normal((clusters, width)) * 10
        noise = random.standard_normal((count, width))
        return (centres[np.arange(count) % clusters] + noise).astype(np.float32)

    def in_numpy(x: Array, centres: Array, steps: int) -> Array:
        for _ in range(steps):
            labels, sums = _distances(x, centres).argmin(1), np.zeros_like(centres)
            np.add.at(sums, labels, x)
            members = np.maximum(np.bincount(labels, minlength=clusters), 1)
            centres = sums / members[:, None].astype(x.dtype)
        return centres

    def in_jax(jax: Any, x: Any, centres: Any, steps: Any) -> Any:
        jnp = jax.numpy

        def step(_: Any, centres: Any) -> Any:
            labels = _distances(x, centres).argmin(1)
            members = jnp.zeros((clusters, 1), np.float32).at[labels].add(1)
            return jnp.zeros_like(centres).at[labels].add(x) / jnp.maximum(members, 1)

        return jax.lax.fori_loop(0, steps, step, centres)

    return program(
        "kmeans",
        {"x": lambda _: points(), "c0": lambda _: points()[:clusters], "steps": given(steps)},
        numpy=in_numpy,
        traces=True,
        jax=in_jax,
        tolerance=TOLERANCE,
    )


def nbody(bodies: int = 1000, steps: int = 5) -> Workload:
    def step(xp: Any, position: Any, velocity: Any, mass: Any) -> Any:
        d = position[None] - position[:, None]
        near = 1 / xp.sqrt((d * d).sum(2, keepdims=True) + 0.01)
        velocity = velocity + 0.001 * (d * (near * near * near * mass[None, :, None])).sum(1)
        return position + 0.001 * velocity, velocity

    def in_numpy(position: Array, velocity: Array, mass: Array, steps: int) -> tuple[Array, Array]:
        for _ in range(steps):
            position, velocity = step(np, position, velocity, mass)
        return position, velocity

    def in_jax(jax: Any, position: Any, velocity: Any, mass: Any, steps: Any) -> Any:
        start = (position, velocity)
        return jax.lax.fori_loop(0, steps, lambda _, c: step(jax.numpy, *c, mass), start)

    state = dict.fromkeys(("pos0", "vel0"), uniform(bodies, 3))
    inputs = state | {"mass": uniform(bodies), "steps": given(steps)}
    return program("nbody", inputs, numpy=in_numpy, jax=in_jax, checked=2, traces=True)


def spmv(rows: int = 100_000) -> Workload:
    @cache
    def starts() -> Array:
        lengths = np.random.default_rng(0).integers(0, 40, rows)
        return np.concatenate([[0], lengths.cumsum()]).astype(np.int32)

    def in_numpy(indptr: Array, columns: Array, values: Array, x: Array) -> Any:
        from scipy.sparse import csr_array

        return csr_array((values, columns, indptr), (rows, rows)) @ x

    def in_jax(jax: Any, indptr: Any, columns: Any, values: Any, x: Any) -> Any:
        jnp = jax.numpy
        row = jnp.repeat(jnp.arange(rows), jnp.diff(indptr), total_repeat_length=len(columns))
        return jax.ops.segment_sum(values * x[columns], row, rows, indices_are_sorted=True)

    return program(
        "spmv",
        {
            "indptr": lambda random: starts(),
            "col": lambda random: random.integers(0, rows, starts()[-1], np.int32),
            "val": lambda random: random.random(starts()[-1]),
            "x": uniform(rows),
        },
        numpy=in_numpy,
        jax=in_jax,
    )


PROGRAMS = (bmm3, cdist, kmeans, nbody, spmv)
