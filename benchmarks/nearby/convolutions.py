"""Around conv3x3, with its bias and relu, on images in NCHW."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmarks.workload import Workload

from .cases import label, written


def _conv(
    batch: int, channels: int, size: int, filters: int, taps: int, stride: int = 1, group: int = 1
) -> Workload:
    pad, strides = taps // 2, [stride] * 2
    kind = "conv" if group == 1 else "depthwise" if group == channels else "grouped"
    attributes = f"pads = {[pad] * 4}, strides = {strides}, group = {group}"

    def jax_form(jax: Any, x: Any, w: Any, b: Any) -> Any:
        y = jax.lax.conv_general_dilated(x, w, strides, [(pad, pad)] * 2, feature_group_count=group)
        return jax.nn.relu(y + b[:, None, None])

    return written(
        f"{kind}{label(taps, taps)}_{label(batch, channels, size, size)}_to_{filters}"
        + f"_stride{stride}" * (stride > 1),
        f"%c = graph.conv %x, %w, %b {{{attributes}}}\n%y = graph.relu %c",
        4,
        {"x": (batch, channels, size, size)},
        {"w": (filters, channels // group, taps, taps), "b": (filters,)},
        torch=lambda torch, x, w, b: torch.conv2d(x, w, b, stride, pad, groups=group).relu_(),
        jax=jax_form,
        onnx=f"c = Conv<{attributes}>(x, w, b)  y = Relu(c)",
    )


def workloads() -> Iterator[Workload]:
    yield _conv(1, 61, 53, 67, 3)
    yield _conv(8, 64, 28, 64, 3)
    yield _conv(1, 512, 7, 512, 3)
    yield _conv(1, 16, 224, 16, 3)
    yield _conv(1, 3, 224, 32, 3)
    yield _conv(1, 3, 224, 32, 3, stride=2)
    yield _conv(1, 64, 112, 3, 3)
    yield _conv(1, 128, 56, 128, 3, stride=2)
    yield _conv(1, 3, 224, 64, 7, stride=2)
    yield _conv(1, 32, 56, 32, 5)
    yield _conv(1, 64, 56, 256, 1)
    yield _conv(1, 1024, 14, 256, 1)
    yield _conv(16, 256, 7, 256, 1)
    yield _conv(1, 128, 56, 128, 3, group=32)
    yield _conv(1, 256, 28, 256, 3, group=32)
    yield _conv(1, 512, 14, 512, 3, group=32)
    yield _conv(1, 96, 28, 96, 3, group=4)
    yield _conv(1, 128, 56, 128, 3, group=128)
    yield _conv(1, 96, 112, 96, 3, stride=2, group=96)
    yield _conv(1, 240, 28, 240, 5, group=240)
    yield _conv(1, 384, 14, 384, 7, group=384)
    yield _conv(1, 3, 512, 3, 5, group=3)
