"""RNN, GRU and LSTM. The inputs' products are one matmul, before the loop over time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tensmith.frontend.forms import Passed
from tensmith.frontend.graph import Graph
from tensmith.frontend.loops import Outcome, loop
from tensmith.frontend.onnx.node import Node, imports
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import I64
from tensmith_dialect.views import flipped

from .control import row_at, tensors_in

_Activation = Callable[[Value], Value]
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _where_above(g: Graph, x: Value, bound: float, above: Value, below: Value | float) -> Value:
    return g.select(g.compare(x, bound, kind="gt"), above, below)


# Each activation, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda g, x: g.relu(x), ()),
    "tanh": (lambda g, x: g.tanh(x), ()),
    "sigmoid": (lambda g, x: g.sigmoid(x), ()),
    "softplus": (lambda g, x: g.softplus(x), ()),
    "softsign": (lambda g, x: g.div(x, g.add(g.abs(x), 1)), ()),
    "leakyrelu": (lambda g, a, x: _where_above(g, x, 0, x, g.mul(x, a)), (0.01,)),
    "thresholdedrelu": (lambda g, a, x: _where_above(g, x, a, x, 0), (1.0,)),
    "elu": (lambda g, a, x: _where_above(g, x, 0, x, g.mul(g.expm1(x), a)), (1.0,)),
    "affine": (lambda g, a, b, x: g.fma(x, a, b), (1.0, 0.0)),
    "scaledtanh": (lambda g, a, b, x: g.mul(g.tanh(g.mul(x, b)), a), (1.0, 1.0)),
    "hardsigmoid": (lambda g, a, b, x: g.clamp(g.fma(x, a, b), 0, 1), (0.2, 0.5)),
}


def _activations(g: Graph, n: Node, names: Sequence[str]) -> Iterator[_Activation]:
    """Those that take an alpha or a beta use up the node's lists in their order."""
    given = [iter(n[name] or ()) for name in ("activation_alpha", "activation_beta")]
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise CompileError(f"it has no activation '{name}'")
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = [next(each, default) for each, default in zip(given, defaults, strict=False)]
        yield partial(function, g, *numbers)


@dataclass(frozen=True)
class _Cell:
    """One direction. Each method takes x W + bias, and gives the next state."""

    g: Graph
    n: Node
    recurrence: Value  # [hidden, gates * hidden]
    bias: Value | None
    peepholes: Value | None
    activations: Sequence[_Activation]

    def gates(self, x: Value, first: int, count: int = 1) -> Value:
        hidden = self.recurrence.tensor.shape[0]
        return self.g.part(x, -1, first * hidden, (first + count) * hidden)

    def activate(self, which: int, x: Value) -> Value:
        limit = self.n["clip"]
        return self.activations[which](x if limit is None else self.g.clamp(x, -limit, limit))

    def recurrent(self, h: Value, first: int, count: int) -> Value:
        y = self.g.matmul(h, self.gates(self.recurrence, first, count))
        return self.g.add(y, self.gates(self.bias, first, count)) if self.bias else y

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self.activate(0, self.g.add(x, self.recurrent(h, 0, 1)))]

    def gru(self, x: Value, h: Value) -> list[Value]:
        g = self.g
        both = self.activate(0, g.add(self.gates(x, 0, 2), self.recurrent(h, 0, 2)))
        update, reset = self.gates(both, 0), self.gates(both, 1)
        if self.n["linear_before_reset"]:
            recalled = g.mul(reset, self.recurrent(h, 2, 1))
        else:
            recalled = self.recurrent(g.mul(reset, h), 2, 1)
        new = self.activate(1, g.add(self.gates(x, 2), recalled))
        return [g.add(g.mul(g.sub(1, update), new), g.mul(update, h))]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        g, sums = self.g, self.g.add(x, self.recurrent(h, 0, 4))

        def gate(which: int, cell: Value) -> Value:
            y = self.gates(sums, which)
            y = g.add(y, g.mul(self.gates(self.peepholes, which), cell)) if self.peepholes else y
            return self.activate(0, y)

        write = gate(0, c)
        keep = g.sub(1, write) if self.n["input_forget"] else gate(2, c)
        c = g.add(g.mul(keep, c), g.mul(write, self.activate(1, self.gates(sums, 3))))
        return [g.mul(gate(1, c), self.activations[2](c)), c]


