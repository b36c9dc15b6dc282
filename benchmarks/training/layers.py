"""The layers that the models are made of, as each library would have them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import tensmith

_EPSILON, _MOMENTUM = 1e-5, 0.1


@dataclass
class Layers:
    """`library` is the package. A batch norm leaves its new statistics in `buffers`."""

    library: Any
    parameters: Mapping[str, Any]
    buffers: dict[str, Any]

    def pair(self, name: str) -> tuple[Any, Any]:
        return self.parameters[f"{name}.w"], self.parameters[f"{name}.b"]


class TorchLayers(Layers):
    """Its library is `torch.nn.functional`."""

    def linear(self, name: str, x: Any) -> Any:
        return self.library.linear(x, *self.pair(name))

    def relu(self, x: Any) -> Any:
        return self.library.relu(x, inplace=True)

    def gelu(self, x: Any) -> Any:
        return self.library.gelu(x, approximate="tanh")

    def embedding(self, name: str, x: Any) -> Any:
        return self.library.embedding(x, self.parameters[name])

    def layer_norm(self, name: str, x: Any) -> Any:
        return self.library.layer_norm(x, x.shape[-1:], *self.pair(name), _EPSILON)

    def attention(self, q: Any, k: Any, v: Any) -> Any:
        return self.library.scaled_dot_product_attention(q, k, v, is_causal=True)

    def images(self, x: Any) -> Any:
        """oneDNN is fastest with the channels last."""
        return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)

    def convolution(self, name: str, x: Any, stride: int) -> Any:
        filters = self.parameters[f"{name}.filters"]
        return self.library.conv2d(x, filters, None, stride, filters.shape[-1] // 2)

    def batch_norm(self, name: str, x: Any) -> Any:
        running = self.buffers[f"{name}.mean"], self.buffers[f"{name}.variance"]
        return self.library.batch_norm(x, *running, *self.pair(name), True, _MOMENTUM, _EPSILON)

    def mean_pixel(self, x: Any) -> Any:
        return x.mean((2, 3))

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return self.library.cross_entropy(logits, labels)


class NumpyLayers(Layers):
    """Its library is NumPy, or one like it."""

    pixels = (2, 3)

    def linear(self, name: str, x: Any) -> Any:
        weight, bias = self.pair(name)
        return x @ weight.T + bias

    def relu(self, x: Any) -> Any:
        return self.library.maximum(x, 0)

    def gelu(self, x: Any) -> Any:
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
        return 0.5 * x * (1 + self.library.tanh(inner))

    def embedding(self, name: str, x: Any) -> Any:
        return self.parameters[name][x]

    def _standardized(self, x: Any, axes: tuple[int, ...]) -> tuple[Any, Any, Any]:
        centred = x - (mean := x.mean(axes, keepdims=True))
        variance = (centred * centred).mean(axes, keepdims=True)
        return centred * (1 / self.library.sqrt(variance + _EPSILON)), mean, variance

    def layer_norm(self, name: str, x: Any) -> Any:
        scale, bias = self.pair(name)
        return self._standardized(x, (-1,))[0] * scale + bias

    def attention(self, q: Any, k: Any, v: Any) -> Any:
        xp, places = self.library, self.library.arange(q.shape[-2])
        scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
        scores = xp.where(places <= places[:, None], scores, -np.inf)
        weights = xp.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    def images(self, x: Any) -> Any:
        return x

    def convolution(self, name: str, x: Any, stride: int) -> Any:
        given, b = {"x": x, "w": self.parameters[f"{name}.filters"]}, tensmith.FunctionBuilder()
        operands = [
            b.argument(at, tensmith.tensor_type(a.shape, a.dtype)) for at, a in given.items()
        ]
        pads = [given["w"].shape[-1] // 2] * 4
        y = b.graph("conv", *operands, strides=[stride] * 2, pads=pads)
        return tensmith.interpret(b.finish(y), given)

    def batch_norm(self, name: str, x: Any) -> Any:
        y, mean, variance = self._standardized(x, (0, *self.pixels))
        count = x.size // mean.size
        for key, seen in (
            (f"{name}.mean", mean),
            (f"{name}.variance", variance * count / (count - 1)),
        ):
            self.buffers[key] = (1 - _MOMENTUM) * self.buffers[key] + _MOMENTUM * seen.ravel()
        scale, bias = (vector.reshape(mean.shape) for vector in self.pair(name))
        return y * scale + bias

    def mean_pixel(self, x: Any) -> Any:
        return x.mean(self.pixels)

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        xp, shifted = self.library, logits - logits.max(-1, keepdims=True)
        right = xp.take_along_axis(shifted, labels[:, None], -1)[:, 0]
        return (xp.log(xp.exp(shifted).sum(-1)) - right).mean()


@dataclass
class JaxLayers(NumpyLayers):
    """XLA is fastest with the channels last, and with its own functions' derivatives."""

    jax: Any
    pixels = (1, 2)

    def relu(self, x: Any) -> Any:
        return self.jax.nn.relu(x)

    def attention(self, q: Any, k: Any, v: Any) -> Any:
        turned = (x.swapaxes(1, 2) for x in (q, k, v))
        return self.jax.nn.dot_product_attention(*turned, is_causal=True).swapaxes(1, 2)

    def images(self, x: Any) -> Any:
        return x.transpose(0, 2, 3, 1)

    def convolution(self, name: str, x: Any, stride: int) -> Any:
        filters, axes = self.parameters[f"{name}.filters"], ("NHWC", "OIHW", "NHWC")
        pads = [(filters.shape[-1] // 2,) * 2] * 2
        convolve = self.jax.lax.conv_general_dilated
        return convolve(x, filters, (stride, stride), pads, dimension_numbers=axes)

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        logs = self.jax.nn.log_softmax(logits)
        return -self.library.take_along_axis(logs, labels[:, None], -1).mean()
