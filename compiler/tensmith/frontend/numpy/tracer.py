"""The graph that one run of a function builds, and what that run has assumed of its call.

A run cannot be undone, so each question is answered from the call at hand, and the answer becomes a
guard: a condition on sizes, or the value of an input. Only data has no answer.
"""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensmith.frontend.contents import is_small
from tensmith.frontend.graph import SMALL, Graph
from tensmith.frontend.source import ASSUMED, Facts
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.ir import Op, Value, fresh_name
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import Array, DType, TensorType, element_of
from tensmith_dialect.verifier import size_names_in

from .places import running_line

_FROM_DATA = (
    "this needs a size as a Python number, but only running the compiled code gives it: "
    "keep the shape fixed, as np.where(mask, x, 0) does for x[mask]"
)


class _Running(threading.local):
    tracer: Tracer | None = None


RUNNING = _Running()


@contextlib.contextmanager
def running(tracer: Tracer | None) -> Iterator[None]:
    outer, RUNNING.tracer = RUNNING.tracer, tracer
    try:
        yield
    finally:
        RUNNING.tracer = outer


def current() -> Tracer:
    if RUNNING.tracer is None:
        raise CompileError("a traced array is used after its function has returned: return it")
    return RUNNING.tracer


def refusal(message: str) -> CompileError:
    """An error at the user's line."""
    return CompileError(message, running_line(RUNNING.tracer.home if RUNNING.tracer else ""))


def element_for(dtype: Any) -> DType:
    if (element := element_of(np.dtype(dtype))) is None:
        raise refusal(f"compiled code has no arrays of {np.dtype(dtype)}")
    return element


class Tracer(Graph):
    def __init__(self, home: str) -> None:
        self.arrays: dict[str, Array] = {}  # the module's weights
        super().__init__(Facts(self.arrays, {}, {}, None))
        self.home = home
        self.conditions: dict[tuple[Size, str], Condition] = {}  # all that a call has to meet
        self.promised: set[str] = set()  # the sizes that have to stay symbolic
        self.offered: dict[Value, Array] = {}  # the inputs whose values a variant may be made for
        self.consulted: set[Value] = set()  # those of them that it is made for
        self.minds_layout = False  # whether a write's effect depends on the arguments' strides
        # For each open region, the memory from outside that it has written, and its former value.
        self.writes: list[dict[Any, Value | None]] = []
        self._settled: set[Value] = set()  # all that depends on no data
        self._evaluated: dict[Value, Array] = {}
        self._names: dict[tuple[TensorType, bytes], str] = {}

    def create(self, name: str, operands: Sequence[Value] = (), *rest: Any, **more: Any) -> Op:
        self.location = running_line(self.home)
        op = Builder.create(self, name, operands, *rest, **more)
        for condition in op.conditions or () if name != "graph.require" else ():
            if not self.is_late(condition.left, condition.right):
                self.require(condition)
        is_late = not self.late.keys().isdisjoint(size_names_in(op))
        if not (op.regions or is_late) and all(map(self.is_settled, operands)):
            self._settled.update(op.results)
        return op

    # Guards on sizes

    @property
    def is_wary(self) -> bool:
        """A call that has begun may have written to its arguments, so it cannot start again."""
        return True

    def require(self, condition: Condition) -> None:
        """Unless data decides it, it stands outside all regions, and chooses among variants."""
        slack, relation = condition.left - condition.right, condition.relation
        if self.is_late(slack):
            return super().require(condition)
        if (slack, relation) in self.conditions or condition.decide():
            return None
        if not Condition(sizes.evaluate(slack, self.example), relation, 0, "").decide():
            values = ", ".join(f"{x} = {self.example[x]}" for x in sorted(sizes.names(slack)))
            raise refusal(condition.reason + f" ({values})" * bool(values))
        self.conditions[slack, relation] = condition
        super().require(condition)
        return self._outermost.append(self.ops.pop())

    def at_least(self, a: Size, b: Size, likely: bool = True) -> bool:
        if self.is_late(a - b) and Condition(a, "ge", b, "").decide() is None:
            raise refusal(_FROM_DATA)
        return super().at_least(a, b, likely)

    def least(self, a: Size, b: Size) -> Size:
        return sizes.minimum(a, b) if self.is_late(a - b) else b if self.at_least(a, b) else a

    def greatest(self, a: Size, b: Size) -> Size:
        return sizes.maximum(a, b) if self.is_late(a - b) else a if self.at_least(a, b) else b

    def is_one(self, size: Size) -> bool:
        """A size from data never counts as 1."""
        return not self.is_late(size) and self.equal(size, 1)

    def number(self, size: Size) -> int:
        if self.is_late(size):
            raise refusal(_FROM_DATA)
        if names := sizes.names(size) & self.promised:
            raise refusal(f"this needs a Python number, but {min(names)} is a symbolic size")
        for name in sorted(sizes.names(size)):
            self.require(Condition(sizes.symbol(name), "eq", self.example[name], ASSUMED))
        return sizes.evaluate(size, self.example)

    # Values that the trace can know

    def constant(self, array: Array) -> Value:
        """As the array is now. A large one becomes a weight."""
        type = TensorType(array.shape, element_for(array.dtype))
        array = np.array(array, type.element.dtype, order="C")
        if is_small(type, SMALL):
            return self.literal(array)
        key = type, hashlib.sha256(array.tobytes()).digest()
        if key not in self._names:
            self._names[key] = fresh_name(f"constant{len(self._names)}", self.arguments)
            self.arrays[self._names[key]] = array
        return self.stored(self._names[key], type)

    def is_settled(self, value: Value) -> bool:
        return value in self._settled or value in self.offered

    def evaluated(self, value: Value) -> Array:
        """The elements of a settled value. The variant is then for calls that give the same."""
        found, pending = self._evaluated, [value]
        while pending:
            if (last := pending[-1]) in found:
                pending.pop()
            elif (op := last.op) is None:
                self.consulted.add(last)
                found[last] = np.array(self.offered[last])
            elif waiting := [x for x in op.operands if x not in found]:
                pending += waiting
            elif op.name == "graph.parameter":
                found[last] = self.arrays[op["name"]]
            else:
                numbers = {name: self.number(sizes.symbol(name)) for name in size_names_in(op)}
                results = evaluate(op, [found[x] for x in op.operands], numbers)
                found.update(zip(op.results, results, strict=True))
        return np.array(found[value])
