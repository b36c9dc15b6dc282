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
    if len(a) == _LETTERS_PER_EDIT and a[1:] == b[1:]:
        return None  # dot is no misspelling of not
    if len(set(a) - set(b)) <= allowed and (edits := _edits(a, b, allowed)) <= allowed:
        return edits
    return _MAX_EDITS + 1 if may_abbreviate and b.startswith(a) else None  # eps for epsilon


def _edits(a: str, b: str, most: int) -> int:
    """How many letters have to be added, dropped, replaced or swapped with a neighbour. Counting
    stops once that is more than `most`."""
    while a and a[0] == b[:1]:
        a, b = a[1:], b[1:]
    if not a or not b:
        return len(a + b)
    if most == 0 or abs(len(a) - len(b)) > most:
        return most + 1
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[1::-1]:
        rests.append((a[2:], b[2:]))
    return 1 + min(_edits(*rest, most - 1) for rest in rests)
