"""Text to a checked module: finds the functions, and reads each callee before its caller."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lark import Token

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, INTEGER, POSITIVE, STRING, Symbol
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import CompileError, Location, counted, did_you_mean
from tensmith_dialect.flat_loops import with_regions
from tensmith_dialect.ir import Block, Function, Module, Port
from tensmith_dialect.limits import MAX_NESTING, MAX_OPS, MAX_TEXT_BYTES, too_long
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.loop import KERNEL_ATTRIBUTES
from tensmith_dialect.ops.shorthands import SHORTHANDS
from tensmith_dialect.support.collector import rare_collections
from tensmith_dialect.support.ieee import ieee_arithmetic
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.verifier import verify_function

from .attribute_reader import AttributeReader
from .body_reader import BodyReader
from .printer import FORMAT_VERSION
from .size_syntax import is_size_name
from .syntax import Alias, Declaration, FunctionHeader, Statement, Table, Types, parse_syntax

_MODULE_ATTRIBUTES = {"tensmith.version": POSITIVE, "tensmith.entry": STRING}
_ARGUMENT_ATTRIBUTES = {"graph.size": STRING, "graph.donate": INTEGER, "graph.seed": BOOL}
_DEFINING_LINE = re.compile(r"\n[ \t]*%[^\n={]*=")
_OP_ON_LINE = re.compile(r"[^{(/]*=\s*(\w+\.\w+)")


@rare_collections()
@ieee_arithmetic()
def parse(text: str, file: str = "<string>") -> Module:
    """The module that `text` spells. `file` is the name that errors give."""
    if len(text) > MAX_TEXT_BYTES:
        raise too_long(file)
    source = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    # Parsing that many would take a minute.
    if source.count("\n") > MAX_OPS and len(_DEFINING_LINE.findall(source)) > MAX_OPS:
        raise CompileError(f"{file} has more than {MAX_OPS} ops")
    try:
        items = parse_syntax(source, file)
    except CompileError as error:
        assert error.location is not None
        _refuse_unknown_op(error.location)
        raise
    aliases: dict[str, Any] = {}
    reader = _ModuleReader(AttributeReader(source, file, aliases))
    for alias in (item for item in items if isinstance(item, Alias)):
        if alias.name in aliases:
            raise reader.text.error(alias.name, f"{alias.name} is defined twice")
        aliases[str(alias.name)] = alias.value
    try:
        return reader.module([item for item in items if not isinstance(item, Alias)])
    except RecursionError:
        raise CompileError(f"the sizes, regions and calls in {file} nest too deeply") from None


def _refuse_unknown_op(at: Location) -> None:
    """An op that we lack may have a syntax of its own. Then the op is the cause."""
    op = _OP_ON_LINE.match(at.source.split("\n")[at.line - 1])
    if op and op[1] not in (*SHORTHANDS, "tensor.cast"):
        try:
            definition_of(op[1])
        except CompileError as error:
            location = Location(at.file, at.line, op.start(1) + 1, at.source)
            raise CompileError(error.message, location) from None


@dataclass
class _ModuleReader:
    text: AttributeReader
    headers: dict[str, FunctionHeader] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)
    # The functions being read, outermost first: a callee is read when its first call is.
    reading: list[str] = field(default_factory=list)
    # The longest chain of calls from each function.
    depths: dict[str, int] = field(default_factory=dict)
    # The ops of each, with those of its callees as often as it calls them.
    inlined_ops: dict[str, int] = field(default_factory=dict)

    def module(self, items: list[Any]) -> Module:
        attributes: dict[str, Any] = {}
        match items:
            case [Statement(name="builtin.module", regions=[body]) as module]:
                attributes, items = self.module_attributes(module.table), body.ops
        for item in items:
            header = item if isinstance(item, FunctionHeader) else self.generic_header(item)
            name = self.text.symbol(header.name)
            if name in self.headers:
                raise self.text.error(header.name, f"@{name} is defined twice")
            self.headers[str(name)] = header
        if not self.headers:
            raise CompileError(f"{self.text.file} holds no function")
        return Module({name: self.function(name) for name in self.headers}, attributes)

    def module_attributes(self, table: Table) -> dict[str, Any]:
        # The version first: a later one may have attributes that this one does not know.
        for entry in table:
            if entry[0] == "tensmith.version":
                (version,) = self.text.known_table([entry], _MODULE_ATTRIBUTES, "").values()
                if version > FORMAT_VERSION:
                    raise self.text.error(
                        entry[0],
                        f"the text is in version {version} of the format, and this Tensmith "
                        f"reads up to version {FORMAT_VERSION}: upgrade it",
                    )
        rest = [entry for entry in table if entry[0] not in ("sym_name", "tensmith.version")]
        return self.text.known_table(rest, _MODULE_ATTRIBUTES, "a module")

    def generic_header(self, item: Statement | Alias) -> FunctionHeader:
        if isinstance(item, Alias) or item.name != "func.func" or len(item.regions) != 1:
            hint = did_you_mean(item.name, {"func.func"} - {item.name})
            raise self.text.error(item.name, f"expected a function here, not '{item.name}'{hint}")
        entries = {str(key): value for key, value in item.table}
        name, types = entries.get("sym_name"), entries.get("function_type")
        if not isinstance(name, Token) or name.type != "STRING" or not isinstance(types, Types):
            raise self.text.error(item.name, "a function needs its sym_name and function_type")
        (body,), outputs = item.regions, [Declaration(None, type, []) for type in types.results]
        taken = [self.text.type(argument.type) for argument in body.arguments]
        if taken != [*map(self.text.type, types.operands or ())]:
            raise self.text.error(item.name, "its function_type does not match its arguments")
        for key, ports in (("arg_attrs", body.arguments), ("res_attrs", outputs)):
            tables = entries.get(key, ([],) * len(ports))
            if not isinstance(tables, tuple) or [*map(type, tables)] != [list] * len(ports):
                raise self.text.error(item.name, f"{key} must list {counted(len(ports), 'table')}")
            for port, table in zip(ports, tables, strict=True):
                port.table = [*port.table, *table]
        structural = ("sym_name", "sym_visibility", "function_type", "arg_attrs", "res_attrs")
        rest = [entry for entry in item.table if entry[0] not in structural]
        return FunctionHeader(name, outputs, rest, body)

    def function(self, name: str) -> Function:
        if name not in self.functions:
            self.reading.append(name)
            self.depths[name] = 0
            function = self.read_function(name, self.headers[name])
            verify_function(function, self.functions)
            self.count_ops(function)
            self.functions[self.reading.pop()] = with_regions(function)
        return self.functions[name]

    def count_ops(self, function: Function) -> None:
        count = self.inlined_ops[function.name] = sum(
            self.inlined_ops[op["callee"]] if op.name == "func.call" else 1
            for op in function.body.walk()
        )
        if count > MAX_OPS:
            raise CompileError(
                f"@{function.name} has more than {MAX_OPS} ops once its calls are inlined",
                function.location,
            )

    def callee(self, call: Token, name: Symbol) -> Function:
        if name not in self.headers:
            hint = did_you_mean(name, self.headers)
            raise self.text.error(call, f"there is no function @{name}{hint}")
        if name in self.reading:
            cycle = " -> ".join(f"@{n}" for n in (*self.reading[self.reading.index(name) :], name))
            raise self.text.error(call, f"functions cannot recurse: {cycle}")
        if len(self.reading) + self.depths.get(name, 0) > MAX_NESTING:
            raise self.text.error(call, f"calls nest deeper than {MAX_NESTING}")
        function, caller = self.function(str(name)), self.reading[-1]
        self.depths[caller] = max(self.depths[caller], self.depths[name] + 1)
        return function

    def read_function(self, name: str, header: FunctionHeader) -> Function:
        attributes = self.text.known_table(header.table, KERNEL_ATTRIBUTES, "a function")
        body = BodyReader(self.text, Builder(self.functions), self.callee, self.fresh())
        arguments = [body.argument(given, of_function=True) for given in header.body.arguments]
        inputs = tuple(self.port(given, str(given.name)[1:]) for given in header.body.arguments)
        body.bound = {
            argument: sizes.symbol(port.size)
            for port, argument in zip(inputs, arguments, strict=True)
            if port.size is not None
        }
        body.known |= sizes.names_of(body.bound.values())
        for statement in header.body.ops:
            if statement.name in ("return", "func.return"):
                if statement is not header.body.ops[-1]:
                    raise self.text.error(statement.name, "a return must be the last op")
                outputs = self.returned(statement, header.outputs or [], body)
                block, at = Block(arguments, body.builder.ops), self.text.locate(header.name)
                return Function(name, block, inputs, outputs, attributes, at)
            body.statement(statement)
        raise self.text.error(header.name, f"@{name} must end in a return")

    @cached_property
    def numbered_sizes(self) -> set[str]:
        return set(re.findall(r"\bd[0-9]+\b", self.text.source))

    def fresh(self) -> Iterator[str]:
        """Names for `?` that the file does not use."""
        return (name for n in itertools.count() if (name := f"d{n}") not in self.numbered_sizes)

    def port(self, given: Declaration, default_name: str) -> Port:
        known = {"graph.name": STRING, "graph.encoding": STRING}
        known |= _ARGUMENT_ATTRIBUTES if given.name else {}
        owner = "an argument" if given.name else "a result"
        attributes = self.text.known_table(given.table, known, owner)
        size = attributes.get("graph.size")
        if size is not None and (not is_size_name(size) or size.startswith("$")):
            raise self.text.error(given.type, f"graph.size must be one name, not '{size}'")
        name, donate = attributes.get("graph.name", default_name), attributes.get("graph.donate")
        seed, encoding = attributes.get("graph.seed", False), attributes.get("graph.encoding")
        return Port(name, size, donate, seed, encoding)

    def returned(
        self, statement: Statement, declared: list[Declaration], body: BodyReader
    ) -> tuple[Port, ...]:
        if statement.targets or statement.regions:
            raise self.text.error(statement.name, "a return has no results and no regions")
        values = [body.use(token) for token in statement.operands]
        body.builder.location = self.text.origin(statement)
        body.check_signature(statement, values, ())
        if len(declared) != len(values):
            wanted = f"the function declares {counted(len(declared), 'result')}"
            raise self.text.error(statement.name, f"{wanted}, but returns {len(values)}")
        body.check_types([given.type for given in declared], values, statement.name)
        body.builder.create("func.return", values, self.text.table(statement.table))
        return tuple(self.port(given, f"output{at}") for at, given in enumerate(declared))
