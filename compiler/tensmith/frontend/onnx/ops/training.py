"""One step of an optimizer."""

from __future__ import annotations

from collections.abc import Callable

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F64

_DOMAIN = "ai.onnx.preview.training"
# (graph, node, rate, the step's number, tensor, gradient, *states) -> the new tensor and states
_Rule = Callable[..., list[Value]]


def _optimizer(op: str, states: int) -> Callable[[_Rule], _Rule]:
    """Its inputs are all the tensors, then their gradients, and then each state of them all."""

    def register(rule: _Rule) -> _Rule:
        @imports(f"{_DOMAIN}.{op}")
        def step(g: Graph, n: Node, rate: Value, number: Value, *given: Value) -> list[Value]:
            count, rest = divmod(len(given), 2 + states)
            if rest:
                raise CompileError(f"it takes {2 + states} inputs for each tensor")
            rate, number = (g.to(g.shaped(each, ()), F64) for each in (rate, number))
            updates = [
                rule(g, n, rate, number, x, g.add(g.mul(x, n["norm_coefficient"]), gradient), *own)
                for x, gradient, *own in (given[at::count] for at in range(count))
            ]
            return [value for kind in zip(*updates, strict=True) for value in kind]

        return rule

    return register


def _descended(g: Graph, x: Value, rate: Value, direction: Value) -> Value:
    return g.sub(x, g.mul(g.to(rate, x.tensor.element), direction))


@_optimizer("Adagrad", 1)
def _adagrad(
    g: Graph, n: Node, rate: Value, number: Value, x: Value, gradient: Value, squares: Value
) -> list[Value]:
    squares = g.add(squares, g.mul(gradient, gradient))
    rate = g.div(rate, g.fma(number, n["decay_factor"], 1))
    return [_descended(g, x, rate, g.div(gradient, g.add(g.sqrt(squares), n["epsilon"]))), squares]


@_optimizer("Adam", 2)
def _adam(
    g: Graph, n: Node, rate: Value, number: Value, x: Value, gradient: Value, *moments: Value
) -> list[Value]:
    decays, news = (n["alpha"], n["beta"]), (gradient, g.mul(gradient, gradient))
    mean, squares = (
        g.add(g.mul(old, decay), g.mul(new, 1 - decay))
        for old, new, decay in zip(moments, news, decays, strict=True)
    )
    first, second = (g.sub(1, g.pow(decay, number)) for decay in decays)
    unbiased = g.div(g.mul(rate, g.sqrt(second)), first)
    rate = g.select(g.compare(number, 0, kind="gt"), unbiased, rate)
    x = _descended(g, x, rate, g.div(mean, g.add(g.sqrt(squares), n["epsilon"])))
    return [g.mul(x, 1 - n["norm_coefficient_post"]), mean, squares]


@_optimizer("Momentum", 1)
def _momentum(
    g: Graph, n: Node, rate: Value, number: Value, x: Value, gradient: Value, speed: Value
) -> list[Value]:
    if n["mode"] not in ("standard", "nesterov"):
        raise CompileError(f"it has no mode '{n['mode']}'")
    push = g.select(g.compare(number, 0, kind="gt"), g.mul(gradient, n["beta"]), gradient)
    speed = g.add(g.mul(speed, n["alpha"]), push)
    direction = speed if n["mode"] == "standard" else g.add(gradient, g.mul(speed, n["alpha"]))
    return [_descended(g, x, rate, direction), speed]
