"""Goes on after an op has failed: checks each part that stands by itself, and reads its regions.

Its results stay in scope without a value, and an op that uses one is skipped without a word.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from lark import Token

from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ops import definition_as_written
from tensmith_dialect.ops.flow import COUNT

from .mistakes import Skipped
from .syntax import Declaration, Region, Statement
from .type_syntax import OpenTensor

if TYPE_CHECKING:
    from .body_reader import BodyReader


def salvage(reader: BodyReader, statement: Statement) -> None:
    if statement.name:
        _check_parts(reader, statement)
    else:  # it has a syntax error, and may have defined any of the names in it
        for name in statement.operands:
            if not any(x in reader.scope or x in reader.asked for x in (name, f"{name}#0")):
                reader.scope[str(name)] = None
    for region in statement.regions:
        if not region.is_read:
            with reader.text.going_on(statement.name):
                _read_region(reader, statement, region)
    for name, _ in statement.targets:
        reader.scope[str(name)] = None


def declared(reader: BodyReader, given: Declaration, of_function: bool = False) -> Value | None:
    """An argument, which is in scope afterwards even if it is refused."""
    assert given.name is not None
    with reader.text.going_on(given.name):
        return reader.argument(given, of_function)
    reader.scope[str(given.name)] = None
    return None


def _check_parts(reader: BodyReader, statement: Statement) -> None:
    text, types = reader.text, statement.types
    with text.going_on(statement.name):
        if statement.name != "tensor.cast":
            definition = text.at(statement.name, definition_as_written, str(statement.name))
            # Whether a constant's shape may be symbolic depends on the rest of the op.
            for entry in statement.table if definition.name != "graph.constant" else ():
                with text.going_on(entry[0]):
                    text.op_table([entry], definition)
    for token in statement.operands:
        if token.type == "VALUE":
            with text.going_on(token):
                reader.use(token)
    for token in (*types.results, *(types.operands or ())) if types else ():
        with text.going_on(token):
            text.type(token)


def _read_region(reader: BodyReader, statement: Statement, region: Region) -> None:
    inner = reader.inside(region)
    for given in region.arguments:
        declared(inner, given)
    for at, (name, written) in enumerate(region.inferred):
        inner.scope[str(name)] = None
        with suppress(CompileError, Skipped):  # these are noted where the op is read
            is_index = at == 0 and statement.counting
            carried = (
                Value(COUNT) if is_index else _carried(reader, statement.operands[at], written)
            )
            inner.define(name, str(name), carried)
    reader.region(region, inner, ())


def _carried(reader: BodyReader, initial: Token, written: Token | None) -> Value:
    type = reader.use(initial).type if written is None else reader.text.type(written)
    return Value(reader.closed(type) if isinstance(type, OpenTensor) else type)
