"""An op's documentation, an attribute's meaning and a value's type."""

from __future__ import annotations

from lsprotocol import types

from tensmith_dialect.attributes import Attribute
from tensmith_dialect.definition import Definition
from tensmith_dialect.documentation import attribute_kind, attribute_meaning, op_meaning
from tensmith_dialect.ops.shorthands import SHORTHANDS

from .cursor import Cursor, cursor_at
from .document import Document
from .hints import types_of


def hover(document: Document, position: types.Position) -> types.Hover | None:
    cursor = cursor_at(document, document.offset_of(position))
    text = _about(document, cursor) if cursor.word else None
    if text is None:
        return None
    return types.Hover(markdown(text), document.range_of(cursor.start, cursor.end))


def markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)


def about_op(op: Definition) -> str:
    usage = f"{op.name} {', '.join(op.operands)}".strip()
    paragraphs = [f"```mlir\n{usage}\n```", op_meaning(op)]
    if shorthand := SHORTHANDS.get(op.name):
        paragraphs.insert(1, f'Short for `{shorthand.op} {{kind = "{shorthand.kind}"}}`.')
    if op.attributes:
        paragraphs.append("\n".join(f"- {attribute_kind(*x)}" for x in op.attributes.items()))
    return "\n\n".join(paragraphs)


def about_attribute(name: str, kind: Attribute, op: Definition | None) -> str:
    return f"{attribute_kind(name, kind)}\n\n{attribute_meaning(name, kind, op)}".strip()


def _about(document: Document, cursor: Cursor) -> str | None:
    word, op = cursor.word, cursor.op
    match cursor.role:
        case "op" if op:
            return about_op(op)
        case "attribute" | "setting":
            kind = op.kind_of(cursor.key) if op else cursor.attributes.get(cursor.key)
            return about_attribute(cursor.key, kind, op) if kind else None
        case "operand" | "result":
            values = document.values.get(cursor.start)
            if values is None and cursor.role == "operand":
                spellings = word, f"{word}#0", word.removesuffix("#0")
                values = [*filter(None, map(cursor.scope.get, spellings))][:1]
            return f"```mlir\n{word}: {types_of(values)}\n```" if values else None
    return None
