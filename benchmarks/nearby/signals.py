"""Around scan, masked_sum, fft, stencil, scatter and knn."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..suite import WORKLOADS
from ..workload import Workload, complex_normal, integers, normal
from .cases import TARGET, function, label, resized, tensor, written


def _scan(*shape: int, axis: int) -> Workload:
    return written(
        f"scan_{label(*shape)}_axis{axis}",
        f'%y = graph.scan %x {{kind = "sum", axis = {axis}}}',
        len(shape),
        {"x": shape},
        peer_tolerance=WORKLOADS["scan"].peer_tolerance,
        numpy=lambda x: x.cumsum(axis),
        torch=lambda torch, x: x.cumsum(axis),
        jax=lambda jax, x: x.cumsum(axis),
        onnx=f"axis = Constant<value_int = {axis}>()  y = CumSum(x, axis)",
    )


def _fft(*shape: int, axis: int = 1) -> Workload:
    type = tensor(*shape, element="complex<f32>")
    return Workload(
        f"fft_{label(*shape)}_axis{axis}",
        function({"x": type}, type, f"%y = graph.fft %x {{axis = {axis}}}"),
        TARGET,
        {"x": complex_normal(*shape)},
        numpy=lambda x: np.fft.fft(x, axis=axis),
        scipy=lambda scipy, threads, x: scipy.fft.fft(x, axis=axis, workers=threads),
        ducc0=lambda ducc0, threads, x: ducc0.fft.c2c(x, axes=(axis,), nthreads=threads),
        torch=lambda torch, x: torch.fft.fft(x, dim=axis),
        jax=lambda jax, x: jax.numpy.fft.fft(x, axis=axis),
    )


def _stencil(*shape: int) -> Workload:
    text = WORKLOADS["stencil"].path().read_text().replace("2048x2048", label(*shape))
    return resized("stencil", label(*shape), {"u": normal(*shape)}, source=text)


def _scatter(slots: int, updates: int, width: int) -> Workload:
    text = WORKLOADS["scatter"].path().read_text()
    return resized(
        "scatter",
        label(slots, updates, width),
        {
            "base": normal(slots, width),
            "index": integers(updates, high=slots),
            "rows": normal(updates, width),
        },
        source=text.replace("16384", str(slots)).replace("x32x", f"x{width}x"),
    )


def _knn(points: int, queries: int, width: int) -> Workload:
    return resized(
        "knn",
        label(points, queries, width),
        {"points": normal(points, width), "queries": normal(queries, width)},
        source=WORKLOADS["knn"].path().read_text().replace("x3x", f"x{width}x"),
    )


def workloads() -> Iterator[Workload]:
    for count in (1021, 100003):
        yield resized("scan", str(count), {"x": normal(count)})
    yield _scan(2039, 2053, axis=0)
    yield _scan(262144, 7, axis=0)
    yield _scan(262144, 7, axis=1)
    yield resized("masked_sum", "509", {"x": normal(256, 509)})
    for shape in ((1024, 1000), (256, 1021), (1, 1024), (1, 1048576), (16384, 16), (3, 44100)):
        yield _fft(*shape)
    yield _fft(1024, 1024, axis=0)
    for shape in ((2039, 2053), (127, 127), (262144, 7), (3, 1048576)):
        yield _stencil(*shape)
    for sizes in ((16381, 262147, 33), (256, 1048576, 1), (1048576, 1021, 3), (1021, 8191, 768)):
        yield _scatter(*sizes)
    for sizes in ((100003, 1, 3), (1021, 100003, 2), (20011, 2003, 16)):
        yield _knn(*sizes)
