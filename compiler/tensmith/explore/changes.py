"""What a pass has changed, as runs of lines.

The printer numbers values anew after each pass, so one new op would change every later line of a
plain diff. Here a line is the same if it differs only in those numbers and has the same location.
That also makes most lines unique, so patience sorting aligns them in n log n, where difflib takes
quadratic time on the many small changes of a whole model.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

from tensmith_dialect.ir import Op

from .listings import Listing

KEPT, REMOVED, ADDED, EDITED = "=", "-", "+", "~"
_Line: TypeAlias = tuple[str, Op | None]
_NUMBER = re.compile(r"(?<=%)\d+\b|_\d+\b(?=[,):]| [={:]|$)")


def _spelling(text: str, op: Op | None) -> Hashable:
    return _NUMBER.sub("", text), op and op.location


def _kind(text: str, op: Op | None) -> Hashable:
    return _place(text, op), op and op.name


def _place(text: str, op: Op | None) -> Hashable:
    """With its depth, and whether it closes a region."""
    start = text[: len(text) - len(text.lstrip(" }"))]
    return start, op.location if op else text.partition("(")[0]


def changes(before: Sequence[Listing], after: Sequence[Listing]) -> list[tuple[str, int]]:
    """(what has happened, to how many lines). An edited line is one of each side."""
    old, new = (
        [line for listing in side for line in zip(listing.lines, listing.ops, strict=True)]
        for side in (before, after)
    )
    marks = [*_marks(old, new, [(KEPT, _spelling), (EDITED, _kind), (EDITED, _place)])]
    if set(marks) == {KEPT}:  # so operands have changed, and nothing else
        marks = [KEPT if x[0] == y[0] else EDITED for x, y in zip(old, new, strict=True)]
    return [(mark, len([*run])) for mark, run in itertools.groupby(marks)]


def _marks(
    old: Sequence[_Line],
    new: Sequence[_Line],
    likenesses: Sequence[tuple[str, Callable[[str, Op | None], Hashable]]],
) -> Iterator[str]:
    """Pairs lines by the first likeness, and those between two pairs by the others."""
    if not (old and new and likenesses):
        left, right = _rest_of_region(old), _rest_of_region(new)
        yield from [REMOVED] * left + [ADDED] * right
        yield from [REMOVED] * (len(old) - left) + [ADDED] * (len(new) - right)
        return
    (mark, key), *others = likenesses
    pairs, left, right = _aligned([key(*x) for x in old], [key(*x) for x in new]), 0, 0
    for i, j in pairs:  # lines that repeat may still pair up between two others
        yield from _marks(old[left:i], new[right:j], likenesses)
        yield mark
        left, right = i + 1, j + 1
    yield from _marks(old[left:], new[right:], likenesses if pairs else others)


def _rest_of_region(lines: Sequence[_Line]) -> int:
    """How many finish a region that was opened before them. No other lines should part those."""
    depths = [len(text) - len(text.lstrip()) for text, _ in lines]
    return next((at + 1 for at, depth in enumerate(depths) if depth < depths[0]), 0)


def _aligned(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Pairs the nth of each key on both sides, and keeps the most pairs that are in order."""
    waiting: dict[Hashable, deque[int]] = {}
    for j, key in enumerate(new):
        waiting.setdefault(key, deque()).append(j)
    pairs = [(i, waiting[key].popleft()) for i, key in enumerate(old) if waiting.get(key)]
    ends: list[tuple[int, int]] = []  # the best last pair of a chain of each length
    earlier: dict[tuple[int, int], tuple[int, int] | None] = {}
    for pair in pairs:
        length = bisect.bisect(ends, pair[1], key=lambda end: end[1])
        earlier[pair] = ends[length - 1] if length else None
        ends[length : length + 1] = [pair]
    chain, last = [], ends[-1] if ends else None
    while last:
        chain.append(last)
        last = earlier[last]
    return chain[::-1]
