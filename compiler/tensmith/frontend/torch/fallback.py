"""Leaves a node to PyTorch, as a `foreign.aten`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensmith.frontend.graph import Graph
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.foreign import ATEN

from .node import name_of
from .symbols import SYMBOLIC, Symbols
from .tensors import element_of

_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def through_libtorch(
    g: Graph, node: torch.fx.Node, items: Mapping[torch.fx.Node, Any], symbols: Symbols
) -> Any:
    """The node's results. capsules/providers/aten_nodes.py reads the arguments back."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
        raise CompileError("only an op that changes no argument can be left to PyTorch")
    operands: list[Value] = []

    def operand(kind: str, value: Value) -> dict[str, int]:
        operands.append(value)
        return {kind: len(operands) - 1}

    def spelled(given: Any) -> Any:
        item = items[given] if isinstance(given, torch.fx.Node) else given
        if isinstance(item, list | tuple):
            return [spelled(each) for each in item]
        if isinstance(item, Value):
            return operand("tensor", item)
        if isinstance(item, SYMBOLIC):
            return operand("number", symbols.value(item))
        if isinstance(item, complex):
            return {"complex": [item.real, item.imag]}
        if isinstance(item, _NAMED):
            return {"name": str(item).removeprefix("torch.")}
        if isinstance(item, torch.device):
            return str(item)
        if item is None or isinstance(item, int | float | str):
            return item
        raise CompileError(f"a {type(item).__name__} cannot be passed on to PyTorch")

    arguments = [spelled(node.args), [[name, spelled(x)] for name, x in node.kwargs.items()]]
    if torch.Tag.nondeterministic_seeded in node.target.tags:
        arguments.append(operand("seed", g.random_key()))  # so that no pass merges or hoists it
    examples = pytree.tree_leaves(example := node.meta.get("val"))
    tensors = [x for x in examples if x is not None]
    if not tensors or not all(isinstance(x, torch.Tensor) for x in tensors):
        raise CompileError("only an op that gives tensors can be left to PyTorch")
    for tensor in tensors:
        element_of(tensor.dtype)
    try:
        types = [symbols.type(tensor) for tensor in tensors]
    except CompileError:
        raise CompileError("only a run would give the sizes of PyTorch's results") from None
    given = [at for at, x in enumerate(examples) if x is not None]
    stated = {"op": name_of(node.target), "arguments": json.dumps(arguments), "results": given}
    results = iter(g.create(ATEN, operands, stated, types).results)
    found = [None if x is None else next(results) for x in examples]
    return found[0] if isinstance(example, torch.Tensor) else found
