"""Checks a kernel's region: where its operands come from, and what each value may vary along."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tensmith_dialect import sizes
from tensmith_dialect.attributes import sizes_in
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.kernel import (
    LOAD,
    OVER_AXES,
    STATISTIC,
    STORE,
    WRITE,
    is_routine,
    overwritten,
    results_touched,
)

from .dependences import Axes, Dependences, stores_in
from .normal_form import normal_form

# These have algorithms of their own, which take all of their points at once.
WHOLE_OPS = ("kernel.scan", "kernel.attend", "kernel.winograd", "kernel.tabulate", "kernel.element")


def verify_kernel(kernel: Op, functions: Mapping[str, Function]) -> None:
    (written,) = kernel.regions
    for op in written.walk():
        _verify_operands(op, written.arguments)
    for op in written.ops:
        _require(op, op.name not in (flow.YIELD, flow.CONDITION), "it needs a loop or a branch")
    body = normal_form(kernel, functions)
    _Rules(kernel, body).verify(body, Axes(), {}, set())


def dependences_in(kernel: Op, body: Block) -> Dependences:
    return Dependences(body, kernel["axes"], _names_in, _axes_of)


def _require(op: Op, holds: object, cause: str) -> None:
    if not holds:
        raise CompileError(f"{op.name}: {cause}", op.location)


def _names_in(op: Op) -> frozenset[str]:
    return sizes.names_of(sizes_in(tuple(op.attributes.values())))


def _axes_of(op: Op) -> Collection[str]:
    axes: Collection[str] = op["axes"] if op.name in (*OVER_AXES, "kernel.tabulate") else ()
    return axes


def _verify_operands(op: Op, inputs: Collection[Value]) -> None:
    is_read = all((value in inputs) == (op.name == "kernel.read") for value in op.operands)
    _require(op, is_read, "a kernel's inputs, and nothing else, go through kernel.read")
    for value in op.operands:
        is_table = value.op is not None and value.op.name == "kernel.tabulate"
        is_result = value.op is not None and is_routine(value.op)
        fits = is_table == is_routine(op) and is_result == (op.name == "kernel.element")
        cause = "whole tensors go from kernel.tabulate through one op to kernel.element"
        _require(op, fits, cause)


class _Rules:
    def __init__(self, kernel: Op, body: Block) -> None:
        self.along, self.body = dependences_in(kernel, body), body
        self.extents = dict(zip(kernel["axes"], kernel["extents"], strict=True))
        self.single = {axis for axis, extent in self.extents.items() if extent in (0, 1)}
        touched = results_touched(body, len(kernel.results))
        self.stored = {result for op, result in touched.items() if op.name == STORE}
        into = overwritten(kernel.attributes)
        self.changing = {body.arguments[into[result]] for result in self.stored & into.keys()}
        # What comes from the loads of several cells at one point, until a sum has joined them.
        self.spread = set[Value | str]()

    def verify(
        self, block: Block, running: Axes, named: dict[str, Axes], stale: set[Value | str]
    ) -> None:
        """`running` has the axes of the loops and branches around it. What is `stale` is spread,
        and older than a store."""
        for op in block.ops:
            uses: set[Value | str] = {*op.operands, *_names_in(op)}
            _require(op, stale.isdisjoint(uses), "loads along an axis are summed before any store")
            if stores_in(op):
                stale |= self.spread
            along = self.along.of_op[op]
            if (op.name == LOAD or uses & self.spread) and along - self.along.stored:
                self.spread.update([op["name"]] if op.name == "kernel.let" else op.results)
            if op.name == "kernel.let":
                named[op["name"]] = along
            self.verify_op(op, running, named, is_nested=block is not self.body)
            for region in op.regions:
                self.verify(region, running | along, named, stale)
            if op.regions and any(x.name == LOAD for region in op.regions for x in region.walk()):
                self.spread.update(op.results if along - self.along.stored else ())

    def verify_op(self, op: Op, running: Axes, named: Mapping[str, Axes], is_nested: bool) -> None:
        varying = Axes().union(*(self.along.of_value.get(x, ()) for x in op.operands)) - self.single
        if op.name in WHOLE_OPS:
            _require(op, not is_nested, "it cannot stand in a loop or a branch")
            _require(op, not self.stored, f"it cannot share a kernel with a {STORE}")
        if op.name == STATISTIC:
            attends = (x for x in self.body.ops if x.name == "kernel.attend" and not is_nested)
            is_beside = any(
                (x.operands[::2], x["axes"]) == (op.operands, op["axes"]) for x in attends
            )
            _require(op, is_beside, "it needs a kernel.attend with its score, mask and axes")
        elif op.name == "kernel.read":
            cause = f"stores change this operand: take it with {LOAD}, or pass it twice"
            _require(op, op.operands[0] not in self.changing, cause)
        elif op.name in OVER_AXES:
            over = self.extents.keys() & op["axes"]
            _require(op, len(over) == len(op["axes"]), "it needs distinct axes of its kernel")
            if apart := over & (running | self.along.stored):
                does = "stores" if apart & self.along.stored else "runs the loop or branch"
                cause = f"each point of {min(apart)} {does} for itself, so no sum joins them here"
                _require(op, False, cause)
        elif op.name == "kernel.tabulate":
            shape = tuple(self.extents.get(axis) for axis in dict.fromkeys(op["axes"]))
            fits = shape == op.result.tensor.shape and varying.issubset(op["axes"])
            cause = "it needs the axes that its value varies along, with its shape's sizes"
            _require(op, fits, cause)
        elif op.name == WRITE:
            loose = varying.difference(*(named.get(name, [name]) for name in _names_in(op)))
            cause = f"its value varies along {min(loose, default='')}, and its index does not"
            _require(op, not loose, cause)
