"""An FX graph of ATen ops as a source."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensmith.capsules.capsule import LIBTORCH
from tensmith.frontend.graph import Graph
from tensmith.frontend.source import Facts, Source, Unsupported, size_name
from tensmith.weights.named import Weights
from tensmith_dialect import sizes
from tensmith_dialect.ir import Module, Value, fresh_name
from tensmith_dialect.types import F64, I1, I64, UI8, TensorType
from tensmith_dialect.views import inverse

from .decompositions import lacking
from .saved import order_of
from .symbols import SYMBOLIC, expression_of, size_from, symbol_of
from .tensors import HostMemory, array_of, element_of, is_on_gpu
from .translate import Translation, refusal

_NUMBERS = {torch.SymInt: I64, torch.SymFloat: F64, torch.SymBool: I1}


@dataclass(frozen=True)
class Input:
    """How a placeholder's value reaches the program."""

    name: str
    node: torch.fx.Node
    type: TensorType
    order: tuple[int, ...] | None = None  # of its axes, so that it passes without a copy
    is_size: bool = False  # then it travels as an axis of an empty tensor

    def array(self, given: Any, memory: HostMemory, is_written: bool) -> Any:
        if isinstance(given, torch.Tensor):
            return memory.array(given, self.order, is_written)
        if self.is_size:
            return np.empty((given, 0), np.uint8)
        return np.array(given, self.type.element.dtype)


@dataclass(frozen=True)
class Output:
    name: str
    value: Any  # a node, or a number
    order: tuple[int, ...] | None = None
    replaces: torch.fx.Node | None = None  # the placeholder whose next value it is


def check_imported(name: str, module: torch.fx.GraphModule, fallback: str) -> None:
    if (missing := [*lacking(module)]) and fallback != LIBTORCH:
        raise refusal(name, ((node, "it has no importer") for node in missing), fallback)


def weights_of(tensors: Mapping[str, torch.Tensor]) -> Weights:
    return Weights({name: partial(array_of, tensor) for name, tensor in tensors.items()})


class FxSource(Source):
    """Every placeholder is an input, but for those that stand for `weights`, by these names. With
    `keeps_strides`, an input's axes come in the order of its example's memory."""

    def __init__(
        self,
        name: str,
        graph: torch.fx.GraphModule,
        results: Sequence[Output],
        stored: Mapping[torch.fx.Node, str],
        weights: Weights,
        keeps_strides: bool = False,
    ) -> None:
        self.graph, self.results, self.stored = graph, results, stored
        given = [x for x in graph.graph.find_nodes(op="placeholder") if x not in stored]
        self._names = _size_names(given)
        axes = {symbol_of(size) for x in given for size in _shape(x)}
        self.feeds = [x for node in given if (x := self._input(node, axes, keeps_strides))]
        super().__init__(name, weights, {x.name: x.type for x in self.feeds})
        self.seed = fresh_name("seed", self.inputs)

    def _input(self, node: torch.fx.Node, axes: Collection[Any], is_laid_out: bool) -> Input | None:
        """None for a number that the tensors' shapes give, or that is the same in every call."""
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            is_reachable = example.is_cpu or (is_laid_out and is_on_gpu(example))
            if not is_reachable or example.layout is not torch.strided:
                what = f"a tensor on {example.device} with the layout {example.layout}"
                raise Unsupported(
                    f"'{node.name}' is {what}, and only dense CPU tensors can pass, or CUDA ones "
                    "under torch.compile"
                )
            order = order_of(node) if is_laid_out else None
            shape = [self._size(example.shape[axis]) for axis in order or range(example.ndim)]
            type = TensorType(tuple(shape), element_of(example.dtype))
            return Input(node.name, node, type, order)
        if (symbol := symbol_of(example)) is None or symbol in axes:
            return None
        if symbol in self._names:
            return Input(node.name, node, TensorType((self._size(example), 0), UI8), is_size=True)
        return Input(node.name, node, TensorType((), _NUMBERS[example.__class__]))

    def _size(self, number: Any) -> sizes.Size:
        size = size_from(expression_of(number), lambda symbol: sizes.symbol(self._names[symbol]))
        if size is None:
            raise Unsupported(f"an input has the size {number}, which is not integer arithmetic")
        return size

    def module(self, facts: Facts) -> Module:
        g = Graph(facts, self.seed)
        walk = Translation(g, self._names)
        for node in self.graph.graph.find_nodes(op="placeholder"):
            walk.items[node] = node.meta.get("val")
        for input in self.feeds:
            x = g.argument(input.name, input.name)
            if not input.is_size:
                walk.bind(
                    input.node, g.transpose(x, perm=inverse(input.order)) if input.order else x
                )
        for node, name in self.stored.items():
            if node.users:
                walk.bind(node, self._weight(g, name, walk.symbols.type(node.meta["val"])))
        self._require(walk)
        walk.walk(self.graph)
        if walk.faults:
            raise refusal(self.name, walk.faults, facts.fallback)
        results = {}
        for output in self.results:
            x = walk.value(output.value)
            results[output.name] = g.transpose(x, perm=output.order) if output.order else x
        module = g.module(results)
        # A call that fails a guard on a late size is made again, and needs its arguments intact.
        return module if g.late else self._donating(module)

    def _weight(self, g: Graph, name: str, type: TensorType) -> Value:
        return g.graph("parameter", name=name, type=type)

    def _require(self, walk: Translation) -> None:
        """Guards what the tracer has assumed, unless the tracer does so itself."""

    def _donating(self, module: Module) -> Module:
        taken = {x.replaces.name: at for at, x in enumerate(self.results) if x.replaces}
        ports = tuple(replace(port, donate=taken.get(port.name)) for port in module.entry.inputs)
        return module.with_functions(replace(module.entry, inputs=ports))


def _shape(node: torch.fx.Node) -> Sequence[Any]:
    return getattr(node.meta.get("val"), "shape", ())


def _size_names(placeholders: Sequence[torch.fx.Node]) -> dict[Any, str]:
    """After the first axis that has the symbol. A number that may be negative is no size."""
    names: dict[Any, str] = {}
    axes = [(f"{x.name} {at}", size) for x in placeholders for at, size in enumerate(_shape(x))]
    numbers = ((f"{x.name} value", x.meta.get("val")) for x in placeholders)
    axes += [
        (x, n) for x, n in numbers if isinstance(n, torch.SymInt) and statically_known_true(n >= 0)
    ]
    for text, size in axes:
        symbols = expression_of(size).free_symbols if isinstance(size, SYMBOLIC) else ()
        for symbol in sorted(symbols, key=str):
            if symbol not in names:
                names[symbol] = size_name(text, names.values())
    return names
