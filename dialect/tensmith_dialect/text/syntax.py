"""Text to syntax trees, through Lark. Nothing here knows what an op means."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import lark
from lark import Token

from .tables import parser_with

Table = list[tuple[Token, Any]]


@dataclass(slots=True)
class Typed:
    """A number or dense literal, and the type after its colon."""

    literal: Token
    type: Token | None


@dataclass(slots=True)
class Types:
    """What follows an op's colon. `operands` is given only by a function type."""

    results: list[Token]
    operands: list[Token] | None = None


@dataclass(slots=True)
class Declaration:
    """An argument, or (without a name) a result."""

    name: Token | None
    type: Token
    table: Table


@dataclass(slots=True)
class Region:
    arguments: list[Declaration]
    ops: list[Any]
    # Arguments that have their operands' types, unless one is written.
    inferred: list[tuple[Token, Token | None]] = field(default_factory=list)
    do: list[Any] = field(default_factory=list)  # a while's ops after its condition
    is_read: bool = False


@dataclass(slots=True)
class Counting:
    """What a `graph.for` says of its index, beyond where it stops."""

    table: Table
    start: Token | None
    step: Token | None


@dataclass(slots=True)
class Statement:
    """An op. A module and a function are statements too, as they are in the generic form.

    One with an empty name stands for text that has a syntax error (see `recovery.py`).
    """

    name: Token
    operands: list[Token]
    table: Table
    regions: list[Region]
    types: Types | None
    targets: list[tuple[Token, Token | None]] = field(default_factory=list)
    location: Token | None = None
    counting: Counting | None = None

    @property
    def start(self) -> int:
        """Its offset in the text."""
        return (self.targets[0][0] if self.targets else self.name).start_pos or 0


@dataclass(slots=True)
class FunctionHeader:
    name: Token
    outputs: list[Declaration] | None
    table: Table
    body: Region


@dataclass(slots=True)
class Alias:
    name: Token
    value: Any


def _is_operand(word: Statement, before: Statement) -> bool:
    """Whether it stands right after the other's name."""
    is_bare = not (before.operands or before.table or before.regions or before.types)
    is_op = word.name in ("return", "call") or word.targets
    return is_bare and not is_op and before.name != "" and word.name.line == before.name.line


class _Trees(lark.Transformer[Token, Any]):
    """Runs inside the parser, so no Lark tree is ever built."""

    items = arguments = outputs = targets = operands = no_operands = staticmethod(list[Any])
    regions = blocks = table = carried = staticmethod(list[Any])
    target = entry = array = initial = staticmethod(tuple)

    def start(self, children: list[Any]) -> Any:
        return children[0]

    def alias(self, children: list[Any]) -> Alias:
        return Alias(*children)

    def module(self, children: list[Any]) -> Statement:
        _, table, items, _ = children
        return Statement(
            Token("NAME", "builtin.module"), [], table or [], [Region([], items)], None
        )

    def function(self, children: list[Any]) -> FunctionHeader:
        name, arguments, outputs, table, ops, _ = children
        return FunctionHeader(name, outputs, table or [], Region(arguments, ops))

    def argument(self, children: list[Any]) -> Declaration:
        return Declaration(children[0], children[1], children[2] or [])

    def plain_output(self, children: list[Any]) -> Declaration:
        return Declaration(None, children[0], [])

    def output(self, children: list[Any]) -> Declaration:
        return Declaration(None, children[0], children[1] or [])

    def ops(self, children: list[Statement]) -> list[Statement]:
        """To the grammar, `return y` is two ops. It is one, whose operand lacks its %."""
        ops: list[Statement] = []
        for op in children:
            if op.name.isidentifier() and ops and _is_operand(op, ops[-1]):
                operands = [op.name.update("VALUE"), *op.operands]
                last = ops.pop()
                op = replace(op, name=last.name, targets=last.targets, operands=operands)
            ops.append(op)
        return ops

    def op(self, children: list[Any]) -> Any:
        targets, statement, statement.location = children
        statement.targets = targets or []
        return statement

    def short(self, children: list[Any]) -> Statement:
        name, operands, table, regions, types = children
        return Statement(name, operands, table or [], regions, types)

    def call(self, children: list[Any]) -> Statement:
        name, callee, operands, table, types = children
        table = [(callee.update("KEY", "callee"), callee), *(table or [])]
        return Statement(name, operands or [], table, [], types)

    def literal(self, children: list[Any]) -> Statement:
        name, dense, table, type = children
        table = [(dense.update("KEY", "value"), Typed(dense, type)), *(table or [])]
        return Statement(name, [], table, [], Types([type]))

    def loop(self, children: list[Any]) -> Statement:
        name, number, table, start, stop, step, carried, ops, types = children
        region = Region([], ops, [(number, None), *(each[:2] for each in carried)])
        operands, counting = (
            [stop, *(each[2] for each in carried)],
            Counting(table or [], start, step),
        )
        return Statement(name, operands, [], [region], types, counting=counting)

    def repeat(self, children: list[Any]) -> Statement:
        name, table, carried, ops, do, types = children
        region = Region([], ops, [each[:2] for each in carried], do or [])
        return Statement(name, [each[2] for each in carried], table or [], [region], types)

    def branch(self, children: list[Any]) -> Statement:
        name, condition, *sides, types = children
        return Statement(name, [condition], [], [Region([], ops) for ops in sides], types)

    def generic(self, children: list[Any]) -> Statement:
        name, operands, properties, regions, table, types = children
        table = [*(properties or []), *(table or [])]
        name = name.update("NAME", name[1:-1] or str(name))  # only a stand-in's is empty
        return Statement(name, operands or [], table, regions or [], types)

    def region(self, children: list[Any]) -> Region:
        return Region(children[-2] or [], children[-1])

    block = region

    def no_label(self, children: list[Any]) -> None:
        return None

    def types(self, children: list[Any]) -> Types:
        return Types(children)

    bare_types = one_type = types

    def function_type(self, children: list[Any]) -> Types:
        return Types(children[1].results, children[0].results)

    def conversion(self, children: list[Any]) -> Types:
        return Types(children[1:], children[:1])

    def number(self, children: list[Any]) -> Typed:
        return Typed(*children)

    dense = number


@cache
def grammar() -> lark.Lark:
    return parser_with(_Trees())


def parse_syntax(text: str) -> list[Any] | None:
    """The file's top-level statements, functions and aliases, or None if it has a syntax error."""
    try:
        items: Any = grammar().parse(text)
    except lark.UnexpectedInput:
        return None
    return list(items)
