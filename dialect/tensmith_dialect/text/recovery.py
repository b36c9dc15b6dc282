"""Reads text that has syntax errors: notes each one, and goes on at the next op.

The parser first runs without building anything, and marks its state at the start of each line. At
an error it returns to the line on which the op began, and takes a stand-in for the text from there
to the next op. The tokens that result are then parsed as usual.

A stand-in spells what could not be read as an empty token. It keeps the `%names` of the text that
it replaces, so that their uses cause no further errors, and it opens and closes the same regions.
"""

from __future__ import annotations

import re
from copy import copy
from dataclasses import dataclass
from typing import Any

import lark
from lark import Token
from lark.parsers.lalr_parser_state import ParserState

from tensmith_dialect.errors import CompileError, Location

from .mistakes import Mistakes
from .syntax import grammar
from .syntax_errors import error_for, expected

_GAP = re.compile(r"(?:\s|//[^\n]*)*")
_QUOTED_OR_COMMENT = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//[^\n]*')
_NEXT_OP = re.compile(
    r"""\n[ \t]*(?=
        %[\w$.:, \t%-]*=[ \t]*(?!true\b|false\b|inf\b|nan\b)[A-Za-z_"\n]  # not `%u = %x`
      | (?:[A-Za-z_]\w*\.[\w.]++|return\b|call\b|module\b)(?![ \t]*[=,])  # not `plan.nodes = `
      | "\w+\.[\w.]+"\( | \#[\w$.]+[ \t]*= | \^ | \} )""",
    re.VERBOSE,
)
_CONTINUES_AN_OP = re.compile(r"[{:,]|->|(?:do|else|attributes|iter_args)\b|loc\(")
_HAS_REGION = re.compile(r"(?<![%\w.])(?:do|else|iter_args|module|graph\.(?:if|for|while))\b|\(\{")
_FUNCTION = re.compile(r"func\.func\b")
_MODULE = re.compile(r'^(?:module\b|"builtin\.module")', re.MULTILINE)
# A result counts even without its %.
_NAME = re.compile(r"%[\w$.-]+|\w+(?=[ \t]*=[ \t]*[A-Za-z_]\w*\.\w)")
_ARGUMENT = re.compile(r"[(,]\s*(%[\w$.-]+)\s*:\s*(!?[\w.]+(?:<(?:[^<>]|<[^<>]*>)*>)?)\s*(?=[,){])")
# An unfinished op ends soonest if it always gets the first of these that it accepts.
_ENDINGS = ("}", ")", ":", "->", "(", "else", "{")


def recovered_syntax(text: str, file: str, mistakes: Mistakes) -> list[Any]:
    """As `parse_syntax`, with a stand-in for each statement that has an error."""
    parser = _new_parser(text)
    recovery = _Recovery(text, file, mistakes)
    for token in recovery.repaired():
        parser.feed_token(token)
    mistakes.doubtful += recovery.doubtful
    return list(parser.feed_eof())


def _new_parser(text: str) -> Any:
    """One that is fed token by token. Lark has no annotations for most of it."""
    return grammar().parse_interactive(text)


@dataclass(frozen=True, slots=True)
class _Mark:
    """Where a line's first token starts, after so many tokens."""

    offset: int
    tokens: int
    state: ParserState[Any]


def _accepts(state: ParserState[Any], *terminals: str) -> bool:
    try:
        for terminal in terminals:
            state.copy(deepcopy_values=False).feed_token(Token(terminal, ""), terminal == "$END")
    except lark.UnexpectedToken:
        return False
    return True


