"""The models. Each gives its first parameters, a batch, and its loss over some `layers`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from benchmarks.workload import Draw, integers, normal

Draws: TypeAlias = dict[str, Draw]


class Model(Protocol):
    @property
    def optimizer(self) -> Literal["adam", "momentum"]: ...
    def parameters(self) -> Draws: ...
    def buffers(self) -> Draws: ...
    def batch(self) -> Draws: ...
    def loss(self, layers: Any, x: Any, labels: Any) -> Any: ...


def _filled(size: int, number: float) -> Draw:
    return lambda random: np.full(size, number, np.float32)


def _linear(name: str, inputs: int, outputs: int) -> Draws:
    return {
        f"{name}.w": normal(outputs, inputs, scale=inputs**-0.5),
        f"{name}.b": _filled(outputs, 0),
    }


def _norm(name: str, width: int) -> Draws:
    return {f"{name}.w": _filled(width, 1), f"{name}.b": _filled(width, 0)}


def _joined(parts: Iterator[Mapping[str, Draw]]) -> Draws:
    return {name: draw for part in parts for name, draw in part.items()}


@dataclass(frozen=True)
class MLP:
    rows: int = 256
    widths: Sequence[int] = (784, 1024, 1024, 10)
    optimizer: Literal["adam", "momentum"] = "adam"

    def parameters(self) -> Draws:
        pairs = enumerate(itertools.pairwise(self.widths))
        return _joined(_linear(str(at), *pair) for at, pair in pairs)

    def buffers(self) -> Draws:
        return {}

    def batch(self) -> Draws:
        labels = integers(self.rows, high=self.widths[-1])
        return {"x": normal(self.rows, self.widths[0]), "labels": labels}

    def loss(self, layers: Any, x: Any, labels: Any) -> Any:
        for at in range(len(self.widths) - 1):
            x = layers.linear(str(at), layers.relu(x) if at else x)
        return layers.cross_entropy(x, labels)


@dataclass(frozen=True)
class ResNet:
    """He et al.'s for CIFAR-10. Each stage after the first halves the image."""

    images: int = 32
    side: int = 32
    widths: Sequence[int] = (32, 64, 128)
    blocks: int = 2
    optimizer: Literal["adam", "momentum"] = "momentum"

    def _blocks(self) -> Iterator[tuple[str, int, int]]:
        widths = [self.widths[0], *(width for width in self.widths for _ in range(self.blocks))]
        return ((str(at), *pair) for at, pair in enumerate(itertools.pairwise(widths)))

    def _filters(self) -> dict[str, tuple[int, int, int, int]]:
        shapes = {"stem": (self.widths[0], 3, 3, 3)}
        for name, inputs, width in self._blocks():
            shapes |= {f"{name}.0": (width, inputs, 3, 3), f"{name}.1": (width, width, 3, 3)}
            shapes |= {f"{name}.skip": (width, inputs, 1, 1)} if inputs != width else {}
        return shapes

    def parameters(self) -> Draws:
        layers = (
            {f"{name}.filters": normal(*shape, scale=math.prod(shape[1:]) ** -0.5)}
            | _norm(name, shape[0])
            for name, shape in self._filters().items()
        )
        return _joined(layers) | _linear("head", self.widths[-1], 10)

    def buffers(self) -> Draws:
        return _joined(
            {f"{name}.mean": _filled(shape[0], 0), f"{name}.variance": _filled(shape[0], 1)}
            for name, shape in self._filters().items()
        )

    def batch(self) -> Draws:
        images = normal(self.images, 3, self.side, self.side)
        return {"x": images, "labels": integers(self.images, high=10)}

    def loss(self, layers: Any, x: Any, labels: Any) -> Any:
        def layer(name: str, x: Any, stride: int = 1) -> Any:
            return layers.batch_norm(name, layers.convolution(name, x, stride))

        x = layers.relu(layer("stem", layers.images(x)))
        for name, inputs, width in self._blocks():
            stride = 1 if inputs == width else 2
            y = layer(f"{name}.1", layers.relu(layer(f"{name}.0", x, stride)))
            x = layers.relu(y + (x if stride == 1 else layer(f"{name}.skip", x, stride)))
        return layers.cross_entropy(layers.linear("head", layers.mean_pixel(x)), labels)


@dataclass(frozen=True)
class GPT:
    sequences: int = 2
    tokens: int = 512
    width: int = 256
    heads: int = 4
    depth: int = 4
    vocabulary: int = 4096
    optimizer: Literal["adam", "momentum"] = "adam"

    def parameters(self) -> Draws:
        width = self.width
        parts: dict[str, Callable[[str], Draws]] = {
            "norm0": lambda name: _norm(name, width),
            "qkv": lambda name: _linear(name, width, 3 * width),
            "out": lambda name: _linear(name, width, width),
            "norm1": lambda name: _norm(name, width),
            "up": lambda name: _linear(name, width, 4 * width),
            "down": lambda name: _linear(name, 4 * width, width),
        }
        return {
            "words": normal(self.vocabulary, width, scale=0.02),
            "places": normal(self.tokens, width, scale=0.02),
            **_joined(parts[x](f"{at}.{x}") for at in range(self.depth) for x in parts),
            **_norm("norm", width),
            **_linear("head", width, self.vocabulary),
        }

    def buffers(self) -> Draws:
        return {}

    def batch(self) -> Draws:
        draw = integers(self.sequences, self.tokens, high=self.vocabulary)
        return {"x": draw, "labels": draw}

    def loss(self, layers: Any, x: Any, labels: Any) -> Any:
        x = layers.embedding("words", x) + layers.parameters["places"]
        for at in range(self.depth):
            qkv = layers.linear(f"{at}.qkv", layers.layer_norm(f"{at}.norm0", x))
            qkv = qkv.reshape(self.sequences, self.tokens, 3, self.heads, -1)
            seen = layers.attention(*(qkv[:, :, part].swapaxes(1, 2) for part in range(3)))
            x = x + layers.linear(f"{at}.out", seen.swapaxes(1, 2).reshape(x.shape))
            hidden = layers.gelu(layers.linear(f"{at}.up", layers.layer_norm(f"{at}.norm1", x)))
            x = x + layers.linear(f"{at}.down", hidden)
        logits = layers.linear("head", layers.layer_norm("norm", x))
        return layers.cross_entropy(logits.reshape(-1, self.vocabulary), labels.reshape(-1))