@imports(*_GATES)
def _recurrent(g: Graph, n: Node, x: Value, w: Value, r: Value, *more: Value | None) -> list[Value]:
    bias, lengths, *initial, peepholes = [*more, None, None, None, None, None][:5]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    if n["direction"] not in backwards or {v.tensor.rank for v in (x, w, r)} != {3}:
        raise CompileError("it needs a known direction, and X, W and R of rank 3")
    directions, each = backwards[n["direction"]], len(_USUAL[n.op])
    activations = list(_activations(g, n, n["activations"] or _USUAL[n.op] * 2))
    if len(activations) < each * len(directions):
        raise CompileError(f"it needs {each} activations for each direction")

    def swapped(value: Value) -> Value:
        return g.transpose(value, perm=[1, 0, 2]) if n["layout"] else value

    def of_direction(value: Value, at: int) -> Value:
        return g.squeeze(g.part(value, 0, at, at + 1), axes=[0])

    x, hidden, results = swapped(x), r.tensor.shape[2], []
    zeros = g.filled(0, x.tensor.with_shape((x.tensor.shape[1], hidden)))
    for at, is_backwards in enumerate(directions):
        inputs, recurrent_bias = g.matmul(x, g.transpose(of_direction(w, at))), None
        if bias:
            own, recurrent_bias = g.results("split", of_direction(bias, at), num_outputs=2)
            inputs = g.add(inputs, own)
        cell = _Cell(
            g,
            n,
            g.transpose(of_direction(r, at)),
            recurrent_bias,
            of_direction(peepholes, at) if peepholes else None,
            activations[at * each :],
        )
        states = initial[: 2 if n.op == "LSTM" else 1]
        start = [of_direction(swapped(state), at) if state else zeros for state in states]
        results.append(_over_time(cell, inputs, start, lengths, is_backwards))
    *finals, y = (
        g.concat(*(g.unsqueeze(value, axes=[-3]) for value in values), axis=-3)
        for values in zip(*results, strict=True)
    )
    return [g.transpose(y, perm=[2, 0, 1, 3]) if n["layout"] else y, *map(swapped, finals)]


def _over_time(
    cell: _Cell, inputs: Value, start: Sequence[Value], lengths: Value | None, is_backwards: bool
) -> list[Value]:
    """The last states, and then every step's output. Past its length a sequence stands still.

    ONNX leaves the last states of an empty sequence open. ONNX Runtime's are zeros.
    """
    g, steps = cell.g, inputs.tensor.shape[0]

    def step(number: Value, carried: Sequence[Passed]) -> Outcome:
        states = tensors_in(carried)
        time = g.sub(g.size(steps - 1), number) if is_backwards else number
        new: list[Value] = getattr(cell, cell.n.op.lower())(row_at(g, inputs, 0, time), *states)
        if not lengths:
            return Outcome(new, new[:1])
        lasts = g.compare(time, g.along(g.to(lengths, time.tensor.element), 0, 2), kind="lt")
        held = (g.select(lasts, a, b) for a, b in zip(new, states, strict=True))
        return Outcome([*held], [g.select(lasts, new[0], 0)])

    end = loop(g, steps, Outcome(start), step)
    finals, (y,) = tensors_in(end.carried), end.rows
    if lengths or not isinstance(steps, int) or steps == 0:
        taken = (
            g.min(g.along(g.to(lengths, I64), 0, 2), g.size(steps)) if lengths else g.size(steps)
        )
        finals = [g.select(g.compare(taken, 0, kind="gt"), state, 0) for state in finals]
    return [*finals, flipped(g, y, 0) if is_backwards else y]
