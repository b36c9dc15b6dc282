"""Fourier transforms over several axes, one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.frontend.graph import Graph
from tensmith.frontend.torch.node import Node, imports
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size

# PyTorch numbers what it divides by: 1, the root of the length, or the length.
_NORMS = ("backward", "ortho", "forward")


def _norm(divisor: int, is_forward: bool) -> str:
    return _NORMS[divisor if is_forward else 2 - divisor]


@imports("_fft_c2c")
def _complex(
    g: Graph, n: Node, x: Value, axes: Sequence[int], divisor: int, is_forward: bool
) -> Value:
    for axis in axes:
        x = g.fft(x, axis=axis, inverse=not is_forward, norm=_norm(divisor, is_forward))
    return x


@imports("_fft_r2c")
def _from_real(
    g: Graph, n: Node, x: Value, axes: Sequence[int], divisor: int, is_half: bool
) -> Value:
    if not is_half:
        return _complex(g, n, g.to(x, n.element), axes, divisor, True)
    half = g.rfft(x, axis=axes[-1], norm=_norm(divisor, True))
    return _complex(g, n, half, axes[:-1], divisor, True)


@imports("_fft_c2r")
def _to_real(g: Graph, n: Node, x: Value, axes: Sequence[int], divisor: int, length: Size) -> Value:
    half = _complex(g, n, x, axes[:-1], divisor, False)
    return g.irfft(half, axis=axes[-1], n=length, norm=_norm(divisor, False))
