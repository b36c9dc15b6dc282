"""Sorts and neighbour searches, whose times depend on their data."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tensmith_dialect.types import ELEMENTS, Array

from .nearby.cases import TARGET, function, label, resized, tensor
from .suite import nearest
from .workload import Check, Draw, Workload

_POINTS = 100_000, 3


def _smallest(
    rows: int, length: int, k: int | None = None, element: str = "f32", falling: bool = False
) -> Workload:
    """The indices of each row's `k` smallest, in order, or of all. A falling row is the worst case
    of a top-k."""

    def draw(random: np.random.Generator) -> Array:
        x = random.random((rows, length), ELEMENTS[element].dtype)
        return -np.sort(x) if falling else x

    def in_numpy(x: Array) -> Array:
        if k is None:
            return np.argsort(x, stable=True)
        chosen = np.sort(np.argpartition(x, k)[:, :k])
        return np.take_along_axis(chosen, np.take_along_axis(x, chosen, 1).argsort(stable=True), 1)

    def in_torch(torch: Any, x: Any) -> Any:
        return x.argsort(stable=True) if k is None else x.topk(k, largest=False).indices

    return Workload(
        f"{f'top{k}' if k else 'argsort'}_{label(rows, length)}_{element}" + "_falling" * falling,
        function(
            {"x": tensor(rows, length, element=element)},
            tensor(rows, k or length, element="i64"),
            f"%values, %y = graph.top_k %x {{k = {k or length}, largest = false}}",
        ),
        TARGET,
        {"x": draw},
        numpy=in_numpy,
        torch=in_torch,
        tolerance=0,
    )


def _uniform(random: np.random.Generator) -> Array:
    return random.random(_POINTS)


def _clusters(random: np.random.Generator) -> Array:
    """Fifty of them, whose points lie 1e-6 to 1e-3 from their centres."""
    centres = np.random.default_rng(0).random((50, 3))[random.integers(50, size=_POINTS[0])]
    return centres + random.standard_normal(_POINTS) * 10 ** (-3 - 3 * _uniform(random)[:, :1])


def _copies(random: np.random.Generator) -> Array:
    """Of a thousand points."""
    return np.floor(10 * _uniform(random)) / 10


def _line(random: np.random.Generator) -> Array:
    return _uniform(random)[:, :1] * [1, 2, 3]


def _outliers(random: np.random.Generator) -> Array:
    far = random.standard_normal(_POINTS) * 1e12
    return np.where(_uniform(random)[:, :1] < 0.01, far, _uniform(random))


def _relative_error(distances: Array, reference: Array) -> float:
    """Each over its own reference value, or an outlier's would hide all the others."""
    return float((np.abs(distances - reference) / np.maximum(reference, 1e-30)).max())


def _knn(points: Draw, queries: Draw | None = None) -> Workload:
    def in_f32(draw: Draw) -> Draw:
        return lambda random: draw(random).astype(np.float32)

    inputs = {"points": in_f32(points), "queries": in_f32(queries or points)}
    in_scipy = partial(nearest, tight=points is not _uniform)
    name = points.__name__.lstrip("_")
    return resized("knn", name, inputs, scipy=in_scipy, check=Check(_relative_error))


def _searches() -> Iterator[Workload]:
    yield _smallest(1, 1_000_000)
    yield _smallest(1, 1_000_000, element="f64")
    yield _smallest(10_000, 100)
    yield _smallest(1, 50_000)
    yield _smallest(1, 50_000, 50)
    yield _smallest(1, 50_000, 50, falling=True)
    yield from map(_knn, (_uniform, _clusters, _line, _outliers))
    yield _knn(_copies, _uniform)


SEARCHES = {workload.name: workload for workload in _searches()}
