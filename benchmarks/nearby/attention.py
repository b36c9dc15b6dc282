"""Around attention: other lengths and heads, no mask, and a few queries over many keys."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from benchmarks.workload import Workload, normal
from tensmith_dialect.types import Array

from .cases import label, resized, written


def _unmasked(batch: int, heads: int, queries: int, keys: int, width: int) -> Workload:
    scale = width**-0.5

    def form(q: Array, k: Array, v: Array) -> Array:
        scores = (q * scale) @ k.swapaxes(-1, -2)
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        y: Array = scores @ v
        y /= scores.sum(-1, keepdims=True)
        return y

    return written(
        f"attention_{label(batch, heads, queries, keys, width)}",
        f"""%scale = graph.constant dense<{scale!r}> : tensor<f32>
        %kt = graph.transpose %k {{perm = [0, 1, 3, 2]}}
        %qk = graph.matmul %q, %kt
        %s = graph.mul %qk, %scale
        %p = graph.softmax %s {{axis = -1}}
        %y = graph.matmul %p, %v""",
        4,
        {"q": (batch, heads, queries, width), **dict.fromkeys("kv", (batch, heads, keys, width))},
        numpy=form,
        torch=lambda torch, *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv),
        jax=lambda jax, q, k, v: jax.nn.softmax(q @ k.swapaxes(-1, -2) * scale) @ v,
        onnx="y = Attention(q, k, v)",
    )


def workloads() -> Iterator[Workload]:
    for length in (17, 127, 509):
        inputs = dict.fromkeys("qkv", normal(1, 12, length, 64))
        yield resized("attention", f"causal_{length}", inputs)
    yield _unmasked(1, 12, 197, 197, 64)
    yield _unmasked(16, 8, 49, 49, 32)
    yield _unmasked(1, 1, 1021, 1021, 80)
    yield _unmasked(1, 12, 1, 2048, 64)
    yield _unmasked(1, 12, 7, 1021, 128)
