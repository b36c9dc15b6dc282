"""Around scan, masked_sum, spectrograms, stencil, scatter and knn."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.suite import WORKLOADS
from benchmarks.workload import Workload, integers, normal
from tensmith_dialect.types import Array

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


def _centered_spectrogram(samples: int, size: int, step: int) -> Workload:
    """As speech models take it: the first frame is centred on the first sample."""

    def form(x: Array, window: Array) -> Array:
        padded = np.pad(x, size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::step]
        return np.abs(np.fft.rfft(frames * window))

    def in_torch(torch: Any, x: Any, window: Any) -> Any:
        return x.stft(size, step, window=window, return_complex=True).abs().T

    def in_jax(jax: Any, x: Any, window: Any) -> Any:
        at = np.arange(samples // step + 1)[:, None] * step + np.arange(size)
        return abs(jax.numpy.fft.rfft(jax.numpy.pad(x, size // 2, "reflect")[at] * window))

    body = f"""%padded = graph.pad %x {{pads = [{size // 2}, {size // 2}], mode = "reflect"}}
%frames = graph.frame %padded {{size = {size}, step = {step}}}
%tapered = graph.mul %frames, %window
%spectrum = graph.rfft %tapered
%y = graph.abs %spectrum"""
    return Workload(
        f"spectrogram_{label(samples, size)}_reflect",
        function({"x": tensor("?"), "window": tensor(size)}, tensor("?", "?"), body),
        TARGET,
        {"x": normal(samples)},
        {"window": normal(size)},
        numpy=form,
        torch=in_torch,
        jax=in_jax,
    )


def _centered_frames(samples: int, size: int, step: int) -> Workload:
    def form(x: Array) -> Array:
        padded = np.pad(x, size // 2, "reflect")
        return np.lib.stride_tricks.sliding_window_view(padded, size)[::step].copy()

    def in_torch(torch: Any, x: Any) -> Any:
        padded = torch.nn.functional.pad(x[None], (size // 2, size // 2), "reflect")
        return padded[0].unfold(0, size, step).contiguous()

    body = f"""%padded = graph.pad %x {{pads = [{size // 2}, {size // 2}], mode = "reflect"}}
%y = graph.frame %padded {{size = {size}, step = {step}}}"""
    return Workload(
        f"frames_{label(samples, size)}_reflect",
        function({"x": tensor("?")}, tensor("?", "?"), body),
        TARGET,
        {"x": normal(samples)},
        numpy=form,
        torch=in_torch,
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


def _histogram(bins: int, count: int, element: str) -> Workload:
    """Counts, or for a float element the sums of weights."""
    arguments = {"index": tensor("[E]", element="i64")}
    inputs = {"index": integers(count, high=bins)}
    body = f"%empty = graph.constant dense<0> : {tensor(bins, element=element)}\n"
    if element == "i64":
        body += "%one = graph.constant dense<1> : tensor<i64>\n"
        body += '%weights = graph.broadcast %one {shape = ["E"]}\n'
    else:
        arguments["weights"], inputs["weights"] = tensor("[E]"), normal(count)
    body += '%y = graph.scatter %empty, %index, %weights {kind = "add", axis = 0}'
    return Workload(
        f"histogram_{label(bins, count)}_{element}",
        function(arguments, tensor(bins, element=element), body),
        TARGET,
        inputs,
        peer_tolerance=WORKLOADS["scan"].peer_tolerance,
        numpy=lambda *data: np.bincount(*data, minlength=bins),
        torch=lambda torch, *data: torch.bincount(*data, minlength=bins),
        jax=lambda jax, *data: jax.numpy.bincount(*data, length=bins),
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
    yield _centered_frames(480000, 400, 160)
    yield _centered_spectrogram(480000, 400, 160)
    for shape in ((2039, 2053), (127, 127), (262144, 7), (3, 1048576)):
        yield _stencil(*shape)
    for sizes in ((16381, 262147, 33), (256, 1048576, 1), (1048576, 1021, 3), (1021, 8191, 768)):
        yield _scatter(*sizes)
    for bins, element in ((256, "i64"), (65536, "i64"), (256, "f32")):
        yield _histogram(bins, 1048576, element)
    for sizes in ((100003, 1, 3), (1021, 100003, 2), (20011, 2003, 16)):
        yield _knn(*sizes)
