"""Opens each `graph.for` before the first pass runs, so that every pass sees its ops.

What no step changes then runs before its loop, even one that has no steps. So that such work cannot
fail, each index in the body that may be out of range is made 0 where there is no step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensmith.analysis.bounds import Bounds
from tensmith_dialect.attributes import Symbol
from tensmith_dialect.builder import Builder, conditions_of, origin_of_conditions
from tensmith_dialect.ir import Block, Function, Module, Op, Port, Value, fresh_name
from tensmith_dialect.ops.flow import BEGIN, COUNT, END, FOR
from tensmith_dialect.types import I64

from .specialize import as_type

# The position of the operand that can fail the call.
_INDICES = {
    "graph.check_index": 0,
    **dict.fromkeys(("graph.gather", "graph.gather_elements", "graph.gather_nd"), 1),
    **dict.fromkeys(("graph.scatter", "graph.scatter_elements", "graph.scatter_nd"), 1),
    "graph.dynamic_slice": 1,
    "graph.dynamic_update": 2,
    "routine.scatter": 1,
}
# The number of steps of each loop around an op that may have none, by its `flow.begin`. None stands
# for the loops around a call.
Counts = Mapping[Op | None, Value]


def with_flat_loops(module: Module) -> Module:
    looping = [f for f in module.functions.values() if any(op.name == FOR for op in f.body.ops)]
    if not looping:
        return module
    callees = _Callees(module.functions)
    flat = [_Opener(function, callees).run({}) for function in looping]
    return module.with_functions(*flat, *filter(None, callees.counted.values()))


class _Callees:
    """Variants of functions that take, last, the steps of the loops around their call."""

    def __init__(self, functions: Mapping[str, Function]) -> None:
        self.functions, self.counted = dict(functions), dict[str, Function | None]()

    def variant(self, name: str) -> Function | None:
        """None where the function has no use for them."""
        if name not in self.counted:
            callee, count = self.functions[name], Value(COUNT)
            ops = _Opener(callee, self).run({None: count}).body.ops
            self.counted[name] = None
            if any(count in op.operands for op in ops):
                port = Port(fresh_name("steps", [port.name for port in callee.inputs]))
                variant = replace(
                    callee,
                    name=fresh_name(name, self.functions),
                    body=Block([*callee.arguments, count], ops),
                    inputs=(*callee.inputs, port),
                )
                self.counted[name] = self.functions[variant.name] = variant
        return self.counted[name]


class _Opener:
    def __init__(self, function: Function, callees: _Callees) -> None:
        self.function, self.callees = function, callees
        self.b, self.bounds, self.renamed = (
            Builder(callees.functions),
            Bounds(),
            dict[Value, Value](),
        )
        self.used = {operand for op in function.body.walk() for operand in op.operands}

    def run(self, counts: Counts) -> Function:
        self.copy(self.function.body.ops, counts)
        return self.function.with_ops(self.b.ops)

    def copy(self, ops: Sequence[Op], counts: Counts) -> None:
        for op in ops:
            operands = [self.renamed.get(operand, operand) for operand in op.operands]
            self.b.location = op.location
            if op.name != FOR:
                self.renamed.update(zip(op.results, self.keep(op, operands, counts), strict=True))
            elif not self.used.isdisjoint(op.results):
                for old, new in zip(op.results, self.open(op, operands, counts), strict=False):
                    self.renamed[old], new.name = new, old.name

    def keep(self, op: Op, operands: list[Value], counts: Counts) -> Sequence[Value]:
        b, is_call = self.b, op.name == "func.call" and not op["once"]
        if counts and is_call and (variant := self.callees.variant(op["callee"])):
            return b.keep(
                op, [*operands, self.least([*counts.values()])], callee=Symbol(variant.name)
            )
        if counts and (at := _INDICES.get(op.name)) is not None:
            index = operands[at]
            # What a loop carries is never read before it.
            others = [
                count for begin, count in counts.items() if not begin or index.op is not begin
            ]
            if others and not self.is_in_range(op, index):
                has_steps = b.graph("compare", self.least(others), 0, kind="gt")
                operands[at] = b.graph("select", has_steps, index, 0)
        return b.keep(op, operands)

    def least(self, counts: Sequence[Value]) -> Value:
        return self.b.graph("min", *counts) if counts[1:] else counts[0]

    def is_in_range(self, op: Op, index: Value) -> bool:
        if "axis" not in op.attributes:
            return False
        size, span = op.operands[0].tensor.shape[op["axis"]], op.attributes.get("size", 1)
        if op.name == "graph.dynamic_update":
            span = op.operands[1].tensor.shape[op["axis"]]
        return self.bounds.lies_in(index, -size if span == 1 else 0, size - span, size - span)

    def open(self, loop: Op, operands: list[Value], counts: Counts) -> Sequence[Value]:
        """The step's number, if anything reads it, is one more carried tensor."""
        b, (body,) = self.b, loop.regions
        number, *arguments = body.arguments
        b.location = origin_of_conditions(loop)
        for condition in conditions_of(loop, b.functions):
            b.require(condition)
        b.location = loop.location
        counter = [b.scalar(0, I64)] if number in self.used else []
        begin = b.create(BEGIN, [*operands, *counter])
        step, *carried = begin.results
        for old, new in zip((*arguments, number), carried, strict=False):
            self.renamed[old], new.name = new, old.name
        has_steps = self.bounds.lies_in(operands[0], 1, I64.limits[1])
        self.copy(body.ops[:-1], counts if has_steps else {**counts, begin: operands[0]})
        b.location = loop.location
        yielded = [self.renamed.get(value, value) for value in body.ops[-1].operands]
        yielded += [b.graph("add", carried[-1], 1)] if counter else []
        typed = [as_type(b, x, old.tensor) for x, old in zip(yielded, carried, strict=True)]
        return b.create(END, [step, *typed]).results
