"""Cuts a training step into its forward and its backward graph, and lays out what is saved.

Only the two graphs see a saved tensor, so its strides are ours to choose. Images stay as the
layout pass has them, with their channels last, and neither graph converts them.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .aliases import base_of, is_view
from .tensors import memory_order

_CHANNELS_LAST = "tensmith_channels_last"
# PyTorch saves whatever a product reads. Ours computes an activation or a norm as it packs that.
_RECOMPUTING = {"ban_recompute_materialized_backward": False, "ban_recompute_used_far_apart": False}


def order_of(node: Node) -> tuple[int, ...] | None:
    """The axes of its tensor in memory, from the slowest, unless that is how they stand."""
    if not isinstance(example := node.meta["val"], torch.Tensor):
        return None
    is_image = node.meta.get(_CHANNELS_LAST)
    return (0, *range(2, example.ndim), 1) if is_image else memory_order(example)


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **more: Any
) -> tuple[GraphModule, GraphModule]:
    _save_draws(joint.graph)
    with config.patch(_RECOMPUTING):
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **more
        )
    given, taken = _results(forward.graph), backward.graph.find_nodes(op="placeholder")
    # A view is taken of the result itself, and counts on its strides.
    visible = (*given[:num_fwd_outputs], *_results(backward.graph))
    viewed = (x for x in given if x is not None and is_view(x))
    fixed = {base_of(x).name for x in (*visible, *viewed) if x is not None}
    turned = {x.name for x in _images(forward.graph).intersection(given) if not is_view(x)} - fixed
    for node in (*forward.graph.nodes, *taken):
        if node.name in turned:
            node.meta[_CHANNELS_LAST] = True
    return forward, backward


def _save_draws(joint: Graph) -> None:
    """A checkpoint would run them again by rewinding PyTorch's generator, which a program does not
    draw from. PyTorch counts attention among them, even without dropout."""
    for node in joint.nodes:
        is_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_draw and "recompute" in node.meta:
            for each in (node, *(x for x in node.users if x.target is operator.getitem)):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _results(graph: Graph) -> list[Node | None]:
    return [x if isinstance(x, Node) else None for x in graph.output_node().args[0]]


def _shape(node: Node) -> Any:
    """That of its first tensor."""
    example = node.meta.get("val")
    return getattr(
        example[0] if isinstance(example, list | tuple) and example else example, "shape", ()
    )


def _images(graph: Graph) -> set[Node]:
    """What convolutions read and give, and what comes of that with as many axes."""
    found = set[Node]()
    for node in graph.nodes:
        if node.target is torch.ops.aten.convolution.default:
            found |= {node, node.args[0]}
        elif any(x in found and len(_shape(x)) == len(_shape(node)) for x in node.all_input_nodes):
            found.add(node)
    return {x for x in found if x.op == "call_function"}
