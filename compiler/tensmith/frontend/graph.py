"""Builds the imported graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.graph.simplify.redundancy import dead_ops, without_dead_ops
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, conditions_of, rewrite
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import InputError, SizeConflict
from tensmith_dialect.ir import Block, Function, Module, Op, Port, Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ops import definition_of
from tensmith_dialect.site import normal_axis
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I64, UI32, UI64, TensorType
from tensmith_dialect.views import cast, resized, with_shape

from .broadcasting import aligned
from .contents import Contents, is_small
from .guards import proved
from .recognize import recognize
from .source import Facts
from .symbolic import NotSymbolic, is_symbolic

# A tensor up to this many elements is a literal in the text. A larger one is a parameter.
SMALL = 32
# A size may repeat the one before it many times, so a chain of them grows exponentially. One with
# more divisions, minima and maxima than this gets a name.
_MAX_CLAMPS = 256
# Each doubles the code of a loop's step.
MAX_DISPUTES = 4


def _pruned(function: Function) -> Function:
    """An op may have been built only for its shape, which is right only under its conditions."""
    dead = {op for op in dead_ops(function) if conditions_of(op, {})}

    def keep_conditions(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        results = b.keep(op, operands)
        for condition in conditions_of(op, {}):
            b.require(condition)
        return results

    return without_dead_ops(rewrite(function, keep_conditions, among=dead.__contains__))


class Disputed(Exception):
    """The steps of a loop disagree on whether `slack` is negative, so no guard serves them all."""

    def __init__(self, slack: Size) -> None:
        self.slack = slack


class Graph(Contents):
    """`g.add(x, 1.0)` builds `graph.add`."""

    def __init__(self, facts: Facts, seed: str | None = None) -> None:
        super().__init__(facts)
        self.arguments: dict[str, Value] = {}
        self._outermost, self._parameters = self.ops, dict[str, Value]()
        self.steps: list[Value] = []  # the numbers of the steps that it is in
        self.answers: dict[Size, bool] = {}  # to the disputes whose sides it is in
        self._seed, self._draws, self._is_optional = seed, 0, False

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return functools.partial(self.graph, name.removesuffix("_"))

    def argument(self, name: str, hint: str | None = None) -> Value:
        """The next input. It keeps its declared type, so every variant has the same signature."""
        type, fixed = self.facts.inputs[name], self.facts.fixed
        value = self.arguments[name] = Value(type, hint)
        for size in sorted(sizes.names_of(type.shape) & fixed.keys()):
            self.require(Condition(sizes.symbol(size), "eq", fixed[size], f"{size} is fixed"))
        if (shape := type.substitute(fixed).shape) != type.shape:
            attributes = {"shape": shape, "allowzero": 0 in shape}
            value = self.create("graph.reshape", [value], attributes).result
        self.inputs[value] = name
        return self.literal(self.facts.values[name]) if name in self.facts.values else value

    def module(self, results: Mapping[str, Value], encodings: Mapping[str, str] = {}) -> Module:
        """Ends the graph, and names the ops that it spells out."""
        self.create("func.return", [*results.values()])
        body = Block([*self.arguments.values()], self.ops)
        inputs = (Port(x, seed=x == self._seed, encoding=encodings.get(x)) for x in self.arguments)
        ports = tuple(inputs), tuple(Port(x, encoding=encodings.get(x)) for x in results)
        return Module.of(without_dead_ops(recognize(_pruned(Function("main", body, *ports)))))

    def graph(self, name: str, /, *operands: Value | float, **attributes: Any) -> Value:
        if len(operands) > 1 and (name == "matmul" or definition_of(f"graph.{name}").pointwise):
            values = [x for x in operands if isinstance(x, Value)]
            fitted = iter(aligned(self, values, trailing=2 * (name == "matmul")) if values else ())
            operands = tuple(next(fitted) if isinstance(x, Value) else x for x in operands)
        result = super().graph(name, *operands, **attributes)
        if not ((op := self.ops[-1]).operands and all(map(self.known.__contains__, op.operands))):
            return result
        is_exact = definition_of(op.name).exact or not result.tensor.element.is_float
        if not (is_exact and is_small(result.tensor, SMALL)):
            return result
        try:
            self._evaluate(op, proved)
        except (NotSymbolic, InputError):
            return result  # the generated code computes it, or fails the call
        array = self.known[result]
        if is_symbolic(array) and result.type != TensorType((), I64):
            return result
        self.ops.pop()
        return self.size(array.item()) if is_symbolic(array) else self.literal(array)

    def results(self, name: str, /, *operands: Value, **attributes: Any) -> Sequence[Value]:
        """An op with several results."""
        return self.create(f"graph.{name}", operands, attributes).results

    def binding(self, name: str, /, *operands: Value, **attributes: Any) -> Sequence[Value]:
        """An op that binds a size. The same op on the same data gives the same size."""

        def build() -> Sequence[Value]:
            binds = [str(self.late_size())]
            return self.with_pinned(self.results(name, *operands, **attributes, binds=binds))

        return self.shared((name, *map(self.original, operands), *attributes.items()), build)

    def create(self, name: str, operands: Sequence[Value] = (), *rest: Any, **more: Any) -> Op:
        """An op may need a number where the example breaks its conditions: a 1 broadcasts."""
        try:
            op = super().create(name, operands, *rest, **more)
        except SizeConflict:
            names = sizes.names_of(size for x in operands for size in x.tensor.shape)
            if single := [name for name in names if self.example.get(name) == 1]:
                raise self.undecided(single) from None
            raise
        for condition in op.conditions or () if self.example and name != "graph.require" else ():
            sides = (condition.left, condition.right)
            left, right = (sizes.substitute(side, self.example) for side in sides)
            if Condition(left, condition.relation, right, "").decide() is False:
                ones = [side for side, n in zip(sides, (left, right), strict=True) if n == 1]
                # The example may never come to this op, or come to it with other late sizes.
                is_certain = not (self._is_optional or self.is_late(*sides))
                if names := sizes.names_of(ones) or sizes.names_of(sides if is_certain else ()):
                    raise self.undecided(names)
        return op

    @contextlib.contextmanager
    def optionally(self) -> Iterator[None]:
        """Meanwhile it builds ops that a call may not come to."""
        outer, self._is_optional = self._is_optional, True
        try:
            yield
        finally:
            self._is_optional = outer

    @property
    def is_repeated(self) -> bool:
        """Whether the ops that it builds now serve more than one step of a loop."""
        return any(x not in self.known or is_symbolic(self.known[x]) for x in self.steps)

    def at_least(self, a: Size, b: Size, likely: bool) -> bool:
        slack, signs = a - b, (lambda n: n < 0, lambda n: n >= 0)
        may_vary = self.is_repeated and self.is_late(slack) and len(self.answers) < MAX_DISPUTES
        if slack in self.answers or (may_vary and all(self.has_failed(slack, x) for x in signs)):
            return self.answer(slack)
        return super().at_least(a, b, likely)

    def answer(self, slack: Size) -> bool:
        """Whether `slack` is 0 or more, in a step that is built once for each answer."""
        if (verdict := self.answers.get(slack, Condition(slack, "ge", 0, "").decide())) is None:
            raise Disputed(slack)
        return verdict

    def short(self, size: Size, most: int) -> Size:
        """`size`, or if that is too involved, a name that the call computes."""
        if isinstance(size, int) or sizes.clamps_in(size) <= most:
            return size
        return self.counted(self.size(size), self.undecided(sizes.names(size)))

    def shortened(self, x: Value, axes: Iterable[int], most: int = _MAX_CLAMPS) -> Value:
        for axis in axes:
            if (name := self.short(size := x.tensor.shape[axis], most)) != size:
                x = resized(self, x, axis, name)
        return x

    def stored(self, name: str, type: TensorType) -> Value:
        """One of the weights. It stands outside all regions, so that branches share it."""
        if is_small(type, SMALL) and name not in self.facts.variables:
            return self.literal(np.array(self.weights[name], type.element.dtype))
        if name not in self._parameters:
            self._parameters[name] = self.graph("parameter", name=name, type=type)
            self._outermost.append(self.ops.pop())
        return self._parameters[name]

    # Random numbers

    @contextlib.contextmanager
    def in_step(self, number: Value) -> Iterator[None]:
        """Meanwhile it builds a loop's step, whose number goes into each `random_key`."""
        self.steps.append(number)
        try:
            yield
        finally:
            self.steps.pop()

    def random_key(self, stream: int | None = None) -> Value:
        """A key that differs from call to call, and from step to step. That of a `stream` takes
        only the lower half of the seed, which counts the calls. Any other is a draw's own."""
        assert self._seed is not None
        seed = self.arguments.setdefault(self._seed, Value(TensorType((), UI64), "seed"))
        if stream is None:
            self._draws += 1
            key = self.random_fold_in(seed, self._draws)
        else:
            key = self.random_fold_in(self.scalar(stream, UI64), self.to(seed, UI32))
        return functools.reduce(self.random_fold_in, self.steps, key)

    # What many ops are built from

    shaped, to = with_shape, cast

    def along(self, x: Value, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one axis of a tensor of this rank."""
        return self.shaped(x, (x.tensor.count, *[1] * (rank - 1 - normal_axis(axis, rank))))

    def positions(self, length: Size, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, 2 and so on, shaped as by `along`."""
        shape = (length, *[1] * (rank - 1 - normal_axis(axis, rank)))
        return self.graph("iota", type=TensorType(shape, I64))

    def widened(self, x: Value) -> Value:
        """An op of several steps rounds a narrow type only at its end."""
        return self.to(x, F32) if x.tensor.element.bits < 32 else x

    def moments(self, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
        """The mean and the variance."""
        mean = self.reduce(x, kind="mean", axes=axes)
        centred = self.sub(x, mean)
        return mean, self.reduce(self.mul(centred, centred), kind="mean", axes=axes)

    def part(self, x: Value, axis: int, start: Size, end: Size) -> Value:
        return self.graph("slice", x, axes=[axis], starts=[start], ends=[end])

    def tiled(self, x: Value, counts: Sequence[Size]) -> Value:
        """NumPy's tile, with a count for each of the result's axes."""
        x = self.shaped(x, (*[1] * (len(counts) - x.tensor.rank), *x.tensor.shape))
        for axis, count in enumerate(counts):
            before, (size, *after) = x.tensor.shape[:axis], x.tensor.shape[axis:]
            if count != 1:
                left, right = before, after
                if x.tensor.rank == MAX_RANK:  # there is no room for another axis
                    left, right = (sizes.product(before),), [sizes.product(after)]
                rows = self.shaped(x, (*left, 1, size, *right))
                repeated = self.broadcast(rows, shape=(*left, count, size, *right))
                x = self.shaped(repeated, (*before, count * size, *after))
        return x

    def filled(self, number: float, type: TensorType) -> Value:
        return self.graph("broadcast", self.scalar(number, type.element), shape=type.shape)
