"""PyTorch's own definitions of the ops that have no importer."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from . import ops  # noqa: F401  # it has the importers
from .fast_paths import DEFINITIONS
from .node import importer_of
from .symbols import SYMBOLIC

# Core ATen keeps these whole. Taken apart before a training step is cut in two, their parts can be
# computed again in place of being saved.
_TRAINING = (
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "embedding_dense_backward",
    "native_batch_norm_backward",
    "native_dropout",
    "native_group_norm_backward",
    "native_layer_norm_backward",
)
# A definition may lead back to its own op.
_MAX_DEPTH = 6
_DEFINITION = "tensmith_definition"


def without_imported(table: Mapping[Any, Any]) -> dict[Any, Any]:
    return {op: table[op] for op in table if importer_of(op) is None}


@functools.cache
def while_tracing() -> dict[Any, Any]:
    training = get_decompositions([getattr(torch.ops.aten, name) for name in _TRAINING])
    return without_imported({**core_aten_decompositions(), **training})


def is_plumbing(node: torch.fx.Node) -> bool:
    """Whether it only picks a result, or computes a number whose expression says it all."""
    is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
    is_size = not isinstance(node.target, torch._ops.OperatorBase) or "sym_" in str(node.target)
    return node.target is operator.getitem or (is_number and is_size)


def lacking(module: torch.fx.GraphModule, depth: int = 0) -> Iterator[torch.fx.Node]:
    """The nodes that neither have an importer nor get a definition here.

    Most definitions beyond Core ATen write in place, or end in ops that we lack, so each is tried
    on its own. This has to happen while PyTorch still collects guards on the sizes.
    """
    graphs = (x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if node.op == "call_function"):
        if is_plumbing(node) or importer_of(node.target) or definition_of(node):
            continue
        traced = _traced(node) if depth < _MAX_DEPTH else None
        if traced is None or any(lacking(traced, depth + 1)):
            yield node
        else:
            node.meta[_DEFINITION] = traced


def definition_of(node: torch.fx.Node) -> torch.fx.GraphModule | None:
    """Its placeholders stand for `node.all_input_nodes`."""
    return node.meta.get(_DEFINITION)


def _traced(node: torch.fx.Node) -> torch.fx.GraphModule | None:
    if (define := decomposition_table.get(node.target, DEFINITIONS.get(node.target))) is None:
        return None

    def call(*given: Any) -> list[Any]:
        values = dict(zip(node.all_input_nodes, given, strict=True))
        positional, named = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if (results := define(*positional, **named)) is NotImplemented:
            raise NotImplementedError
        return list(pytree.tree_leaves(results))

    # Nodes may share one example, which tracing would take for one input.
    examples = [x.meta["val"] for x in node.all_input_nodes]
    try:
        with detect_fake_mode([*examples, node.meta["val"]]), enable_python_dispatcher():
            examples = [x.detach() if isinstance(x, torch.Tensor) else x for x in examples]
            pure = dispatch_functionalize(call, FunctionalTensorMode())
            traced = make_fx(pure, while_tracing())(*examples)
    except Exception:  # it is PyTorch's code, which refuses some arguments in any way
        return None
    traced.graph.eliminate_dead_code()
    return traced
