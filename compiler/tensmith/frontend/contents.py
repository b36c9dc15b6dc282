"""Knows the contents of the tensors that decide shapes.

Small tensors of constants and sizes are evaluated as they are built, and a larger one only when an
op needs its contents. A number that no polynomial of the sizes gives is read while the graph runs,
and becomes a late size. That happens as near to the data as it can, so that `at + 2` is still seen
to lie two past `at`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tensmith.analysis.bounds import Bounds, size_held_by
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense, identity
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError, InputError
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.limits import MAX_NESTING, SLICEABLE_CLAMPS
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.foreign import FOREIGN
from tensmith_dialect.ops.movement.views import BIJECTIONS
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, Array, DType, TensorType
from tensmith_dialect.verifier import size_names_in
from tensmith_dialect.views import cast, with_shape

from .guards import Guards, proved
from .source import Facts, Undecided
from .symbolic import AtLeast, NotSymbolic, evaluate_symbolic, is_symbolic

# An input that decides a shape has no more elements. A variant for each image would be no service.
_MAX_DECIDING = 64
# The ops whose operands are read in place of their result. Each needs all of their elements.
_FOLLOWED = (
    *BIJECTIONS,
    *(f"graph.{name}" for name in ("add", "sub", "mul", "div", "neg", "min", "max", "cast")),
    *("graph.broadcast", "graph.concat", "graph.compare", "graph.select"),
)
# Further below 0 than any axis is long, and still to be negated.
_FAR_BELOW = -(2**62)


class Missing(Exception):
    """A value is not there because of a failure that is already on record."""


class DataDependent(CompileError):
    """Contents were asked for that only running the model gives."""


def is_small(type: TensorType, limit: int = _MAX_DECIDING) -> bool:
    return isinstance(count := type.count, int) and count <= limit


def _followed(value: Value) -> Sequence[Value]:
    """The operands that are read in its place."""
    operands = op.operands if (op := value.op) and op.name in _FOLLOWED else ()
    is_readable = all(is_small(x.tensor) and not x.tensor.element.is_float for x in operands)
    return operands if is_readable else ()


def _keeps_numbers(op: Op) -> bool:
    if op.name == "graph.cast":
        return op.result.tensor.element is I64 and op.operands[0].tensor.element.kind == "signed"
    return op.name in BIJECTIONS and op.operands[0].tensor.is_static


class Contents(Guards):
    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self.weights = facts.constants
        self.inputs: dict[Value, str] = {}
        self.stand_ins: set[Value] = set()  # for the results of nodes that were refused
        self.counters: set[Value] = set()  # the numbers of loops' steps
        self.known: dict[Value, Array] = {}
        self.deciding: list[Size] = []  # the guesses that have chosen a branch
        self._bounds = Bounds()
        self._originals: dict[Hashable, Value] = {}

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Op]]:
        """What is learned in a region rests on its guards and sizes, and ends with it."""
        count = len(self.known)
        try:
            with super().nested() as ops:
                yield ops
        finally:
            while len(self.known) > count:
                self.known.popitem()

    # Constants and sizes as tensors

    def literal(self, array: Array) -> Value:
        value = self.shared(dense := Dense.of(array), lambda: self.graph("constant", value=dense))
        self.known.setdefault(value, array)
        return value

    def scalar(self, number: float, element: DType) -> Value:
        with np.errstate(over="ignore"):
            return self.literal(np.array(number).astype(element.dtype))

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
        parts = (with_shape(self, self.size(size), (1,)) for size in shape)
        return self.shared(shape, lambda: self.graph("concat", *parts, axis=0))

    # Contents that the import needs

    def contents(self, value: Value) -> Array:
        """The elements of a tensor. Where they depend on sizes, the array holds objects."""
        return self._contents(value, self._unless_late)

    def numbers_in(self, value: Value) -> list[Any]:
        array = self.contents(value)
        if is_symbolic(array):
            raise self.undecided(sizes.names_of(array.flat))
        return list(array.ravel().tolist())

    def obstacle(self, value: Value) -> Undecided | DataDependent | None:
        """Why a tensor's contents take a guard or a run to know. If they do not, they are known."""
        return self._obstacle(value, proved)

    def cause_of(self, value: Value) -> Undecided | None:
        """The inputs and sizes that would make it known, if any would."""
        return obstacle if isinstance(obstacle := self.obstacle(value), Undecided) else None

    def constant_in(self, value: Value) -> Array | None:
        """The elements of a tensor that is the same in every call."""
        is_constant = not self.obstacle(value) and not is_symbolic(self.known[value])
        return self.known[value] if is_constant else None

    def holds(self, condition: Value) -> bool:
        """Whether a flag is true. If that depends on the call, the graph is built for one case."""
        count = len(self.guesses)
        verdict = self.at_least(self.size_in(cast(self, condition, I64)), 1, True)
        self.deciding += self.guesses[count:]
        return verdict

    def reconsider(self, since: int = 0) -> None:
        """After a fault: has the import start again with another branch, if one was guessed."""
        for guess in reversed(self.deciding[since:]):
            if guess not in self.facts.reversed:
                raise Undecided(guesses=[guess])

    # Contents that may wait for the run

    def sizes_in(self, value: Value, signed: bool = True) -> Shape:
        """A tensor's elements as sizes. Unless they are `signed`, a negative one fails the call."""
        if not value.tensor.element.is_integer:
            raise CompileError(f"it needs integers, not a {value.type}")
        if is_small(value.tensor):
            self._read(value, MAX_NESTING, signed)
        elif isinstance(self.obstacle(value), DataDependent):
            self.number(value.tensor.count)  # then the run can read them
        return tuple(self.contents(value).ravel().tolist())

    def shape_in(self, value: Value, signed: bool = True) -> Shape:
        """The same, except that an input which is a whole shape gets a variant for each value."""
        if value in self.inputs and value.tensor.count != 1:
            self.contents(value)
        return self.sizes_in(value, signed)

    def size_in(self, value: Value, signed: bool = True) -> Size:
        """A tensor's one element as a size."""
        return self.sizes_in(with_shape(self, value, ()), signed)[0]

    def count_in(self, value: Value) -> Size:
        """The same, or 0 if that is negative. Read as it stands, it needs no guard for its sign."""
        while value not in self.known and (op := value.op) and _keeps_numbers(op):
            value = op.operands[0]
        if not _followed(value) and self.obstacle(value):
            return self.counted(self._elements(value)[0], self.cause_of(value))
        return Ranges().simplify(sizes.maximum(self.size_in(value), 0))

    def counted(self, number: Value, cause: Undecided | None = None, suffix: str = "") -> Size:
        """A `tensor<i64>` as a late size. A negative number counts as 0."""
        held = size_held_by(number, {})
        if held is not None and sizes.clamps_in(held) <= SLICEABLE_CLAMPS:
            return Ranges().simplify(sizes.maximum(held, 0))

        def bind() -> Size:
            size = self.late_size(cause, suffix)
            self.create(flow.BIND, [number], {"name": str(size), "clamp": True})
            return self.pinned(size)

        return self.shared((flow.BIND, self.original(number)), bind)

    def original(self, value: Value) -> Value:
        """The first value that was computed in the same way. Exporters repeat themselves."""
        found, pending = self._originals, [value]
        while pending:
            if (op := (last := pending[-1]).op) is None or op.regions:
                found[last] = last
            elif waiting := [operand for operand in op.operands if operand not in found]:
                pending += waiting
                continue
            elif last not in found:
                how = op.name, identity(op.meaning), op.results.index(last), last.type
                found[last] = found.setdefault((*how, *(found[x] for x in op.operands)), last)
            pending.pop()
        return found[value]

    def _read(self, value: Value, depth: int, signed: bool) -> None:
        """Makes a small tensor of integers known, and one of flags if that needs no guess."""
        if value in self.known:
            return
        moves = value.op and (value.op.name == "graph.concat" or _keeps_numbers(value.op))
        for operand in _followed(value) if depth else ():
            self._read(operand, depth - 1, signed or not moves)
        obstacle = self._obstacle(value, self._unless_late)
        if obstacle and value.tensor.element.is_integer:
            cause = obstacle if isinstance(obstacle, Undecided) else None
            array = np.empty(value.tensor.concrete_shape(), object)
            for at, number in enumerate(self._elements(value)):
                array.flat[at] = self._as_size(number, cause, signed)
            self.known[value] = array if sizes.names_of(array.flat) else array.astype(np.int64)

    def _elements(self, value: Value) -> list[Value]:
        """Each as a `tensor<i64>`."""
        if value.type == flow.COUNT:
            return [value]
        flat = with_shape(self, cast(self, value, I64), (count := value.tensor.count,))
        return [self.graph("gather", flat, at) for at in range(self.number(count))]

    def _as_size(self, number: Value, cause: Undecided | None, signed: bool) -> Size:
        """No size is negative, so a number is the difference of two. Mostly the second is 0."""
        above = self.counted(number, cause)
        if number in self.counters or self._bounds.lies_in(number, 0, I64.limits[1]):
            return above
        negated = self.graph("neg", self.graph("max", number, _FAR_BELOW))
        below = self.counted(negated, cause, "_negated")
        if not signed:
            self.require(Condition(0, "ge", below, "a size cannot be negative"))
        if not signed or self.assumes(0, below):
            return above
        if sizes.substitute(below, self.example) != 0:
            self.example |= dict.fromkeys(sizes.names(above) - self.example.keys(), 0)
        return above - below

    # Evaluation

    def _unless_late(self, a: Size, b: Size, likely: bool) -> bool:
        """What a late size decides is computed by the run."""
        return proved(a, b) if self.is_late(a - b) else self.at_least(a, b, likely)

    def _obstacle(self, value: Value, at_least: AtLeast) -> Undecided | DataDependent | None:
        try:
            self._contents(value, at_least)
        except DataDependent as error:
            return error
        except Undecided as undecided:
            if bound := [name for name in undecided.inputs if name in self.weights]:
                raise Undecided(bound) from None  # they cost no variant
            return undecided
        return None

    def _contents(self, value: Value, at_least: AtLeast) -> Array:
        for op in self._steps_to(value) if value not in self.known else ():
            try:
                self._evaluate(op, at_least)
            except NotSymbolic:
                arrays = (self.known[x] for x in op.operands if is_symbolic(self.known[x]))
                names = sizes.names_of(size for array in arrays for size in array.flat)
                raise self.undecided(names or size_names_in(op)) from None
            except InputError as error:
                raise CompileError(error.message) from None
        return self.known[value]

    def _steps_to(self, value: Value) -> list[Op]:
        """The ops that are still to be evaluated for `value`, in order."""
        pending, steps, seen, unknown = [value], dict[Op, None](), set[Value](), set[Value]()
        while pending:
            op = (value := pending[-1]).op
            name = op["name"] if op and op.name == "graph.parameter" else self.inputs.get(value)
            if name in self.facts.variables:
                raise DataDependent(f"it would need the value of '{name}', which has a gradient")
            if op is None or op.regions or op.name in FOREIGN or value in self.inputs:
                unknown.add(value)
            elif waiting := [x for x in op.operands if x not in seen and x not in self.known]:
                pending += waiting
                continue
            else:
                steps[op] = None
            seen.add(pending.pop())
        if not unknown.isdisjoint(self.stand_ins):
            raise Missing
        for value in unknown:
            if value not in self.inputs:
                raise DataDependent("it would need what only a run gives to compile")
            type = value.tensor
            is_short = is_small(type) if type.is_static else type.rank == 1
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
