"""Reads what stands inside a statement: types, symbols, locations and attribute tables."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lark import Token

from tensmith_dialect.attributes import Attribute, Symbol
from tensmith_dialect.definition import Definition
from tensmith_dialect.errors import CompileError, Location, did_you_mean
from tensmith_dialect.limits import MAX_NESTING
from tensmith_dialect.types import ELEMENTS, I64, TensorType, Type, element_in

from . import literals
from .index import Index
from .mistakes import Mistakes, Skipped
from .syntax import Statement, Table, Typed
from .type_syntax import OpenTensor, parse_element, parse_type

_T = TypeVar("_T")
_FILE_LOCATION = re.compile(r'("(?:[^"\\]|\\.)*"):([0-9]{1,9}):([0-9]{1,9})')
_ARRAY = re.compile(r"array<\s*(\w+)\s*(?::(.*))?>")


@dataclass(frozen=True)
class AttributeReader:
    """One file, and the errors that point into it."""

    source: str
    file: str
    mistakes: Mistakes
    index: Index | None = None  # filled for an editor
    aliases: dict[str, Any] = field(default_factory=dict)

    def locate(self, token: Token) -> Location:
        return Location(self.file, token.line or 1, token.column or 1, self.source)

    def error(self, token: Token, message: str) -> CompileError:
        return CompileError(message, self.locate(token))

    def at(self, token: Token, read: Callable[..., _T], *arguments: Any) -> _T:
        """`read(*arguments)`, with its errors pointing at `token`."""
        try:
            return read(*arguments)
        except CompileError as error:
            if not token:  # it stands for text with a syntax error
                raise Skipped from None
            raise CompileError(error.message, error.location or self.locate(token)) from None

    @contextmanager
    def going_on(self, token: Token) -> Iterator[None]:
        """Notes a failure in what is read at `token`, and goes on after the block."""
        try:
            yield
        except (CompileError, Skipped) as failure:
            self.mistakes.note(failure, self.locate(token))

    def refuse(self, token: Token, message: str) -> None:
        """Notes an error, and goes on."""
        self.mistakes.note(self.error(token, message), self.locate(token))

    def origin(self, statement: Statement) -> Location:
        """Where the op came from: its `loc(...)` if that names a file, else where it stands."""
        spelled = statement.location or ""
        alias = self.aliases.get(spelled[4:-1])
        found = _FILE_LOCATION.search(alias if isinstance(alias, Token) else spelled)
        if found is None:
            return self.locate(statement.name)
        file = self.at(statement.name, literals.parse_string, found[1])
        return Location(file, int(found[2]), int(found[3]))

    def type(self, token: Token) -> Type | OpenTensor:
        return self.at(token, parse_type, str(token))

    def symbol(self, token: Token) -> Symbol:
        name = token.removeprefix("@")
        return Symbol(self.at(token, literals.parse_string, name) if name[0] == '"' else name)

    def known_table(
        self, table: Table, known: Mapping[str, Attribute], owner: str
    ) -> dict[str, Any]:
        """The attributes of something that is not an op."""

        def check(name: str, value: Any) -> Any:
            if name not in known:
                raise CompileError(f"{owner} has no attribute '{name}'{did_you_mean(name, known)}")
            return known[name].check(name, value)

        return self.table(table, check)

    def op_table(self, table: Table, definition: Definition) -> dict[str, Any]:
        def check(name: str, value: Any) -> Any:
            try:
                return definition.check_attribute(name, value)
            except CompileError as error:
                raise CompileError(f"{definition.name}: {error.message}") from None

        return self.table(table, check)

    def table(
        self, table: Table, check: Callable[[str, Any], Any] | None = None, depth: int = 0
    ) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        for key, spelled in table:
            name = self.at(key, literals.parse_string, key) if key.type == "STRING" else str(key)
            if name in attributes:
                raise self.error(key, f"the attribute '{name}' is given twice")
            value = self.at(key, self._value, spelled, depth)
            attributes[name] = value if check is None else self.at(key, check, name, value)
        return attributes

    def _value(self, value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise CompileError(f"attributes nest deeper than {MAX_NESTING}")
        match value:
            case None:
                return True
            case tuple():
                return tuple(self._value(item, depth + 1) for item in value)
            case list():
                return self.table(value, depth=depth + 1)
            case Typed(literal, spelled) if literal.type == "DENSE" and spelled is not None:
                type = self.type(spelled)
                if not isinstance(type, TensorType | OpenTensor):
                    type = TensorType((), element_in(type))
                if not isinstance(type, TensorType) or not type.is_static:
                    raise self.error(spelled, "a literal needs a fixed shape")
                return self.at(literal, literals.parse_dense, literal, type)
            case Typed(literal, None):
                return self.at(literal, literals.parse_number, str(literal), None)
            case Typed(literal, Token() as spelled):
                element = I64 if spelled == "index" else self.at(spelled, parse_element, spelled)
                return self.at(literal, literals.parse_number, str(literal), element)
            case Token(type="STRING"):
                return self.at(value, literals.parse_string, value)
            case Token(type="SYMBOL"):
                return self.symbol(value)
            case Token(type="ALIAS"):
                if value not in self.aliases:
                    hint = did_you_mean(value, self.aliases)
                    raise self.error(value, f"{value} is not defined{hint}")
                # Aliases of aliases could double in size with each line, and MLIR prints none.
                return replace(self, aliases={})._value(self.aliases[value], depth + 1)
            case Token(type="TYPE"):
                return self.at(value, _word, str(value))
        raise CompileError("this is not an attribute value that Tensmith knows")


def _word(text: str) -> Any:
    """An element type, or MLIR's `array<i64: 1, 2>`."""
    if array := _ARRAY.fullmatch(text):
        items, element = array[2].split(",") if array[2] else (), parse_element(array[1])
        return tuple(literals.parse_number(item.strip(), element) for item in items)
    if text in ("True", "False"):
        raise CompileError(f"write {text.lower()}, not {text}")
    if text.isidentifier() and text not in ELEMENTS and not re.search(r"(?:[0-9]{2}|8)$", text):
        raise CompileError(f'a word goes in quotes: write "{text}"')
    return parse_element(text)
