"""Branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import TypeAlias

import numpy as np

from tensmith.frontend.branches import branch
from tensmith.frontend.forms import Passed
from tensmith.frontend.graph import Graph
from tensmith.frontend.loops import Outcome, loop
from tensmith.frontend.onnx.encodings import Encoded, encoding_of
from tensmith.frontend.onnx.node import Importer, Item, Node, imports
from tensmith.frontend.onnx.ops.encoded import takes_encoded
from tensmith.frontend.onnx.package import GraphProto, ValueInfoProto
from tensmith.frontend.onnx.types import Encoding, stated_encoding, stated_type
from tensmith.frontend.source import Unsupported
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.site import normal_axis
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import TensorType
from tensmith_dialect.views import flipped, moved, resized

_Run: TypeAlias = Callable[[GraphProto, Sequence[Passed]], Sequence[Passed]]


def _with_subgraphs(importer: Callable[..., Sequence[Passed]]) -> Importer:
    """The importer sees narrow tensors as their codes, and so does the `run` that it is given.
    A node's last inputs and outputs are those of its subgraph."""

    def codes(items: Sequence[Item]) -> list[Passed]:
        return [x.codes if isinstance(x, Encoded) else x for x in items]

    def typed(items: Sequence[Passed], encodings: Sequence[Encoding | None]) -> list[Item]:
        pairs = zip(items[::-1], chain(encodings[::-1], repeat(None)), strict=False)
        return [Encoded(x, how) if how and isinstance(x, Value) else x for x, how in pairs][::-1]

    def on_codes(g: Graph, n: Node, *inputs: Item) -> Sequence[Item]:
        given: list[Encoding | None] = []

        def run(graph: GraphProto, items: Sequence[Passed]) -> Sequence[Passed]:
            given[:] = given or map(stated_encoding, graph.output)  # should it have a fault
            results = n.run(graph, typed(items, [*map(encoding_of, inputs)]))
            given[:] = map(encoding_of, results)
            return codes(results)

        return typed(importer(g, n, run, *codes(inputs)), given)

    return takes_encoded(on_codes)


def tensors_in(items: Sequence[Passed]) -> list[Value]:
    tensors = [x for x in items if isinstance(x, Value)]
    if len(tensors) < len(items):
        raise CompileError("its subgraph has to give a tensor where it gives a sequence")
    return tensors


@imports("If")
@_with_subgraphs
def _if(g: Graph, n: Node, run: _Run, condition: Value) -> Sequence[Passed]:
    sides = (partial(run, n[side], ()) for side in ("then_branch", "else_branch"))
    return branch(g, g.shaped(condition, ()), *sides)


def _count(g: Graph, limit: Value) -> Size:
    """A negative limit gives no steps."""
    if g.obstacle(limit):
        return g.counted(limit, g.cause_of(limit))
    return Ranges().simplify(sizes.maximum(g.size_in(limit), 0))


@imports("Loop")
@_with_subgraphs
def _loop(
    g: Graph,
    n: Node,
    run: _Run,
    limit: Value | None = None,
    condition: Value | None = None,
    *initial: Passed,
) -> Sequence[Passed]:
    """As in ONNX Runtime, the body's condition counts even where the node has none."""
    # A body may state that its step's number and its condition are vectors of one element.
    ranks = [len(info.type.tensor_type.shape.dim) for info in n["body"].input[:2]]

    def step(number: Value, carried: Sequence[Passed]) -> Outcome:
        given = (number, g.literal(np.array(True)))
        heads = (g.shaped(x, [1] * rank) for x, rank in zip(given, ranks, strict=False))
        results = run(n["body"], [*heads, *carried])
        goes_on, *rows = tensors_in([results[0], *results[1 + len(carried) :]])
        return Outcome(results[1 : 1 + len(carried)], rows, g.shaped(goes_on, ()))

    start = Outcome(initial, (), condition and g.shaped(condition, ()))
    count = _count(g, g.shaped(limit, ())) if limit else None
    try:
        end = loop(g, count, start, step)
    except CompileError as error:
        if isinstance(error, Unsupported) or _may_step(g, count, start.goes_on):
            raise
        return [*initial, *(_no_rows(g, info) for info in n["body"].output[1 + len(initial) :])]
    return [*end.carried, *end.rows]


def _may_step(g: Graph, count: Size | None, enters: Value | None) -> bool:
    """A body's fault is none for a call that takes no step. That answer is tried only for a call
    at hand, so that compiling still shows the fault."""
    flags = [] if count is None else [g.compare(g.size(count), 0, kind="gt")]
    flags += filter(None, [enters])
    if g.facts.example is None:
        return not any(g.constant_in(flag) == 0 for flag in flags)
    return all(map(g.holds, flags))


def _no_rows(g: Graph, info: ValueInfoProto) -> Value:
    """As in ONNX Runtime, a size that the body does not state is 0."""
    stated = stated_type(info, {})
    row = stated if isinstance(stated, TensorType) else TensorType((), stated)
    return g.filled(0, row.with_shape((0, *(n if isinstance(n, int) else 0 for n in row.shape))))


@imports("Scan")
@_with_subgraphs
def _scan(g: Graph, n: Node, run: _Run, *given: Value) -> Sequence[Passed]:
    count, inputs = n["num_scan_inputs"], given[n.version < 9 :]
    if not 0 < count <= len(inputs):
        raise CompileError(f"it cannot scan {count} of {len(inputs)} inputs")
    if n.version >= 9:
        return _scanned(g, n, run, inputs[:-count], inputs[-count:])
    # Opset 8 scans each member of a batch, up to a length of its own.
    lengths, (batch, longest) = given[0], inputs[-1].tensor.shape[:2]
    n = replace(n, attributes={"body": n["body"], "scan_input_directions": n["directions"]})

    def member(number: Value, _: Sequence[Passed]) -> Outcome:
        rows = [row_at(g, x, 0, number) for x in inputs]
        initial, scanned = rows[:-count], rows[-count:]
        if lengths:
            length = g.counted(row_at(g, lengths, 0, number))
            scanned = [g.part(x, 0, 0, length) for x in scanned]
        results = tensors_in(_scanned(g, n, run, initial, scanned))
        stacks = (resized(g, x, 0, longest) for x in results[len(initial) :])
        return Outcome((), [*results[: len(initial)], *stacks])

    return loop(g, batch, Outcome(()), member).rows


def _scanned(
    g: Graph, n: Node, run: _Run, initial: Sequence[Value], scanned: Sequence[Value]
) -> Sequence[Passed]:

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
        results = tensors_in(run(n["body"], [*carried, *rows]))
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
