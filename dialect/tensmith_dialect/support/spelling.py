"""Finds the name that a mistyped one was meant to be. A wrong guess is worse than none."""

from __future__ import annotations

import re
from collections.abc import Iterable

_WORD = re.compile(r"[^\W_]+")
_LETTERS_PER_EDIT = 3
_MAX_EDITS = 2
_MAX_LEFT_OUT = 6  # letters, by an abbreviation


def closest(name: str, known: Iterable[str]) -> str | None:
    words = _WORD.findall(name.lower())
    scored = ((_distance(words, _WORD.findall(x.lower())), len(x), x) for x in known)
    return min(((d, n, x) for d, n, x in scored if d is not None), default=(0, 0, None))[2]


def _distance(typed: list[str], known: list[str]) -> float | None:
    """Between two names, as their words. None if they are not close."""
    if "".join(typed) == "".join(known):
        return 0  # layernorm for layer_norm
    # Shared words would make `reduce_foo` look close to `reduce_max`.
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while len(typed) > 1 < len(known) and typed[end] == known[end]:
            typed, known = typed[rest], known[rest]
    a, b = "".join(typed), "".join(known)
    if not a or not b or a.isdecimal():  # %123 is no misspelling of %124
        return None
    may_abbreviate = len(a) >= _LETTERS_PER_EDIT and len(b) - len(a) <= _MAX_LEFT_OUT
    if may_abbreviate and a in known:
        return 0.5  # sum for reduce_sum
    allowed = min(max(len(a), len(b)) // _LETTERS_PER_EDIT, _MAX_EDITS)
    allowed = max(allowed, a == 2 * b)  # a key that bounced
    at_least = max(abs(len(a) - len(b)), len(set(a) - set(b)))
    if at_least <= allowed and (edits := _edits(a, b)) <= allowed:
        return edits
    return _MAX_EDITS + 1 if may_abbreviate and b.startswith(a) else None  # eps for epsilon


def _edits(a: str, b: str) -> int:
    """How many letters have to be added, dropped, replaced or swapped with a neighbour."""
    while a and a[0] == b[:1]:  # a scope may have thousands of names with one stem
        a, b = a[1:], b[1:]
    before: list[int] = []
    last: list[int] = [*range(len(b) + 1)]
    for i, x in enumerate(a):
        row = [i + 1]
        for j, y in enumerate(b):
            edits = min(last[j + 1] + 1, row[j] + 1, last[j] + (x != y))
            is_swap = i and j and (a[i - 1], x) == (y, b[j - 1])
            row.append(min(edits, before[j - 1] + 1) if is_swap else edits)
        before, last = last, row
    return last[-1]
