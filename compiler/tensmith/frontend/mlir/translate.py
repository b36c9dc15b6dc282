"""Walks a function's nodes, and gives each to its importer. Calls are inlined."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensmith.analysis.bounds import Bounds
from tensmith.frontend.branches import fail_if
from tensmith.frontend.contents import DataDependent
from tensmith.frontend.source import Unsupported
from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError, counted
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.limits import MAX_NESTING, MAX_OPS
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import TensorType

from .broadcasts import Broadcasting
from .literals import Literal
from .nodes import Node, Region, Ssa, Type

# It takes the translator, the node and its operands, and gives one result or a list. A scalar is
# a tensor of rank 0, and a tuple is Python's.
Importer: TypeAlias = Callable[..., Any]
_I = TypeVar("_I", bound=Importer)

IMPORTERS: dict[str, Importer] = {}
# The ops that treat every element alike, so that a region of them runs on whole tensors.
ELEMENTWISE: set[str] = set()
_RELATIONS = {"eq": (1, 0), "ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}


def importer(*names: str, elementwise: bool = False) -> Callable[[_I], _I]:
    def register(function: _I) -> _I:
        IMPORTERS.update(dict.fromkeys(names, function))
        ELEMENTWISE.update(names if elementwise else ())
        return function

    return register


def formulas(dialect: str, table: Mapping[str, Callable[..., Value] | str]) -> None:
    """Elementwise ops without attributes: each a function of the graph, or a graph op's name."""

    def of(formula: Callable[..., Value] | str) -> Importer:
        if isinstance(formula, str):
            return lambda t, n, *operands: t.g.graph(formula, *operands)
        return lambda t, n, *operands: formula(t.g, *operands)

    for name, formula in table.items():
        importer(f"{dialect}.{name}", elementwise=True)(of(formula))


def key_of(node: Node) -> str:
    """What its importer is listed under. A custom call has the name of its target."""
    is_custom = node.name == "stablehlo.custom_call"
    return f"the custom call @{node.get('call_target_name')}" if is_custom else node.name


@dataclass
class Context:
    """What all the translators of one import share."""

    functions: Mapping[str, Region]
    weights: Mapping[Literal, str]  # the literals that are too large to stand in our text
    depth: int = 0
    steps: int = 0
    placed: CompileError | None = None  # the last error that was given its node's name
    # What is known of the numbers of loops' steps.
    bounds: Bounds = field(default_factory=Bounds)
    facts: list[Size] = field(default_factory=list)


