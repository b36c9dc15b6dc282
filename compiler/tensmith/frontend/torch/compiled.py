"""What PyTorch calls in place of one of its graphs: tensors in, and tensors out."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from tensmith.weights.named import Weights
from tensmith_dialect.types import Array

from .aliases import is_write, visible_views
from .packs import Packs, Restless, Settings
from .source import FxSource, Output, check_imported
from .tensors import inverse, memory_order, tensor_of

_NAME = "the graph from torch.compile"


class CompiledGraph:
    """It compiles at its first call, which has the weights. `fixed` are their positions."""

    def __init__(self, graph: torch.fx.GraphModule, fixed: Collection[int], settings: Settings):
        check_imported(_NAME, graph, settings.options.fallback)
        self._boxed_call = True  # AOTAutograd hands over its list of arguments
        self._graph, self._settings = graph, settings
        nodes = [*graph.graph.nodes]
        self._positions = {x: at for at, x in enumerate(graph.graph.find_nodes(op="placeholder"))}
        self._returned = [*graph.graph.output_node().args[0]]
        returned = [x for x in self._returned if isinstance(x, torch.fx.Node)]
        views = visible_views(returned)
        self._views = [x for x in nodes if x in views]
        writes = {node.args[0]: node for node in nodes if is_write(node)}
        needed = [*returned, *(x for view in self._views for x in _read_by(view))]
        computed = dict.fromkeys(x for x in needed if x not in views and x.op != "placeholder")
        self._results = [*map(_output, computed)]
        self._writes = [_output(node, input) for input, node in writes.items()]
        # What it returns of an input is the caller's own tensor.
        self._passed = [x for x in dict.fromkeys(needed) if x.op == "placeholder"]
        weights = (x for x, at in self._positions.items() if at in fixed and x not in writes)
        self._use([x for x in weights if _is_packable(x)])

    def _use(self, weights: Sequence[torch.fx.Node]) -> None:
        stored, outputs = {x: x.name for x in weights}, [*self._results, *self._writes]
        source = FxSource(_NAME, self._graph, outputs, stored, Weights(), keeps_strides=True)
        written = [x.replaces for x in self._writes]
        feeds = [(x, self._positions[x.node], x.node in written) for x in source.feeds]
        places = [[x.node for x in source.feeds].index(node) for node in written]
        # One attribute, so that another thread never sees half of a change.
        self._form = (
            Packs(source, self._settings),
            [self._positions[x] for x in stored],
            feeds,
            places,
        )

    def __call__(self, arguments: list[Any]) -> list[Any]:
        results = self._run(arguments)
        values = {node: arguments[self._positions[node]] for node in self._passed}
        arguments.clear()
        for output, array in zip(self._results, results, strict=False):
            if not isinstance(output.value.meta["val"], torch.Tensor):
                values[output.value] = array.item()
                continue
            array = array.transpose(inverse(output.order)) if output.order else array
            values[output.value] = tensor_of(array)
        for view in self._views:
            values[view] = _replayed(view, values)
        return [values[x] if isinstance(x, torch.fx.Node) else x for x in self._returned]

    def _run(self, arguments: Sequence[Any]) -> list[Array]:
        while True:
            packs, weights, feeds, places = self._form
            arrays = [input.array(arguments[at], is_written) for input, at, is_written in feeds]
            try:
                results = packs.run([arguments[at] for at in weights], arrays)
            except Restless as restless:
                self._use([x for x in packs.source.stored if x.name not in restless.names])
                continue
            for at, result in zip(places, results[len(self._results) :], strict=True):
                if result is not arrays[at]:
                    arrays[at][...] = result
            return results


def _output(node: torch.fx.Node, replaces: torch.fx.Node | None = None) -> Output:
    example = (replaces or node).meta["val"]
    order = memory_order(example) if isinstance(example, torch.Tensor) else None
    return Output(node.name, node, order, replaces)


def _is_packable(node: torch.fx.Node) -> bool:
    example = node.meta.get("val")
    is_tensor = isinstance(example, torch.Tensor) and bool(node.users)
    return is_tensor and all(type(size) is int and size > 0 for size in example.shape)


def _read_by(view: torch.fx.Node) -> Sequence[torch.fx.Node]:
    return view.args[:1] if is_write(view) else [*view.all_input_nodes]


def _replayed(view: torch.fx.Node, values: dict[torch.fx.Node, Any]) -> Any:
    if is_write(view):
        return values[view.args[0]]
    positional, named = torch.fx.map_arg((view.args, view.kwargs), values.__getitem__)
    return view.target(*positional, **named)
