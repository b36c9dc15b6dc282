"""One version of an open file: what the parser found in it, and where its characters lie."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate

from lsprotocol import types

from tensmith.frontend.table import is_upstream
from tensmith_dialect.text.index import Index, Visit
from tensmith_dialect.text.mistakes import Mistakes
from tensmith_dialect.text.parser import plain, read

# An editor shows errors in their places, so it has room for more than a terminal.
_MAX_ERRORS = 200


class Document:
    """Offsets count the characters of `source`, which has no BOM and ends its lines in LF.
    Positions count the client's code units, and `units` says how many a string has."""

    def __init__(self, text: str, file: str, units: Callable[[str], int]) -> None:
        self.text, self.source, self._units = text, plain(text), units
        self._lines = self.source.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self._lines[:-1])]
        self._bom = units("\ufeff") * text.startswith("\ufeff")
        upstream = is_upstream(self.source)
        mistakes, index = Mistakes(1 if upstream else _MAX_ERRORS), Index()
        # As in a compilation, only upstream's own parser can judge such a text.
        self.is_ours = read(self.source, file, mistakes, index) is not None or not upstream
        self.mistakes = mistakes.in_order() if self.is_ours else []
        self.values = dict(index.values) if self.is_ours else {}
        self.visits = sorted(index.visits, key=_start_of) if self.is_ours else []

    def visit_before(self, offset: int) -> Visit | None:
        count = bisect_left(self.visits, offset, key=_start_of)
        return self.visits[count - 1] if count else None

    def offset_at(self, line: int, column: int) -> int:
        """Both count from 1, as in a `Location`."""
        return self._starts[line - 1] + column - 1

    def offset_of(self, position: types.Position) -> int:
        """A position beyond the end of its line, or of the text, stands for that end."""
        if position.line >= len(self._lines):
            return len(self.source)
        line, units = self._lines[position.line], position.character - self._margin(position.line)
        column = bisect_right([*accumulate(map(self._units, line[: max(units, 0)]))], units)
        return self._starts[position.line] + column

    def position_of(self, offset: int) -> types.Position:
        line = bisect_right(self._starts, offset) - 1
        before = self.source[self._starts[line] : offset]
        return types.Position(line, self._margin(line) + self._units(before))

    def range_of(self, start: int, end: int) -> types.Range:
        return types.Range(self.position_of(start), self.position_of(end))

    def _margin(self, line: int) -> int:
        return self._bom if line == 0 else 0


def _start_of(visit: Visit) -> int:
    return visit.statement.start
