"""How each engine trains a model. A trainer holds the state, and a call of it takes one step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import tensmith
from tensmith_dialect.types import Array

from .layers import JaxLayers, NumpyLayers, TorchLayers
from .models import Model

_RATE, _DECAYS, _EPSILON = 1e-3, (0.9, 0.999), 1e-8
_MOMENTS = {"adam": 2, "momentum": 1}
Arrays: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Trainer:
    """`state` gives the parameters, the running mean of their gradients, and the buffers."""

    step: Callable[[Array, Array], Any]
    state: Callable[[], Iterable[Iterable[Any]]]

    def __call__(self, x: Array, labels: Array) -> Array:
        return np.array(self.step(x, labels))


def _updated(xp: Any, count: Any, gradient: Any, weight: Any, *moments: Any) -> list[Any]:
    """The weight and its moments after step `count`: Adam's for two, and else with momentum."""
    first, second = _DECAYS
    if not moments[1:]:
        return [weight - _RATE * (velocity := first * moments[0] + gradient), velocity]
    mean = first * moments[0] + (1 - first) * gradient
    square = second * moments[1] + (1 - second) * gradient * gradient
    spread = xp.sqrt(square) * (1 - second**count) ** -0.5 + _EPSILON
    return [weight - _RATE / (1 - first**count) * mean / spread, mean, square]


def _with_moments(model: Model, start: Arrays) -> dict[str, list[Array]]:
    count = _MOMENTS[model.optimizer]
    return {
        name: [start[name], *(np.zeros_like(start[name]) for _ in range(count))]
        for name in model.parameters()
    }


def _parts(state: Arrays, buffers: Arrays, model: Model) -> list[list[Any]]:
    trained = [[state[name][at] for name in model.parameters()] for at in range(2)]
    return [*trained, [buffers[name] for name in model.buffers()]]


def with_jit(model: Model, start: Arrays, **options: Any) -> Trainer:
    """The whole step is one call, which writes into the arrays that it is given."""

    def step(state: Arrays, buffers: Arrays, count: Array, x: Array, labels: Array) -> Any:
        def loss(parameters: Arrays) -> Any:
            layers = NumpyLayers(np, parameters, {**buffers})
            return model.loss(layers, x, labels), layers.buffers

        derive = tensmith.value_and_grad(loss, has_aux=True)
        (value, seen), gradients = derive({name: own[0] for name, own in state.items()})
        count += 1
        for name, own in state.items():
            for array, new in zip(own, _updated(np, count, gradients[name], *own), strict=True):
                array[...] = new
        for name, array in buffers.items():
            array[...] = seen[name]
        return value

    state, buffers = _with_moments(model, start), {name: start[name] for name in model.buffers()}
    count, fast = np.zeros((), np.float32), tensmith.jit(step, **options)
    return Trainer(
        lambda *batch: fast(state, buffers, count, *batch), lambda: _parts(state, buffers, model)
    )


def with_jax(model: Model, start: Arrays, jax: Any) -> Trainer:
    def step(state: Arrays, buffers: Arrays, count: Any, x: Any, labels: Any) -> Any:
        def loss(parameters: Arrays) -> Any:
            layers = JaxLayers(jax.numpy, parameters, {**buffers}, jax)
            return model.loss(layers, x, labels), layers.buffers

        derive = jax.value_and_grad(loss, has_aux=True)
        (value, seen), gradients = derive({name: own[0] for name, own in state.items()})
        new = {x: _updated(jax.numpy, count + 1, gradients[x], *own) for x, own in state.items()}
        return value, [new, seen, count + 1]

    buffers = {name: start[name] for name in model.buffers()}
    held = jax.tree.map(jax.numpy.array, [_with_moments(model, start), buffers, np.float32(0)])
    fast = jax.jit(step, donate_argnums=(0, 1, 2))

    def call(*batch: Array) -> Any:
        value, held[:] = jax.block_until_ready(fast(*held, *batch))
        return value

    return Trainer(call, lambda: _parts(held[0], held[1], model))


def with_torch(model: Model, start: Arrays, torch: Any, backend: Any, **options: Any) -> Trainer:
    """With PyTorch's fused optimizers, which are its fastest on a CPU."""
    weights = {name: torch.from_numpy(start[name]).requires_grad_() for name in model.parameters()}
    buffers = {name: torch.from_numpy(start[name]) for name in model.buffers()}
    layers = TorchLayers(torch.nn.functional, weights, buffers)
    if model.optimizer == "adam":
        optimizer = torch.optim.Adam(weights.values(), _RATE, _DECAYS, _EPSILON, fused=True)
    else:
        optimizer = torch.optim.SGD(weights.values(), _RATE, _DECAYS[0], fused=True)

    def loss(x: Any, labels: Any) -> Any:
        return model.loss(layers, x, labels)

    forward = torch.compile(loss, backend=backend, fullgraph=True, **options) if backend else loss

    def step(*batch: Array) -> Any:
        optimizer.zero_grad()
        with torch.enable_grad():
            (value := forward(*map(torch.from_numpy, batch))).backward()
        optimizer.step()
        return value.item()

    def state() -> list[list[Any]]:
        key = "exp_avg" if model.optimizer == "adam" else "momentum_buffer"
        means = [optimizer.state[x][key] for x in weights.values()]
        return [
            [x.detach().numpy() for x in xs] for xs in (weights.values(), means, buffers.values())
        ]

    return Trainer(step, state)
