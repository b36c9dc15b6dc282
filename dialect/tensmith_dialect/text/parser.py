"""Text to a checked module: finds the functions, and reads each callee before its caller."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lark import Token

from tensmith_dialect.attributes import POSITIVE, STRING, Symbol
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import CompileError, Location, counted, did_you_mean
from tensmith_dialect.flat_loops import with_regions
from tensmith_dialect.ir import Function, Module
from tensmith_dialect.limits import MAX_ERRORS, MAX_NESTING, MAX_OPS, MAX_TEXT_BYTES, too_long
from tensmith_dialect.support.collector import rare_collections
from tensmith_dialect.support.ieee import ieee_arithmetic
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.verifier import verify_function, verify_signature

from .attribute_reader import AttributeReader
from .body_reader import BodyReader
from .function_reader import read_function
from .index import Index
from .mistakes import Enough, Mistakes, Skipped
from .printer import FORMAT_VERSION
from .syntax import (
    Alias,
    Declaration,
    FunctionHeader,
    Region,
    Statement,
    Table,
    Types,
    parse_syntax,
)

_MODULE_ATTRIBUTES = {"tensmith.version": POSITIVE, "tensmith.entry": STRING}
_DEFINING_LINE = re.compile(r"\n[ \t]*%[^\n={]*=")


def parse(text: str, file: str = "<string>", max_errors: int = MAX_ERRORS) -> Module:
    """The module that `text` spells. `file` is the name that errors give. The first error in the
    text is raised, with the rest as its `others`."""
    if len(text) > MAX_TEXT_BYTES:
        raise too_long(file)
    module = read(plain(text), file, mistakes := Mistakes(max_errors))
    if module is None:
        raise mistakes.as_error() from None
    return module


def plain(text: str) -> str:
    """The text that lines, columns and offsets count in."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@rare_collections()
@ieee_arithmetic()
def read(source: str, file: str, mistakes: Mistakes, index: Index | None = None) -> Module | None:
    """None if the plain text has errors, which are then among the `mistakes`."""
    text = AttributeReader(source, file, mistakes, index)
    with suppress(Enough), text.going_on(Token("NAME", "")):
        # Parsing that many would take a minute.
        if source.count("\n") > MAX_OPS and len(_DEFINING_LINE.findall(source)) > MAX_OPS:
            raise CompileError(f"{file} has more than {MAX_OPS} ops")
        if (items := parse_syntax(source)) is None:
            from .recovery import recovered_syntax

            items = recovered_syntax(source, file, mistakes)
        try:
            module = _ModuleReader(text).module(items)
        except RecursionError:
            raise CompileError(f"the sizes, regions and calls in {file} nest too deeply") from None
        if not mistakes.failures:
            return module
    return None


def _statements_in(region: Region) -> Iterator[Statement]:
    for statement in (*region.ops, *region.do):
        yield statement
        for inner in statement.regions:
            yield from _statements_in(inner)


