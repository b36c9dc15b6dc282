"""Keeps PyTorch from choosing among its CUDA kernels for attention while it traces a graph.
Their ops pass private state from the forward graph to the backward one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tensmith_dialect.views import inverse

from .tensors import Order, memory_order


@contextlib.contextmanager
def portable_attention(graph: torch.fx.GraphModule) -> Iterator[None]:
    """A checkpointed block or a branch is a module of its own inside `graph`."""
    for part in (x for x in graph.modules() if isinstance(x, torch.fx.GraphModule)):
        for node in part.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
            node.target = _laid_out
            node.args = memory_order(node.meta["example_value"]), *node.args
        part.recompile()
    with sdpa_kernel(SDPBackend.MATH):
        yield


def _laid_out(order: Order, *positional: Any, **named: Any) -> torch.Tensor:
    """Later views count on the strides that the CUDA kernel would have given."""
    y = _attention(*positional, **named)
    return y.permute(order).contiguous().permute(inverse(order)) if order else y.contiguous()


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **named: Any,
) -> torch.Tensor:
    """By the CPU's op where that applies, which saves only each row's sum for the gradient."""
    is_plain = not dropout_p and not (attn_mask is not None and attn_mask.requires_grad)
    is_even = query.ndim == 4 and key.shape == value.shape and key.shape[::3] == query.shape[::3]
    if not (is_plain and is_even and (named.get("enable_gqa") or key.shape[1] == query.shape[1])):
        given = attn_mask, dropout_p, is_causal
        return scaled_dot_product_attention(query, key, value, *given, **named)
    is_cast = torch.is_autocast_enabled(query.device.type) and query.dtype is not torch.float64
    dtype = torch.get_autocast_dtype(query.device.type) if is_cast else query.dtype
    if attn_mask is not None:
        is_flags = attn_mask.dtype is torch.bool
        attn_mask = (torch.where(attn_mask, 0, -torch.inf) if is_flags else attn_mask).to(dtype)
    operands = (x.to(dtype) for x in (query, key, value))
    y: torch.Tensor = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *operands, 0.0, is_causal, attn_mask=attn_mask, scale=named.get("scale")
    )[0]
    return y
