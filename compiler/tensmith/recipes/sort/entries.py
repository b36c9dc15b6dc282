"""What sorts and searches put in order: a key and a position, compared as one integer.

No two entries are equal, so any algorithm on them is stable, and every target gets one answer.
A 32-bit key shares an i64 with its position. A 64-bit key takes a word of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensmith.loop.builder import Buffer, LoopBuilder, Var
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I32, I64, UI8, UI16, UI32, DType

NOWHERE = 2**32 - 1  # the position of the entry that comes after all others


def key_element(element: DType) -> DType:
    return I64 if element.bits == 64 else I32


def key_of(x: Var, descending: bool = False) -> Var:
    """A signed integer in x's order, where NaN is the greatest and the zeros are equal."""
    element = key_element(x.element)
    least, greatest = element.limits
    if x.element.is_float:
        bits = (x + 0.0).bitcast(element)
        key = x.b.select(x.ne(x), greatest, bits ^ (bits >> element.bits - 1 & greatest))
    elif x.element.kind == "unsigned" and x.element.bits == element.bits:
        key = x.bitcast(element) ^ least
    else:
        key = x.convert(element)
    return ~key if descending else key


@dataclass(frozen=True)
class Entry:
    """One entry, or a vector of them."""

    words: Sequence[Var]

    @staticmethod
    def of(key: Var, position: Var) -> Entry:
        lanes = max(key.lanes, position.lanes)
        words = [key, position] if key.element is I64 else [key.convert(I64) << 32 | position]
        return Entry([word.widened(lanes) for word in words])

    @property
    def key(self) -> Var:
        return self.words[0] if self.words[1:] else (self.words[0] >> 32).convert(I32)

    @property
    def position(self) -> Var:
        return self.words[1] if self.words[1:] else self.words[0] & NOWHERE

    def __lt__(self, other: Entry) -> Var:
        (x, *after_x), (y, *after_y) = self.words, other.words
        return (x < y) | (x.eq(y) & (after_x[0] < after_y[0])) if after_x else x < y

    def where(self, condition: Var, otherwise: Entry) -> Entry:
        pairs = zip(self.words, otherwise.words, strict=True)
        return Entry([condition.b.select(condition, x, y) for x, y in pairs])

    def ordered(self, other: Entry) -> tuple[Entry, Entry]:
        """The lesser and the greater in each lane."""
        if self.words[1:]:
            return self.where(self < other, other), other.where(self < other, self)
        (x,), (y,) = self.words, other.words
        return Entry([x.b.apply("min", x, y)]), Entry([x.b.apply("max", x, y)])

    def shuffle(self, other: Entry, lanes: Iterable[int]) -> Entry:
        picked, pairs = tuple(lanes), zip(self.words, other.words, strict=True)
        return Entry([x.b.shuffle(x, y, picked) for x, y in pairs])


@dataclass(frozen=True)
class Entries:
    """An array of entries in scratch memory."""

    b: LoopBuilder
    words: Sequence[Buffer]

    @staticmethod
    def allocate(b: LoopBuilder, count: Size, element: DType, space: str = "private") -> Entries:
        """For the keys of values of `element`."""
        names = ("keys", "positions") if key_element(element) is I64 else ("entries",)
        return Entries(b, [b.alloc(count, I64, name, space) for name in names])

    def last(self, lanes: int = 1) -> Entry:
        numbers = (I64.limits[1], NOWHERE)[: len(self.words)]
        return Entry([self.b.constant(number, I64, lanes) for number in numbers])

    def load(self, at: Size, lanes: int = 1) -> Entry:
        return Entry([self.b.load(buffer, at, lanes) for buffer in self.words])

    def store(self, at: Size, entry: Entry, where: Shape = ()) -> None:
        for buffer, word in zip(self.words, entry.words, strict=True):
            self.b.store(buffer, at, word, where=where)


def trailing_zeros(bits: Var) -> Var:
    return bits.b.apply("popcount", ~bits & bits - 1)


def true_lanes(mask: Var, carry: list[Var]) -> Iterator[Size]:
    """A loop over the lanes that are true in a mask of 1, 8, 16 or 32. There has to be one."""
    b = mask.b
    if mask.lanes == 1:
        yield 0
        return
    carry.append(b.pure("bitcast", [mask], {8: UI8, 16: UI16, 32: UI32}[mask.lanes]).convert(UI32))
    for again in b.repeat(carry):
        bits = carry.pop()
        yield b.let("true", trailing_zeros(bits).convert(I64))
        carry.append(bits & bits - 1)
        again(carry[-1].ne(0))
    carry.pop()
