"""Branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from tensmith.frontend.branches import branch
from tensmith.frontend.forms import Passed
from tensmith.frontend.graph import Graph
from tensmith.frontend.loops import Outcome, loop
from tensmith.frontend.onnx.node import Node, imports
from tensmith.frontend.source import Unsupported
from tensmith_dialect import sizes
from tensmith_dialect.definition import normal_axis
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size
from tensmith_dialect.views import flipped, moved


def tensors_in(items: Sequence[Passed]) -> list[Value]:
    tensors = [x for x in items if isinstance(x, Value)]
    if len(tensors) < len(items):
        raise CompileError("its subgraph has to give a tensor where it gives a sequence")
    return tensors


@imports("If")
def _if(g: Graph, n: Node, condition: Value) -> Sequence[Passed]:
    sides = (partial(n.run, n[side], ()) for side in ("then_branch", "else_branch"))
    return branch(g, g.shaped(condition, ()), *sides)


def _count(g: Graph, limit: Value) -> Size:
    """A negative limit gives no steps."""
    if g.obstacle(limit):
        return g.counted(limit, g.cause_of(limit))
    return Ranges().simplify(sizes.maximum(g.size_in(limit), 0))


@imports("Loop")
def _loop(
    g: Graph, n: Node, limit: Value | None = None, condition: Value | None = None, *initial: Passed
) -> Sequence[Passed]:
    """As in ONNX Runtime, the body's condition counts even where the node has none."""
    # A body may state that its step's number and its condition are vectors of one element.
    ranks = [len(info.type.tensor_type.shape.dim) for info in n["body"].input[:2]]

    def step(number: Value, carried: Sequence[Passed]) -> Outcome:
        given = (number, g.literal(np.array(True)))
        heads = (g.shaped(x, [1] * rank) for x, rank in zip(given, ranks, strict=False))
        results = n.run(n["body"], [*heads, *carried])
        goes_on, *rows = tensors_in([results[0], *results[1 + len(carried) :]])
        return Outcome(results[1 : 1 + len(carried)], rows, g.shaped(goes_on, ()))

    start = Outcome(initial, (), condition and g.shaped(condition, ()))
    end = loop(g, _count(g, g.shaped(limit, ())) if limit else None, start, step)
    return [*end.carried, *end.rows]


@imports("Scan")
def _scan(g: Graph, n: Node, *inputs: Value) -> Sequence[Passed]:
    count = n["num_scan_inputs"]
    if n.version < 9:
        raise Unsupported("opset 8's batched form is not supported")
    if not 0 < count <= len(inputs):
        raise CompileError(f"it cannot scan {count} of {len(inputs)} inputs")
    initial, scanned = inputs[:-count], inputs[-count:]

    def listed(attribute: str, position: int) -> int:
        return int((n[attribute] or [])[position]) if position < len(n[attribute] or []) else 0

    axes = [
        normal_axis(listed("scan_input_axes", at), x.tensor.rank) for at, x in enumerate(scanned)
    ]
    length = scanned[0].tensor.shape[axes[0]]
    if any(
        not g.equal(x.tensor.shape[axis], length) for x, axis in zip(scanned, axes, strict=True)
    ):
        raise CompileError("the inputs that it scans differ in length")

    def step(number: Value, carried: Sequence[Passed]) -> Outcome:
        backwards = g.sub(g.size(length - 1), number)
        rows = (
            row_at(g, x, axis, backwards if listed("scan_input_directions", at) else number)
            for at, (x, axis) in enumerate(zip(scanned, axes, strict=True))
        )
        results = tensors_in(n.run(n["body"], [*carried, *rows]))
        return Outcome(results[: len(carried)], results[len(carried) :])

    end, stacks = loop(g, length, Outcome(initial), step), []
    for at, stack in enumerate(end.rows):
        stack = flipped(g, stack, 0) if listed("scan_output_directions", at) else stack
        axis = normal_axis(listed("scan_output_axes", at), stack.tensor.rank)
        stacks.append(moved(g, stack, 0, axis))
    return [*end.carried, *stacks]


def row_at(g: Graph, x: Value, axis: int, number: Value) -> Value:
    """What a step reads of a tensor. Along an empty axis no step runs, so anything will do."""
    shape = x.tensor.shape
    if g.is_late(shape[axis]) or g.at_least(shape[axis], 1, True):
        return g.gather(x, number, axis=axis)
    return g.filled(0, x.tensor.with_shape((*shape[:axis], *shape[axis + 1 :])))
