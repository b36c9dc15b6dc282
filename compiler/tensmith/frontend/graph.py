"""Builds the imported graph, and knows the contents of the tensors that decide its shapes.

Small tensors of constants and sizes are evaluated as they are built. A larger one is evaluated only
when an op needs its contents. Whatever that assumes of the sizes becomes a `graph.require`, so a
call for which it is false is noticed, and gets a variant of its own.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.graph.simplify.redundancy import dead_ops, without_dead_ops
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense
from tensmith_dialect.builder import Builder, conditions_of, rewrite
from tensmith_dialect.definition import Condition, normal_axis
from tensmith_dialect.errors import CompileError, InputError
from tensmith_dialect.interpreter import evaluate
from tensmith_dialect.ir import Block, Function, Module, Op, Port, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, UI32, UI64, Array, DType, TensorType
from tensmith_dialect.verifier import size_names_in
from tensmith_dialect.views import cast, with_shape

from .recognize import recognize
from .source import Facts, Undecided
from .symbolic import AtLeast, NotSymbolic, equal, evaluate_symbolic, is_symbolic

# A tensor up to this many elements is a literal in the text. A larger one is a parameter.
SMALL = 32
# An input that decides a shape has no more elements. A variant for each image would be no service.
_MAX_DECIDING = 64


class Missing(Exception):
    """A value is not there because of a failure that is already on record."""


class DataDependent(CompileError):
    """Contents were asked for that only running the model gives."""


def _is_small(type: TensorType, limit: int = SMALL) -> bool:
    return isinstance(count := type.count, int) and count <= limit


def _pruned(function: Function) -> Function:
    """An op may have been built only for its shape, which is right only under its conditions."""
    dead = dead_ops(function)

    def prune(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op not in dead:
            return None
        for condition in conditions_of(op, {}):
            b.require(condition)
        return op.results

    return rewrite(function, prune)


class Graph(Builder):
    """`g.add(x, 1.0)` builds `graph.add`."""

    def __init__(self, facts: Facts, seed: str | None = None) -> None:
        super().__init__()
        self.facts, self.weights, self.example = facts, facts.constants, facts.example
        self.arguments: dict[str, Value] = {}
        self.inputs: dict[Value, str] = {}
        self.stand_ins: set[Value] = set()  # for the results of nodes that were refused
        self.known: dict[Value, Array] = {}
        self._seed, self._draws, self._steps = seed, 0, list[Value]()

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
        result = super().graph(name, *operands, **attributes)
        self._check_example(op := self.ops[-1])
        if not (op.operands and all(map(self.known.__contains__, op.operands))):
            return result
        is_exact = definition_of(op.name).exact or not result.tensor.element.is_float
        if not (is_exact and _is_small(result.tensor)):
            return result
        try:
            self._evaluate(op, self._provably)
        except (NotSymbolic, InputError):
            return result  # the generated code computes it, or fails the call
        array = self.known[result]
        if is_symbolic(array) and result.type != TensorType((), I64):
            return result
        self.ops.pop()
        return self.size(array.item()) if is_symbolic(array) else self.literal(array)

    def results(self, name: str, /, *operands: Value, **attributes: Any) -> Sequence[Value]:
        """An op with several results."""
        self._check_example(op := self.create(f"graph.{name}", operands, attributes))
        return op.results

    def _check_example(self, op: Op) -> None:
        """An op may need a number where the example breaks its conditions: a 1 broadcasts."""
        if self.example is None:
            return
        for condition in conditions_of(op, {}):
            sides = (condition.left, condition.right)
            left, right = (sizes.substitute(side, self.example) for side in sides)
            if Condition(left, condition.relation, right, "").decide() is False:
                ones = (side for side, n in zip(sides, (left, right), strict=True) if n == 1)
                raise Undecided(names=sizes.names_of(ones) or sizes.names_of(sides))

    # Constants

    def literal(self, array: Array) -> Value:
        value = self.shared(dense := Dense.of(array), lambda: self.graph("constant", value=dense))
        self.known.setdefault(value, array)
        return value

    def scalar(self, number: float, element: DType) -> Value:
        with np.errstate(over="ignore"):
            return self.literal(np.array(number).astype(element.dtype))

    def stored(self, name: str, type: TensorType) -> Value:
        """One of the weights."""
        if _is_small(type):
            return self.literal(np.array(self.weights[name], type.element.dtype))
        return self.shared(name, lambda: self.graph("parameter", name=name, type=type))

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.scalar(size, I64)
        value = self.shared(size, lambda: self.graph("size", of=size))
        self.known[value] = np.array(size, object)
        return value

    def vector(self, shape: Shape) -> Value:
        """Sizes as a tensor."""
        if not sizes.names_of(shape):
            return self.literal(np.array(shape, np.int64))
        parts = (self.shaped(self.size(size), (1,)) for size in shape)
        return self.shared(shape, lambda: self.graph("concat", *parts, axis=0))

    # Random numbers

    @contextlib.contextmanager
    def in_step(self, number: Value) -> Iterator[None]:
        """Meanwhile it builds a loop's step, whose number goes into each `random_key`."""
        self._steps.append(number)
        try:
            yield
        finally:
            self._steps.pop()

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
        return functools.reduce(self.random_fold_in, self._steps, key)

    # What many ops are built from

    shaped, to = with_shape, cast

    def along(self, x: Value, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one axis of a tensor of this rank."""
        return self.shaped(x, (x.tensor.count, *[1] * (rank - 1 - normal_axis(axis, rank))))

    def positions(self, length: Size, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, 2 and so on, shaped as by `along`."""
        shape = (length, *[1] * (rank - 1 - normal_axis(axis, rank)))
        return self.graph("iota", type=TensorType(shape, I64))

    def part(self, x: Value, axis: int, start: Size, end: Size) -> Value:
        return self.graph("slice", x, axes=[axis], starts=[start], ends=[end])

    def filled(self, number: float, type: TensorType) -> Value:
        return self.graph("broadcast", self.scalar(number, type.element), shape=type.shape)

    # Questions

    def _provably(self, a: Size, b: Size, likely: bool) -> bool:
        if (verdict := Condition(a, "ge", b, "").decide()) is None:
            raise NotSymbolic
        return verdict

    def at_least(self, a: Size, b: Size, likely: bool) -> bool:
        """Whether a >= b. If that depends on the call, the graph is built for one answer."""
        if (verdict := Condition(a, "ge", b, "").decide()) is None:
            slack = sizes.substitute(a - b, self.example or {})
            verdict = slack >= 0 if isinstance(slack, int) else likely
            high, low = (a, b) if verdict else (b, a + 1)
            self.require(Condition(high, "ge", low, "the shapes at this node need it"))
        return verdict

    def equal(self, a: Size, b: Size) -> bool:
        return equal(a, b, self.at_least)

    def number(self, size: Size) -> int:
        if not isinstance(size, int):
            raise Undecided(names=sizes.names(size))
        return size

    def contents(self, value: Value) -> Array:
        """The elements of a tensor. Where they depend on sizes, the array holds objects."""
        if value not in self.known:
            for op in self._steps_to(value):
                try:
                    self._evaluate(op, self.at_least)
                except NotSymbolic:
                    arrays = (self.known[x] for x in op.operands if is_symbolic(self.known[x]))
                    names = sizes.names_of(size for array in arrays for size in array.flat)
                    raise Undecided(names=names or size_names_in(op)) from None
                except InputError as error:
                    raise CompileError(error.message) from None
        return self.known[value]

    def shape_in(self, value: Value) -> Shape:
        """A tensor's elements as sizes."""
        if not value.tensor.element.is_integer:
            raise CompileError(f"it needs integers, not a {value.type}")
        return tuple(self.contents(value).ravel().tolist())

    def size_in(self, value: Value) -> Size:
        """A tensor's one element as a size."""
        return self.shape_in(self.shaped(value, ()))[0]

    def numbers_in(self, value: Value) -> list[Any]:
        array = self.contents(value)
        return (
            [self.number(x) for x in array.flat] if is_symbolic(array) else array.ravel().tolist()
        )

    def _steps_to(self, value: Value) -> list[Op]:
        """The ops that are still to be evaluated for `value`, in order."""
        pending, steps, seen, unknown = [value], dict[Op, None](), set(self.known), set[Value]()
        while pending:
            op = (value := pending[-1]).op
            if op is None or op.regions:
                unknown.add(value)
            elif waiting := [operand for operand in op.operands if operand not in seen]:
                pending += waiting
                continue
            else:
                steps[op] = None
            seen.add(pending.pop())
        for value in unknown:
            if value in self.stand_ins:
                raise Missing
            if value not in self.inputs:
                raise DataDependent("it would need what a loop computes to compile")
            type = value.tensor
            is_short = _is_small(type, _MAX_DECIDING) if type.is_static else type.rank == 1
            if not (is_short and (type.rank < 2 or type.count == 1)):
                raise DataDependent(f"it would need the data in '{self.inputs[value]}' to compile")
        if unknown:
            raise Undecided(self.inputs[value] for value in unknown)
        return list(steps)

    def _evaluate(self, op: Op, at_least: AtLeast) -> None:
        operands = [self.known[operand] for operand in op.operands]
        if op.name == "graph.parameter":
            results = [self.weights[op["name"]]]
        elif size_names_in(op):
            raise NotSymbolic
        elif not any(map(is_symbolic, operands)):
            results = evaluate(op, operands, {})
        else:
            results = evaluate_symbolic(op, operands, at_least)
        self.known.update(zip(op.results, results, strict=True))
