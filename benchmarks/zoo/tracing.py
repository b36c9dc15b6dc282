"""From a PyTorch module to an ONNX file, and the inputs that such models take."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.workload import Draw, integers, normal

Axes: TypeAlias = Mapping[str, Mapping[int, str]]


def trace(
    path: Path,
    network: Any,
    forward: Callable[..., Any],
    examples: Mapping[str, Draw],
    axes: Axes,
    dynamo: bool = False,
) -> None:
    """Exports `forward(network, *inputs)`, by TorchScript or by `torch.export`."""
    import torch

    class Traced(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, *tensors: Any) -> Any:
            return forward(self.network, *tensors)

    random = np.random.default_rng(0)
    tensors = tuple(torch.from_numpy(draw(random)) for draw in examples.values())
    if dynamo:
        free = [dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO) for name in examples]
        exporter = {"dynamic_shapes": (tuple(free),), "external_data": False}
    else:
        exporter = {"dynamic_axes": axes, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(
            Traced().eval(), tensors, path, input_names=[*examples], dynamo=dynamo, **exporter
        )


def calibrated(network: Any) -> Any:
    """Untrained convolutions shrink their activations to nothing, which would hide wrong results.

    So the filters keep the variance, and each batch norm takes the statistics of a random batch.
    """
    import torch

    for layer in network.modules():
        match layer:
            case torch.nn.Conv2d():
                torch.nn.init.kaiming_normal_(layer.weight)
            case torch.nn.BatchNorm2d():
                layer.weight.data.uniform_(0.5, 1)
                layer.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.randn(2, 3, 224, 224))
    return network.eval()


def image(height: int = 224, width: int = 224, batch: int = 1) -> dict[str, Draw]:
    return {"x": normal(batch, 3, height, width)}


def text(batch: int, length: int, past: int = 0) -> dict[str, Draw]:
    return {
        "input_ids": integers(batch, length, low=1, high=20000),
        "attention_mask": integers(batch, past + length, low=1, high=2),
    }


def step(
    layers: int, heads: int, width: int, past: int, batch: int = 1, length: int = 1
) -> dict[str, Draw]:
    """A decoder's inputs for `length` new tokens. Each layer's keys come before its values."""
    return {
        **text(batch, length, past),
        "position_ids": lambda _: np.tile(past + np.arange(length), (batch, 1)),
        **{f"past_{n}": normal(batch, heads, past, width, scale=0.3) for n in range(2 * layers)},
    }


def trace_step(
    path: Path, decoder: Any, layers: int, heads: int, width: int, dynamo: bool = False
) -> None:
    """Exports a language model that takes its past keys and values, and gives them back longer."""
    from transformers import DynamicCache

    def forward(network: Any, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = DynamicCache()
        for number, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            # An update makes the layer, but would trace as a concatenation with nothing.
            cache.update(*(tensor[:, :, :0] for tensor in pair), number)
            cache.layers[number].keys, cache.layers[number].values = pair
        logits = network(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)[0]
        return logits, *(tensor for kept in cache.layers for tensor in (kept.keys, kept.values))

    examples = step(layers, heads, width, past=5, batch=2, length=3)
    axes = {name: {0: "B", 2: "P"} for name in examples}
    axes |= {"input_ids": {0: "B", 1: "T"}, "position_ids": {0: "B", 1: "T"}}
    axes["attention_mask"] = {0: "B", 1: "P + T"}
    trace(path, decoder, forward, examples, axes, dynamo)
