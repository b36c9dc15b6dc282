"""The source as the page shows it: files of numbered lines, some of which ops come from."""

from __future__ import annotations

import contextlib
import os
import re
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensmith.frontend.source import ListedNode
from tensmith_dialect.errors import Location

_CONTEXT = 2  # the lines shown around one of a Python file
_LONGEST_LINE = 4000
# Data in hexadecimal, and a long list of elements.
_DATA = re.compile(r'"0x[0-9A-Fa-f]{128,}"|(?<=dense<)\[[^>]{1200,}(?=>)')


def without_data(text: str) -> str:
    """IR with its long literals left out. Every line keeps its number."""
    return _DATA.sub(lambda found: "…" + "\n" * found[0].count("\n"), text)


def lines_of(text: str) -> list[str]:
    lines = (line.rstrip() for line in text.removesuffix("\n").split("\n"))
    return [x if len(x) <= _LONGEST_LINE else f"{x[:_LONGEST_LINE]}…" for x in lines]


class Places:
    """Numbers the source lines that ops name. A model's `listing` stands for its text."""

    def __init__(self, name: str, listing: Sequence[ListedNode] | None) -> None:
        self._name, self._listing, self._count = name, listing, 0
        # By a file's name and text, the place of each of its lines that has one.
        self._files: dict[tuple[str, str], dict[int, int]] = {}

    def of(self, location: Location | None) -> int | None:
        if location is None:
            return None
        file = (location.file, location.source) if self._listing is None else (self._name, "")
        lines = self._files.setdefault(file, {})
        if location.line not in lines:
            lines[location.line] = self._count
            self._count += 1
        return lines[location.line]

    def files(self) -> list[dict[str, Any]]:
        """Each has rows of [number, text or node, place]. Places in files that are not at hand
        come last, as one list of their names."""
        if self._listing is not None:
            places, listed = self._files.get((self._name, ""), {}), enumerate(self._listing, 1)
            nodes = [[number, vars(node), places.get(number)] for number, node in listed]
            return [{"name": self._name, "rows": nodes, "isModel": True}]
        files, elsewhere = [], list[list[Any]]()
        for (name, text), places in self._files.items():
            lines = enumerate(lines_of(without_data(text)), 1) if text else _excerpt(name, places)
            if rows := [[number, line, places.get(number)] for number, line in lines]:
                files.append({"name": name, "rows": rows})
            else:
                elsewhere += ([line, f"{name}:{line}", places[line]] for line in sorted(places))
        rows = [[number, *row[1:]] for number, row in enumerate(elsewhere, 1)]
        return files + [{"name": "Places in files that are not at hand", "rows": rows}] * bool(rows)


def _excerpt(path: str, places: Mapping[int, int]) -> Iterator[tuple[int, str]]:
    """Around the lines of Python that a traced program names. A program may name any file, and a
    page is passed on, so no other kind is read."""
    if not (path.endswith(".py") and os.path.isfile(path)):
        return
    with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(path) as file:
        lines = lines_of(file.read())
        if max(places) <= len(lines):  # or else it has changed since
            near = {line + offset for line in places for offset in range(-_CONTEXT, _CONTEXT + 1)}
            yield from (row for row in enumerate(lines, 1) if row[0] in near)
