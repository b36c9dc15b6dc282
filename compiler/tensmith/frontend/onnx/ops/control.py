"""Branches and loops. A branch is taken at import; a loop is a `graph.for`, or unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tensmith.frontend.graph import DataDependent, Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith.frontend.source import Undecided
from tensmith_dialect import sizes
from tensmith_dialect.definition import normal_axis
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Value
from tensmith_dialect.limits import MAX_UNROLLED
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, I64, TensorType
from tensmith_dialect.views import flipped, moved

# (the step's number, the carried tensors) -> the next carried tensors, and then a row of each stack
Step: TypeAlias = Callable[[Value, Sequence[Value]], Sequence[Value]]


def _holds(g: Graph, condition: Value) -> bool:
    return bool(g.numbers_in(g.shaped(condition, ()))[0])


@imports("If")
def _if(g: Graph, n: Node, condition: Value) -> Sequence[Value]:
    try:
        return n.run(n["then_branch" if _holds(g, condition) else "else_branch"], ())
    except (DataDependent, Undecided) as unknown:
        # A flag gets a variant for each of its values. On other data, both branches run.
        flags = {name for value, name in g.inputs.items() if value.tensor.element is I1}
        if condition in g.known or (isinstance(unknown, Undecided) and unknown.inputs <= flags):
            raise
        yes, no = (n.run(n[branch], ()) for branch in ("then_branch", "else_branch"))
        if [value.type for value in yes] != [value.type for value in no]:
            raise
    return [g.select(g.shaped(condition, ()), a, b) for a, b in zip(yes, no, strict=True)]


def repeat(g: Graph, count: Size | Value, initial: Sequence[Value], step: Step) -> list[Value]:
    """The carried tensors after `count` steps, and then the stacks of the steps' rows.

    It is unrolled where a shape depends on the step, or a carried tensor changes its type.
    """
    try:
        if count != 1:
            return _counted(g, count, initial, step)
    except DataDependent:
        pass
    size = g.size_in(count) if isinstance(count, Value) else count
    return _unrolled(g, g.number(size), initial, step, lambda carried: True)


def _counted(g: Graph, count: Size | Value, initial: Sequence[Value], step: Step) -> list[Value]:
    number, carried = Value(TensorType((), I64)), [Value(value.type) for value in initial]
    with g.nested() as ops:
        with g.in_step(number):
            results = step(number, carried)
        following, rows = list(results[: len(carried)]), results[len(carried) :]
        if [value.type for value in following] != [value.type for value in carried]:
            raise DataDependent("its carried tensors change their types")
        if rows and isinstance(count, Value):
            raise DataDependent("its number of steps is a size")
        for row in rows:
            assert not isinstance(count, Value)
            stack = Value(row.tensor.with_shape((count, *row.tensor.shape)))
            if count == 0:  # no row fits
                following.append(stack)
            else:
                following.append(g.dynamic_update(stack, g.unsqueeze(row, axes=[0]), number))
            carried.append(stack)
        g.create("graph.yield", following)
    empty = [g.filled(0, stack.tensor) for stack in carried[len(initial) :]]
    steps = count if isinstance(count, Value) else g.size(count)
    body = Block([number, *carried], ops)
    return [*g.create("graph.for", [steps, *initial, *empty], regions=[body]).results]


def _unrolled(
    g: Graph,
    count: int,
    initial: Sequence[Value],
    step: Step,
    goes_on: Callable[[Sequence[Value]], bool],
) -> list[Value]:
    carried, rows = list(initial), list[Sequence[Value]]()
    while len(rows) < count and goes_on(carried):
        if len(rows) == MAX_UNROLLED:
            raise CompileError(f"it would have to be unrolled more than {MAX_UNROLLED} times")
        with g.in_step(number := g.size(len(rows))):
            results = step(number, carried)
        carried = list(results[: len(carried)])
        rows.append([g.unsqueeze(row, axes=[0]) for row in results[len(carried) :]])
    if not rows:
        with g.nested():
            unused = step(g.size(0), carried)[len(carried) :]
        return [*carried, *(g.filled(0, x.tensor.with_shape((0, *x.tensor.shape))) for x in unused)]
    return [*carried, *(g.concat(*stack, axis=0) for stack in zip(*rows, strict=True))]


class _MayStop(Exception):
    """The loop's condition is not true in every step."""


@imports("Loop")
def _loop(
    g: Graph, n: Node, limit: Value | None = None, condition: Value | None = None, *initial: Value
) -> Sequence[Value]:
    true = g.literal(np.array(True))

    def endless_step(number: Value, carried: Sequence[Value]) -> Sequence[Value]:
        goes_on, *results = n.run(n["body"], [number, true, *carried])
        if condition and not (goes_on in g.known and g.known[goes_on].all()):
            raise _MayStop
        return results

    def step(number: Value, carried: Sequence[Value]) -> Sequence[Value]:
        return n.run(n["body"], [number, *carried])

    if limit and (not condition or _holds(g, condition)):
        count = g.shaped(limit, ())
        is_size = count in g.known or len(n["body"].output) > 1 + len(initial)
        try:
            steps = sizes.maximum(g.size_in(count), 0) if is_size else count
            return repeat(g, steps, initial, endless_step)
        except _MayStop:
            pass
    most = g.number(g.size_in(limit)) if limit else MAX_UNROLLED + 1
    start = [condition or true, *initial]
    return _unrolled(g, most, start, step, lambda carried: _holds(g, carried[0]))[1:]


@imports("Scan")
def _scan(g: Graph, n: Node, *inputs: Value) -> Sequence[Value]:
    count = n["num_scan_inputs"]
    if n.version < 9:
        raise CompileError("opset 8's batched form is not supported")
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

    def step(number: Value, carried: Sequence[Value]) -> Sequence[Value]:
        backwards = g.sub(g.size(length - 1), number)
        rows = (
            row_at(g, x, axis, backwards if listed("scan_input_directions", at) else number)
            for at, (x, axis) in enumerate(zip(scanned, axes, strict=True))
        )
        return n.run(n["body"], [*carried, *rows])

    results = repeat(g, length, initial, step)
    for at, stack in enumerate(results[len(initial) :]):
        stack = flipped(g, stack, 0) if listed("scan_output_directions", at) else stack
        axis = normal_axis(listed("scan_output_axes", at), stack.tensor.rank)
        results[len(initial) + at] = moved(g, stack, 0, axis)
    return results


def row_at(g: Graph, x: Value, axis: int, number: Value) -> Value:
    """What a step reads of a tensor. Along an empty axis no step runs, so anything will do."""
    shape = x.tensor.shape
    if g.at_least(shape[axis], 1, True):
        return g.gather(x, number, axis=axis)
    return g.filled(0, x.tensor.with_shape((*shape[:axis], *shape[axis + 1 :])))