@dataclass
class _ModuleReader:
    text: AttributeReader
    headers: dict[str, FunctionHeader] = field(default_factory=dict)
    # Whether a function may be missing from those, since its header has an error.
    lacks_headers: bool = False
    functions: dict[str, Function] = field(default_factory=dict)
    # Those that have errors. If one is among the `functions` too, its calls can be checked.
    failed: set[str] = field(default_factory=set)
    # The functions being read, outermost first: a callee is read when its first call is.
    reading: list[str] = field(default_factory=list)
    # The longest chain of calls from each function.
    depths: dict[str, int] = field(default_factory=dict)
    # The ops of each, with those of its callees as often as it calls them.
    inlined_ops: dict[str, int] = field(default_factory=dict)

    def module(self, items: list[Any]) -> Module:
        attributes: dict[str, Any] = {}
        for alias in (item for item in items if isinstance(item, Alias)):
            if alias.name in self.text.aliases:
                self.text.refuse(alias.name, f"{alias.name} is defined twice")
            self.text.aliases[str(alias.name)] = alias.value
        items = self.readable([x for x in items if not isinstance(x, Alias)])
        match sorted(items, key=lambda x: x.name != "builtin.module"):
            case [Statement(name="builtin.module", regions=[body]) as module, *outside]:
                attributes, items = self.module_attributes(module.table), self.readable(body.ops)
                for item in outside:
                    self.text.refuse(item.name, f"{item.name} stands outside the file's module")
                    self.lacks_headers = True
        for item in items:
            with self.text.going_on(item.name):
                self.declare(item)
        if not self.headers and not self.text.mistakes.failures:
            raise CompileError(f"{self.text.file} holds no function")
        for name in self.headers:
            self.read(name)
        return Module(
            {x: self.functions[x] for x in self.headers if x in self.functions}, attributes
        )

    def readable(self, items: list[Any]) -> list[Any]:
        """Without the syntax errors. Of the ops that a `}` too many has left outside, the first."""
        kept, is_outside = [], False
        for item in items:
            if not item.name:
                self.lacks_headers = is_outside = True
                continue
            is_op = isinstance(item, Statement) and item.name not in ("func.func", "builtin.module")
            kept += [] if is_op and is_outside else [item]
            is_outside = is_op
        return kept

    def declare(self, item: FunctionHeader | Statement | Alias) -> None:
        lacked, self.lacks_headers = self.lacks_headers, True
        try:
            header = item if isinstance(item, FunctionHeader) else self.generic_header(item)
        except CompileError:
            regions = item.regions if isinstance(item, Statement) else ()
            if item.name == "func.func" and not all(op.name for x in regions for op in x.ops):
                raise Skipped from None  # a syntax error may have taken arguments or attributes
            raise
        name = self.text.symbol(header.name)
        if name in self.headers:
            raise self.text.error(header.name, f"@{name} is defined twice")
        self.headers[str(name)], self.lacks_headers = header, lacked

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
        with self.text.going_on(Token("NAME", "")):
            return self.text.known_table(rest, _MODULE_ATTRIBUTES, "a module")
        return {}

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
        if body.ops and not body.ops[-1].name:  # the syntax error may lie in its attributes
            outputs = [Declaration(None, body.ops[-1].name, [])]
        return FunctionHeader(name, outputs, rest, body)

    def read(self, name: str) -> None:
        if name in self.functions or name in self.failed:
            return
        self.reading.append(name)
        self.depths[name] = 0
        header, mistakes = self.headers[name], self.text.mistakes
        body = BodyReader(self.text, Builder(self.functions), self.callee, self.fresh())
        failures, function = mistakes.failures, read_function(name, header, body)
        try:
            if function is not None and mistakes.failures > failures:
                verify_signature(function)
                self.functions[name] = function
            elif function is not None:
                verify_function(function, self.functions)
                self.count_ops(function)
                self.functions[name] = with_regions(function)
        except CompileError as error:
            mistakes.note(error, self.place_of(error, header))
        if mistakes.failures > failures:
            self.failed.add(name)
        self.reading.pop()

    def place_of(self, error: CompileError, header: FunctionHeader) -> Location:
        """The verifier knows an op only by its `loc(...)`."""
        named = (x for x in _statements_in(header.body) if x.location)
        found = (x.name for x in named if self.text.origin(x) == error.location)
        return self.text.locate(next(found, header.name))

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

    def callee(self, call: Token, name: Symbol) -> None:
        if name not in self.headers:
            if self.lacks_headers:
                raise Skipped
            hint = did_you_mean(name, self.headers)
            raise self.text.error(call, f"there is no function @{name}{hint}")
        if name in self.reading:
            cycle = " -> ".join(f"@{n}" for n in (*self.reading[self.reading.index(name) :], name))
            raise self.text.error(call, f"functions cannot recurse: {cycle}")
        if len(self.reading) + self.depths.get(name, 0) > MAX_NESTING:
            raise self.text.error(call, f"calls nest deeper than {MAX_NESTING}")
        self.read(str(name))
        caller = self.reading[-1]
        self.depths[caller] = max(self.depths[caller], self.depths[name] + 1)
        if name not in self.functions:
            raise Skipped
        self.text.mistakes.failures += name in self.failed  # the verifier would look inside it

    @cached_property
    def numbered_sizes(self) -> set[str]:
        return set(re.findall(r"\bd[0-9]+\b", self.text.source))

    def fresh(self) -> Iterator[str]:
        """Names for `?` that the file does not use."""
        return (name for n in itertools.count() if (name := f"d{n}") not in self.numbered_sizes)
