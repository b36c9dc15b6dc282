"""Walks the nodes of an FX graph into one graph function."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensmith.capsules.capsule import LIBTORCH
from tensmith.frontend.graph import Graph
from tensmith.frontend.source import Unsupported
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError, Location, counted
from tensmith_dialect.ir import Value

from .decompositions import definition_of, is_plumbing
from .fallback import through_libtorch
from .node import Node, importer_of, name_of, typed
from .symbols import SYMBOLIC, Symbols, expression_of, symbol_of
from .tensors import array_of, element_of

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_HINT = f'\nWith fallback="{LIBTORCH}", PyTorch runs such ops inside the program'


def location_of(node: torch.fx.Node) -> Location | None:
    """The innermost line of Python that is not PyTorch's own."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    theirs = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    return next((Location(file, int(line), 1) for file, line in reversed(theirs or frames)), None)


def refusal(name: str, faults: Iterable[tuple[torch.fx.Node, str]], fallback: str) -> Unsupported:
    """One error for them all, with a line for each op and reason."""
    counts, first = Counter[str](), dict[str, Location | None]()
    for node, reason in faults:
        counts[line := f"{name_of(node.target)}: {reason}"] += 1
        first.setdefault(line, location_of(node))
    lines = (
        f"\n  {line} ({counted(counts[line], 'use')}{f', the first at {at}' if at else ''})"
        for line, at in first.items()
    )
    hint = "" if fallback == LIBTORCH else _HINT
    return Unsupported(f"{name} cannot be compiled:{''.join(lines)}{hint}")


class Translation:
    """An item is a value, a list of items, a subgraph, or a number as PyTorch has it."""

    def __init__(self, g: Graph, names: Mapping[Any, str]) -> None:
        self.g, self.symbols = g, Symbols(g, names)
        self.items: dict[torch.fx.Node, Any] = {}
        self.faults: list[tuple[torch.fx.Node, str]] = []

    def walk(self, module: torch.fx.GraphModule) -> None:
        """After a fault it goes on, with stand-ins for the node's results."""
        for node in module.graph.nodes:
            self.g.location = location_of(node) or self.g.location
            try:
                self._visit(module, node)
            except CompileError as error:
                self.faults.append((node, error.message))
                try:
                    self.items[node] = self._stand_in(node.meta.get("val"))
                except CompileError:
                    return

    def inlined(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """The results of a branch, a loop's body or a definition."""
        placeholders = module.graph.find_nodes(op="placeholder")
        for node, item in zip(placeholders, arguments, strict=True):
            self.bind(node, item)
        for node in module.graph.nodes:
            self._visit(module, node)
        results = module.graph.output_node().args[0]
        results = results if isinstance(results, list | tuple) else [results]
        return [self._argument(x, "Tensor") for x in results]

    def bind(self, node: torch.fx.Node, item: Any) -> None:
        self.items[node] = self._fitted(item, node.meta.get("val"))

    def value(self, node: torch.fx.Node) -> Value:
        item = self.items[node]
        return item if isinstance(item, Value) else self.symbols.value(item)

    def _visit(self, module: torch.fx.GraphModule, node: torch.fx.Node) -> None:
        if node.op == "get_attr":
            self.items[node] = self._attribute(operator.attrgetter(node.target)(module))
        elif node.target is operator.getitem:
            results, at = self.items[node.args[0]], node.args[1]
            self.items[node] = results[at] if at < len(results) else None
        elif node.op == "call_function" and is_plumbing(node):
            self.items[node] = node.meta["val"]
        elif node.op == "call_function" and not self._is_about_memory(node):
            self.bind(node, self._called(node))

    def _is_about_memory(self, node: torch.fx.Node) -> bool:
        """An assertion on a symbol that no shape has: the offset of a view whose start is data."""
        if node.target is not torch.ops.aten._assert_scalar.default:
            return False
        truth = expression_of(self.items.get(node.args[0]))
        return not getattr(truth, "free_symbols", set()) <= self.symbols.bound.keys()

    def _attribute(self, attribute: Any) -> Any:
        if isinstance(attribute, torch.Tensor):
            return self.g.literal(np.array(array_of(attribute.cpu())))
        return attribute

    def _called(self, node: torch.fx.Node) -> Any:
        try:
            if definition := definition_of(node):
                results = self.inlined(definition, [self.items[x] for x in node.all_input_nodes])
                return results[0] if isinstance(node.meta["val"], torch.Tensor) else results
            if (importer := importer_of(node.target)) is None:
                raise Unsupported("it has no importer")
            positional, named = self._arguments(node)
            return importer(self.g, Node(node, named, self), *positional)
        except CompileError as lack:
            if self.g.facts.fallback != LIBTORCH:
                raise
            try:
                return through_libtorch(self.g, node, self.items, self.symbols)
            except CompileError as error:
                raise Unsupported(f"{lack.message}, and {error.message}") from None

    def _arguments(self, node: torch.fx.Node) -> tuple[list[Any], dict[str, Any]]:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return [self._argument(x, "Tensor") for x in node.args], {}
        positional, named = [], {}
        for at, stated in enumerate(node.target._schema.arguments):
            given = node.args[at] if at < len(node.args) else stated.default_value
            given = node.kwargs.get(stated.name, given)
            named[stated.name] = self._argument(given, str(stated.type))
            positional += [] if stated.kwarg_only else [named[stated.name]]
        return positional, named

    def _argument(self, given: Any, kind: str) -> Any:
        """A symbolic number becomes a size where the schema takes an integer."""
        if isinstance(given, list | tuple):
            return [self._argument(each, kind) for each in given]
        item = self.items[given] if isinstance(given, torch.fx.Node) else given
        if not isinstance(item, SYMBOLIC):
            return item
        return self.symbols.size(item) if "int" in kind else self.symbols.value(item)

    def _fitted(self, item: Any, example: Any) -> Any:
        """With PyTorch's type. A symbol that stands there for the first time takes our size."""
        if isinstance(item, list | tuple):
            examples = example if isinstance(example, list | tuple) else [example]
            return [self._fitted(*pair) for pair in zip(item, examples, strict=False)]
        if not isinstance(item, Value):
            return item
        bound = self.symbols.bound
        if not isinstance(example, torch.Tensor):
            if (symbol := symbol_of(example)) is not None and not isinstance(
                bound.get(symbol, item), int | sizes.Expr
            ):
                bound[symbol] = item
            return example if isinstance(example, SYMBOLIC) else item
        for theirs, ours in zip(example.shape, item.tensor.shape, strict=False):
            if self.symbols.is_new(theirs):
                bound[symbol_of(theirs)] = ours
        shape = self.symbols.type(example).shape
        return self.g.shaped(typed(self.g, item, element_of(example.dtype)), shape)

    def _stand_in(self, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return [self._stand_in(each) for each in example]
        if not isinstance(example, torch.Tensor):
            return example
        return self.g.filled(0, self.symbols.type(example))
