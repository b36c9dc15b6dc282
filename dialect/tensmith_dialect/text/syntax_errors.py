"""Words a syntax error, and finds the place that it is about."""

from __future__ import annotations

import re
from collections.abc import Set

import lark

from tensmith_dialect.errors import CompileError, Location
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.shorthands import SHORTHANDS

from .syntax import grammar

_TERMINALS = {
    "HEAD": "an op",
    "NAME": "an op",
    **dict.fromkeys(("FOR", "REPEAT", "IF"), "an op"),
    "KEY": "an attribute's name",
    "VALUE": "a %value",
    "SYMBOL": "an @name",
    "STRING": "a string",
    "NUMBER": "a number",
    "TYPE": "a type",
    "FUNC.FUNC": "'func.func'",
    "$END": "the end of the file",
}
_STRAY = {
    '"': "this string is not closed",
    "'": "a string goes in double quotes",
    **dict.fromkeys("#/", "a comment starts with //"),
    ";": "an op needs no ';' at its end",
}
_UNMENTIONED = {"LOCATION", "ALIAS", "LABEL", "DENSE", "DO", "ELSE", "TO", "PRIVATE", "PUBLIC"}
_OP = r"\s*(?:%[^={]*=\s*)?(?:(?!func\.func)\w+\.\w+|return)"
# Lines that the parser misreads, so that what it expects would not help. The group is the place.
_SLIPS = {
    r"\s*([A-Za-z_]\w*)\s*=\s*[A-Za-z_]\w*\.\w": "a result's name starts with %",
    _OP + r"\s+(?!true|false|inf|nan)([A-Za-z_]\w*)\s*,": "an operand's name starts with %",
    _OP + r"\s*(\()\s*%": "an op's operands go without parentheses",
    _OP + r"[^{(/]*%[\w$.#-]+\s+(%)(?![^{]*=)": "expected ',' between operands",
}
_OP_ON_LINE = re.compile(r"[^{(/]*=\s*(\w+\.\w+)")


def error_for(
    error: lark.UnexpectedToken | lark.UnexpectedCharacters,
    accepted: Set[str],
    text: str,
    file: str,
) -> tuple[CompileError, int]:
    """And the offset at which the parser stopped."""
    if isinstance(error, lark.UnexpectedCharacters):
        cause, offset = _STRAY.get(error.char, f"unexpected {error.char!r}"), error.pos_in_stream
        return _error_at(cause, text, file, offset or 0), offset or 0
    if error.token.type == "$END":
        return expected(accepted, "the file ends", text, file, len(text)), len(text)
    found, offset = f"found '{error.token[:40]}'", error.token.start_pos or 0
    return expected(accepted, found, text, file, offset), offset


def expected(accepted: Set[str], instead: str, text: str, file: str, offset: int) -> CompileError:
    wanted = sorted({*map(_describe, accepted - _UNMENTIONED or accepted)})
    choices = " or ".join(filter(None, (", ".join(wanted[:-1]), *wanted[-1:])))
    is_between_ops = accepted >= {"NAME", "VALUE"} or "$END" in accepted
    if offset == len(text) or not is_between_ops:
        offset = _unfinished_line(text, offset)
    return _error_at(f"expected {choices}, but {instead}", text, file, offset)


def _describe(terminal: str) -> str:
    return _TERMINALS.get(terminal) or f"'{grammar().get_terminal(terminal).pattern.value}'"


def _unfinished_line(text: str, offset: int) -> int:
    """What is missing before a line's first token is missing at the end of an earlier line."""
    before = text[:offset].rstrip()
    while (last := before.rpartition("\n"))[2].lstrip().startswith("//"):
        before = last[0].rstrip()
    return len(before) if "\n" in text[len(before) : offset] else offset


def _error_at(cause: str, text: str, file: str, offset: int) -> CompileError:
    """An op that we lack may have a syntax of its own. Then the op is the cause."""
    start, line = text.rfind("\n", 0, offset) + 1, text.count("\n", 0, offset) + 1
    written = text[start:].partition("\n")[0]
    for pattern, advice in _SLIPS.items():
        if (slip := re.match(pattern, written)) and start + slip.start(1) <= offset:
            cause, offset = advice, start + slip.start(1)
    op = _OP_ON_LINE.match(written)
    if op and op[1] not in (*SHORTHANDS, "tensor.cast"):
        try:
            definition_of(op[1])
        except CompileError as error:
            cause, offset = error.message, start + op.start(1)
    return CompileError(cause, Location(file, line, offset - start + 1, text))
