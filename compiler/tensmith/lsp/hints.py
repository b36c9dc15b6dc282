"""Inferred types, after the names of the values whose types the text leaves out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lark import Token
from lsprotocol import types

from tensmith_dialect.ir import Value
from tensmith_dialect.text.syntax import Statement

from .document import Document


def hints(document: Document, within: types.Range) -> list[types.InlayHint]:
    first, last = document.offset_of(within.start), document.offset_of(within.end)
    names = (pair for visit in document.visits for pair in _untyped_names(visit.statement))
    return [
        types.InlayHint(
            document.position_of(end), f": {types_of(values)}", types.InlayHintKind.Type
        )
        for name, last_token in names
        if first <= (end := last_token.end_pos or 0) <= last
        if (values := document.values.get(name.start_pos or 0))
    ]


def types_of(values: Sequence[Value]) -> str:
    spelled = ", ".join(str(value.type) for value in values)
    return spelled if len(values) == 1 else f"({spelled})"


def _untyped_names(statement: Statement) -> Iterator[tuple[Token, Token]]:
    """Each with the token that its hint follows."""
    if statement.types is None:
        yield from ((name, count or name) for name, count in statement.targets)
    for region in statement.regions:
        yield from ((name, name) for name, written in region.inferred if written is None)
