"""IR to text, in the short form or in the generic form that upstream MLIR reads."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensmith_dialect.attributes import Dense, Symbol, identity
from tensmith_dialect.ir import Attributes, Block, Function, Module, Op, Port, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.flow import CONDITION, FOR, IF, REPEAT, WHILE, carried_by, initial_of
from tensmith_dialect.sizes import Expr
from tensmith_dialect.support.ieee import ieee_arithmetic
from tensmith_dialect.types import F64, Type

from .literals import print_dense, print_scalar, print_string
from .type_syntax import generic_type

FORMAT_VERSION = 1

_VALUE_NAME = re.compile(r"[A-Za-z_$.][A-Za-z0-9_$.-]*")
_BARE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_$.]*")


@ieee_arithmetic()
def print_module(module: Module, generic: bool = False, locations: bool = False) -> str:
    table = _table({"tensmith.version": FORMAT_VERSION, **module.attributes})
    form = _GenericForm if generic else _ShortForm
    lines = [
        f"  {line}"
        for function in module.functions.values()
        for line in form(function, module.functions, locations).function_lines()
    ]
    if generic:
        return "\n".join(['"builtin.module"() ({', *lines, f"}}) {table} : () -> ()\n"])
    return "\n".join([f"module attributes {table} {{", *lines, "}\n"])


def _name(name: str) -> str:
    return name if _BARE_NAME.fullmatch(name) else print_string(name)


def _attribute(value: Any) -> str:
    match value:
        case bool():
            return str(value).lower()
        case float():
            text = print_scalar(np.array(value), F64)
            return f"{text} : f64" if text.startswith("0x") else text
        case Symbol():
            return f"@{_name(value)}"
        case str() | Expr():
            return print_string(str(value))
        case Dense():
            return f"{print_dense(value)} : {value.type}"
        case tuple():
            return f"[{', '.join(map(_attribute, value))}]"
        case dict():
            return _table(value) or "{}"
    return str(value)


def _table(attributes: Attributes) -> str:
    entries = ", ".join(f"{_name(key)} = {_attribute(value)}" for key, value in attributes.items())
    return f"{{{entries}}}" if entries else ""


def _stated(op: Op) -> dict[str, Any]:
    """The attributes that differ from their defaults."""
    kinds = definition_of(op.name).attributes
    return {
        name: value
        for name, value in op.attributes.items()
        if name not in kinds or identity(value) != identity(kinds[name].default)
    }


def _port(port: Port, implied_name: str | None) -> dict[str, Any]:
    named = {} if port.name == implied_name else {"graph.name": port.name}
    stated = {"graph.size": port.size, "graph.donate": port.donate, "graph.seed": port.seed or None}
    stated["graph.encoding"] = port.encoding
    return named | {key: value for key, value in stated.items() if value is not None}


def _spaced(*parts: str) -> str:
    return " ".join(filter(None, parts))


class _Form:
    """What both forms share: the names of one function's values, and the walk over its ops."""

    def __init__(
        self, function: Function, functions: Mapping[str, Function], locations: bool
    ) -> None:
        self.function = function
        self.functions = functions
        self.locations = locations
        self.names: dict[Value, str] = {}
        self.taken: dict[str, int] = {}
        self.numbers = itertools.count()
        for port, argument in zip(function.inputs, function.arguments, strict=True):
            self.define(argument, port.name if _VALUE_NAME.fullmatch(port.name) else "arg")

    def define(self, value: Value, hint: str | None = None) -> str:
        name = stem = hint or value.name or ""
        if not _VALUE_NAME.fullmatch(stem):
            name = str(next(self.numbers))
        while name in self.taken:
            self.taken[stem] += 1
            name = f"{stem}_{self.taken[stem]}"
        self.taken[name] = 0
        self.names[value] = f"%{name}"
        return f"%{name}"

    def uses(self, values: Iterable[Value]) -> str:
        return ", ".join(self.names.get(value, "%<undefined>") for value in values)

    def targets(self, op: Op) -> str:
        return f"{', '.join(map(self.define, op.results))} =" if op.results else ""

    def location(self, op: Op) -> str:
        at = op.location
        return (
            f"loc({print_string(at.file)}:{at.line}:{at.column})" if at and self.locations else ""
        )

    def block_lines(self, block: Block) -> Iterator[str]:
        return (f"  {line}" for op in block.ops for line in self.op_lines(op))

    def op_lines(self, op: Op) -> Iterator[str]:
        raise NotImplementedError


