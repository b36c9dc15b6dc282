"""Reads MLIR's generic form, which spells every op of every dialect alike:

%y:2 = "dialect.op"(%a, %b#1) <{property = 1}> ({ region }) {attribute} : (types) -> types loc(...)
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from tensmith_dialect.errors import CompileError, Location, counted
from tensmith_dialect.limits import MAX_NESTING, MAX_RESULTS

from .literals import Literal, type_named
from .nodes import Node, Region, Ssa, Type

_T = TypeVar("_T")
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
_NUMBER = re.compile(r"-?(?:0x[0-9a-fA-F]+|\d+(?:\.\d*(?:[eE][-+]?\d+)?)?)")
_TOKEN = re.compile(
    rf"(?:\s+|//[^\n]*)*+({_STRING}|%[\w$.-]+(?:#\d+)?|[#!@^]?[A-Za-z_][\w$.]*|\^\d+"
    rf"|{_NUMBER.pattern}|->|\{{-#|.|$)"
)
_BRACKET = re.compile(rf"{_STRING}|->|>=|<=|[<>()]")
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|.)")
_POSITION = re.compile(rf"({_STRING}):(\d{{1,9}}):(\d{{1,9}})|(#[\w$.]+)|{_STRING}")
_RESOURCE = re.compile(r'"?([\w$.-]+)"?\s*:\s*"0x[0-9a-fA-F]{8}([0-9a-fA-F]*)"')
# What upstream's parser calls the text that it was given.
_UNNAMED = "-"


class CustomSyntax(CompileError):
    """An op is written in a syntax of its own, which only its dialect knows."""


def read_generic(text: str, file: str, original: str | None = None) -> list[Node]:
    """The outermost nodes. If upstream has printed the text, locations are in the `original`."""
    return _Reader(text, file, original).nodes()


def _unquoted(token: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        if len(escape[1]) == 2:
            return bytes.fromhex(escape[1].decode())
        return {b"n": b"\n", b"t": b"\t"}.get(escape[1], escape[1])

    return _ESCAPE.sub(byte, token[1:-1].encode(errors="replace")).decode(errors="replace")


class _Tokens:
    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        self.token, self.start, self.end, self.depth = "", 0, 0, 0
        self._line, self._counted = 1, 0
        self.next()

    def next(self) -> str:
        """Gives the token that it passes."""
        found = _TOKEN.match(self.text, self.end)
        assert found is not None
        passed, self.token, (self.start, self.end) = self.token, found[1], found.span(1)
        return passed

    def here(self) -> Location:
        self._line += self.text.count("\n", self._counted, self.start)
        self._counted = self.start
        column = self.start - self.text.rfind("\n", 0, self.start)
        return Location(self.file, self._line, column, self.text)

    def unexpected(self, wanted: str) -> CompileError:
        found = f"'{self.token[:40]}'" if self.token else "the end of the text"
        return CompileError(f"expected {wanted}, not {found}", self.here())

    def accept(self, token: str) -> bool:
        return self.token == token and bool(self.next())

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(f"'{token}'")

    def starting(self, sigil: str, wanted: str) -> str:
        if not self.token.startswith(sigil) or self.token == sigil:
            raise self.unexpected(wanted)
        return self.next()

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise CompileError(f"the text nests more than {MAX_NESTING} deep", self.here())
        yield
        self.depth -= 1

    def listed(self, opening: str, item: Callable[[], _T], closing: str) -> list[_T]:
        self.expect(opening)
        items: list[_T] = []
        with self.nested():
            while not self.accept(closing):
                if items:
                    self.expect(",")
                items.append(item())
        return items

    def bracketed(self) -> str:
        """The text from this `<` or `(` to the bracket that closes it."""
        start, depth = self.start, 0
        for found in _BRACKET.finditer(self.text, start):
            depth += (found[0] in ("<", "(")) - (found[0] in (">", ")"))
            if depth <= 0:
                self.end = found.end()
                inside = self.text[start : self.end]
                self.next()
                return inside
        raise CompileError(f"this '{self.token}' is not closed", self.here())

    def spelled(self) -> str:
        """A name with its parameters, such as `tensor<2xf32>`."""
        if not re.match(r"[#!]?[A-Za-z_]", self.token):
            raise self.unexpected("a type or an attribute")
        name = self.next()
        return name + self.bracketed() if self.token == "<" else name


class _Reader(_Tokens):
    def __init__(self, text: str, file: str, original: str | None) -> None:
        super().__init__(text, file)
        self.original = original
        self.scope = ChainMap[str, list[Ssa]]()
        self.aliases: dict[str, Any] = {}
        self.resources: dict[str, str] = {}
        self.located: list[tuple[Node | Ssa, str]] = []

    def nodes(self) -> list[Node]:
        found = []
        while self.token and self.token != "{-#":
            if self.token.startswith(("#", "!")):
                name = self.next()
                self.expect("=")
                self.aliases[name] = self.attribute()
            else:
                found.append(self.node())
        self.resources.update(_RESOURCE.findall(self.text, self.start))
        self.locate()
        return found

    def node(self) -> Node:
        start, names = self.here(), list[tuple[str, int]]()
        while self.token.startswith("%"):
            name, count = self.next(), self.next() if self.accept(":") else "1"
            if not count.isdecimal() or len(count) > 9 or int(count) > MAX_RESULTS:
                raise CompileError(f"an op has at most {MAX_RESULTS} results", start)
            names.append((name, int(count)))
            if not self.accept(","):
                self.expect("=")
                break
        if self.token[:1].isalpha():
            raise CustomSyntax(f"{self.token} is not in the generic form", self.here())
        name = _unquoted(self.starting('"', "an op"))
        operands, attributes = self.listed("(", self.operand, ")"), {}
        if self.token == "[":
            raise CompileError(f"{name} jumps to another block, and only scf is supported", start)
        if self.accept("<"):
            attributes = self.dictionary()
            self.expect(">")
        regions = self.listed("(", self.region, ")") if self.token == "(" else []
        attributes |= self.dictionary() if self.token == "{" else {}
        self.expect(":")
        taken, given = self.signature()
        if taken != [x.type for x in operands]:
            raise CompileError(f"{name} states other types than its operands have", start)
        node = Node(name, operands, attributes, regions, start if self.original is None else None)
        node.results = results = [Ssa(type, node) for type in given]
        if names and sum(count for _, count in names) != len(given):
            raise CompileError(f"{name} states {counted(len(given), 'result')}", start)
        for name, many in names:
            self.scope[name], results = results[:many], results[many:]
        self.location_of(node)
        return node

    def operand(self) -> Ssa:
        name, _, number = self.token.partition("#")
        if not self.scope.get(name, [])[(at := int(number[:9] or 0)) :]:
            raise self.unexpected("a value that is defined before it")
        self.next()
        return self.scope[name][at]

    def region(self) -> Region:
        self.expect("{")
        self.scope, arguments, nodes = self.scope.new_child(), [], []
        if self.token.startswith("^"):
            self.next()
            arguments = self.listed("(", self.argument, ")") if self.token == "(" else []
            self.expect(":")
        while not self.accept("}"):
            nodes.append(self.node())
        self.scope = self.scope.parents
        return Region(arguments, nodes)

    def argument(self) -> Ssa:
        name = self.starting("%", "an argument")
        self.expect(":")
        self.scope[name] = [argument := Ssa(self.type())]
        self.location_of(argument)
        return argument

    # Types and attributes

    def type(self) -> Type:
        if self.accept("tuple"):
            parts = self.listed("<", self.type, ">")
            return Type(f"tuple<{', '.join(x.text for x in parts)}>", parts=tuple(parts))
        alias = self.aliases.get(text := self.spelled())
        return type_named(alias if isinstance(alias, str) else text)

    def signature(self) -> tuple[list[Type], list[Type]]:
        taken = self.listed("(", self.type, ")")
        self.expect("->")
        return taken, self.listed("(", self.type, ")") if self.token == "(" else [self.type()]

    def dictionary(self) -> dict[str, Any]:
        def entry() -> tuple[str, Any]:
            name = _unquoted(self.next()) if self.token.startswith('"') else self.spelled()
            return name, self.attribute() if self.accept("=") else True

        return dict(self.listed("{", entry, "}"))

    def attribute(self) -> Any:
        token = self.token
        if token in ("[", "{"):
            return self.listed("[", self.attribute, "]") if token == "[" else self.dictionary()
        if token == "(":
            return self.signature()
        if token in ("true", "false"):
            return self.next() == "true"
        if token.startswith(("@", '"')):
            self.accept("@")
            return _unquoted(self.next()) if self.token.startswith('"') else self.next()[1:]
        if _NUMBER.fullmatch(token):
            self.next()
            type = self.type() if self.accept(":") else type_named("f64" if "." in token else "i64")
            is_plain = type.text[0] in "isu" and token.lstrip("-").isdecimal() and len(token) < 22
            return int(token) if is_plain else Literal(lambda: token, type)
        if self.accept("loc"):
            return self.bracketed()
        return self.parameterized(self.spelled())

    def parameterized(self, text: str) -> Any:
        name, _, inside = text.removesuffix(">").partition("<")
        if name == "array":
            words = re.findall(r"-?\b\d{1,20}\b|true|false", inside.partition(":")[2])
            return [int({"true": "1", "false": "0"}.get(word, word)) for word in words]
        if name not in ("dense", "dense_resource"):
            return self.aliases.get(text, text)
        self.expect(":")
        return Literal(lambda: inside if name == "dense" else self.resource(inside), self.type())

    def resource(self, name: str) -> str:
        if (digits := self.resources.get(name.strip('"'))) is None:
            raise CompileError(f"the text leaves out the data of the resource {name}")
        return f'"0x{digits}"'

    # Locations, whose aliases may be defined after their uses

    def location_of(self, item: Node | Ssa) -> None:
        if self.accept("loc"):
            self.located.append((item, self.bracketed()))

    def locate(self) -> None:
        @cache
        def position(text: str, depth: int = 0) -> Location | None:
            """The first in a location, which of a call stack is the innermost."""
            for found in _POSITION.finditer(text if depth < MAX_NESTING else ""):
                if found[1]:
                    file, place = _unquoted(found[1]), (int(found[2]), int(found[3]))
                    if file == _UNNAMED:
                        return Location(self.file, *place, self.original or "")
                    return Location(file, *place)
                if inner := position(str(self.aliases.get(found[4], "")), depth + 1):
                    return inner
            return None

        for item, text in self.located:
            if isinstance(item, Node):
                item.location = position(text) or item.location
            elif name := re.fullmatch(rf"\(({_STRING})\)", str(self.aliases.get(text[1:-1], text))):
                item.label = _unquoted(name[1])
