"""The parser's errors, each with the text that it is about."""

from __future__ import annotations

import re

from lsprotocol import types

from tensmith_dialect.text.mistakes import Mistake

from .document import Document

_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"?|[%@#!^+-]?[\w$.#-]+(?:<(?:[^<>\n]|<[^<>\n]*>)*>)?|[^\n]')


def diagnostics(document: Document) -> list[types.Diagnostic]:
    return [_diagnostic(document, mistake) for mistake in document.mistakes]


def _diagnostic(document: Document, mistake: Mistake) -> types.Diagnostic:
    source, error = document.source, mistake.error
    start = document.offset_at(mistake.place.line, mistake.place.column)
    if error.location and error.location != mistake.place:
        message = f"{error.message} (from {error.location})"
    else:
        message = error.message
    token = _TOKEN.match(source, start)
    end = token.end() if token else start
    if start == end and source[start - 1 : start].strip():  # an empty range is hard to see
        start -= 1
    return types.Diagnostic(
        document.range_of(start, end),
        "\n".join([message, *(f"note: {note}" for note in error.notes)]),
        types.DiagnosticSeverity.Error,
        source="tensmith",
    )
