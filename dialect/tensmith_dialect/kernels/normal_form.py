"""A kernel as the compiler takes it: without calls, and with as much as possible in its indices.

Every name that its region binds starts with a `$`, and differs from all the others. A `graph.for`
whose count is a size becomes a `graph.repeat`, and a name for arithmetic on sizes and step numbers
gives way to that arithmetic, where the proofs of bounds and races can read it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.attributes import substitute_in
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Function, Op, Value, fresh_name
from tensmith_dialect.limits import MAX_OPS
from tensmith_dialect.ops import definition_of, flow
from tensmith_dialect.ops.kernel import is_routine
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.ops.structure import call_note, callee_sizes
from tensmith_dialect.sizes import Size

_CALL = "func.call"
_SPELLED_OUT = (_CALL, "graph.size", flow.BIND)  # none is left in the normal form
_NOT_NORMAL = (*_SPELLED_OUT, flow.IF, *flow.LOOPS)
_ARITHMETIC: Mapping[str, Callable[[Size, Size], Size]] = {
    "graph.add": operator.add,
    "graph.sub": operator.sub,
    "graph.mul": operator.mul,
    "graph.min": sizes.minimum,
    "graph.max": sizes.maximum,
}


def belongs_in_kernel(op: Op) -> bool:
    if op.name.startswith("kernel."):
        return op.name != "kernel.compute"
    if is_routine(op):
        return definition_of(op.name).reference is not None
    is_structure = op.name in (*_NOT_NORMAL, flow.YIELD, flow.CONDITION, "graph.constant")
    is_scalar = is_structure or definition_of(op.name).pointwise
    return is_scalar and all(value.tensor.rank == 0 for value in (*op.operands, *op.results))


def normal_form(kernel: Op, functions: Mapping[str, Function]) -> Block:
    """The kernel's region, which is its own if there is nothing to change."""
    (body,) = kernel.regions
    if not any(op.name in _NOT_NORMAL for op in body.ops):
        return body
    normal = _Normalizer(functions, {LANE, *kernel["axes"]})
    normal.copy(body.ops, {argument: argument for argument in body.arguments}, {})
    return Block(body.arguments, normal.b.ops)


def in_normal_form(kernel: Op, functions: Mapping[str, Function]) -> Op:
    if (body := normal_form(kernel, functions)) is kernel.regions[0]:
        return kernel
    types = [result.type for result in kernel.results]
    return Op(kernel.name, kernel.operands, kernel.attributes, types, [body], kernel.location)


def runnable(kernel: Op, functions: Mapping[str, Function]) -> Op:
    """The kernel itself, unless it has an op that the interpreter needs spelled out."""
    is_plain = not any(op.name in _SPELLED_OUT for op in kernel.regions[0].walk())
    return kernel if is_plain else in_normal_form(kernel, functions)


def normalize_kernel(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
    """A rule for `rewrite`."""
    if op.name != "kernel.compute" or (normal := in_normal_form(op, b.functions)) is op:
        return None
    return b.keep(normal, operands)


class _Normalizer:
    def __init__(self, functions: Mapping[str, Function], taken: set[str]) -> None:
        self.b, self.taken, self.copied = Builder(functions), taken, 0
        self.held: dict[Value, Size] = {}  # the new values that are sizes

    def name(self, old: str, names: dict[str, Size]) -> str:
        self.taken.add(new := fresh_name("$" + old.removeprefix("$"), self.taken))
        names[old] = sizes.symbol(new)
        return new

    def copy(self, ops: Sequence[Op], values: dict[Value, Value], names: dict[str, Size]) -> None:
        for op in ops:
            self.copied += 1
            if self.copied > MAX_OPS:
                raise CompileError(f"a kernel would have over {MAX_OPS} ops inlined", op.location)
            if not belongs_in_kernel(op):
                raise CompileError(f"{op.name} cannot stand in a kernel", op.location)
            self.b.location = op.location
            operands, attributes = [values[x] for x in op.operands], dict(op.attributes)
            if op.regions:
                results = self.control_flow(op, operands, values, names)
            elif op.name == _CALL:
                results = self.call(op, operands, names)
            elif op.name in ("kernel.let", flow.BIND):
                results = self.let(op, operands[0], names)
            else:
                name = "kernel.index" if op.name == "graph.size" else op.name
                types = [result.type for result in op.results]
                results = self.create(name, operands, substitute_in(attributes, names), types)
            for old, new in zip(op.results, results, strict=True):
                values[old], new.name = new, new.name or old.name

    def create(self, name: str, operands: Sequence[Value], *more: Any) -> Sequence[Value]:
        op = self.b.create(name, operands, *more)
        if [x.type for x in op.results] == [flow.COUNT] and (size := self.size_of(op)) is not None:
            self.held[op.result] = size
        return op.results

    def size_of(self, op: Op, is_count: bool = False) -> Size | None:
        """Division truncates, which for a count is as good as rounding down."""
        if not all(operand in self.held for operand in op.operands):
            return None
        match op.name, [self.held[operand] for operand in op.operands]:
            case "graph.constant", _:
                return int(op["value"].array())
            case "kernel.index", _:
                size: Size = op["of"]
                return size
            case "graph.div", [x, int(divisor)] if divisor and (is_count or abs(divisor) == 1):
                return (x if divisor > 0 else -x) // abs(divisor)
            case name, held if name in _ARITHMETIC:
                return reduce(_ARITHMETIC[name], held)
        return None

    def let(self, op: Op, value: Value, names: dict[str, Size]) -> Sequence[Value]:
        if op.attributes.get("clamp"):
            (value,) = self.create("graph.max", [value, self.b.scalar(0, value.tensor.element)])
        if value in self.held:
            names[op["name"]] = self.held[value]
            return ()
        return self.create("kernel.let", [value], {"name": self.name(op["name"], names)})

    def call(self, op: Op, operands: Sequence[Value], names: dict[str, Size]) -> Sequence[Value]:
        callee = self.b.functions[op["callee"]]
        given = substitute_in(op["sizes"], names)
        own = callee_sizes(callee, [operand.tensor for operand in operands], given)
        values = dict(zip(callee.arguments, operands, strict=True))
        try:
            self.copy(callee.body.ops[:-1], values, dict(own))
        except CompileError as error:
            error.notes += (call_note(op, own),)
            raise
        return [values[result] for result in callee.results]

    def control_flow(
        self, op: Op, operands: list[Value], values: dict[Value, Value], outer: dict[str, Size]
    ) -> Sequence[Value]:
        name, attributes, names = op.name, substitute_in(dict(op.attributes), outer), dict(outer)
        number = op.regions[0].arguments[: op.name == flow.FOR]
        maker = operands[0].op if number else None
        if maker and (steps := self.size_of(maker, is_count=True)) is not None:
            name, operands, attributes = flow.REPEAT, operands[1:], attributes | {"steps": steps}
            attributes["index"] = self.name("step", {})
        elif attributes.get("index") is not None:
            attributes["index"] = self.name(op["index"], names)
        regions = []
        for region in op.regions:
            old = region.arguments[name != op.name :]
            values.update({x: Value(x.type, x.name) for x in old})
            with self.b.nested() as ops:
                if name != op.name:
                    index = {"of": sizes.symbol(attributes["index"])}
                    (values[number[0]],) = self.create("kernel.index", (), index)
                self.copy(region.ops, values, dict(names))
            regions.append(Block([values[x] for x in old], ops))
        self.b.location = op.location
        return self.b.create(name, operands, attributes, None, regions).results
