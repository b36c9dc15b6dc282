"""Around the whole models: one token, odd lengths and other batches."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.suite import minilm, tokens
from benchmarks.workload import Workload, normal

from .cases import TARGET, label, resized


def workloads() -> Iterator[Workload]:
    for batch, length in ((1, 3), (1, 11), (1, 37), (31, 13), (1, 509)):
        yield minilm(batch, length, TARGET)
    for batch, length in ((1, 1), (1, 5), (1, 17), (3, 61)):
        yield resized("distilgpt2", label(batch, length), tokens(batch, length, 50257))
    yield resized("resnet50", "batch3", {"pixel_values": normal(3, 3, 224, 224)})
    yield resized("vit", "batch2", {"pixel_values": normal(2, 3, 224, 224)})
