"""Definitions of the fused ops that `torch.nn`'s transformer layers call in inference, and its
LSTM cells on a GPU.

PyTorch has no decomposition of them.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # the kind of a mask whose axes are the batch and the keys


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Whatever is not 0 in the mask hides a key."""
    parts = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts)
    visible = None if mask is None else mask == 0
    if visible is not None and mask_type == _KEY_PADDING:
        visible = visible[:, None, None]
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if visible is None else scores.where(visible, -math.inf)).softmax(-1)
        y, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
    else:
        y, weights = functional.scaled_dot_product_attention(q, k, v, visible), q.new_empty(0)
    return functional.linear(y.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, *given: Any) -> Tensor:
    use_gelu, norm_first, epsilon = given[6:9]
    norms, up, down = (given[9:11], given[11:13]), given[13:15], given[15:17]
    mask, mask_type = (*given[17:], None, None)[:2]
    attention: tuple[Any, ...] = (*given[:6], mask, False, False, mask_type)
    activation = functional.gelu if use_gelu else functional.relu

    def attended(x: Tensor) -> Tensor:
        return _attention(x, x, x, *attention)[0]

    def fed_forward(x: Tensor) -> Tensor:
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, norm in zip((attended, fed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, x.shape[-1:], *norm, epsilon))
        else:
            x = functional.layer_norm(x + block(x), x.shape[-1:], *norm, epsilon)
    return x


def _lstm_cell(x: Tensor, h: Tensor, cell: Tensor, *biases: Tensor) -> tuple[Tensor, ...]:
    """`x` and `h` have been multiplied by their weights. The last result is the gates."""
    enter, keep, new, leave = sum(biases, x + h).chunk(4, 1)
    gates = enter, keep, new, leave = enter.sigmoid(), keep.sigmoid(), new.tanh(), leave.sigmoid()
    cell = keep * cell + enter * new
    return leave * cell.tanh(), cell, torch.cat(gates, 1)


def _lstm_cell_backward(
    dh: Tensor | None, dc: Tensor | None, before: Tensor, cell: Tensor, gates: Tensor, _: bool
) -> tuple[Tensor, ...]:
    """The gradients of the gates' inputs, of the cell before, and of a bias."""
    dh, dc = (torch.zeros_like(cell) if x is None else x for x in (dh, dc))
    (enter, keep, new, leave), shown = gates.chunk(4, 1), cell.tanh()
    dc = dc + dh * leave * (1 - shown * shown)
    parts = (
        dc * new * enter * (1 - enter),
        dc * before * keep * (1 - keep),
        dc * enter * (1 - new * new),
        dh * shown * leave * (1 - leave),
    )
    return (joined := torch.cat(parts, 1)), dc * keep, joined.sum(0)


DEFINITIONS = {
    torch.ops.aten._thnn_fused_lstm_cell.default: _lstm_cell,
    torch.ops.aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
