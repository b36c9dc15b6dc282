"""What PyTorch calls in place of one of its graphs: tensors in, and tensors out."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from tensmith.weights.named import Weights
from tensmith_dialect.types import Array

from .aliases import is_write, visible_views
from .on_gpu import GpuMemory, gpu_of
from .packs import Packs, Restless, Settings
from .saved import order_of
from .source import FxSource, Output, check_imported
from .tensors import HostMemory
from .threads import on_pytorch_threads

_NAME = "the graph from torch.compile"


class CompiledGraph:
    """It compiles at its first call, which has the weights. `fixed` are their positions."""

    def __init__(self, graph: torch.fx.GraphModule, fixed: Collection[int], settings: Settings):
        check_imported(_NAME, graph, settings.options.fallback)
        self._boxed_call = True  # AOTAutograd hands over its list of arguments
        self._graph, self._settings, self._gpu = graph, settings, gpu_of(graph)
        # Weights on a GPU are read where they lie: a packed copy would double their memory there.
        fixed = fixed if self._gpu is None else ()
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
        if self._gpu is None:
            return self._call(arguments, HostMemory())
        with torch.cuda.device(self._gpu):
            return self._call(arguments, GpuMemory(self._gpu))

    def _call(self, arguments: list[Any], memory: HostMemory) -> list[Any]:
        results = self._run(arguments, memory)
        values = {node: arguments[self._positions[node]] for node in self._passed}
        arguments.clear()
        for output, array in zip(self._results, results, strict=False):
            if isinstance(example := output.value.meta["val"], torch.Tensor):
                values[output.value] = memory.tensor(array, output.order, example)
            else:
                values[output.value] = np.asarray(array).item()
        for view in self._views:
            values[view] = _replayed(view, values)
        return [values[x] if isinstance(x, torch.fx.Node) else x for x in self._returned]

    def _run(self, arguments: Sequence[Any], memory: HostMemory) -> list[Array]:
        while True:
            packs, weights, feeds, places = self._form
            arrays = [x.array(arguments[at], memory, is_written) for x, at, is_written in feeds]
            try:
                results = packs.run([arguments[at] for at in weights], arrays)
            except Restless as restless:
                self._use([x for x in packs.source.stored if x.name not in restless.names])
                continue
            for at, result in zip(places, results[len(self._results) :], strict=True):
                input, position, _ = feeds[at]
                memory.write(arguments[position], input.order, arrays[at], result)
            return results


class TrainingGraph(CompiledGraph):
    """A forward or a backward pass, which takes turns with PyTorch's own ops."""

    def __call__(self, arguments: list[Any]) -> list[Any]:
        with on_pytorch_threads():
            return super().__call__(arguments)


def _output(node: torch.fx.Node, replaces: torch.fx.Node | None = None) -> Output:
    return Output(node.name, node, order_of(replaces or node), replaces)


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
