"""Which nodes share memory. A program's results never do, so such views are taken after it."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from .tensors import is_dense


def is_view(node: torch.fx.Node) -> bool:
    """Of its first argument, or of one of the tensors that that gives."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    shares = any(result.alias_info is not None for result in node.target._schema.returns)
    return shares or node.target is torch.ops.aten._unsafe_view.default


def is_write(node: torch.fx.Node) -> bool:
    """AOTAutograd ends a graph with one for each input that has changed."""
    return node.target is torch.ops.aten.copy_.default and node.args[0].op == "placeholder"


def base_of(node: torch.fx.Node) -> torch.fx.Node:
    while is_view(node):
        node = node.args[0]
    return node


def visible_views(outputs: Sequence[torch.fx.Node]) -> set[torch.fx.Node]:
    """The views whose memory a caller can tell from a copy's: they share it with an input or with
    another output, or they have gaps or overlaps. With them come the views that they are of."""
    tensors = {x: base_of(x) for x in outputs if isinstance(x.meta.get("val"), torch.Tensor)}
    sharing = Counter(tensors.values())
    return {
        view
        for node, base in tensors.items()
        if base.op == "placeholder" or sharing[base] > 1 or not is_dense(node.meta["val"])
        for view in _chain(node)
    }


def _chain(node: torch.fx.Node) -> Iterator[torch.fx.Node]:
    while is_view(node):
        yield node
        node = node.args[0]
