"""Races attention and its three gradients against PyTorch's flash attention for the CPU.

python -m benchmarks.attention_backward [THREADS]
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import tensmith

# The batch, the heads, the tokens, a head's width, and whether it is causal.
_SHAPES = (
    (2, 4, 512, 64, True),
    (2, 4, 512, 64, False),
    (1, 4, 2048, 64, True),
    (1, 1, 2048, 128, True),
)
_ROUNDS = 9


def _fastest(*calls: Callable[[], object]) -> list[float]:
    """In milliseconds. They take turns, and each runs twice so that the other's threads rest."""
    times = np.zeros((_ROUNDS, len(calls)))
    for turn, at in np.ndindex(times.shape):
        calls[at]()
        start = time.perf_counter()
        calls[at]()
        times[turn, at] = time.perf_counter() - start
    return [*1000 * times.min(0)]


def _race(threads: int, *shape: int, is_causal: bool) -> str:
    def loss(q: Any, k: Any, v: Any, dy: Any) -> Any:
        s, positions = q @ k.swapaxes(-1, -2) * shape[-1] ** -0.5, np.arange(shape[-2])
        s = np.where(positions[:, None] >= positions, s, -np.inf) if is_causal else s
        e = np.exp(s - s.max(-1, keepdims=True))
        return (e / e.sum(-1, keepdims=True) @ v * dy).sum()

    arrays = [*np.random.default_rng(0).standard_normal((4, *shape), np.float32)]
    module = tensmith.trace(tensmith.value_and_grad(loss, (0, 1, 2)), *arrays)
    program = tensmith.compile(module, threads=threads)
    *given, dy = (torch.from_numpy(x).requires_grad_() for x in arrays)

    def peer() -> Any:
        y = torch.nn.functional.scaled_dot_product_attention(*given, is_causal=is_causal)
        return torch.autograd.grad(y, given, dy)

    for got, wanted in zip(program(*arrays)[1:], peer(), strict=True):
        np.testing.assert_allclose(got, wanted.numpy(), atol=1e-4)
    ours, theirs = _fastest(lambda: program(*arrays), peer)
    cells = (
        "x".join(map(str, shape)),
        "causal" if is_causal else "none",
        f"{ours:.1f}",
        f"{theirs:.1f}",
    )
    return f"| {' | '.join(cells)} | {theirs / ours:.2f} |"


def main(threads: int = 2) -> None:
    torch.set_num_threads(threads)
    for *shape, is_causal in _SHAPES:
        print(_race(threads, *shape, is_causal=bool(is_causal)), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