class _ShortForm(_Form):
    def function_lines(self) -> Iterator[str]:
        function = self.function
        arguments = ", ".join(
            _spaced(f"{self.names[x]}: {x.type}", _table(_port(port, self.names[x][1:])))
            for port, x in zip(function.inputs, function.arguments, strict=True)
        )
        outputs = [
            _spaced(str(value.type), _table(_port(function.outputs[at], f"output{at}")))
            for at, value in enumerate(function.results)
        ]
        results = ", ".join(outputs)
        results = results if len(outputs) == 1 and "{" not in results else f"({results})"
        yield _spaced(
            f"func.func @{_name(function.name)}({arguments})",
            f"-> {results}" if outputs else "",
            f"attributes {_table(function.attributes)}" if function.attributes else "",
            "{",
        )
        yield from self.block_lines(function.body)
        yield "}"

    def op_lines(self, op: Op) -> Iterator[str]:
        attributes, operands = _stated(op), self.uses(op.operands)
        if op.name == "func.call":
            operands = f"{_attribute(attributes.pop('callee'))}({operands})"
        elif op.name in ("graph.constant", "loop.constant"):
            operands = print_dense(attributes.pop("value"))
        name = "return" if op.name == "func.return" else op.name
        targets, line = self.targets(op), "}"
        if op.is_control_flow and (op.name in (REPEAT, WHILE) or attributes.keys() <= {"binds"}):
            attributes.pop("binds", None)  # the types show them
            yield from self.flow_lines(op, _spaced(targets, name), _table(attributes))
        else:
            line = _spaced(targets, name, operands, _table(attributes))
            for position, region in enumerate(op.regions):
                arguments = ", ".join(f"{self.define(x)}: {x.type}" for x in region.arguments)
                keyword = "else" if position else "do"
                yield f"{line} {keyword}({arguments}) {{" if arguments else f"{line} {keyword} {{"
                yield from self.block_lines(region)
                line = "}"
        types = ", ".join(str(result.type) for result in op.results)
        types = f"({types})" if len(op.results) > 1 else types
        yield _spaced(line, f": {types}" if types else "", self.location(op))

    def flow_lines(self, op: Op, head: str, table: str) -> Iterator[str]:
        """All but the last brace."""
        ops, *others = (region.ops for region in op.regions)
        if op.name == IF:
            yield f"{head} {self.uses(op.operands)} {{"
        else:
            if op.name == FOR:
                head += (
                    f" {self.define(op.regions[0].arguments[0])} to {self.uses(op.operands[:1])}"
                )
            pairs = (
                f"{self.define(x)}{f': {x.type}' * (x.type != first.type)} = {self.uses([first])}"
                for x, first in zip(carried_by(op), initial_of(op), strict=True)
            )
            yield _spaced(head, table, f"iter_args({', '.join(pairs)}) {{")
        if op.name == WHILE:
            end = 1 + next(at for at, inner in enumerate(ops) if inner.name == CONDITION)
            ops, others = ops[:end], [ops[end:]]
        yield from self.block_lines(Block((), ops))
        for rest in others:
            yield "} else {" if op.name == IF else "} do {"
            yield from self.block_lines(Block((), rest))


def _function_type(operands: Sequence[Type], results: Sequence[Type]) -> str:
    taken, given = (", ".join(map(generic_type, types)) for types in (operands, results))
    return f"({taken}) -> {given}" if len(results) == 1 else f"({taken}) -> ({given})"


def _types(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]


class _GenericForm(_Form):
    def function_lines(self) -> Iterator[str]:
        function = self.function
        properties = [
            f"{key} = {_attribute(tuple(_port(port, None) for port in ports))}"
            for key, ports in (("arg_attrs", function.inputs), ("res_attrs", function.outputs))
            if ports
        ]
        type = _function_type(_types(function.arguments), _types(function.results))
        properties += [f"function_type = {type}", f"sym_name = {print_string(function.name)}"]
        yield f'"func.func"() <{{{", ".join(properties)}}}> ({{'
        yield from self.region_lines(function.body)
        yield _spaced("})", _table(function.attributes), ": () -> ()")

    def region_lines(self, block: Block) -> Iterator[str]:
        if block.arguments:
            names = [self.names.get(value) or self.define(value) for value in block.arguments]
            types = map(generic_type, _types(block.arguments))
            yield f"^bb0({', '.join(f'{n}: {t}' for n, t in zip(names, types, strict=True))}):"
        yield from self.block_lines(block)

    def op_lines(self, op: Op) -> Iterator[str]:
        return self.call_lines(op) if op.name == "func.call" else self.plain_lines(op)

    def plain_lines(self, op: Op) -> Iterator[str]:
        line = _spaced(self.targets(op), f'"{op.name}"({self.uses(op.operands)})')
        for position, region in enumerate(op.regions):
            yield f"{line}, {{" if position else f"{line} ({{"
            yield from self.region_lines(region)
            line = "}"
        type = _function_type(_types(op.operands), _types(op.results))
        line += ")" if op.regions else ""
        yield _spaced(line, _table(_stated(op)), f": {type}", self.location(op))

    def call_lines(self, op: Op) -> Iterator[str]:
        """MLIR wants a call's types to be its callee's, so casts rename the sizes on both sides."""
        callee = self.functions[op["callee"]]
        operands = [
            given if given.type == taken.type else Value(taken.type)
            for given, taken in zip(op.operands, callee.arguments, strict=True)
        ]
        call = Op(op.name, operands, op.attributes, _types(callee.results), (), op.location)
        for given, passed in zip(op.operands, operands, strict=True):
            if passed is not given:
                yield self.cast(given, passed)
        pairs = list(zip(call.results, op.results, strict=True))
        for returned, result in pairs:
            returned.name = result.name
        yield from self.plain_lines(call)
        for returned, result in pairs:
            if returned.type == result.type:
                self.names[result] = self.names[returned]
            else:
                yield self.cast(returned, result)

    def cast(self, source: Value, target: Value) -> str:
        type = _function_type([source.type], [target.type])
        return f'{self.define(target)} = "tensor.cast"({self.names[source]}) : {type}'
