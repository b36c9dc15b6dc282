"""The numbers that a failing launch leaves, and the message that they go into.

A launch's `details` are that message, with `{}` for each i64 and `{u}` for each ui64, in order.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .types import I64, BufferType

# Sizes that the runtime supplies: the threads that share a call, and the number to leave in the
# status word when a launch fails.
WORKERS, FAULT = "$workers", "$fault"
WORDS = 16
DETAILS = BufferType(WORDS, I64)


class Word(NamedTuple):
    at: int
    is_signed: bool


def pieces_of(details: str) -> Iterator[str | Word]:
    for at, piece in enumerate(re.split(r"(\{u?\})", details, maxsplit=WORDS)):
        yield Word(at // 2, piece == "{}") if at % 2 else piece


def spelled_with(details: str, spell: Callable[[Word], str]) -> str:
    return "".join(spell(x) if isinstance(x, Word) else x for x in pieces_of(details))


def filled(details: str, words: Sequence[int]) -> str:
    return spelled_with(details, lambda x: str(words[x.at] if x.is_signed else words[x.at] % 2**64))
