"""Fourier transforms of smooth, prime, short, long and symbolic lengths."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .nearby.cases import TARGET, function, label, tensor
from .workload import Workload, complex_normal, normal

_DUCC = {"fft": "c2c", "rfft": "r2c", "irfft": "c2r"}


def _transform(op: str, *shape: int, axis: int = 1, symbolic: bool = False) -> Workload:
    given, gives = ("f32" if op == real else "complex<f32>" for real in ("rfft", "irfft"))
    argument = tensor(*("?" * len(shape) if symbolic else shape), element=given)
    result = tensor(*"?" * len(shape), element=gives)
    inverse = {"lastsize": 2 * shape[axis] - 2, "forward": False, "inorm": 2}

    def in_ducc(ducc0: Any, threads: int, x: Any) -> Any:
        options = inverse if op == "irfft" else {}
        return getattr(ducc0.fft, _DUCC[op])(x, axes=(axis,), nthreads=threads, **options)

    return Workload(
        f"{op}_{label(*shape)}" + "_columns" * (axis == 0) + "_symbolic" * symbolic,
        function({"x": argument}, result, f"%y = graph.{op} %x {{axis = {axis}}}"),
        TARGET,
        {"x": (normal if op == "rfft" else complex_normal)(*shape)},
        numpy=lambda x: getattr(np.fft, op)(x, axis=axis),
        scipy=lambda scipy, threads, x: getattr(scipy.fft, op)(x, axis=axis, workers=threads),
        ducc0=in_ducc,
        torch=lambda torch, x: getattr(torch.fft, op)(x, dim=axis),
        jax=lambda jax, x: getattr(jax.numpy.fft, op)(x, axis=axis),
    )


def _transforms() -> Iterator[Workload]:
    either_way = (1024, 1000), (256, 1021), (16384, 16), (1, 1024), (3, 44100)
    for shape in (*either_way, (256, 4096), (1, 100003), (1, 1048576)):
        yield _transform("fft", *shape)
    yield _transform("fft", 1024, 1024, axis=0)
    yield _transform("rfft", 3000, 400)
    yield _transform("rfft", 1, 1048576)
    yield _transform("irfft", 1024, 513)
    for shape in (*either_way, (1024, 1024)):
        yield _transform("fft", *shape, symbolic=True)


TRANSFORMS = {workload.name: workload for workload in _transforms()}
