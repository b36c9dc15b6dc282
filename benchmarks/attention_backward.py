"""Attention and its three gradients. PyTorch's form is its flash attention for the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np

import tensmith
from tensmith_dialect.types import Array

from .nearby.cases import TARGET, label
from .workload import Workload, normal, widened


class _Gradients(Workload):
    def reference(self) -> list[Array]:
        """PyTorch's, in float64."""
        import torch

        assert self.torch
        tensors = map(torch.from_numpy, widened(self.draw().inputs).values())
        return [x.numpy() for x in self.torch(torch, *tensors)]


def _gradients(*shape: int, is_causal: bool) -> Workload:
    """`shape` has the batch, the heads, the tokens and a head's width."""

    def loss(q: Any, k: Any, v: Any, dy: Any) -> Any:
        s, positions = q @ k.swapaxes(-1, -2) * shape[-1] ** -0.5, np.arange(shape[-2])
        s = np.where(positions[:, None] >= positions, s, -np.inf) if is_causal else s
        e = np.exp(s - s.max(-1, keepdims=True))
        return (e / e.sum(-1, keepdims=True) @ v * dy).sum()

    def in_numpy(q: Any, k: Any, v: Any, dy: Any) -> Any:
        """It returns the loss too, or the compiler might leave out part of the forward pass."""
        value, gradients = tensmith.value_and_grad(loss, (0, 1, 2))(q, k, v, dy)
        return *gradients, value

    def in_torch(torch: Any, q: Any, k: Any, v: Any, dy: Any) -> Any:
        given = [x.requires_grad_() for x in (q, k, v)]
        with torch.enable_grad():
            y = torch.nn.functional.scaled_dot_product_attention(*given, is_causal=is_causal)
        return torch.autograd.grad(y, given, dy)

    name = f"backward_{label(*shape)}" + "_causal" * is_causal
    inputs = dict.fromkeys(("q", "k", "v", "dy"), normal(*shape))
    forms = {"numpy": in_numpy, "torch": in_torch}
    return _Gradients(name, "", TARGET, inputs, traces=True, checked=3, **forms)


_ALL = (
    _gradients(2, 4, 512, 64, is_causal=True),
    _gradients(2, 4, 512, 64, is_causal=False),
    _gradients(1, 4, 2048, 64, is_causal=True),
    _gradients(1, 1, 2048, 128, is_causal=True),
)
BACKWARD = {workload.name: workload for workload in _ALL}
