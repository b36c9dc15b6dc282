"""Says what stands at the cursor. The line may be half typed, so this reads tokens, and no tree."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tensmith_dialect.attributes import Attribute
from tensmith_dialect.definition import Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ops import definition_as_written
from tensmith_dialect.ops.loop import KERNEL_ATTRIBUTES
from tensmith_dialect.text.function_reader import ARGUMENT_ATTRIBUTES
from tensmith_dialect.text.index import Scope

from .document import Document

# A setting is an attribute's value.
Role: TypeAlias = Literal["op", "result", "operand", "callee", "attribute", "setting"]

_TOKEN = re.compile(
    r"""//[^\n]* | dense<[^>]*> | ->
      | (?P<word> "(?:[^"\\\n]|\\.)*" | "[\w.]* | %[\w$.\#-]* | @[\w$.]* | [\w$.]+ )
      | [^ \t]""",
    re.VERBOSE,
)
_FUNCTION = "func.func"
_IN_A_TABLE: Mapping[str, Role] = {"{": "attribute", ",": "attribute", "=": "setting"}
_BEFORE_A_REGION = {"do", "else", "iter_args", "to", "graph.if"}


@dataclass
class _Op:
    """An op as far as the cursor."""

    name: str | None = None
    tokens: list[str] = field(default_factory=list)
    open: list[str] = field(default_factory=list)  # brackets
    keys: list[str] = field(default_factory=list)  # of its attributes

    @property
    def last(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def ends_at(self, token: str, is_on_new_line: bool) -> bool:
        """Whether `token` lies outside of it, or is the brace of a region."""
        if token == "{" and "{" not in self.open:
            if self.name in (_FUNCTION, "module"):
                return not self.open and self.last != "attributes"
            return self.last == "(" or not _BEFORE_A_REGION.isdisjoint(self.tokens)
        if token == "}":
            return "{" not in self.open
        is_whole = not self.open and self.last not in (",", "=", ":", "->")
        return is_on_new_line and is_whole and token not in (":", "->", "attributes", "do")

    def role_of(self, word: str) -> Role | None:
        if word.startswith("@"):
            return "callee" if self.name != _FUNCTION else None
        if "{" in self.open:
            is_outermost = self.open.index("{") == len(self.open) - 1
            return _IN_A_TABLE.get(self.last) if is_outermost else None
        if self.name is None:
            return "result" if word.startswith("%") else "op" if self.last in ("", "=") else None
        if self.name == _FUNCTION:
            return "result" if word.startswith("%") else None
        follows = self.last in (self.name, ",", "(", "=", "to") and ":" not in self.tokens
        return "operand" if word.startswith("%") or (follows and not word) else None

    def take(self, token: str, is_word: bool) -> None:
        match self.role_of(token) if is_word else None:
            case "op":
                self.name = token.strip('"')
            case "attribute":
                self.keys.append(token.strip('"'))
            case "callee":
                self.keys.append("callee")
        if token in "{([":
            self.open.append(token)
        elif token in "})]" and self.open:
            self.open.pop()
        self.tokens.append(token)


@dataclass(frozen=True)
class Cursor:
    """`word` lies under the cursor or ends at it. It is empty where none has been begun."""

    role: Role | None
    word: str
    start: int
    op: Definition | None
    attributes: Mapping[str, Attribute]  # those that may stand in this table
    keys: list[str]  # those that stand before the cursor
    scope: Scope

    @property
    def key(self) -> str:
        """The attribute whose name or value it is in."""
        return "".join(self.keys[-1:]) if self.role == "setting" else self.word.strip('"')

    @property
    def end(self) -> int:
        return self.start + len(self.word)


def cursor_at(document: Document, offset: int) -> Cursor:
    source, visit = document.source, document.visit_before(offset)
    op, word, start, is_on_new_line = _Op(), "", offset, False
    is_code = document.is_ours
    for token in _TOKEN.finditer(source, visit.statement.start if visit else 0):
        if token["word"] and token.start() <= offset <= token.end():
            word, start = token[0], token.start()
            break
        if token.start() >= offset:
            break
        if token[0].startswith(("//", "dense<")) and offset <= token.end():
            is_code = False
        elif token[0] == "\n":
            is_on_new_line = True
        elif not token[0].startswith("//"):
            ends = op.ends_at(token[0], is_on_new_line)
            op, is_on_new_line = _Op() if ends else op, False
            if not (ends and token[0] in "{}"):
                op.take(token[0], bool(token["word"]))
    if op.ends_at(word, is_on_new_line):
        op = _Op()
    is_after_brace = offset > 0 and not (op.tokens or word or is_on_new_line)
    role = op.role_of(word) if is_code and not is_after_brace else None
    name = word.strip('"') if role == "op" else op.name or _owner_of_key(document, start)
    definition = _definition(name)
    attributes = definition.attributes if definition else {}
    if name == _FUNCTION:
        attributes = ARGUMENT_ATTRIBUTES if "(" in op.open else KERNEL_ATTRIBUTES
    return Cursor(
        role, word, start, definition, attributes, op.keys, visit.visible if visit else {}
    )


def _owner_of_key(document: Document, offset: int) -> str | None:
    """In the generic form, an op's attributes come after its regions."""
    statements = (visit.statement for visit in document.visits if visit.statement.regions)
    return next((x.name for x in statements for key, _ in x.table if key.start_pos == offset), None)


def _definition(name: str | None) -> Definition | None:
    with suppress(CompileError):
        return definition_as_written(name) if name else None
    return None
