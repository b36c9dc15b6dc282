"""What may stand at the cursor: ops, attributes and their values, and the values in scope."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from lsprotocol import types
from lsprotocol.types import CompletionItemKind as Kind

from tensmith_dialect.attributes import BOOL, ELEMENT, REQUIRED, Attribute
from tensmith_dialect.ops import DEFINITIONS, definition_as_written
from tensmith_dialect.ops.shorthands import SHORTHANDS
from tensmith_dialect.types import ELEMENTS

from .cursor import Cursor, cursor_at
from .document import Document
from .hover import about_attribute, about_op, markdown

TRIGGERS = (".", "%", "@", "{", '"')
_FUNCTION = re.compile(r"^[ \t]*func\.func\s+(?:private\s+|public\s+)?(@[\w$.]+)", re.MULTILINE)
_KEY = re.compile(r"([\w.]+)\s*=")
_REST_OF_TABLE = re.compile(r"[^}\n]*")


class _Choice(NamedTuple):
    label: str
    kind: Kind
    detail: str | None = None
    documentation: str | None = None
    text: str | None = None  # to insert, if not the label


def completions(document: Document, position: types.Position) -> types.CompletionList:
    cursor = cursor_at(document, offset := document.offset_of(position))
    # Editors end a word at a dot or a %, so each item says what it replaces.
    start, end = cursor.start, cursor.end if re.fullmatch(r'"\w*"', cursor.word) else offset
    is_quoted = cursor.word.startswith('"') and start < offset
    if is_quoted and cursor.role != "setting":
        start, end = start + 1, offset
    replaced = document.range_of(start, end)
    items = [
        types.CompletionItem(
            label,
            kind=kind,
            detail=detail,
            documentation=markdown(documentation) if documentation else None,
            sort_text=f"{rank:06}",
            filter_text=text if is_quoted else None,
            text_edit=types.TextEdit(replaced, text or label),
        )
        for rank, (label, kind, detail, documentation, text) in enumerate(
            _choices(document, cursor)
        )
    ]
    return types.CompletionList(is_incomplete=False, items=items)


def _choices(document: Document, cursor: Cursor) -> Iterator[_Choice]:
    """The likeliest first."""
    match cursor.role:
        case "op":
            dialect, dot, _ = cursor.word.strip('"').partition(".")
            yield from [x for x in _ops() if dot and x.label.startswith(f"{dialect}.")] or _ops()
        case "operand":
            for name, value in reversed([*cursor.scope.items()]):
                yield _Choice(name, Kind.Variable, str(value.type) if value else None)
        case "callee":
            yield from (_Choice(x, Kind.Function) for x in _FUNCTION.findall(document.source))
        case "attribute":
            yield from _attributes(document, cursor)
        case "setting" if kind := cursor.attributes.get(cursor.key):
            yield from _settings(kind)


@cache
def _ops() -> list[_Choice]:
    names = sorted([*DEFINITIONS, *SHORTHANDS], key=lambda x: (not x.startswith("graph."), x))
    ops = {name: definition_as_written(name) for name in (*names, "return")}
    return [
        _Choice(name, Kind.Function, ", ".join(op.operands), about_op(op))
        for name, op in ops.items()
    ]


def _attributes(document: Document, cursor: Cursor) -> Iterator[_Choice]:
    rest = _REST_OF_TABLE.match(document.source, cursor.end)
    later = rest[0] if rest else ""
    given, equals = {*cursor.keys, *_KEY.findall(later)}, "" if later.lstrip()[:1] == "=" else " = "
    for name, kind in sorted(cursor.attributes.items(), key=lambda x: x[1].default is not REQUIRED):
        if name not in given:
            about = about_attribute(name, kind, cursor.op)
            yield _Choice(name, Kind.Property, kind.description, about, name + equals)


def _settings(kind: Attribute) -> Iterator[_Choice]:
    yield from (_Choice(word, Kind.EnumMember, text=f'"{word}"') for word in kind.choices)
    words = {BOOL.convert: ("true", "false"), ELEMENT.convert: tuple(ELEMENTS)}
    yield from (_Choice(word, Kind.Keyword) for word in words.get(kind.convert, ()))