class _Recovery:
    def __init__(self, text: str, file: str, mistakes: Mistakes) -> None:
        self.text, self.file, self.mistakes = text, file, mistakes
        self.parser = _new_parser(text)
        self.parser.parser_state.parse_conf.callbacks = {}
        self.terminals = {each.pattern.value: each.name for each in grammar().terminals}
        self.tokens: list[Token] = []
        self.marks: list[_Mark] = []  # since the last error
        # The place of the stand-ins, which only moves forward.
        self.cursor = copy(self.parser.lexer_thread.state.line_ctr)
        self.lost_a_brace = False  # to an error that has been noted
        self.doubtful: list[range] = []

    def repaired(self) -> list[Token]:
        offset: int | None = self.skip_gap(0)
        while offset is not None:
            try:
                self.read_from(offset)
                break
            except (lark.UnexpectedToken, lark.UnexpectedCharacters) as error:
                offset = self.repair(error)
        return self.tokens

    def read_from(self, offset: int) -> None:
        self.move_to(offset)
        lexer, state = self.parser.lexer_thread, self.parser.parser_state
        lexer.state.line_ctr, self.marks = copy(self.cursor), [self.mark(offset)]
        for token in lexer.lex(state):
            self.feed(token)
            end = token.end_pos or 0
            if "\n" in self.text[end : (start := self.skip_gap(end))] or start == len(self.text):
                self.marks.append(self.mark(start))
        self.parser.feed_eof()

    def repair(self, error: lark.UnexpectedToken | lark.UnexpectedCharacters) -> int | None:
        """Gives the offset at which reading goes on, or None at the end of the file."""
        text = self.text
        cause, offset = error_for(error, self.parser.accepts(), text, self.file)
        begun = next((x for x in reversed(self.marks) if self.begins_an_op(x)), self.marks[0])
        start, end = begun.offset, self.end_of_op(begun.offset)
        self.parser.parser_state = begun.state.copy(deepcopy_values=False)
        del self.tokens[begun.tokens :]
        self.move_to(start)
        if start == len(text) or (_FUNCTION.match(text, start) and not self.accepts("func.func")):
            if start < len(text):
                cause = expected({"RBRACE"}, "found 'func.func'", text, self.file, start)
            if not self.lost_a_brace:
                self.note(cause)
            if self.code(0, start).rpartition("\n")[2].lstrip().startswith("}"):  # not just cut off
                self.doubt(start)
            while not (self.accepts("func.func") if start < len(text) else self.accepts("$END")):
                self.close_region()
            return start if start < len(text) else None
        if offset > end:  # the op is unfinished, and has taken the next one's first tokens
            cause = self.unfinished(end)
        self.note(cause)
        self.lost_a_brace |= offset == len(text)  # one error says that the file is cut off
        self.stand_in(start, end)
        return end

    def note(self, error: CompileError) -> None:
        self.mistakes.note(error, Location(self.file, 1, 1))

    def doubt(self, offset: int) -> None:
        """A brace up to here has no partner, anywhere in this function or module."""
        before = self.text[:offset]
        first = 0 if _MODULE.search(before) else max(before.rfind("func.func"), 0)
        self.doubtful.append(range(before.count("\n", 0, first) + 1, before.count("\n") + 2))

    # The extent of the op that has the error

    def skip_gap(self, offset: int) -> int:
        gap = _GAP.match(self.text, offset)
        return gap.end() if gap else offset

    def mark(self, offset: int) -> _Mark:
        return _Mark(offset, len(self.tokens), self.parser.parser_state.copy(deepcopy_values=False))

    def begins_an_op(self, mark: _Mark) -> bool:
        is_between_ops = _accepts(mark.state, "NAME", "VALUE")
        return is_between_ops and not _CONTINUES_AN_OP.match(self.text, mark.offset)

    def margin(self, offset: int) -> str:
        """The white space before a line's first token."""
        return self.text[self.text.rfind("\n", 0, offset) + 1 : offset]

    def is_deeper(self, offset: int, other: int) -> bool:
        return len(self.margin(offset).expandtabs(4)) > len(self.margin(other).expandtabs(4))

    def code(self, start: int, end: int) -> str:
        """Without comments and what strings hold. All else keeps its offset."""
        return _QUOTED_OR_COMMENT.sub(lambda x: " " * len(x[0]), self.text[start:end]).rstrip()

    def end_of_op(self, start: int) -> int:
        """Where the next op starts, be it the first of this one's region."""
        for found in _NEXT_OP.finditer(self.text, start):
            end, code = found.end(), self.code(start, found.end())
            if self.text[end] == "}":
                in_table = code.count("{") > code.count("}") and not self.opens_region(start, end)
                if in_table and not self.is_deeper(start, end):
                    continue
            elif code.endswith("=") and self.text[end] != "%" and self.is_deeper(end, start):
                continue
            return end
        return len(self.text)

    def opens_region(self, start: int, end: int) -> bool:
        """Any one sign may be the mistake, or belong to a half-typed table, so it takes two."""
        code, margin = self.code(start, end), re.escape(self.margin(start))
        is_deeper = end < len(self.text) and self.is_deeper(end, start)
        # The deeper lines end at a brace right below it. At the left edge, that is a function's.
        is_closed = re.compile(rf".*\n(?:(?:{margin}[ \t].*)?\n)*+{margin}\}}").match
        signs = (
            code.endswith("{"),
            _HAS_REGION.search(code) or _FUNCTION.match(code),
            is_deeper,
            is_deeper and (margin or not code.startswith("%")) and is_closed(self.text, end),
        )
        return sum(map(bool, signs)) >= 2 and not code.startswith("^")  # a label is inside one

    def unfinished(self, end: int) -> CompileError:
        wanted = {"MORETHAN"}  # with no mark, a `dense<` has run on
        for mark in (mark for mark in self.marks if mark.offset == end):
            wanted = {x for x in self.terminals.values() if _accepts(mark.state, x)}
        return expected(wanted, "the line ends", self.text, self.file, end)

    # Stand-ins

    def move_to(self, offset: int) -> None:
        self.cursor.feed(self.text[self.cursor.char_pos : offset])

    def accepts(self, spelling: str) -> bool:
        return _accepts(self.parser.parser_state, self.terminals.get(spelling, spelling))

    def feed(self, token: Token) -> None:
        self.parser.feed_token(token)
        self.tokens.append(token)

    def spell(self, *spellings: str) -> None:
        for spelling in spellings:
            self.put(self.terminals[spelling], spelling)

    def put(self, terminal: str, text: str = "", ahead: int = 0) -> None:
        at = copy(self.cursor)
        at.feed(self.text[at.char_pos : at.char_pos + ahead])
        self.feed(Token(terminal, text, at.char_pos, at.line, at.column))

    def stand_in(self, start: int, end: int) -> None:
        code, opens = self.code(start, end), self.opens_region(start, end)
        if code.startswith("}") and self.accepts("}"):
            self.close_region()
            is_while = self.accepts("do") and not _accepts(self.parser.parser_state, "DO", "LPAR")
            if opens and is_while:  # its second half sees the values of the first
                self.spell("do", "{")
                self.unreadable_op(code)
                return
        elif code.count("{") != code.count("}") + opens:
            self.lost_a_brace |= code.endswith(("{", "}"))
        is_outermost = self.accepts("func.func")
        if is_outermost and code.count("}") > code.count("{"):
            self.doubt(start)
        if is_outermost and (alias := re.match(r"#[\w$.]+", code)):
            self.put("ALIAS", alias[0])
            self.spell("=")
            self.put("TYPE")
        elif is_outermost and opens and code.startswith("module"):
            self.spell("module", "{")
        elif is_outermost and (name := re.search(r"@[\w$.]+", code)) and not code.startswith("%"):
            self.spell("func.func")
            self.put("SYMBOL", name[0], name.start())
            self.arguments(code)
            self.spell("->")
            self.put("TYPE")
            self.spell("{")
            self.unreadable_op(code)
            if not opens:
                self.close_region()
        elif opens and code.endswith("({"):
            self.unreadable_op(code)
            self.put("STRING")
            self.spell("(", ")", "(", "{")
        else:
            self.unreadable_op(code)
            if opens:
                self.spell("do")
                self.arguments(code)
                self.spell("{")

    def unreadable_op(self, code: str = "") -> None:
        """Its operands are all the names in its text, whether that defines or uses them."""
        names = [*_NAME.finditer(code)]
        self.put("HEAD" if names else "NAME")
        for name in names:
            self.spell(*"," * (name is not names[0]))
            self.put("VALUE", "%" + name[0].removeprefix("%"))

    def arguments(self, code: str) -> None:
        """Those that are whole, so that the region's ops can be checked."""
        self.spell("(")
        for count, argument in enumerate(_ARGUMENT.finditer(code)):
            self.spell(*"," * (count > 0))
            self.put("VALUE", argument[1], argument.start(1))
            self.spell(":")
            self.put("TYPE", argument[2], argument.start(2))
        self.spell(")")

    def close_region(self) -> None:
        """Also finishes the op that has it. The stand-in says that ops may be missing."""
        self.unreadable_op()
        self.spell("}")
        while self.tokens[-1] == "{" or not _accepts(self.parser.parser_state, "NAME", "VALUE"):
            self.spell(next(filter(self.accepts, _ENDINGS)))