class Translator:
    def __init__(self, g: Broadcasting, context: Context) -> None:
        self.g, self.context = g, context
        self.values: dict[Ssa, Any] = {}
        self._is_lifted = False

    def __getitem__(self, ssa: Ssa) -> Any:
        if ssa not in self.values:
            raise CompileError("it uses a value from outside its function")
        return self.values[ssa]

    def run(self, region: Region, *arguments: Any) -> list[Any]:
        """What a region's last node passes on."""
        if len(arguments) != len(region.arguments) or not region.nodes:
            raise CompileError(f"it needs a region with {counted(len(arguments), 'argument')}")
        self.values.update(zip(region.arguments, arguments, strict=True))
        with self._deeper():
            for node in region.nodes[:-1]:
                self.node(node)
        return [self[x] for x in region.results]

    def lifted(self, region: Region, *arguments: Value) -> list[Value]:
        """The same, for an elementwise region of scalars and arguments of any shape."""
        outer, self._is_lifted = self._is_lifted, True
        try:
            return self.run(region, *arguments)
        finally:
            self._is_lifted = outer

    @contextmanager
    def _deeper(self) -> Iterator[None]:
        context, location = self.context, self.g.location
        if context.depth == MAX_NESTING:
            raise Unsupported(f"calls and regions recur, or nest more than {MAX_NESTING} deep")
        context.depth += 1
        try:
            yield
        finally:
            context.depth, self.g.location = context.depth - 1, location

    def count_node(self) -> None:
        self.context.steps += 1
        if self.context.steps > MAX_OPS:
            raise Unsupported(f"with its calls inlined, the function has more than {MAX_OPS} ops")

    def node(self, node: Node) -> None:
        g, outer = self.g, self.g.location
        g.location = node.location or outer
        self.count_node()
        try:
            given = IMPORTERS[key_of(node)](self, node, *map(self.__getitem__, node.operands))
            results = given if isinstance(given, list) else [given]
            for ssa, result in zip(node.results, results, strict=True):
                self.values[ssa] = result if self._is_lifted else self.stated(result, ssa.type)
        except CompileError as error:
            if error is not self.context.placed:
                error.message, error.location = f"{key_of(node)}: {error.message}", g.location
                self.context.placed = error
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # Nothing has verified text that came in the generic form.
            cause = "its operands, attributes, regions and results do not fit together"
            self.context.placed = Unsupported(f"{key_of(node)}: {cause}", g.location)
            raise self.context.placed from error
        finally:
            g.location = outer

    def stated(self, x: Any, type: Type) -> Any:
        """With the sizes that its stated type fixes."""
        if type.parts is not None:
            return tuple(self.stated(*pair) for pair in zip(x, type.parts, strict=True))
        if (x.tensor.shape, x.tensor.element) == (type.shape, type.element):
            return x
        pairs = [*zip(x.tensor.shape, type.shape, strict=False)]
        differs = any(isinstance(have, int) and want not in (have, None) for have, want in pairs)
        if differs or (x.tensor.rank, x.tensor.element) != (len(type.shape), type.element):
            raise CompileError(f"it gives a {x.type}, not the {type.text} that it states")
        shape = [have if want is None else want for have, want in pairs]
        return self.g.fitted(x, shape)

    # What importers of several dialects need

    def function(self, name: str) -> Region:
        if name not in self.context.functions:
            raise Unsupported(f"the module does not define @{name}")
        return self.context.functions[name]

    def constant(self, value: Literal | int, type: Type) -> Value:
        g = self.g
        if not isinstance(value, Literal):
            return g.literal(np.array(value % 2**64, np.uint64).astype(type.dtype.dtype))
        if value in self.context.weights:
            return g.stored(self.context.weights[value], TensorType(value.shape, type.dtype))
        if value.elements.size == 1:
            return g.spread(g.literal(value.elements.reshape(())), value.shape)
        return g.literal(value.array)

    def element(self, x: Value, at: Sequence[Value]) -> Value:
        """One element of a tensor, at indices of rank 0."""
        g, rank = self.g, x.tensor.rank
        if not (core := g.core(x)).tensor.rank:
            return core
        if 0 in x.tensor.shape:  # in a loop without steps
            return g.scalar(0, x.tensor.element)
        if x in g.known and all(g.number_in(index) is not None for index in at):
            for index in at:  # a shape stays known
                x = g.gather(x, index)
            return x
        return g.reshaped(g.dynamic_slice(x, *at, axes=[*range(rank)], sizes=[1] * rank), ())

    def check(self, flag: Value, reason: str) -> None:
        """Fails the call unless a flag is true. A comparison of sizes does so before it runs."""
        g, op = self.g, flag.op
        if op and op.name == "graph.compare" and op["kind"] in _RELATIONS and self.are_sizes(op):
            (a, b), (sign, gap) = map(g.size_in, op.operands), _RELATIONS[op["kind"]]
            a, b = (a, b)[::sign]
            relation = "eq" if op["kind"] == "eq" else "ge"
            if Condition(sizes.substitute(a - b, g.example), relation, gap, "").decide() is False:
                raise CompileError(reason)
            g.require(Condition(a, relation, b + gap, reason))
        elif not g.number_in(flag):
            fail_if(g, g.not_(flag), reason)

    def are_sizes(self, op: Op) -> bool:
        """Whether its operands are integers that follow from the arguments' shapes."""
        for x in op.operands:
            obstacle = self.g.obstacle(x)
            if isinstance(obstacle, DataDependent) or (obstacle and obstacle.inputs):
                return False
        return op.operands[0].tensor.element.is_integer


@importer("stablehlo.constant", "chlo.constant", "arith.constant", elementwise=True)
def _constant(t: Translator, n: Node) -> Value:
    return t.constant(n["value"], n.type)
